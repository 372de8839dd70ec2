"""Lets a job that is pending in Slurm run in another job's allocation, if that one is free first.

The job keeps its own Slurm job, so it is never delayed. The two supervisors race for the attempt's claim file.
"""

import contextlib
from pathlib import Path

from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.model.attempt import AttemptClaim
from orchestrator.model.codec import FormatError, decode_json


def format_queue_position(job: TrackedJob) -> str:
    """Return a file name that sorts by priority and then by age, as supervisors take jobs in name order."""
    return f"{2**40 - job.record.priority:014d}-{int(job.record.created_at * 1e9)}-{job.id}"


async def publish_standby(job: TrackedJob) -> None:
    """A retry that has to avoid some nodes, or that has reached a shared time limit, only uses its own allocation."""
    record = job.record
    if record.digests.allocation and not (record.needs_own_allocation or record.excluded_nodes or record.cause):
        # Without the entry, the job merely waits for its own allocation.
        with contextlib.suppress(OSError):
            await job.host.make_dir(job.last_attempt_directory.standby_directory, mode=0o700)
            entry = f"{job.last_attempt.slurm_job_id} {job.last_attempt_directory.path}\n"
            await job.host.write_file(_get_entry_path(job), entry.encode())


async def withdraw_standby(job: TrackedJob) -> None:
    if job.record.digests.allocation:
        with contextlib.suppress(OSError):
            await job.host.remove_path(_get_entry_path(job))


async def read_claim(job: TrackedJob) -> AttemptClaim | None:
    """Return None while no supervisor has finished writing a claim."""
    directory = job.last_attempt_directory
    try:
        # NFS caches a file's absence until its directory is listed. An allocation that seems unused is cancelled.
        await job.host.list_dir(directory.path)
        return decode_json(await job.host.read_file(directory.claim_file), AttemptClaim)
    except FileNotFoundError, FormatError:
        return None


def _get_entry_path(job: TrackedJob) -> Path:
    name = f"{job.record.digests.allocation}-{format_queue_position(job)}"
    return job.last_attempt_directory.standby_directory / name
