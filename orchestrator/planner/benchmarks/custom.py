"""A custom benchmark: its command, and the optional commands before and after it."""

from orchestrator.engines.context import ExecutionContext
from orchestrator.model.containers import PREPARE_STEP
from orchestrator.model.plan import BenchmarkPlan, BenchmarkPoint, Step
from orchestrator.model.records import replace
from orchestrator.planner.benchmarks.client import WorkloadContext, build_client_step

SCORE_POINT = "score"


def build_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    """The user's command is one planned point. Each result that it writes is recorded as a point."""
    return [
        BenchmarkPoint(
            name="custom", step=_build_step(context, "benchmark", context.settings.command or ""), reader="custom"
        )
    ]


def add_launcher_and_side_commands(benchmark: BenchmarkPlan, context: WorkloadContext) -> BenchmarkPlan:
    """Return `benchmark` with `for_launcher`, and with the steps of `prepare_command` and `score_command`."""
    request, settings = context.inputs.request, context.settings
    benchmark = replace(benchmark, for_launcher=request.srtctl or request.for_launcher)
    if benchmark.type != "custom":
        return benchmark
    if settings.prepare_command:
        benchmark = replace(benchmark, prepare_step=_build_step(context, PREPARE_STEP, settings.prepare_command))
    if not settings.score_command:
        return benchmark
    point = BenchmarkPoint(
        name=SCORE_POINT, step=_build_step(context, "benchmark-score", settings.score_command), reader="score"
    )
    # The caller of `apply` takes the outcome from its one Slurm job, so that job has to include the scoring.
    if request.srtctl:
        return replace(benchmark, points=(*benchmark.points, point))
    return replace(benchmark, score_point=replace(point, params={"sbatch": settings.score_directives}))


def _build_step(context: WorkloadContext, name: str, command: str) -> Step:
    return build_client_step(context, ("bash", "-lc", command), name=name, execution=_resolve_execution(context))


def _resolve_execution(context: WorkloadContext) -> ExecutionContext:
    execution = context.resolve_execution()
    if execution.container and context.settings.prepare_command:
        return replace(execution, container=replace(execution.container, is_prepared=True))
    return execution
