"""Rebuilds the record of a job whose `job.json` is damaged and which the index does not have.

Afterwards the job is listed with its points, and its allocation is monitored and can be cancelled. Settings that
only `job.json` held are not guessed: the job is never retried, shared or started without `slurmserve retry`.
"""

import contextlib
import re
from dataclasses import asdict
from pathlib import Path

from orchestrator.daemon import environment
from orchestrator.daemon.storage.damage_registry import READ_ERRORS
from orchestrator.daemon.storage.job_index import JobFilter, JobIndex
from orchestrator.daemon.storage.job_record import (
    SPEC_FILE,
    AttemptRecord,
    JobDigests,
    JobRecord,
    JobSpec,
    StoredEnvironment,
)
from orchestrator.daemon.storage.record_file import migrate_points
from orchestrator.host.base import Host
from orchestrator.model.attempt import AttemptClaim, AttemptSpec
from orchestrator.model.codec import decode_json, decode_json_lines
from orchestrator.model.events import Event
from orchestrator.model.job import FINAL_STATES, JobPoint, State
from orchestrator.model.layout import AttemptDirectory, JobDirectory
from orchestrator.model.records import replace
from orchestrator.model.results import merge_results
from orchestrator.model.stored_paths import decode_attempt_status

_SUBMITTED = re.compile(r"submitted as Slurm job (\d+)")
_NOT_RUNNING: frozenset[State] = FINAL_STATES | {"queued", "held", "preparing"}
_HELD_REASON = "its record was damaged and has been rebuilt. `slurmserve retry` releases it."


async def rebuild_record(host: Host, directory: JobDirectory, index: JobIndex) -> JobRecord:
    events: list[Event] = []
    with contextlib.suppress(*READ_ERRORS):
        events = decode_json_lines(await host.read_file(directory.events_file), Event)
    numbers: list[int] = []
    with contextlib.suppress(*READ_ERRORS):
        entries = await host.list_dir(directory.path / "attempts")
        numbers = sorted(int(entry.name) for entry in entries if entry.name.isdecimal())
    order = await _read_optional(host, directory.get_attempt(numbers[-1]).spec_file, AttemptSpec) if numbers else None
    record = await _describe_job(host, directory, order, events)
    if order:
        inherited = (JobPoint(**asdict(point)) for point in order.finished_points)
        record = replace(record, points=await migrate_points(inherited, order.format, host, record.path))
    for number in numbers:
        record = await _add_attempt(record, host, directory.get_attempt(number), index)
    return _restore_state(replace(record, next_attempt=max(numbers, default=0) + 1), events)


async def _read_optional[T](host: Host, path: Path, kind: type[T]) -> T | None:
    with contextlib.suppress(*READ_ERRORS):
        return decode_json(await host.read_file(path), kind)
    return None


async def _describe_job(
    host: Host, directory: JobDirectory, order: AttemptSpec | None, events: list[Event]
) -> JobRecord:
    job = directory.path.name
    spec = await _read_optional(host, directory.path / SPEC_FILE, JobSpec)
    variables = await _read_optional(host, directory.environment_file, StoredEnvironment)
    source = spec or order
    plan, provenance = source and source.plan, order.provenance if order else {}
    cluster_env = spec.cluster.get("env", {}) if spec else order.site.env if order else {}
    entry = await host.stat_path(directory.path)
    created_at = events[0].time if events else entry.modified_at if entry else 0.0
    return JobRecord(
        job=job,
        directory=str(directory.path),
        name=plan.name if plan else job,
        recipe=plan.recipe if plan else "",
        variant=plan.variant if plan else "",
        cluster=(spec.cluster if spec else provenance).get("cluster", ""),
        benchmark=plan.benchmark.type if plan else "",
        nodes=plan.nodes if plan else 0,
        gpus=plan.nodes * plan.gpus_per_node if plan else 0,
        # No other job has these digests, so none resumes from this one.
        digests=JobDigests(deployment=job, work=job, image=job, model=job),
        created_at=created_at,
        state_since=created_at,
        sweeps=frozendict({sweep: sweep} if (sweep := provenance.get("sweep")) else {}),
        tags=tuple(provenance.get("tags", ())),
        rehearsal=bool(plan and plan.rehearsal),
        planned_points=len(plan.benchmark.points) + bool(plan.benchmark.score_point) if plan else 0,
        is_managed=not (source and source.outputs),
        slurm_env=frozendict(environment.build_slurm_env(variables.variables if variables else {}, cluster_env, host)),
    )


