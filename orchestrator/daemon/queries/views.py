"""Builds the API's views of jobs and sweeps."""

import time
from collections import Counter
from typing import Literal

from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage import time_accounting
from orchestrator.daemon.storage.job_index import JobFilter
from orchestrator.daemon.storage.job_record import AttemptRecord
from orchestrator.model.attempt import AttemptStatus
from orchestrator.model.bring_up_summary import build_bring_up_view
from orchestrator.model.errors import UsageError
from orchestrator.model.job import INACTIVE_STATES, AttemptView, JobPage, JobView, SweepPage, SweepView
from orchestrator.model.results import count_expected_results

_STATES_BY_SEVERITY: tuple[Literal["held", "failed", "cancelled"], ...] = ("held", "failed", "cancelled")


def build_job_view(job: TrackedJob, last_report: AttemptStatus | None = None) -> JobView:
    """`last_report` supplies the steps of a job that is no longer running."""
    record, live_report = job.record, job.report
    report = live_report or last_report
    reason = record.reason
    if job.store.problem and record.state not in INACTIVE_STATES:
        reason = f"not monitored at present: {job.store.problem}"
    return JobView(
        job=record.job,
        state=record.state,
        reason=reason,
        name=record.name,
        recipe=record.recipe,
        variant=record.variant,
        cluster=record.cluster,
        ssh=job.store.address.ssh,
        directory=record.directory,
        sweep=record.sweep,
        tags=record.tags,
        priority=record.priority,
        nodes=record.nodes,
        gpus=record.gpus,
        benchmark=record.benchmark,
        rehearsal=record.rehearsal,
        created_at=record.created_at,
        ended_at=record.ended_at,
        revision=record.revision,
        slurm_job_id=record.attempts[-1].slurm_job_id if record.attempts else None,
        expected_start_at=job.expected_start_at,
        time_limit_at=live_report.time_limit_at if live_report else None,
        endpoint=live_report.endpoint if live_report else None,
        attempts=tuple(_build_attempt_view(job, attempt) for attempt in record.attempts),
        steps=report.steps if report else (),
        bring_up=build_bring_up_view(report, time.time() if live_report else report.updated_at) if report else None,
        waiting_for=live_report.waiting_for if live_report else (),
        current=live_report.current if live_report else None,
        planned_points=count_expected_results(record.planned_points, record.points),
        points=record.points,
        canary=record.canary,
        cause=record.cause,
        findings=record.findings,
        warnings=record.warnings,
        unchecked=record.unchecked,
        account=time_accounting.compute_account(record, time.time()),
        damaged_files=tuple(job.store.damage.list_files(job.id)),
    )


def build_sweep_view(registry: JobRegistry, sweep: str) -> SweepView:
    now, members = time.time(), registry.index.list_sweep_members(sweep)
    name, created_at = registry.index.get_sweep(sweep)
    counts = Counter(member.state for member in members)
    is_running = not counts.keys() <= INACTIVE_STATES
    unsuccessful_states = [state for state in _STATES_BY_SEVERITY if state in counts]
    # The index has an active job's account only as of its last indexed change.
    active_jobs = registry.active_jobs
    newest_job = registry.get_job(members[-1].job) if members else None
    return SweepView(
        sweep=sweep,
        name=name,
        state="running" if is_running else unsuccessful_states[0] if unsuccessful_states else "succeeded",
        created_at=created_at,
        ended_at=None if is_running else max(filter(None, (member.ended_at for member in members)), default=None),
        jobs=tuple(member.job for member in members),
        counts={str(state): count for state, count in counts.items()},
        account=time_accounting.sum_accounts(
            time_accounting.compute_account(active_jobs[member.job].record, now)
            if member.job in active_jobs
            else member.account
            for member in members
        ),
        refused=newest_job.record.sweep_refusals.get(sweep, ()) if newest_job else (),
    )


def build_job_page(registry: JobRegistry, job_filter: JobFilter, *, limit: int, cursor: str | None) -> JobPage:
    """`cursor` is the creation time of the last job on the previous page."""
    try:
        before = float(cursor or "inf")
    except ValueError:
        raise _create_cursor_error() from None
    jobs = registry.find_jobs(job_filter, before=before, limit=limit + 1)
    return JobPage(
        jobs=tuple(build_job_view(job) for job in jobs[:limit]),
        total=registry.index.count_jobs(job_filter),
        next_cursor=repr(jobs[limit - 1].record.created_at) if len(jobs) > limit else None,
        revision=registry.tracker.revision,
    )


def build_sweep_page(registry: JobRegistry, *, limit: int, cursor: str | None) -> SweepPage:
    """`cursor` is the id of the last sweep on the previous page."""
    sweep_ids = registry.index.list_sweeps()
    if cursor and cursor not in sweep_ids:
        raise _create_cursor_error()
    remaining = sweep_ids[sweep_ids.index(cursor) + 1 :] if cursor else sweep_ids
    return SweepPage(
        sweeps=tuple(build_sweep_view(registry, sweep_id) for sweep_id in remaining[:limit]),
        total=len(sweep_ids),
        next_cursor=remaining[limit - 1] if len(remaining) > limit else None,
    )


def _create_cursor_error() -> UsageError:
    return UsageError("`cursor` is not a `next_cursor` of this list", hint="Start again without a cursor.")


def _build_attempt_view(job: TrackedJob, attempt: AttemptRecord) -> AttemptView:
    directory = job.directory.get_attempt(attempt.number)
    return AttemptView(
        number=attempt.number,
        directory=str(directory.path),
        logs=str(directory.logs_directory),
        slurm_job_id=attempt.slurm_job_id,
        slurm_state=attempt.slurm_state,
        nodes=attempt.nodes,
        host_job=attempt.owner_job,
        reused=attempt.reused,
        submitted_at=attempt.submitted_at,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        outcome=attempt.outcome,
        cause=attempt.cause,
        spans=attempt.spans,
    )
