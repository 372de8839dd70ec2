"""A Slurm allocation, and the jobs that use it."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import TAG_PREFIX, JobRecord, format_slurm_tag
from orchestrator.slurm.records import SlurmJob


class QueueKey(NamedTuple):
    """The scope in which `limits.max_jobs` and `limits.max_nodes` apply."""

    store_key: str
    cluster: str


def get_queue_key(job: TrackedJob) -> QueueKey:
    return QueueKey(job.store.key, job.record.cluster)


@dataclass(eq=False, kw_only=True)
class TrackedAllocation:
    """One of the daemon's Slurm jobs, from `sbatch` until Slurm has released its nodes."""

    path: Path
    """The directory of the attempt that requested it."""
    slurm_job_id: str
    queue: QueueKey
    node_count: int
    deployment: str
    """The digest of the deployment that other jobs may share. It is empty if there is none."""
    fingerprint: str | None
    accepts_offers: bool
    digest: str = ""
    """The allocation digest of its jobs."""
    is_superseded: bool = False
    """The job that requested it runs in another allocation."""
    members: set[TrackedJob] = field(default_factory=set)
    """The jobs that run in it or are waiting to."""
    mismatched_job_ids: set[str] = field(default_factory=set)
    """The jobs whose fingerprint differed from this one's after preparation."""
    has_lost_node: bool = False
    """Its supervisor can no longer be expected to take an offer or to exit."""
    slurm_job: SlurmJob | None = None
    """Its entry in the latest answer from Slurm."""
    tracked_since: float = field(default_factory=time.time)
    polled_at: float = 0.0
    """When the query that returned `slurm_job` was sent."""
    missing_since: float | None = None
    unneeded_since: float | None = None

    @classmethod
    def from_record(cls, record: JobRecord, queue: QueueKey) -> Self:
        """Describe the allocation of the open attempt of `record`, which must have a Slurm job id."""
        attempt = record.open_attempt
        assert attempt is not None and attempt.slurm_job_id is not None
        return cls(
            path=Path(attempt.allocation),
            slurm_job_id=attempt.slurm_job_id,
            queue=queue,
            node_count=record.nodes,
            deployment=record.digests.deployment if record.can_share else "",
            fingerprint=record.fingerprint,
            accepts_offers=attempt.accepts_offers,
            digest=record.digests.allocation,
        )

    def adopt_deployment(self, record: JobRecord) -> None:
        """Record that the job of `record` runs in it now, or is the first that will."""
        self.deployment = record.digests.deployment if record.can_share else ""
        self.fingerprint = record.fingerprint

    def has_deployment_of(self, record: JobRecord) -> bool:
        return record.can_share and self.deployment == record.digests.deployment

    @property
    def owner_job(self) -> str:
        return self.path.parent.parent.name

    @property
    def is_needed(self) -> bool:
        is_usable = not (self.has_lost_node or self.is_superseded)
        return is_usable and any(job.record.stop_request is None for job in self.members)

    @property
    def has_ended(self) -> bool:
        return self.missing_since is not None or (self.slurm_job is not None and self.slurm_job.has_ended)

    @property
    def is_attachable(self) -> bool:
        return self.accepts_offers and self.is_needed and not self.has_ended

    def matches_tag(self, slurm_job: SlurmJob) -> bool:
        """Return False if `slurm_job` is tagged for another attempt.

        A controller that has lost its state reuses ids. An untagged job matches, since some sites rewrite comments.
        """
        return not slurm_job.comment.startswith(TAG_PREFIX) or slurm_job.comment == format_slurm_tag(self.path)
