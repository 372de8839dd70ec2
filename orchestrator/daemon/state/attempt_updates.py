"""Pure functions that derive an attempt's record from its report and from Slurm."""

import time

from orchestrator.daemon.storage.job_record import AttemptRecord
from orchestrator.model.attempt import AttemptStatus
from orchestrator.model.records import replace
from orchestrator.slurm.records import SlurmJob


def merge_report(attempt: AttemptRecord, report: AttemptStatus) -> AttemptRecord:
    startups = [
        (step.name, step.started_at, step.ready_at) for step in report.steps if step.started_at and step.ready_at
    ]
    # Steps that were ready before the attempt started belong to a reused deployment.
    inherited = [(start, end) for _, start, end in startups if end <= report.started_at]
    saved_s = attempt.saved_s
    if report.reused and inherited:
        saved_s = max(end for _, end in inherited) - min(start for start, _ in inherited)
    has_served = any(span.kind == "serving" for span in report.spans)
    return replace(
        attempt,
        nodes=report.nodes,
        started_at=report.started_at,
        spans=report.spans,
        reused=report.reused,
        was_ready=attempt.was_ready or report.phase == "running" or bool(report.points) or has_served,
        step_ready_s=frozendict({name: end - start for name, start, end in startups if start >= report.started_at}),
        saved_s=saved_s,
    )


def merge_final_state(
    attempt: AttemptRecord, report: AttemptStatus | None, slurm_job: SlurmJob | None, *, is_allocation_needed: bool
) -> AttemptRecord:
    """Set the end time and close the spans. `is_allocation_needed` is whether any job still uses the allocation."""
    if slurm_job and not report and not attempt.owner_job and (slurm_job.has_ended or not is_allocation_needed):
        attempt = replace(attempt, nodes=slurm_job.nodes, started_at=slurm_job.started_at)
    if report and (report.outcome or slurm_job is None):
        ended_at = report.updated_at
    else:
        ended_at = max((slurm_job and slurm_job.ended_at) or time.time(), report.updated_at if report else 0.0)
    return replace(
        attempt,
        ended_at=ended_at,
        # If the allocation outlives the attempt, its last observed state would become stale.
        slurm_state=attempt.slurm_state if slurm_job and slurm_job.has_ended else None,
        spans=tuple(replace(span, end=span.end or ended_at) for span in attempt.spans),
    )
