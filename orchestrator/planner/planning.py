"""Resolves a recipe and a cluster to every step that will run. Nothing here does I/O."""

from collections.abc import Iterable, Iterator
from typing import Any

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.problems import ConfigError, ConfigProblem
from orchestrator.config.recipes import RecipeVariant, Rejected
from orchestrator.engines.errors import ErrorCollector, PlanError
from orchestrator.engines.registry import get_role_engines
from orchestrator.model.plan import ModelSpec, Plan
from orchestrator.model.records import replace
from orchestrator.planner import synthetic, workload
from orchestrator.planner.allocation import build_directives
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.compile_caches import plan_compile_caches
from orchestrator.planner.containers import resolve_model_source
from orchestrator.planner.deployment import add_deployment
from orchestrator.planner.hub_models import HubModels, resolve_hub_models
from orchestrator.planner.inputs import PlanInputs, resolve_inputs
from orchestrator.planner.placement import compute_layout
from orchestrator.planner.request import PlanRequest
from orchestrator.planner.weight_prefetch import plan_weight_prefetches
lazy from orchestrator.planner.rehearsal import build_rehearsal_recipe


def build_plan(variant: RecipeVariant, cluster: ClusterConfig, request: PlanRequest) -> Plan:
    """For a recipe that cannot run, raise PlanError with the file and the line, or ConfigError for several errors."""
    collector, plan = ErrorCollector(), None
    with collector.collect_error():
        plan = _assemble_plan(variant, cluster, request, collector)
    if plan and not collector.errors:
        return plan
    first_error, *other_errors = collector.errors
    if other_errors:
        problems = (ConfigProblem("plan", e.what, e.hint, variant.find_line(*e.at)) for e in collector.errors)
        raise ConfigError(variant.path, problems)
    first_error.where = variant.get_location(*first_error.at)
    raise first_error


def build_plans(
    variants: Iterable[RecipeVariant | Rejected], cluster: ClusterConfig, request: PlanRequest
) -> Iterator[Plan | Rejected]:
    """Yield a plan or a rejection for each variant, so that one failure does not stop the others."""
    for variant in variants:
        try:
            yield variant if isinstance(variant, Rejected) else build_plan(variant, cluster, request)
        except (PlanError, ConfigError) as error:
            yield Rejected(variant.path, variant.variant, error)


def _assemble_plan(
    variant: RecipeVariant, cluster: ClusterConfig, request: PlanRequest, collector: ErrorCollector
) -> Plan | None:
    """Return None if `collector` gets an error."""
    recipe = variant.recipe
    warnings: list[str] = []
    layout = compute_layout(recipe, cluster, collector)
    if request.rehearse:
        recipe, warnings = build_rehearsal_recipe(recipe, cluster, request)
    hub_models = HubModels(recipe, None, ())
    with collector.collect_error():
        hub_models = resolve_hub_models(recipe, resolve_model_source(recipe, cluster, request))
    recipe = hub_models.recipe
    acceptance = synthetic.find_synthetic_settings(recipe, {**request.env, **cluster.env})
    is_evaluation = workload.is_evaluation(recipe, request)
    if is_evaluation and acceptance:
        warnings.append(f"the evaluation runs with real speculative acceptance, without {', '.join(acceptance)}")
        recipe, acceptance = synthetic.remove_synthetic_acceptance(recipe), {}

    inputs = resolve_inputs(recipe, cluster, request, layout, is_evaluation=is_evaluation)
    builder = PlanBuilder(inputs, collector)
    deployment = add_deployment(builder)
    benchmark = workload.add_benchmark(builder, deployment)
    sbatch = build_directives(builder)
    if collector.errors:
        return None
    if acceptance and any(point.evaluates for point in benchmark.points):
        warnings.append(f"the deployment is brought up again for the evaluation, without {', '.join(acceptance)}")
        real_recipe = synthetic.remove_synthetic_acceptance(recipe)
        real_builder = PlanBuilder(replace(inputs, recipe=real_recipe, is_evaluation=True), collector)
        add_deployment(real_builder)
        benchmark = workload.attach_real_deployment(benchmark, tuple(real_builder.steps.values()))
    needs_weights = any(not engine.is_simulated for engine in get_role_engines(recipe).values())
    model = ModelSpec(source=builder.containers.model_source, revision=hub_models.revision, weights=needs_weights)
    return Plan(
        recipe=variant.path,
        variant=variant.variant,
        name=recipe.name,
        nodes=layout.node_count,
        gpus_per_node=layout.gpus_per_node,
        gpu_type=inputs.gpu_type,
        sbatch=sbatch,
        model=model if deployment.serving else None,
        extra_models=hub_models.extra_models,
        images=builder.containers.images,
        steps=tuple(builder.steps.values()),
        workers=deployment.workers,
        serving=deployment.serving,
        benchmark=benchmark,
        files=builder.files,
        port_counts=tuple(builder.ports.counts),
        fixed_ports=builder.ports.fixed_ports,
        weight_prefetches=plan_weight_prefetches(builder),
        compile_caches=plan_compile_caches(builder),
        # A profiler runs once, and slows down any later job on the same deployment.
        policy=replace(inputs.policy, reuse=False) if benchmark.instruments.profiling else inputs.policy,
        rehearsal=request.rehearse,
        labels=_build_labels(inputs, acceptance),
        warnings=(
            *variant.warnings,
            *warnings,
            *(f"{variant.get_location(*at)}: {message}" for message, at in builder.warnings.items()),
        ),
    )


def _build_labels(inputs: PlanInputs, synthetic_acceptance: dict[str, str]) -> dict[str, Any]:
    recipe = inputs.recipe
    labels = {
        "precision": recipe.model.precision,
        "identity": recipe.identity and recipe.identity.data(nulls=False),
        "dynamo_version": inputs.uses_dynamo and inputs.dynamo_version,
        "setup_script": inputs.request.setup_script or recipe.setup_script,
        "synthetic_acceptance": synthetic_acceptance,
    }
    return {name: value for name, value in labels.items() if value}
