"""Loads a submission's baseline, and selects its canary among the new jobs."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from orchestrator.daemon.lifecycle.canary_gate import write_baseline
from orchestrator.daemon.queries.provenance_reader import ProvenanceReader
from orchestrator.daemon.queries.views import build_job_view
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.diagnosis.quoting import mask_log_text
from orchestrator.model.canary import CanaryStatus
from orchestrator.model.errors import NotFoundError, UsageError
from orchestrator.model.job import Submission
from orchestrator.model.masking import mask_to_builtins
from orchestrator.model.policy import JobPolicy
from orchestrator.model.results import PointResult
from orchestrator.report.runs import BenchmarkRun, flatten_provenance
lazy from orchestrator.report.canary import PlannedRun, list_candidates, select_canary
lazy from orchestrator.report.sources.jobs import load_job
lazy from orchestrator.report.sources.loader import load_path
lazy from orchestrator.report.sources.normalization import mask_run, normalize_run


async def load_baseline(submission: Submission, registry: JobRegistry, cwd: Path) -> list[BenchmarkRun]:
    """Return no runs for a submission without a baseline. Raises a SlurmserveError for an unusable one."""
    ref, limit = submission.baseline, submission.max_regression
    if ref is None and limit is None:
        return []
    if not ref or limit is None or not 0 <= limit < 100:
        raise UsageError("a canary needs both a baseline, and a max_regression from 0 to below 100 percent")
    if submission.outputs is not None or submission.serve_only:
        raise UsageError("a canary cannot be combined with `outputs` or `serve_only`")
    if (cwd / ref).exists():
        runs = await asyncio.to_thread(lambda: list(load_path(cwd / ref, JobPolicy())))
    elif "/" in ref:
        raise NotFoundError("no such directory", where=ref, hint="Pass a result directory, a job or a sweep.")
    else:
        jobs = registry.select_jobs([ref])
        facts = await ProvenanceReader().read_facts(jobs)
        views = [build_job_view(job) for job in jobs]
        runs = await asyncio.to_thread(lambda: [load_job(view, facts[view.job]) for view in views])
    if not any(point.verdict == "valid" for run in runs for point in run.points):
        raise UsageError("has no valid result, so it cannot be a baseline", where=ref)
    return [mask_run(normalize_run(run), mask_log_text) for run in runs]


async def plan_canary(
    submission: Submission, jobs: Sequence[TrackedJob], baseline: Sequence[BenchmarkRun]
) -> CanaryStatus:
    """Select the canary of `jobs`, and store its baseline. It has failed at once if no point can be compared.

    A point that `--resume` has kept may be selected, and is then judged without running again.
    """
    assert submission.baseline and submission.max_regression is not None
    planned_runs = [await _describe_planned_run(job) for job in jobs]
    candidates = await asyncio.to_thread(list_candidates, planned_runs, baseline)
    selected = select_canary(candidates)
    points: dict[str, tuple[str, ...]] = {}
    for job in jobs:
        if own := [candidate for candidate in selected if candidate.planned.run.id == job.id]:
            points[job.id] = tuple(candidate.point for candidate in own)
            if score_point := (await job.files.read_spec()).plan.benchmark.score_point:
                points[job.id] += (score_point.name,)
            await write_baseline(job, own[0].baseline)
    done = {(job.id, point.planned_name) for job in jobs for point in job.record.kept_points}
    others = {(planned.run.id, point.point) for planned in planned_runs for point in planned.run.points} - done
    others -= {(candidate.planned.run.id, candidate.point) for candidate in selected}
    return CanaryStatus(
        baseline=submission.baseline,
        max_regression=submission.max_regression,
        points=points,
        other_point_count=len(others),
        other_gpu_s=sum(each.gpu_s for each in candidates if (each.planned.run.id, each.point) in others),
        verdict="running" if points else "failed",
        findings=() if points else ("the baseline has no valid result with the name and the load of any point",),
    )


async def _describe_planned_run(job: TrackedJob) -> PlannedRun:
    record, spec = job.record, await job.files.read_spec()
    points = tuple(
        PointResult(
            point=point.name,
            verdict="unverified",
            isl=point.isl,
            osl=point.osl,
            # A search is planned with its lowest concurrency, which it may never try.
            concurrency=None if spec.plan.policy.search else point.concurrency,
        )
        for point in spec.plan.benchmark.points
        if point.required
    )
    facts = flatten_provenance(mask_to_builtins({"recipe": spec.resolved}, await job.files.get_redactor()))
    is_disaggregated = any(worker.role == "prefill" for worker in spec.plan.workers)
    return PlannedRun(
        run=BenchmarkRun(id=job.id, name=record.name, points=points, facts=facts),
        family=(record.digests.image, record.digests.model, is_disaggregated),
        gpu_count=record.gpus,
    )
