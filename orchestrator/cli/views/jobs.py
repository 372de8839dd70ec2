"""Formats jobs and sweeps, as lists and in detail."""

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from orchestrator.cli.output import print_warnings
from orchestrator.cli.views.bring_up import format_bring_up
from orchestrator.cli.views.cause import format_cause
from orchestrator.cli.views.results import REHEARSAL_NOTICE, format_results
from orchestrator.cli.views.text import (
    colorize_state,
    format_count,
    format_duration,
    format_fields,
    format_styled_table,
    format_timestamp,
    sanitize_text,
)
from orchestrator.model.attempt import StepStatus
from orchestrator.model.job import INACTIVE_STATES, Account, AttemptView, DamagedFile, JobView, SweepView

_ACCOUNT_LABELS = {
    "queued_s": "queued",
    "preparing_s": "preparing",
    "bring_up_s": "bring-up",
    "warm_up_s": "warm-up",
    "measuring_s": "measuring",
    "serving_s": "serving",
    "teardown_s": "teardown",
    "other_s": "idle",
}
_MAX_LISTED_NAMES = 6
_PROGRESS_BAR_WIDTH = 20


def format_job_title(job: JobView) -> str:
    return sanitize_text(job.name) + " (rehearsal)" * job.rehearsal


def format_job_heading(job: JobView) -> str:
    return f"{job.job}  {format_job_title(job)}  {colorize_state(job.state)}"


def format_activity(job: JobView) -> str:
    """Return one line with the job's current stage, its wait reason or its failure cause."""
    if job.state == "failed" and job.cause:
        return job.cause.cause
    if job.current and job.state == "running":
        done = f" {job.current.done}/{job.current.total}" if job.current.total else ""
        return f"{job.current.point}: {job.current.stage}{done}"
    if job.waiting_for and job.state == "starting":
        return f"waiting for {_format_names(job.waiting_for)}"
    if job.expected_start_at and job.state == "pending":
        return f"{job.reason}; Slurm expects a start at {format_timestamp(job.expected_start_at)}"
    return job.reason or (f"serving at {job.endpoint}" if is_serving(job) else "")


def is_serving(job: JobView) -> bool:
    return job.state == "running" and job.endpoint is not None


def format_jobs(jobs: Sequence[JobView]) -> str:
    now = time.time()
    rows = [
        (
            job.job,
            format_job_title(job),
            job.state,
            job.slurm_job_id,
            job.nodes,
            f"{job.done_point_count}/{job.planned_points}" if job.planned_points else job.done_point_count or None,
            format_duration(now - job.created_at),
            _format_time_left(job),
            format_activity(job)[:100],
        )
        for job in jobs
    ]
    return format_styled_table(("JOB", "NAME", "STATE", "SLURM", "NODES", "POINTS", "AGE", "LEFT", "DETAIL"), rows)


def warn_about_damaged_files(files: Sequence[DamagedFile]) -> None:
    print_warnings(sanitize_text(_format_damage(file)) for file in files)


def _format_damage(file: DamagedFile) -> str:
    return f"{file.path} {file.problem}. {file.hint}".rstrip()


def format_job(job: JobView) -> str:
    time_left = _format_time_left(job)
    labelled_values = [
        ("now", format_activity(job) if job.state != "failed" else None),
        ("note", job.reason if job.state == "failed" else None),
        ("rehearsal", REHEARSAL_NOTICE if job.rehearsal else None),
        ("recipe", f"{job.recipe}:{job.variant}"),
        ("cluster", f"{job.cluster}: {format_count(job.nodes, 'node')}, {format_count(job.gpus, 'GPU')}"),
        ("sweep", job.sweep),
        ("tags", ", ".join(job.tags)),
        ("priority", str(job.priority or "")),
        ("submitted", format_timestamp(job.created_at)),
        ("directory", job.directory),
        *(("warning", warning) for warning in job.warnings),
        *(("damaged", _format_damage(file)) for file in job.damaged_files),
        *((f"attempt {attempt.number}", _format_attempt(job, attempt)) for attempt in job.attempts),
        ("time left", time_left and f"{time_left} until Slurm's limit"),
        *_list_account_fields(job.account),
        ("waived", ", ".join(sorted({finding.rule for finding in job.findings if finding.waived}))),
    ]
    parts = [
        f"{format_job_heading(job)}\n{format_fields(labelled_values)}",
        format_endpoint(job) if is_serving(job) else "",
        format_steps(job.steps) if job.steps else "",
        format_bring_up(job.bring_up) if job.bring_up else "",
        format_results([job]),
        format_cause(job.cause) if job.cause and job.state != "succeeded" else "",
    ]
    return "\n\n".join(filter(None, parts))


