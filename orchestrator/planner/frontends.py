"""Places the frontend's replicas, and turns each into a step."""

from msgspec import Struct

from orchestrator.config.frontend import FRONTEND_TYPES
from orchestrator.engines.context import DeploymentContext
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import DEFAULT_PUBLIC_PORT, format_url
from orchestrator.engines.registry import ENGINES, get_role_engines
from orchestrator.frontends.base import FrontendPlugin
from orchestrator.frontends.context import FrontendContext, FrontendPlacement
from orchestrator.frontends.registry import FRONTENDS
from orchestrator.model import placeholders
from orchestrator.model.plan import ReadinessProbe, Step
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.discovery import build_address_env
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.phases import Prerequisites
from orchestrator.planner.tracing import build_otel_env, build_span_env
lazy from orchestrator.planner.frontend_companions import add_companion_services, add_worker_proxy
lazy from orchestrator.planner.nginx import add_nginx

_DEDICATED_REPLICA_COUNT = 2
_MAX_DEFAULT_REPLICA_COUNT = 10
_MAX_REPLICAS_PER_NODE = 256
_COMPANION_KINDS = ("ingress", "worker_proxy", "service")


class Ingress(Struct, frozen=True, kw_only=True):
    """How clients reach the deployment."""

    node: int
    port: str
    frontend_urls: tuple[str, ...]
    steps: tuple[str, ...]
    """The frontends and then nginx, or the one worker if no frontend process runs."""


def check_frontend(inputs: PlanInputs, frontend: FrontendPlugin) -> None:
    """Raise PlanError if `frontend` cannot serve the recipe's workers."""
    for engine in get_role_engines(inputs.recipe).values():
        if not frontend.supports_engine(engine):
            supported = [name for name, other in ENGINES.items() if frontend.supports_engine(other)]
            alternatives = [name for name, other in FRONTENDS.items() if other.supports_engine(engine)]
            raise PlanError(
                f"the {frontend.name} frontend cannot serve {engine.name} workers",
                at=("frontend", "type"),
                hint=f"Use the frontend {' or '.join(alternatives)}, or the engine {' or '.join(supported)}.",
            )
    for service in inputs.recipe.services:
        owners = [name for name, other in FRONTENDS.items() if other.service_type == service.type]
        if service.enabled and owners and (frontend.name not in owners or inputs.recipe.roles.agg):
            raise PlanError(
                f"service {service.name} is for the decode workers of the {owners[0]} frontend",
                at=("services", inputs.recipe.services.index(service)),
                hint="Remove it.",
            )
    workers = inputs.layout.workers
    if not frontend.has_process(inputs.recipe) and [worker.role for worker in workers] != ["agg"]:
        raise PlanError(
            f"the {frontend.name} frontend is one aggregated worker's own server,"
            f" and the recipe has {len(workers)} workers",
            at=("frontend", "type"),
            hint="Use one agg worker, or the dynamo frontend.",
        )


def apply_worker_requirements(
    inputs: PlanInputs, frontend: FrontendPlugin, deployment: DeploymentContext, prerequisites: Prerequisites
) -> DeploymentContext:
    """Return `deployment` with what `frontend` asks of the workers."""
    node = inputs.layout.frontend_node
    requirements = frontend.build_worker_requirements(deployment, node, prerequisites.discovery_env)
    return replace(deployment, requirements=requirements)


def add_frontends(
    builder: PlanBuilder, frontend: FrontendPlugin, context: FrontendContext, prerequisites: Prerequisites
) -> Ingress:
    """Add one frontend on the public port, or several replicas with nginx on the head node."""
    worker, collector = context.endpoints[0].placement, builder.collector
    node, port = worker.leader_node, placeholders.PUBLIC_PORT
    if frontend.has_process(builder.inputs.recipe):
        for flag in (flag for flag in frontend.generated_flags if flag in context.flags):
            message = f"--{flag} follows from the topology"
            collector.add_error(context.make_error(message, "Remove it.", context.locate_flag(flag)))
        with collector.collect_error():
            frontend.check_settings(replace(context, endpoints=()))
        # A worker with an error has no command, and no servers to check.
        if all(builder.steps[endpoint.placement.name].argv for endpoint in context.endpoints):
            with collector.collect_error():
                frontend.check_deployment(context)
                return _add_replicas(builder, frontend, context, prerequisites)
        node = builder.inputs.layout.frontend_node
    return Ingress(node=node, port=port, frontend_urls=(format_url(node, port),), steps=(worker.name,))


def _add_replicas(
    builder: PlanBuilder, frontend: FrontendPlugin, context: FrontendContext, prerequisites: Prerequisites
) -> Ingress:
    layout, settings, port = builder.inputs.layout, context.settings, placeholders.PUBLIC_PORT
    requested_port = settings.args.get(frontend.port_flag)
    if str(requested_port) == str(DEFAULT_PUBLIC_PORT):
        requested_port = None
    nodes = _list_replica_nodes(builder, frontend, context)
    uses_nginx = bool(nodes) and settings.load_balancer == "nginx"
    if uses_nginx:
        node = layout.head_node
        placements = [
            FrontendPlacement(index, each, builder.ports.prefer_port(each, requested_port, f"frontend-{index}"))
            for index, each in enumerate(nodes)
        ]
    else:
        node, *other_nodes = nodes or [layout.frontend_node]
        has_shared_ports = builder.inputs.cluster.shared_ports
        if requested_port is not None and not has_shared_ports:
            port = builder.ports.prefer_port(node, requested_port, "frontend-0")
        placements = [FrontendPlacement(0, node, port)] + [
            FrontendPlacement(index, each, builder.ports.allocate_port(each) if has_shared_ports else port)
            for index, each in enumerate(other_nodes, 1)
        ]
    steps = []
    for placement in placements:
        local_index = sum(other.node == placement.node for other in placements[: placement.index])
        steps += _add_frontend(builder, frontend, context, placement, prerequisites, local_index)
    if uses_nginx:
        steps.append(add_nginx(builder, placements, node, port, after=prerequisites.setup_steps))
    urls = tuple(placement.url for placement in placements)
    return Ingress(node=node, port=port, frontend_urls=urls, steps=tuple(steps))


