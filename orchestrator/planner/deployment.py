"""Plans the deployment in dependency order: host setup, discovery, services, workers and frontends."""

from orchestrator.config.recipe import HealthCheck
from orchestrator.engines.context import DeploymentContext
from orchestrator.engines.ports import format_url
from orchestrator.engines.registry import get_role_engines
from orchestrator.engines.sidecar import check_sidecar_settings
from orchestrator.frontends.context import FrontendContext
from orchestrator.frontends.registry import find_frontend
from orchestrator.model import placeholders
from orchestrator.model.plan import ServingPlan
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.discovery import add_discovery
from orchestrator.planner.frontends import add_frontends, apply_worker_requirements, check_frontend
from orchestrator.planner.host_tasks import add_host_setup
from orchestrator.planner.phases import DeploymentPlan, Prerequisites
from orchestrator.planner.services import add_services, fill_frontend_placeholders
from orchestrator.planner.workers import add_workers

# A large model may load for half an hour, and the supervisor detects a hang earlier by its silent log.
_DEFAULT_TIMEOUT_S = 7200.0


def add_deployment(builder: PlanBuilder) -> DeploymentPlan:
    inputs = builder.inputs
    recipe, collector = inputs.recipe, builder.collector
    if inputs.layout.workers:
        # The workers' image is registered first, so that services without an image share it.
        builder.containers.resolve_serving(next(iter(recipe.roles.get_present().values())).container)
    setup_steps = add_host_setup(builder)
    discovery = Prerequisites(setup_steps=setup_steps, after=setup_steps)
    with collector.collect_error():
        discovery = add_discovery(builder, setup_steps)
    after_infra = add_services(builder, "infra", discovery)
    before_workers = add_services(builder, "before_workers", after_infra)
    frontend = find_frontend(recipe)
    if frontend is None:
        add_services(builder, "after_frontend", before_workers)
        return DeploymentPlan(
            setup_steps=setup_steps,
            model_name=builder.containers.model_name,
            public_node=inputs.layout.frontend_node,
            public_port=placeholders.PUBLIC_PORT,
        )

    context = apply_worker_requirements(inputs, frontend, _build_context(builder), after_infra)
    # An engine's errors would be consequences of an unsuitable frontend or sidecar.
    is_compatible = False
    with collector.collect_error():
        check_frontend(inputs, frontend)
        check_sidecar_settings(context)
        is_compatible = True
    workers, endpoints = add_workers(
        builder, context, before_workers, is_public=not frontend.has_process(recipe), builds_commands=is_compatible
    )
    health = recipe.health_check or inputs.cluster.default_health_check or HealthCheck()
    frontend_context = FrontendContext(
        deployment=context,
        settings=recipe.frontend,
        endpoints=endpoints,
        startup_timeout_s=round(health.max_attempts * health.interval_seconds),
        discovery_env=after_infra.discovery_env,
    )
    ingress = add_frontends(builder, frontend, frontend_context, after_infra)
    add_services(builder, "after_frontend", replace(before_workers, after=ingress.steps, endpoints=endpoints))
    fill_frontend_placeholders(builder, ingress.node, ingress.port)
    with collector.collect_error():
        builder.ports.check_public_port(ingress.node)

    has_timeout = not health.given.isdisjoint(("max_attempts", "interval_seconds"))
    serving = ServingPlan(
        frontend=frontend.name,
        url=format_url(ingress.node, ingress.port),
        frontend_urls=ingress.frontend_urls,
        node=ingress.node,
        model_name=context.model_name,
        deadline_s=health.max_attempts * health.interval_seconds if has_timeout else _DEFAULT_TIMEOUT_S,
        fatal_log_markers=health.fatal_log_markers,
        fatal_log_patterns=(*health.extra_fatal_log_patterns, *frontend.list_fatal_log_patterns(frontend_context)),
    )
    if not collector.errors:
        # In sidecar mode, a worker's last step is the one that registers.
        worker_env = builder.steps[workers[-1].steps[-1]].env
        frontend_env = builder.steps[ingress.steps[0]].env
        router_instances = frontend.count_instances(frontend_context)
        serving = replace(
            serving,
            etcd_url=worker_env["ETCD_ENDPOINTS"].split(",")[0] if inputs.uses_dynamo else None,
            namespace=context.get_variable("DYN_NAMESPACE", worker_env) or "dynamo",
            router_instances=None if router_instances is None else dict(router_instances),
            router_keeps_state=frontend.is_stateful(frontend_context, frontend_env),
            conditional_prefill=frontend.has_conditional_prefill(frontend_context, frontend_env),
        )
    return DeploymentPlan(
        setup_steps=setup_steps,
        model_name=context.model_name,
        public_node=ingress.node,
        public_port=ingress.port,
        workers=workers,
        endpoints=endpoints,
        serving=serving,
    )


def _build_context(builder: PlanBuilder) -> DeploymentContext:
    inputs = builder.inputs
    model_directory = builder.containers.get_worker_model_directory()
    names = (
        engine.get_model_name(inputs.recipe, inputs.dynamo, model_directory)
        for engine in get_role_engines(inputs.recipe).values()
    )
    return DeploymentContext(
        recipe=inputs.recipe,
        model_name=next(filter(None, names), builder.containers.model_name),
        hub_id=builder.containers.hub_id,
        gpus_per_node=inputs.layout.gpus_per_node,
        gpu_type=inputs.gpu_type,
        has_fake_gpus=inputs.cluster.fake_gpus,
        uses_dynamo=inputs.uses_dynamo,
        may_be_shared=inputs.policy.allows_sharing(inputs.recipe.benchmark.type),
        dynamo_version=inputs.dynamo_version,
        dynamo=inputs.dynamo,
        inherited_env=inputs.inherited_env,
        ports=builder.ports,
        add_warning=builder.add_warning,
        add_error=builder.collector.add_error,
    )
