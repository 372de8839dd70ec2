"""The recipe's `services`, other than etcd and NATS."""

import re
from collections.abc import Mapping

from msgspec import Struct

from orchestrator.config.services import ServiceConfig
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.context import WorkerPlacement
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import format_url
from orchestrator.model import placeholders
from orchestrator.model.plan import Step
from orchestrator.model.records import replace
from orchestrator.planner import mooncake
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.containers import NO_IMAGE
from orchestrator.planner.expansion import fill_placeholders
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.phases import Prerequisites
from orchestrator.planner.service_context import SERVICE_MASK_VARIABLE, ServiceContext
from orchestrator.planner.service_readiness import apply_readiness, apply_readiness_timeout
from orchestrator.planner.service_types import SERVICE_TYPES, list_services
lazy from orchestrator.planner.service_source import add_source_steps

_SINGLETON_STEP_NAMES = {"etcd": "etcd", "nats": "nats", "mooncake-master": "mooncake"}
_PROBED_PORT = re.compile(r"\}:(@\{port:\d+:\d+\}|\d+)")


class _ServiceInstance(Struct, frozen=True):
    node: int
    worker: WorkerPlacement | None = None


def locate_service(inputs: PlanInputs, service: ServiceConfig) -> KeyPath:
    declared = inputs.recipe.services
    return ("services", declared.index(service)) if service in declared else ("services",)


def check_options(builder: PlanBuilder, service: ServiceConfig) -> None:
    supported_options = SERVICE_TYPES[service.type].options
    for name in (name for name in service.options if name not in supported_options):
        error = PlanError(
            f"the option {name} of service {service.name} is not supported",
            at=(*locate_service(builder.inputs, service), "options", name),
            hint=f"Its type takes {', '.join(supported_options) or 'no options'}.",
        )
        builder.collector.add_error(error)


def build_service_step(
    service: ServiceConfig, name: str, role: str, node: int, log: str, program: tuple[str, ...] = ()
) -> Step:
    """Return the step of an expanded service. Its command is `program` with its flags, then the service's args.

    The service's own `command` replaces the first item of `program`.
    """
    options = {"cpus-per-task": service.cpus_per_task, "cpu-bind": service.cpu_bind}
    return Step(
        name=name,
        role=role,
        nodes=(node,),
        argv=(*(service.command or program[:1]), *program[1:], *service.args),
        env=service.env,
        log=log,
        srun_options={key: str(value) for key, value in options.items() if value} | service.srun_options,
        preamble=(service.preamble,) if service.preamble else (),
    )


def get_singleton_node(inputs: PlanInputs, service: ServiceConfig) -> int:
    instances = _place_instances(inputs, service)
    if len(instances) != 1:
        raise PlanError(
            f"service {service.name} runs once, and its placement gives {len(instances)} nodes",
            at=(*locate_service(inputs, service), "placement"),
            hint="Use head, infra or dedicated.",
        )
    return instances[0].node


def expand_singleton(
    inputs: PlanInputs, service: ServiceConfig, node: int, prerequisites: Prerequisites
) -> ServiceConfig:
    """Return a service that has one instance, on `node`, with its placeholders expanded."""
    instance_values = _build_instance_placeholders(inputs, service, _ServiceInstance(node), 0, prerequisites)
    return _expand_service(service, _build_pool_placeholders([node]) | instance_values)


def _expand_service(service: ServiceConfig, substitutions: dict[str, str]) -> ServiceConfig:
    readiness = service.readiness
    if readiness and readiness.file:
        file = readiness.file.with_changes(path=fill_placeholders(readiness.file.path, substitutions))
        readiness = readiness.with_changes(file=file)
    return service.with_changes(
        command=tuple(fill_placeholders(text, substitutions) for text in service.command),
        args=tuple(fill_placeholders(text, substitutions) for text in service.args),
        build_command=tuple(fill_placeholders(text, substitutions) for text in service.build_command),
        env={name: fill_placeholders(text, substitutions) for name, text in service.env.items()},
        preamble=service.preamble and fill_placeholders(service.preamble, substitutions),
        readiness=readiness,
    )


def add_services(builder: PlanBuilder, phase: str, prerequisites: Prerequisites) -> Prerequisites:
    """Add a phase's services, each of which waits for the previous one. Return the next phase's prerequisites."""
    inputs = builder.inputs
    for service in list_services(inputs.recipe):
        service_type = SERVICE_TYPES[service.type]
        if (
            service.type in ("etcd", "nats")
            or service_type.is_companion
            or (service.start or service_type.start) != phase
        ):
            continue
        check_options(builder, service)
        with builder.collector.collect_error():
            if service.type == "mooncake-master":
                prerequisites = _add_mooncake_master(builder, service, prerequisites)
            elif service.command or not service_type.is_instrument:
                names = _add_instances(builder, service, prerequisites)
                prerequisites = replace(prerequisites, after=names or prerequisites.after)
    return prerequisites