def _list_replica_nodes(builder: PlanBuilder, frontend: FrontendPlugin, context: FrontendContext) -> list[int]:
    """Return the node of each replica, or no node if a single frontend takes the public port."""
    layout, settings = builder.inputs.layout, context.settings
    if not settings.enable_multiple_frontends or not frontend.allows_replicas(context):
        return []
    target, additional_count = settings.placement and settings.placement.node, settings.num_additional_frontends
    if target == "dedicated" and frontend.runs_dynamo and settings.load_balancer == "nginx":
        count = _DEDICATED_REPLICA_COUNT if additional_count is None else additional_count + 1
        if count > _MAX_REPLICAS_PER_NODE:
            raise PlanError(
                f"{count} frontends would run on the dedicated node",
                at=("frontend", "num_additional_frontends"),
                hint=f"Use at most {_MAX_REPLICAS_PER_NODE}.",
            )
        return [layout.head_node] * count
    if len(layout.worker_nodes) == 1:
        return []
    if target in ("first_decode", "last_decode"):
        message = "the frontend's placement has no effect while `enable_multiple_frontends` is on"
        builder.add_warning(message, ("frontend", "placement", "node"))
    nodes = [node for node in layout.worker_nodes if node != layout.head_node]
    nodes = nodes[: _MAX_DEFAULT_REPLICA_COUNT if additional_count is None else additional_count + 1]
    benchmark_type = builder.inputs.recipe.benchmark.type
    if settings.load_balancer == "client" and len(nodes) > 1 and benchmark_type not in ("custom", "manual"):
        message = f"{benchmark_type} sends all requests to the first of the {len(nodes)} frontends"
        builder.add_warning(message, ("frontend", "load_balancer"))
    return nodes


def _build_numa_prefix(numa_bind: tuple[int, ...], local_index: int) -> tuple[str, ...]:
    if not numa_bind:
        return ()
    numa_node = numa_bind[local_index % len(numa_bind)]
    return "numactl", f"--cpunodebind={numa_node}", f"--membind={numa_node}"


def _add_frontend(
    builder: PlanBuilder,
    frontend: FrontendPlugin,
    context: FrontendContext,
    placement: FrontendPlacement,
    prerequisites: Prerequisites,
    local_index: int,
) -> list[str]:
    """Return the names of the frontend's step and of its `ingress` companions. `local_index` counts on its node."""
    inputs, settings = builder.inputs, context.settings
    image = settings.container_image if FRONTEND_TYPES[frontend.name].has_own_image else None
    if frontend.runs_setup_script:
        execution = builder.containers.resolve_serving(image)
    else:
        execution = builder.containers.resolve_auxiliary(image, "router")
    spec = frontend.build_process(context, placement, execution)
    env = spec.env
    if frontend.runs_dynamo:
        env = prerequisites.discovery_env | build_address_env(inputs, placement.node) | env
        env |= build_otel_env(inputs.recipe, "frontend")
    env = env | build_span_env(inputs.recipe, "frontend", execution)
    builder.files |= spec.files
    after = [*prerequisites.after]
    after += [name for endpoint in context.endpoints for name in endpoint.steps if spec.waits_for_workers]
    companions = {kind: [each for each in spec.companions if each.kind == kind] for kind in _COMPANION_KINDS}
    if frontend.service_type and companions["service"]:
        after += add_companion_services(builder, frontend.service_type, companions["service"], prerequisites)
    after += [add_worker_proxy(builder, companion, prerequisites) for companion in companions["worker_proxy"]]
    prefix, host = _build_numa_prefix(settings.numa_bind, local_index), placeholders.format_host(placement.node)
    step = Step(
        name=placement.name,
        role="frontend",
        nodes=(placement.node,),
        argv=(*prefix, *spec.command, *frontend.format_arguments(spec.flags, settings.args)),
        env=env | (inputs.recipe.environment if frontend.overrides_image_env else {}) | settings.env,
        log=f"{host}_{spec.log_name}.out",
        mpi="pmix" if spec.uses_mpi else None,
        preamble=spec.preamble,
        after=tuple(after),
        ready=(spec.ready or ReadinessProbe(kind="http", target=f"{placement.url}/health"),),
        url=placement.url,
        metrics_url=spec.metrics_url,
    )
    ingress_steps = [
        replace(
            step,
            name=companion.name,
            argv=(*prefix, *companion.argv),
            log=f"{host}_{frontend.name}-{companion.name}_{placement.index}.out",
            after=(step.name,),
            ready=(companion.ready,),
            metrics_url=None,
        )
        for companion in companions["ingress"]
    ]
    return [builder.add_step(each, execution) for each in (step, *ingress_steps)]