def format_steps(steps: Sequence[StepStatus]) -> str:
    rows = [
        (
            step.name,
            step.state + f", restarted {format_count(step.restarts, 'time')}" * bool(step.restarts),
            f"exit status {step.status}" if step.state == "failed" and step.status else _get_active_phase(step),
            ",".join(step.nodes),
            ",".join(map(str, step.gpus)) or None,
            format_duration(step.ready_at - step.started_at) if step.ready_at and step.started_at else None,
        )
        for step in steps
    ]
    return format_styled_table(("STEP", "STATE", "PHASE", "NODES", "GPUS", "READY IN"), rows)


def format_progress(job: JobView) -> str:
    """Return the job's progress, with one line per phase regardless of the number of workers."""
    heading = [format_job_heading(job)]
    if job.planned_points:
        heading.append(f"{job.done_point_count}/{job.planned_points} points")
    if time_left := _format_time_left(job):
        heading.append(f"{time_left} left")
    lines = [format_activity(job)]
    if job.state == "running" and job.current and job.current.total:
        filled = min(_PROGRESS_BAR_WIDTH * job.current.done // job.current.total, _PROGRESS_BAR_WIDTH)
        lines[0] = f"[{'#' * filled:.<{_PROGRESS_BAR_WIDTH}}] {lines[0]}"
    names: dict[str, list[str]] = {}
    for step in job.steps:
        names.setdefault(_get_active_phase(step) or step.state, []).append(step.name)
    lines += [f"{phase}: {_format_names(steps)}" for phase, steps in names.items()]
    return "\n  ".join(["  ".join(heading), *map(sanitize_text, filter(None, lines))])


def format_endpoint(job: JobView) -> str:
    address = urlsplit(job.endpoint or "")
    login = f"ssh://{job.ssh}" if job.ssh else os.uname().nodename
    return format_fields(
        [
            ("endpoint", job.endpoint),
            ("try it", f"curl {job.endpoint}/v1/models"),
            ("from here", f"slurmserve tunnel {job.job}"),
            ("elsewhere", f"ssh -N -L {address.port}:{address.netloc} {login}"),
            ("stop it", f"slurmserve cancel {job.job}"),
        ]
    )


def format_sweep(sweep: SweepView, jobs: Sequence[JobView]) -> str:
    steps = Counter(sweep.account.bring_up_steps).most_common(_MAX_LISTED_NAMES)
    labelled_values = [
        ("jobs", format_counts(sweep.counts)),
        ("submitted", format_timestamp(sweep.created_at)),
        *_list_account_fields(sweep.account),
        ("bring-ups", str(sweep.account.bring_ups)),
        ("slowest", ", ".join(f"{step} {format_duration(seconds)}" for step, seconds in steps)),
    ]
    heading = f"{sweep.sweep}  {sanitize_text(sweep.name)}  {colorize_state(sweep.state)}"
    return f"{heading}\n{format_fields(labelled_values)}\n\n{format_jobs(jobs)}"


def format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)


def format_state_counts(jobs: Sequence[JobView]) -> str:
    return format_counts(Counter(job.state for job in jobs))


def format_measuring_share(account: Account) -> str | None:
    return None if account.measuring_share is None else f"{account.measuring_share:.0%}"


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)


def _get_active_phase(step: StepStatus) -> str | None:
    return step.phase if step.phase and step.state in ("starting", "ready") else None


def _format_time_left(job: JobView) -> str | None:
    if job.time_limit_at is None or job.state in INACTIVE_STATES:
        return None
    return format_duration(job.time_limit_at - time.time())


def _format_attempt(job: JobView, attempt: AttemptView) -> str:
    parts = [f"Slurm job {attempt.slurm_job_id}" if attempt.slurm_job_id else "not in Slurm"]
    if attempt.nodes:
        parts.append(f"on {','.join(attempt.nodes)}")
    if attempt.host_job:
        parts.append(f"(shared with {attempt.host_job}{', no bring-up' * attempt.reused})")
    if attempt.outcome:
        earlier_cause = attempt.cause and attempt is not job.attempts[-1] and attempt.cause.cause
        parts.append(f"{attempt.outcome}: {earlier_cause}" if earlier_cause else attempt.outcome)
    return " ".join(parts)


def _list_account_fields(account: Account) -> list[tuple[str, str | None]]:
    durations = {name: getattr(account, key) for key, name in _ACCOUNT_LABELS.items()}
    gpu_time = None
    if account.gpu_s:
        gpu_time = f"{_format_gpu_time(account.gpu_s)} held, {format_measuring_share(account)} of it measuring"
        if account.saved_gpu_s:
            gpu_time += f"; reuse saved {_format_gpu_time(account.saved_gpu_s)}"
    phases = (f"{name} {format_duration(seconds)}" for name, seconds in durations.items() if seconds >= 0.05)
    return [("time", ", ".join(phases)), ("GPU time", gpu_time)]


def _format_gpu_time(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} GPU-hours" if seconds >= 3600 else f"{seconds / 60:.1f} GPU-minutes"