def fill_frontend_placeholders(builder: PlanBuilder, node: int, port: str) -> None:
    """Give the services the public address, which is chosen after those of the early phases are planned."""
    values = {"frontend_node": placeholders.format_host(node), "frontend_ip": placeholders.format_ip(node)}
    values["frontend_port"] = port
    for name, step in builder.steps.items():
        if step.role in ("service", "service-build"):
            builder.steps[name] = replace(
                step,
                argv=tuple(fill_placeholders(text, values) for text in step.argv),
                env={variable: fill_placeholders(text, values) for variable, text in step.env.items()},
                preamble=tuple(fill_placeholders(text, values) for text in step.preamble),
            )


def build_service_env(inputs: PlanInputs, steps: Mapping[str, Step]) -> dict[str, str]:
    """Return the `SRT_SERVICE_*` variables, which tell a client where each service runs."""
    env = {}
    for service in list_services(inputs.recipe):
        if service.external or not (nodes := list_service_nodes(inputs, service)):
            continue
        prefix = f"SRT_SERVICE_{re.sub(r'[.-]', '_', service.name).upper()}"
        env[f"{prefix}_NODES"] = ",".join(map(placeholders.format_host, nodes))
        env[f"{prefix}_IPS"] = ",".join(map(placeholders.format_ip, nodes))
        env[f"{prefix}_NODE_COUNT"] = str(len(nodes))
        if port := find_service_port(service, steps):
            env[f"{prefix}_PORT"] = port
    return env


def find_service_port(service: ServiceConfig, steps: Mapping[str, Step]) -> str | None:
    """Return the port on which the service's first instance is probed."""
    name = _SINGLETON_STEP_NAMES.get(service.type, f"service-{service.name}")
    step = steps.get(name) or steps.get(f"{name}.0")
    matches = (_PROBED_PORT.search(probe.target) for probe in (step.ready if step else ()) if probe.kind != "log")
    return next((match[1] for match in matches if match), None)


def list_service_nodes(inputs: PlanInputs, service: ServiceConfig) -> list[int]:
    return list(dict.fromkeys(instance.node for instance in _place_instances(inputs, service)))


def _get_target(service: ServiceConfig) -> str:
    placement = service.placement
    if service.nodes or (placement and placement.pool):
        return "workers"
    return (placement and placement.node) or SERVICE_TYPES[service.type].placement


def _place_instances(inputs: PlanInputs, service: ServiceConfig) -> list[_ServiceInstance]:
    layout, placement, target = inputs.layout, service.placement, _get_target(service)
    workers = [worker for worker in layout.workers if target in (worker.role, "workers", "compute", "all")]
    if (placement.per if placement else SERVICE_TYPES[service.type].per) == "worker":
        instances = [_ServiceInstance(node, worker) for worker in workers for node in worker.nodes]
        return sorted(instances, key=lambda instance: instance.node)
    if pool := service.name if service.nodes else placement and placement.pool:
        return [_ServiceInstance(node) for node in layout.pools[pool]]
    groups = {
        "head": [layout.head_node],
        "infra": [layout.infra_node],
        "dedicated": [layout.infra_node],
        "workers": list(layout.worker_nodes),
        "compute": layout.compute_nodes,
        "all": list(dict.fromkeys((layout.head_node, layout.infra_node, *range(layout.node_count)))),
    }
    nodes = groups.get(target, sorted({node for worker in workers for node in worker.nodes}))
    return [_ServiceInstance(node) for node in nodes]


def _add_instances(builder: PlanBuilder, service: ServiceConfig, prerequisites: Prerequisites) -> tuple[str, ...]:
    """Return the names of the steps."""
    inputs, service_type = builder.inputs, SERVICE_TYPES[service.type]
    at, instances = locate_service(inputs, service), _place_instances(inputs, service)
    if not instances:
        message = f"service {service.name} is not started, as its placement, {_get_target(service)}, matches no node"
        if service.terminal:
            raise PlanError(message, at=(*at, "placement"), hint="Name a role that the recipe has, or set `nodes`.")
        builder.add_warning(message, (*at, "placement"))
        return ()
    if service.source:
        get_singleton_node(inputs, service)
    nodes = list_service_nodes(inputs, service)
    pool_values = _build_pool_placeholders(nodes)
    images = (other.container for other in list_services(inputs.recipe) if other.type == service_type.image_from)
    image = NO_IMAGE if service.host_native else service.container or next(images, None)
    execution = builder.containers.resolve_auxiliary(image, service.name)
    names: list[str] = []
    for index, instance in enumerate(instances):
        instance_values = _build_instance_placeholders(inputs, service, instance, index, prerequisites)
        context = ServiceContext(
            builder=builder,
            service=_expand_service(service, pool_values | instance_values),
            at=at,
            prerequisites=prerequisites,
            execution=execution,
            step_name=f"service-{service.name}" if len(instances) == 1 else f"service-{service.name}.{index}",
            index=index,
            node=instance.node,
            nodes=tuple(nodes),
            worker=instance.worker,
        )
        step = _build_instance_step(context, is_single=len(instances) == 1)
        if service_type.starts_leader_first and names:
            step = replace(step, after=(names[0],))
        if service.source:
            step = add_source_steps(step, service.source, context)
        names.append(builder.add_step(step, execution))
    return tuple(names)


