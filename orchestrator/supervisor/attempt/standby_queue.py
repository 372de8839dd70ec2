"""Takes over jobs that are pending in Slurm, when this allocation is free before their own one starts."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from orchestrator.host.local import LocalHost
from orchestrator.model.attempt import AttemptClaim, AttemptSpec
from orchestrator.model.codec import FormatError, decode_json, encode_json
from orchestrator.model.layout import AttemptDirectory
lazy from orchestrator.slurm.client import SlurmClient
lazy from orchestrator.slurm.records import SlurmJob

_QUERY_TIMEOUT_S = 10.0
# With these reasons, a job waits for something other than nodes.
_INELIGIBLE_REASONS = ("JobHeld", "BeginTime", "Dependency")


def _is_eligible(slurm_job: SlurmJob | None) -> bool:
    return (
        slurm_job is not None and slurm_job.state == "PENDING" and not slurm_job.reason.startswith(_INELIGIBLE_REASONS)
    )


class StandbyQueue:
    """The standby attempts that have the allocation digest of the owner job."""

    def __init__(self, owner_directory: AttemptDirectory, owner_spec: AttemptSpec, slurm_job_id: str) -> None:
        self._owner_directory = owner_directory
        self._owner_spec = owner_spec
        self._claim = AttemptClaim(slurm_job_id=slurm_job_id, job=owner_spec.job, attempt=owner_spec.attempt)

    def try_claim(self, directory: AttemptDirectory) -> bool:
        """Return False if another allocation has claimed the attempt. Raises OSError if no file can be created."""
        try:
            with directory.claim_file.open("xb") as file:
                file.write(encode_json(self._claim))
        except FileExistsError:
            # Slurm may requeue a job, and then runs its batch script again.
            return directory.claim_file.read_bytes() == encode_json(self._claim)
        return True

    async def list_waiting(self) -> Iterator[tuple[AttemptDirectory, AttemptSpec]]:
        """Return the unclaimed attempts by priority and age, without those that Slurm has cancelled or holds."""
        entries = self._list_entries()
        slurm_jobs = await SlurmClient(LocalHost(), timeout_s=_QUERY_TIMEOUT_S).list_jobs() if entries else None
        return self._read_entries(entries, slurm_jobs)

    def _read_entries(
        self, entries: Iterable[Path], slurm_jobs: Mapping[str, SlurmJob] | None
    ) -> Iterator[tuple[AttemptDirectory, AttemptSpec]]:
        """`slurm_jobs` is None if Slurm did not answer. The entries' own Slurm jobs cannot start then."""
        for entry in entries:
            with contextlib.suppress(OSError, FormatError):
                slurm_job_id, _, path = entry.read_text().rstrip("\n").partition(" ")
                directory = AttemptDirectory(Path(path))
                if slurm_jobs is not None and not _is_eligible(slurm_jobs.get(slurm_job_id)):
                    continue
                if not (directory.claim_file.exists() or directory.cancel_file.exists()):
                    yield directory, decode_json(directory.spec_file.read_bytes(), AttemptSpec)

    def _list_entries(self) -> list[Path]:
        digest = self._owner_spec.allocation_digest
        with contextlib.suppress(OSError):
            if digest and not self._owner_directory.quarantined_file.exists():
                return sorted(self._owner_directory.standby_directory.glob(f"{digest}-*"))
        return []
