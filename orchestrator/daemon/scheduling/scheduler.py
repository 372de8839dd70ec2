"""Decides which queued jobs may start, and what the others wait for. Pure."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from orchestrator.daemon.scheduling.scheduler_control import SubmitPause
from orchestrator.daemon.scheduling.tracked_allocation import TrackedAllocation
from orchestrator.daemon.storage.job_record import JobRecord

MAX_PENDING_OFFERS = 8
"""Large enough that an allocation never waits for the daemon, and small enough that priorities take effect."""


@dataclass
class ScheduleDecision:
    starts: dict[str, TrackedAllocation | None] = field(default_factory=dict)
    """The jobs to prepare, each with the allocation to attach to, or None if it requests its own."""
    recalls: list[str] = field(default_factory=list)
    """The jobs that wait only for another allocation's nodes, and have to return to the queue."""
    wait_reasons: dict[str, str] = field(default_factory=dict)
    next_pass_at: float | None = None
    """When the earliest back-off or submit pause expires."""

    def request_pass_at(self, timestamp: float) -> None:
        self.next_pass_at = min(self.next_pass_at or timestamp, timestamp)


def schedule_jobs(
    queued: Iterable[JobRecord],
    *,
    starting: Sequence[tuple[JobRecord, TrackedAllocation | None]],
    allocations: Sequence[TrackedAllocation],
    quarantined: frozenset[str] = frozenset(),
    pause: SubmitPause | None = None,
    now: float,
) -> ScheduleDecision:
    """Run one pass over a cluster's queue. `starting` are the jobs that have left it and have no allocation yet.

    The order is strict, so that small jobs do not starve a large one. A job that attaches to an allocation
    takes no nodes from the others, and may overtake them. A job that a limit holds back is offered to an allocation
    with its digest, for as long as it could not start elsewhere and no job ahead of it needs those nodes.
    """
    successors = {record.job: record for record in _list_successors(allocations)}
    schedule = _SchedulePass(starting, allocations, successors.values(), quarantined, pause, now)
    for record in sorted((*queued, *successors.values()), key=lambda record: (-record.priority, record.created_at)):
        if record.job in successors:
            schedule.review_successor(record)
        else:
            schedule.schedule_job(record)
    return schedule.decision


