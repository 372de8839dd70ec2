"""Compares a job's inputs before and after each attempt, so that its points share one set of inputs."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from orchestrator.daemon.inputs.collection import collect_inputs, read_inputs, write_inputs
from orchestrator.daemon.inputs.records import (
    InputDigest,
    JobInputs,
    describe_changes,
    describe_difference,
    describe_problems,
)
from orchestrator.daemon.inputs.scan import list_datasets
from orchestrator.daemon.inputs.trees import SOURCE_SUFFIXES
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import AttemptRecord, JobSpec
from orchestrator.host.base import Host
from orchestrator.model.codec import FormatError
from orchestrator.model.job import JobPoint
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.records import replace

_TAIL_BYTES = 64


async def warn_of_mismatch(job: TrackedJob, owner: TrackedJob) -> None:
    """Add a warning to `job` that names the inputs in which its deployment differs from that of `owner`."""
    owner_inputs, inputs = await read_inputs(owner), await read_inputs(job)
    changes = (
        owner_inputs and inputs and describe_changes(owner_inputs.deployment, inputs.deployment, compare_times=True)
    )
    reason = changes or "its inputs cannot be shown to be equal"
    await _add_warning(job, "reuse", f"the deployment of job {owner.id} is not reused: {reason}")


async def find_lost_points(points: Sequence[JobPoint], host: Host) -> list[JobPoint]:
    """Return the points whose result file has been deleted or truncated."""

    async def is_lost(point: JobPoint) -> bool:
        if point.path is None:
            return False
        path = Path(point.path)
        entry = await host.stat_path(path)
        if entry is None or entry.is_dir or path.suffix != ".json":
            return entry is None
        tail = await host.read_file(path, offset=max(0, entry.size - _TAIL_BYTES))
        return not tail.rstrip().endswith((b"}", b"]"))

    results = await asyncio.gather(*map(is_lost, points))
    return [point for point, lost in zip(points, results, strict=True) if lost]


def describe_lost_points(points: Sequence[JobPoint]) -> str:
    return f"the result file of {', '.join(point.point for point in points)} is missing or truncated"


async def record_inputs(job: TrackedJob, spec: JobSpec, env: dict[str, str], prepared: PreparedArtifacts) -> None:
    """Before an attempt, set the fingerprint and discard the points that were measured with other inputs."""
    inputs = await collect_inputs(spec, env, prepared, job.host)
    if job.record.points:
        earlier = await read_inputs(job)
        if difference := describe_difference(earlier, inputs):
            job.discard_points(job.record.points)
            await _add_warning(job, "points_dropped", f"every point is measured again: {difference}")
        elif earlier:
            inputs = replace(inputs, outputs=earlier.outputs)
    if lost_points := await find_lost_points(job.record.kept_points, job.host):
        job.discard_points(lost_points)
        await _add_warning(job, "points_dropped", f"measured again: {describe_lost_points(lost_points)}")
    if job.record.can_share and inputs.fingerprint is None:
        await _add_warning(job, "reuse", f"the job shares no deployment: {describe_problems(inputs.deployment)}")
    job.record_fingerprint(inputs.fingerprint)
    # The record is saved first, or a crash would attribute the discarded points to the new inputs.
    await job.save()
    await write_inputs(job, replace(inputs, verified_attempt=job.record.next_attempt - 1))


async def verify_inputs(job: TrackedJob) -> bool:
    """After an attempt, record any edit since `record_inputs`. Return False if the points may mix two versions."""
    try:
        before = await read_inputs(job)
        if before is None or describe_problems(before.entries):
            return True
        return await _compare_paths(job, job.last_attempt, before)
    except OSError, FormatError:
        # The job must still end. `verified_attempt` stays behind, so its points are not reused.
        return True


async def _compare_paths(job: TrackedJob, attempt: AttemptRecord, before: JobInputs) -> bool:
    spec = await job.files.read_spec()
    # Images and hub models are pinned for the attempt, so only paths can have changed.
    after = await collect_inputs(spec, await job.files.read_environment(), PreparedArtifacts(), job.host)
    started_at_ns = (attempt.started_at or attempt.submitted_at) * 1e9
    created = (
        path
        for path, entry in _get_paths(after).items()
        if path not in before.entries and entry.changed_at_ns > started_at_ns
        if not path.endswith(SOURCE_SUFFIXES)
    )
    written = (
        path
        for path, entry in (before.entries | after.entries).items()
        if entry.may_be_output and before.entries.get(path) != after.entries.get(path)
    )
    outputs = tuple(sorted({*before.outputs, *created, *written}))
    old, new = (
        {path: entry for path, entry in _get_paths(inputs).items() if path not in outputs} for inputs in (before, after)
    )
    changes = describe_changes(old, new, compare_times=True)
    problem = changes and f"{changes} while the job was pending or running"
    if problem:
        await _add_warning(job, "inputs_changed", f"`--resume` will measure this job again: {problem}")
    await write_inputs(job, replace(before, outputs=outputs, problem=problem, verified_attempt=attempt.number))
    edited = {path for path in old.keys() & new.keys() if new[path].digest not in ("", old[path].digest)}
    has_earlier_points = any(point.attempt != attempt.number for point in job.record.points)
    is_dataset_edited = any(
        new[path].changed_at_ns > started_at_ns for path in edited & list_datasets(spec.plan, spec.cwd)
    )
    return not ((edited and has_earlier_points) or (is_dataset_edited and len(job.record.points) > 1))


async def _add_warning(job: TrackedJob, kind: str, message: str) -> None:
    message = (await job.files.get_redactor())(message)
    if message not in job.record.warnings:
        job.add_warnings([message])
        job.add_event(kind, message)


def _get_paths(inputs: JobInputs) -> dict[str, InputDigest]:
    return {key: entry for key, entry in inputs.entries.items() if key.startswith("/")}
