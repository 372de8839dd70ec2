"""Estimates the cost of plans from earlier jobs. It reads only the index, so `plan` needs no daemon."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import median

from orchestrator.daemon import environment
from orchestrator.daemon.inputs.job_digests import can_share_deployment, compute_job_digests
from orchestrator.daemon.storage.job_index import JobFilter, JobIndex, LabelKind
from orchestrator.daemon.storage.job_record import AttemptRecord, JobDigests, JobRecord
from orchestrator.model.job import Estimate
from orchestrator.model.plan import Plan

_SAMPLE_JOB_COUNT = 5


def estimate_cost(plans: Iterable[Plan], *, env: Mapping[str, str], home: Path, reuse: bool = True) -> Estimate:
    index = None
    with contextlib.suppress(sqlite3.Error):
        opened = JobIndex.open_read_only(home)
        index = opened if opened.count_by_state() else None
    env = environment.build_submitter_env(env)
    deployments: set[str] = set()
    node_counts: list[int] = []
    bring_up_count = 0
    gpu_hours: list[float | None] = []
    for plan in plans:
        digests, is_shareable = compute_job_digests(plan, env), reuse and can_share_deployment(plan)
        is_attached = is_shareable and digests.deployment in deployments
        if not is_attached:
            node_counts.append(plan.nodes)
        needs_bring_up = not (is_attached and _can_reset_caches(plan))
        bring_up_count += needs_bring_up
        if is_shareable:
            deployments.add(digests.deployment)
        duration_s = _estimate_duration_s(index, plan, digests, needs_bring_up) if index else None
        gpu_hours.append(None if duration_s is None else duration_s * plan.nodes * plan.gpus_per_node / 3600)
    known_hours = [hours for hours in gpu_hours if hours is not None]
    return Estimate(
        jobs=len(gpu_hours),
        allocations=len(node_counts),
        bring_ups=bring_up_count,
        largest_nodes=max(node_counts, default=0),
        total_nodes=sum(node_counts),
        gpu_hours=sum(known_hours) if known_hours else None,
        estimated_jobs=len(known_hours),
    )


def estimate_run_time_s(index: JobIndex, digests: JobDigests) -> float | None:
    """Return the median total duration of the points in recent jobs with the same deployment and benchmark."""
    durations = [sum(_list_point_durations(record)) for record in _find_succeeded_records(index, "work", digests.work)]
    return median(durations) if durations else None


def _can_reset_caches(plan: Plan) -> bool:
    return all(worker.flush_urls is not None for worker in plan.workers)


def _estimate_duration_s(index: JobIndex, plan: Plan, digests: JobDigests, needs_bring_up: bool) -> float | None:
    """Use earlier jobs with the same benchmark and deployment, else the same deployment, else the same model."""
    similar_records = list(_find_succeeded_records(index, "deployment", digests.deployment)) or [
        record
        for record in _find_succeeded_records(index, "model", digests.model)
        if record.rehearsal == plan.rehearsal
    ]
    run_s = estimate_run_time_s(index, digests)
    if run_s is None:
        durations = [
            duration
            for record in similar_records
            if record.benchmark == plan.benchmark.type
            for duration in _list_point_durations(record)
        ]
        if not durations:
            return None
        run_s = median(durations) * len(plan.benchmark.points)
    overheads = [
        attempt.saved_s
        or sum(span.end - span.start for span in attempt.spans if span.end and span.kind in ("bring-up", "teardown"))
        for attempt in filter(None, map(_find_last_gpu_attempt, similar_records))
    ]
    return run_s + (median(overheads) if needs_bring_up and overheads else 0.0)


def _find_succeeded_records(index: JobIndex, label: LabelKind, value: str) -> Iterator[JobRecord]:
    for job in index.find_job_ids(JobFilter(states=["succeeded"], labels=[(label, value)]), limit=_SAMPLE_JOB_COUNT):
        if entry := index.get_entry(job):
            yield entry.record


def _find_last_gpu_attempt(record: JobRecord) -> AttemptRecord | None:
    return next((attempt for attempt in reversed(record.attempts) if not attempt.is_scoring), None)


def _list_point_durations(record: JobRecord) -> list[float]:
    """`score_command` is left out, since it holds no GPU."""
    scoring_attempts = {attempt.number for attempt in record.attempts if attempt.is_scoring}
    points = (point for point in record.points if point.attempt not in scoring_attempts)
    # All results of one planned point have the same start and end times.
    return list({point.planned_name: point.ended_at - point.started_at for point in points}.values())