class _SchedulePass:
    """The jobs, nodes and allocations that the decisions of one pass have used so far."""

    def __init__(
        self,
        starting: Sequence[tuple[JobRecord, TrackedAllocation | None]],
        allocations: Sequence[TrackedAllocation],
        successors: Iterable[JobRecord],
        quarantined: frozenset[str],
        pause: SubmitPause | None,
        now: float,
    ) -> None:
        self.decision = ScheduleDecision()
        self._quarantined, self._pause, self._now = quarantined, pause, now
        future_owners = [record for record, allocation in starting if allocation is None]
        self._job_count = len(allocations) + len(future_owners)
        self._node_count = sum(a.node_count for a in allocations) + sum(record.nodes for record in future_owners)
        self._preparation_keys = {_get_preparation_key(record) for record, _ in starting}
        self._attaching_counts = Counter(allocation for _, allocation in starting if allocation)
        self._attachable: dict[str, list[TrackedAllocation]] = {}
        self._vacant: dict[str, list[TrackedAllocation]] = {}
        for allocation in allocations:
            if allocation.is_attachable:
                self._attachable.setdefault(allocation.deployment, []).append(allocation)
                if self._count_members(allocation) == 1:
                    self._vacant.setdefault(allocation.digest, []).append(allocation)
        bring_ups = [record for record, target in starting if not (target and target.has_deployment_of(record))]
        self._owner_by_deployment = {r.digests.deployment: r.job for r in (*bring_ups, *successors) if r.can_share}
        self._earlier_limit = ""
        """The limit that blocks a job ahead in the queue."""

    def review_successor(self, record: JobRecord) -> None:
        """Recall an offered job if it can start elsewhere, or if a job ahead of it needs the nodes."""
        if self._earlier_limit or not self._describe_limit(record):
            self.decision.recalls.append(record.job)
            self._reserve_nodes(record)

    def schedule_job(self, record: JobRecord) -> None:
        if record.canary and record.canary.is_blocking(record.job):
            self.decision.wait_reasons[record.job] = f"waits for the canary in job {', '.join(record.canary.points)}"
        elif record.not_before > self._now:
            self.decision.request_pass_at(record.not_before)
        elif not (record.can_attach and self._try_share_deployment(record)):
            self._schedule_bring_up(record)

    def _try_share_deployment(self, record: JobRecord) -> bool:
        """Attach `record` to an equal deployment or let it wait for one. Return False if there is none."""
        deployment = record.digests.deployment
        target = _find_allocation(record, self._attachable.get(deployment, ()), self._quarantined)
        if not (owner_job := target.owner_job if target else self._owner_by_deployment.get(deployment)):
            return False
        if target is None or self._count_members(target) > MAX_PENDING_OFFERS:
            self.decision.wait_reasons[record.job] = f"waits to share the deployment of job {owner_job}"
        else:
            self._start_job(record, target)
        return True

    def _schedule_bring_up(self, record: JobRecord) -> None:
        if self._pause and self._pause.until > self._now:
            self.decision.request_pass_at(self._pause.until)
            self.decision.wait_reasons[record.job] = self._pause.reason
            return
        target = None
        if not (limit := self._describe_limit(record)):
            self._reserve_nodes(record)
        elif not (target := self._claim_vacant_allocation(record)):
            self.decision.wait_reasons[record.job] = self._earlier_limit = limit
            return
        if record.can_share:
            self._owner_by_deployment[record.digests.deployment] = record.job
        self._start_job(record, target)

    def _claim_vacant_allocation(self, record: JobRecord) -> TrackedAllocation | None:
        if not record.digests.allocation or self._earlier_limit or record.needs_own_allocation:
            return None
        candidates = self._vacant.get(record.digests.allocation, [])
        if target := _find_allocation(record, candidates, self._quarantined):
            candidates.remove(target)
        return target

    def _start_job(self, record: JobRecord, target: TrackedAllocation | None) -> None:
        if (key := _get_preparation_key(record)) in self._preparation_keys:
            self.decision.wait_reasons[record.job] = "waits for a job with the same image and model to be prepared"
        else:
            self._preparation_keys.add(key)
            self.decision.starts[record.job] = target

    def _reserve_nodes(self, record: JobRecord) -> None:
        self._job_count += 1
        self._node_count += record.nodes

    def _count_members(self, allocation: TrackedAllocation) -> int:
        return len(allocation.members) + self._attaching_counts[allocation]

    def _describe_limit(self, record: JobRecord) -> str:
        """Return the limit that blocks `record`, or an empty string."""
        if record.max_jobs is not None and self._job_count >= record.max_jobs:
            return f"waits for the cluster's limit of {record.max_jobs} jobs"
        if record.max_nodes is not None and self._node_count + record.nodes > record.max_nodes:
            return f"waits for the cluster's limit of {record.max_nodes} nodes"
        return self._earlier_limit if record.max_nodes is not None else ""


def _list_successors(allocations: Iterable[TrackedAllocation]) -> list[JobRecord]:
    """Return the offered jobs that wait for an allocation's nodes, and not for its deployment."""
    return [
        job.record
        for allocation in allocations
        for job in allocation.members
        if job.record.state == "pending" and job.last_attempt.offer and not allocation.has_deployment_of(job.record)
    ]


def _get_preparation_key(record: JobRecord) -> tuple[str, str]:
    """Jobs with equal keys are prepared serially, so only the first downloads, and Slurm gets no burst."""
    return record.digests.image, record.digests.model


def _find_allocation(
    record: JobRecord, candidates: Iterable[TrackedAllocation], quarantined: frozenset[str]
) -> TrackedAllocation | None:
    excluded_nodes = quarantined.union(record.excluded_nodes)

    def is_suitable(allocation: TrackedAllocation) -> bool:
        nodes = allocation.slurm_job.nodes if allocation.slurm_job else ()
        has_usable_nodes = excluded_nodes.isdisjoint(nodes) if nodes else not record.excluded_nodes
        return has_usable_nodes and record.job not in allocation.mismatched_job_ids

    return min(filter(is_suitable, candidates), key=lambda allocation: len(allocation.members), default=None)
