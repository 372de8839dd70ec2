"""Adds detail to a cause that the daemon determined itself, from Slurm's node states and from the logs."""

import asyncio
import contextlib
import re

from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import AttemptRecord
from orchestrator.diagnosis.explain import find_root_cause
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.masking import mask_record
from orchestrator.model.records import replace
from orchestrator.slurm.client import SlurmClient

_TAIL_BYTES = 1 << 16
_DOWN_STATE = re.compile(r"(?<!_)DOWN|NOT_RESPONDING|\*")


async def complete_cause(cause: Cause, job: TrackedJob, slurm: SlurmClient) -> Cause:
    """Return `cause`, which ended the last attempt of `job`, with details added and secrets masked."""
    with contextlib.suppress(OSError, SlurmserveError):
        if cause.code == CauseCode.NODE_FAILURE and not cause.suspect_nodes:
            cause = await _add_down_nodes(cause, job.last_attempt, slurm)
        elif cause.code == CauseCode.OUT_OF_MEMORY and job.host.is_local:
            directory = job.last_attempt_directory.path
            rule_dirs = (await job.files.read_spec()).cluster["rule_dirs"]
            cause = await asyncio.to_thread(find_root_cause, directory, trigger=cause, rule_dirs=rule_dirs)
        elif cause.role == "supervisor" and cause.file is None:
            cause = await _add_last_log_line(cause, job)
    return replace(mask_record(cause, await job.files.get_partial_redactor()), file=cause.file)


async def _add_down_nodes(cause: Cause, attempt: AttemptRecord, slurm: SlurmClient) -> Cause:
    # A drained node may be healthy: whole racks are drained before maintenance.
    down_nodes = tuple(
        n.name for n in await slurm.list_nodes() if n.name in attempt.nodes and _DOWN_STATE.search(n.state)
    )
    if not down_nodes and len(attempt.nodes) == 1 and attempt.slurm_state == "NODE_FAIL":
        # The only node is already back in service.
        down_nodes = attempt.nodes
    if not down_nodes:
        return cause
    message = f"Slurm ended the job because node {', '.join(down_nodes)} failed"
    return replace(cause, cause=message, node=down_nodes[0], suspect_nodes=down_nodes)


async def _add_last_log_line(cause: Cause, job: TrackedJob) -> Cause:
    path = job.last_attempt_directory.supervisor_log
    entry = await job.host.stat_path(path)
    if entry is None or not entry.size:
        return cause
    offset = max(0, entry.size - _TAIL_BYTES)
    lines = (await job.host.read_file(path, offset=offset)).decode(errors="replace").rstrip().split("\n")
    return replace(cause, file=str(path), line=None if offset else len(lines), text=lines[-1][:500])