def _build_instance_step(context: ServiceContext, *, is_single: bool) -> Step:
    inputs, service, node, worker = context.builder.inputs, context.service, context.node, context.worker
    service_type = SERVICE_TYPES[service.type]
    program = service_type.configure(context)
    if not service.command and not program.command:
        raise PlanError(f"service {service.name} has nothing to run", at=context.at, hint="Give it a `command`.")
    env = dict(context.prerequisites.discovery_env) if service.inherit_discovery_env else {}
    env |= program.default_env | service.env | program.generated_env
    gpus = worker.gpus_by_node[node] if worker else ()
    if 0 < len(gpus) < inputs.layout.gpus_per_node:
        env[SERVICE_MASK_VARIABLE] = ",".join(map(str, gpus))
    metrics_urls = {
        endpoint.name or service.name: f"{format_url(node, str(endpoint.port))}/{endpoint.path.removeprefix('/')}"
        for endpoint in service.metrics
        if endpoint.nodes == "all" or context.index == 0
    }
    suffix = "" if is_single else f"_{placeholders.format_host(node)}{f'_{worker.name}' if worker else ''}"
    step = replace(
        build_service_step(service, context.step_name, "service", node, f"service_{service.name}{suffix}.out"),
        argv=(*(service.command or program.command), *service.args),
        gpus=gpus,
        env=env,
        after=context.prerequisites.after,
        ready=program.ready,
        lifetime="terminal" if service.terminal else "service",
        critical=(service_type.critical or service.terminal) if service.critical is None else service.critical,
        named_metrics_urls=metrics_urls,
    )
    if unknown := re.search(r"(?<!\$)\{worker_\w+\}", " ".join((*step.argv, *env.values(), *step.preamble))):
        raise PlanError(
            f"service {service.name} uses {unknown[0]}, which has no value for it",
            at=context.at,
            hint="These need `placement.per: worker`, and {worker_http_port} also `start: after_frontend`.",
        )
    return apply_readiness(step, service.readiness, context) if service.readiness else step


def _build_pool_placeholders(nodes: list[int]) -> dict[str, str]:
    return {
        "pool_node": placeholders.format_host(nodes[0]),
        "pool_ip": placeholders.format_ip(nodes[0]),
        "pool_nodes": ",".join(map(placeholders.format_host, nodes)),
        "pool_ips": ",".join(map(placeholders.format_ip, nodes)),
        "pool_node_count": str(len(nodes)),
    }


def _build_instance_placeholders(
    inputs: PlanInputs, service: ServiceConfig, instance: _ServiceInstance, index: int, prerequisites: Prerequisites
) -> dict[str, str]:
    layout, node, worker = inputs.layout, instance.node, instance.worker
    substitutions = {
        "node": placeholders.format_host(node),
        "node_ip": placeholders.format_ip(node),
        "node_id": str(node - layout.worker_nodes.start if node in layout.compute_nodes else index),
        "index": str(index),
        "role": _get_target(service),
        "head_node": placeholders.format_host(layout.head_node),
        "head_ip": placeholders.format_ip(layout.head_node),
        "infra_node": placeholders.format_host(layout.infra_node),
        "infra_ip": placeholders.format_ip(layout.infra_node),
        "gpus_per_node": str(layout.gpus_per_node),
    }
    master = prerequisites.mooncake
    ports = (master.port, master.metadata_port) if master else mooncake.DEFAULT_PORTS
    substitutions["master_port"], substitutions["metadata_port"] = ports
    if worker:
        substitutions |= {
            "worker_role": worker.role,
            "worker_index": str(worker.index),
            "worker_node_rank": str(worker.nodes.index(node)),
            "worker_gpus": ",".join(map(str, worker.gpus_by_node[node])),
            "worker_gpu_count": str(len(worker.gpus_by_node[node])),
        }
        if endpoint := next((endpoint for endpoint in prerequisites.endpoints if endpoint.placement == worker), None):
            substitutions["worker_http_port"] = endpoint.port
    return substitutions


def _add_mooncake_master(builder: PlanBuilder, service: ServiceConfig, prerequisites: Prerequisites) -> Prerequisites:
    """The master depends on no earlier service, so it starts at the same time as they do."""
    inputs = builder.inputs
    at, after = locate_service(inputs, service), prerequisites.after
    mooncake.check_master_options(builder, service, at)
    if service.external:
        master = mooncake.parse_external_master(service.external)
    else:
        node = get_singleton_node(inputs, service)
        expanded = expand_singleton(inputs, service, node, prerequisites)
        master, program = mooncake.allocate_master(builder.ports, expanded, node, at)
        step = replace(
            build_service_step(expanded, "mooncake", "mooncake", node, "mooncake_master.out", program),
            after=prerequisites.setup_steps,
            ready=tuple(apply_readiness_timeout(probe, service) for probe in mooncake.build_probes(master)),
            critical=service.critical is not False,
        )
        after += (builder.add_step(step, builder.containers.resolve_auxiliary(service.container, "mooncake")),)
    return replace(prerequisites, after=after, mooncake=master)
