"""What a job measures: its benchmark's points, and the evaluation that may follow or replace them."""

from orchestrator.config.recipe import Recipe
from orchestrator.engines.errors import PlanError
from orchestrator.model.instruments import InstrumentSpecs
from orchestrator.model.plan import BenchmarkPlan, BenchmarkPoint, Step
from orchestrator.model.records import replace
from orchestrator.planner.benchmarks.client import WorkloadContext
from orchestrator.planner.benchmarks.custom import add_launcher_and_side_commands
from orchestrator.planner.benchmarks.post_eval import build_evaluation_point
from orchestrator.planner.benchmarks.registry import BENCHMARK_TYPES
from orchestrator.planner.benchmarks.target import apply_target_service
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.instruments.cpu_power import add_cpu_power_sampling
from orchestrator.planner.instruments.lifecycle_tracing import add_lifecycle_tracing
from orchestrator.planner.instruments.monitoring import add_monitoring, get_scrape_interval_s
from orchestrator.planner.instruments.power import add_power_sampling
from orchestrator.planner.phases import DeploymentPlan
from orchestrator.planner.request import PlanRequest
lazy from orchestrator.planner.instruments.profiling import add_profilers


def is_evaluation(recipe: Recipe, request: PlanRequest) -> bool:
    """Whether scoring answers is the job's purpose."""
    return BENCHMARK_TYPES[_resolve_type(recipe, request)].is_evaluation


def add_benchmark(builder: PlanBuilder, deployment: DeploymentPlan) -> BenchmarkPlan:
    """Plan the points. Instruments add steps to `builder`, and change the workers' steps."""
    inputs = builder.inputs
    recipe, type_name = inputs.recipe, _resolve_type(inputs.recipe, inputs.request)
    if not deployment.workers and type_name not in ("manual", "custom"):
        message, type_name = f"{type_name} has no workers to measure", "manual"
        builder.collector.add_error(PlanError(message, at=("benchmark", "type"), hint="Use manual or custom."))
    instruments = _add_instruments(builder, deployment)
    context, points = WorkloadContext(builder, deployment), []
    with builder.collector.collect_error():
        context = WorkloadContext(builder, apply_target_service(inputs, deployment))
    with builder.collector.collect_error():
        points = BENCHMARK_TYPES[type_name].build_points(context)
    if _is_requested(inputs.request, "RUN_EVAL") and type_name not in ("manual", "lm-eval"):
        points.append(build_evaluation_point(context, is_required=inputs.policy.min_score is not None))
    _warn_of_unused_keys(builder, type_name, points)
    has_load = any(point.load for point in points)
    target = {"url": context.deployment.public_url} if recipe.benchmark.target_service else {}
    benchmark = BenchmarkPlan(
        type=type_name,
        node=inputs.layout.client_node,
        points=tuple(points),
        stream_output=recipe.benchmark.stream_output,
        container=builder.steps[deployment.workers[0].name].container if has_load else None,
        params={"env": recipe.environment | recipe.benchmark.env, **target},
        instruments=instruments,
    )
    return add_launcher_and_side_commands(benchmark, context)


def _add_instruments(builder: PlanBuilder, deployment: DeploymentPlan) -> InstrumentSpecs:
    collect_error = builder.collector.collect_error
    specs = InstrumentSpecs(scrape_interval_s=get_scrape_interval_s(builder.inputs))
    with collect_error():
        specs = replace(specs, power=add_power_sampling(builder, deployment))
        add_monitoring(builder, deployment, specs.power)
    with collect_error():
        add_lifecycle_tracing(builder, deployment)
    with collect_error():
        specs = replace(specs, cpu_power=add_cpu_power_sampling(builder, deployment))
    if profiling := builder.inputs.recipe.profiling:
        with collect_error():
            specs = replace(specs, profiling=add_profilers(builder, deployment, profiling))
    return specs


def attach_real_deployment(benchmark: BenchmarkPlan, real_steps: tuple[Step, ...]) -> BenchmarkPlan:
    """For a job that measures with synthetic acceptance and then evaluates on `real_steps`, which have none."""
    # A command that reads RUN_EVAL itself would score the first deployment.
    points = tuple(
        replace(point, step=replace(point.step, env=point.step.env | {"RUN_EVAL": "false"}))
        if point.step and not point.evaluates
        else point
        for point in benchmark.points
    )
    return replace(benchmark, points=points, real_steps=real_steps)


def _resolve_type(recipe: Recipe, request: PlanRequest) -> str:
    if request.serve_only:
        return "manual"
    return "lm-eval" if _is_requested(request, "EVAL_ONLY") else recipe.benchmark.type


def _is_requested(request: PlanRequest, variable: str) -> bool:
    return request.env.get(variable, "").lower() == "true" and not (request.serve_only or request.rehearse)


def _warn_of_unused_keys(builder: PlanBuilder, type_name: str, points: list[BenchmarkPoint]) -> None:
    policy, benchmark = builder.inputs.recipe.policy, builder.inputs.recipe.benchmark
    for key in ("aiperf_package", "aiperf_args"):
        if getattr(benchmark, key) and benchmark.type not in ("trace-replay", "mooncake-router"):
            builder.add_warning(f"`benchmark.{key}` has no effect on {benchmark.type}", ("benchmark", key))
    if policy.get("min_score") is not None and type_name != "custom" and not any(p.evaluates for p in points):
        builder.add_warning("`policy.min_score` has no effect, as nothing is evaluated", ("policy", "min_score"))
    if policy.get("repeats", 1) != 1 and points and not any(point.load for point in points):
        builder.add_warning(f"`policy.repeats` has no effect on {type_name}", ("policy", "repeats"))