async def _add_attempt(record: JobRecord, host: Host, directory: AttemptDirectory, index: JobIndex) -> JobRecord:
    number = int(directory.path.name)
    try:
        report = decode_attempt_status(await host.read_file(directory.status_file), directory)
    except READ_ERRORS:
        attempt = AttemptRecord(number=number, submitted_at=record.created_at, allocation=str(directory.path))
        return replace(record, attempts=(*record.attempts, attempt))
    attempt = AttemptRecord(
        number=number,
        submitted_at=report.started_at,
        allocation=str(directory.path),
        slurm_job_id=report.slurm_job_id,
        nodes=report.nodes,
        started_at=report.started_at,
        ended_at=report.updated_at,
        outcome=report.outcome.state if report.outcome else None,
        cause=report.outcome.cause if report.outcome else None,
        spans=report.spans,
        reused=report.reused,
    )
    points = tuple(
        JobPoint(**asdict(point), attempt=number, path=point.file and str(directory.logs_directory / point.file))
        for point in report.points
    )
    points = await migrate_points(points, report.format, host, record.path)
    if await host.stat_path(directory.path / "batch.sh") is None or await _has_moved(host, directory, record.job):
        attempt = _add_owner_job(attempt, record.path.parent, index)
    return replace(record, attempts=(*record.attempts, attempt), points=merge_results(record.points, points))


async def _has_moved(host: Host, directory: AttemptDirectory, job_id: str) -> bool:
    """Whether the allocation of another job claimed the attempt while its own was pending."""
    try:
        return decode_json(await host.read_file(directory.claim_file), AttemptClaim).job != job_id
    except READ_ERRORS:
        return False


def _add_owner_job(attached: AttemptRecord, store_path: Path, index: JobIndex) -> AttemptRecord:
    for job_id in index.find_job_ids(JobFilter(labels=[("slurm", attached.slurm_job_id or "")])):
        entry = index.get_entry(job_id)
        for attempt in entry.record.attempts if entry and entry.record.path.parent == store_path else ():
            if attempt.slurm_job_id == attached.slurm_job_id:
                return replace(attached, owner_job=job_id, allocation=attempt.allocation)
    return attached


def _restore_state(record: JobRecord, events: list[Event]) -> JobRecord:
    state: State | None = None
    state_since, slurm_job_id = record.state_since, None
    for event in events:
        if event.kind == "state":
            state, state_since = event.data["state"], event.time
        if state == "submitting" and event.kind in ("state", "sbatch"):
            match = _SUBMITTED.fullmatch(event.message)
            slurm_job_id = match[1] if match else None
    attempts = tuple(
        replace(
            attempt,
            outcome=attempt.outcome or ("cancelled" if state == "cancelled" else "failed"),
            ended_at=attempt.ended_at or state_since,
        )
        for attempt in record.attempts
    )
    record = replace(record, attempts=attempts, state_since=state_since)
    if attempts and state not in _NOT_RUNNING:
        # The runner determines the attempt's real state. Without an id, it searches Slurm for the tag.
        slurm_job_id = attempts[-1].slurm_job_id or slurm_job_id
        reopened = replace(attempts[-1], outcome=None, ended_at=None, slurm_job_id=slurm_job_id)
        return replace(record, attempts=(*attempts[:-1], reopened), state="pending" if slurm_job_id else "submitting")
    if state and state in FINAL_STATES:
        cause = attempts[-1].cause if attempts and state == "failed" else None
        return replace(record, state=state, ended_at=state_since, cause=cause)
    return replace(record, state="held", reason=_HELD_REASON)
