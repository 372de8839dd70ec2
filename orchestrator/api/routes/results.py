"""The results of several jobs: frontiers, comparisons, exports and provenance.

The computations run in threads, since a large sweep takes a fraction of a second.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from orchestrator.api.responses import create_json_response
from orchestrator.api.routes.dependencies import DaemonDependency, SelectionRefs
from orchestrator.daemon.service import Daemon
from orchestrator.model.frontier import FrontierView, JobFacts, MeasureView
from orchestrator.model.job import JobView
from orchestrator.report.charts import build_report
from orchestrator.report.compare import RunComparison, compare_runs
from orchestrator.report.formats import REPORT_FORMATS
from orchestrator.report.frontier_view import build_frontier_view, describe_measure
from orchestrator.report.goals import parse_goal
from orchestrator.report.measures import MEASURES, PER_GPU, PER_USER, get_measure
from orchestrator.report.runs import BenchmarkRun
from orchestrator.report.sources.jobs import load_job
from orchestrator.report.sources.normalization import normalize_run

router = APIRouter(prefix="/v1", tags=["results"])

_REPORT_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {report_format.media_type: {} for report_format in REPORT_FORMATS.values()}}
}

MeasureKey = Annotated[str, Query(max_length=64, description=f"One of {', '.join(f'`{key}`' for key in MEASURES)}.")]
Goals = Annotated[
    tuple[str, ...],
    Query(max_length=20, description="`MEASURE<=NUMBER` or `MEASURE>=NUMBER`. Repeat it for several goals."),
]
Price = Annotated[
    float | None, Query(gt=0, le=1e9, description="The price per GPU-hour. By default, the one that each job recorded.")
]
ComparedRef = Annotated[str, Query(max_length=64, description="A job or a sweep.")]
ShownMeasures = Annotated[
    tuple[str, ...],
    Query(max_length=64, description="A measure that `changes` must include. Repeat it for more. By default, all."),
]


@dataclass(frozen=True, kw_only=True)
class ComparisonView(RunComparison):
    """The object of `compare --json`, with the descriptions of its measures."""

    measures: list[MeasureView]
    """The measures that some matched point has."""


@router.get("/frontier", response_model=FrontierView)
async def get_frontier(
    daemon: DaemonDependency,
    ref: SelectionRefs,
    x: MeasureKey = PER_USER.key,
    y: MeasureKey = PER_GPU.key,
    goal: Goals = (),
    price: Price = None,
) -> Response:
    """Get the points of jobs and sweeps with their Pareto frontier, and the best point that meets a goal."""
    x_measure, y_measure, goals = get_measure(x), get_measure(y), [parse_goal(text) for text in goal]
    jobs = await daemon.select_jobs_with_facts(ref)

    def build_view(runs: Sequence[BenchmarkRun]) -> FrontierView:
        return build_frontier_view(build_report(runs, y_measure, x_measure), goals)

    def build_verified_view() -> FrontierView:
        """A live page polls this route, so all result files are opened only if a best job has a damaged one."""
        view = build_view(_build_runs(jobs, price, verify_files=False))
        best_ids = {chart.best.job for chart in view.charts if chart.best}
        is_intact = all(load_job(job, facts).points == job.points for job, facts in jobs if job.job in best_ids)
        return view if is_intact else build_view(_build_runs(jobs, price))

    return create_json_response(await asyncio.to_thread(build_verified_view))


@router.get("/comparison", response_model=ComparisonView)
async def get_comparison(
    daemon: DaemonDependency, a: ComparedRef, b: ComparedRef, measure: ShownMeasures = ()
) -> Response:
    """Compare `b` with `a`: the change at each matched point, and the settings and versions that differ."""
    shown = [get_measure(key).key for key in measure]
    runs_a, runs_b = await _load_runs(daemon, [a]), await _load_runs(daemon, [b])
    comparison = await asyncio.to_thread(compare_runs, runs_a, runs_b, limit=None, shown=shown)
    keys = {key for point in comparison.points for key in point.changes}
    measures = [describe_measure(each) for key, each in MEASURES.items() if key in keys]
    return create_json_response(ComparisonView(**vars(comparison), measures=measures))


@router.get("/report", response_class=Response, responses=_REPORT_RESPONSES)
async def get_report(
    daemon: DaemonDependency,
    ref: SelectionRefs,
    format: Annotated[Literal["html", "csv", "json"], Query(description="The file's type.")] = "csv",
    x: MeasureKey = PER_USER.key,
    y: MeasureKey = PER_GPU.key,
    goal: Goals = (),
    price: Price = None,
) -> Response:
    """Download the file that `slurmserve report` writes."""
    x_measure, y_measure, goals = get_measure(x), get_measure(y), [parse_goal(text) for text in goal]
    runs, report_format = await _load_runs(daemon, ref, price), REPORT_FORMATS[format]
    content = await asyncio.to_thread(
        lambda: report_format.render_report(build_report(runs, y_measure, x_measure), goals)
    )
    headers = {"content-disposition": f'attachment; filename="report.{format}"'}
    return Response(content, media_type=report_format.media_type, headers=headers)


@router.get("/provenance", response_model=dict[str, JobFacts])
async def get_provenance(daemon: DaemonDependency, ref: SelectionRefs) -> Response:
    """Get the recipe, image digests and versions that each job's results recorded, by job id."""
    return create_json_response(await daemon.read_facts(ref))


async def _load_runs(daemon: Daemon, refs: Sequence[str], price: float | None = None) -> list[BenchmarkRun]:
    return await asyncio.to_thread(_build_runs, await daemon.select_jobs_with_facts(refs), price)


def _build_runs(
    jobs: Sequence[tuple[JobView, JobFacts]], price: float | None, *, verify_files: bool = True
) -> list[BenchmarkRun]:
    return [normalize_run(load_job(job, facts, verify_files=verify_files), price=price) for job, facts in jobs]
