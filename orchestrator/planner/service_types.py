"""The defaults of each type of service, and the services that a recipe implies."""

from orchestrator.config.recipe import Recipe
from orchestrator.config.services import ServiceConfig, ServicePlacement
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import LMCACHE_PORT, format_url
from orchestrator.frontends.registry import find_frontend
from orchestrator.model import placeholders
from orchestrator.model.plan import ReadinessProbe
from orchestrator.planner.mooncake_store import configure_mooncake_store
from orchestrator.planner.service_context import SERVICE_MASK_VARIABLE, ServiceContext, ServiceProgram, ServiceType

# Recipes write these ports into their connectors' settings, so they are fixed.
_LMCACHE_HTTP_PORT = LMCACHE_PORT + 1
# The server pins its whole memory pool before it answers.
_LMCACHE_TIMEOUT_S = 300.0
_RAY_PORT, _RAY_DASHBOARD_PORT = 6379, 8265
_RAY_TIMEOUT_S = 600.0


def _configure_lmcache_server(context: ServiceContext) -> ServiceProgram:
    service = context.service
    if service.command and service.readiness:
        return ServiceProgram()
    port, http_port = context.reserve_port(LMCACHE_PORT), context.reserve_port(_LMCACHE_HTTP_PORT)
    flags = ("--host", "0.0.0.0", "--port", port, "--http-host", "0.0.0.0", "--http-port", http_port)
    url = f"{format_url(context.node, http_port)}/healthcheck"
    probe = ReadinessProbe(kind="http", target=url, timeout_s=_LMCACHE_TIMEOUT_S)
    return ServiceProgram(command=("lmcache", "server", *flags), ready=(probe,))


def _configure_ray(context: ServiceContext) -> ServiceProgram:
    """The first instance is the head. `ray start` logs the probed line once the head has registered its node."""
    inputs, port = context.builder.inputs, context.get_integer_option("port", _RAY_PORT)
    gpu_count = context.get_integer_option("num_gpus", inputs.layout.gpus_per_node)
    if gpu_count > inputs.layout.gpus_per_node:
        raise PlanError(
            f"service {context.service.name} asks for {gpu_count} GPUs, and a node has {inputs.layout.gpus_per_node}",
            at=(*context.at, "options", "num_gpus"),
            hint="Lower `num_gpus`.",
        )
    probes = [ReadinessProbe(kind="log", target="Ray runtime started", timeout_s=_RAY_TIMEOUT_S)]
    if context.index:
        role_flags = [f"--address={placeholders.format_ip(context.nodes[0])}:{port}"]
    else:
        dashboard_port = context.reserve_port(context.get_integer_option("dashboard_port", _RAY_DASHBOARD_PORT))
        role_flags = ["--head", f"--port={context.reserve_port(port)}", "--dashboard-host=0.0.0.0"]
        role_flags.append(f"--dashboard-port={dashboard_port}")
        # The dashboard's routes may need the job's token.
        address = f"{placeholders.format_ip(context.node)}:{dashboard_port}"
        probes.insert(0, ReadinessProbe(kind="tcp", target=address, timeout_s=_RAY_TIMEOUT_S))
    node_flags = (f"--node-ip-address={placeholders.format_ip(context.node)}", f"--num-gpus={gpu_count}")
    return ServiceProgram(
        command=("ray", "start", *role_flags, *node_flags, "--disable-usage-stats", "--block"),
        default_env={
            SERVICE_MASK_VARIABLE: ",".join(map(str, range(gpu_count))),
            # Ray's memory monitor would kill a worker that offloads to host memory on purpose.
            "RAY_memory_monitor_refresh_ms": "0",
            # Without a terminal, Python would keep the probed line in its buffer.
            "PYTHONUNBUFFERED": "1",
        },
        ready=tuple(probes),
    )


def _define_instrument(placement: str, *options: str) -> ServiceType:
    return ServiceType(placement=placement, start="after_frontend", critical=False, options=options, is_instrument=True)


SERVICE_TYPES = {
    "generic": ServiceType(placement="head", start="after_frontend", critical=False),
    "etcd": ServiceType(placement="infra", start="infra", critical=True),
    "nats": ServiceType(placement="infra", start="infra", critical=True, options=("max_payload_mb",)),
    "mooncake-master": ServiceType(
        placement="infra", start="before_workers", critical=True, options=("store_config", "device_names_by_gpu")
    ),
    "mooncake-store": ServiceType(
        placement="head",
        start="before_workers",
        critical=True,
        options=("egm",),
        configure=configure_mooncake_store,
        image_from="mooncake-master",
    ),
    "lmcache-server": ServiceType(
        placement="workers", start="before_workers", critical=True, configure=_configure_lmcache_server
    ),
    "ray": ServiceType(
        placement="workers",
        start="before_workers",
        critical=True,
        options=("port", "dashboard_port", "num_gpus"),
        configure=_configure_ray,
        starts_leader_first=True,
    ),
    "llm-d-sidecar": ServiceType(
        placement="decode", per="worker", start="before_workers", critical=True, is_companion=True
    ),
    "dcgm-exporter": _define_instrument("workers", "port", "collect_interval_ms", "kind"),
    "node-exporter": _define_instrument("workers", "port", "collect_interval_ms"),
    "process-exporter": _define_instrument("all", "port", "binary"),
    "otel-collector": _define_instrument("head", "port", "binary"),
}


def _imply_lmcache_server(recipe: Recipe) -> list[ServiceConfig]:
    """vLLM's `lmcache-mp` connector talks to a server on its own node."""
    roles = [
        name
        for name, role in recipe.roles.get_present().items()
        if str(role.args.get("connector", recipe.get_engine(role).connector)).lower() == "lmcache-mp"
    ]
    if not roles:
        return []
    placement = ServicePlacement.from_data({"node": roles[0] if len(roles) == 1 else "workers"})
    return [ServiceConfig(name="lmcache-server", type="lmcache-server", placement=placement)]


def _imply_companion_service(recipe: Recipe) -> list[ServiceConfig]:
    """A frontend may run a proxy in front of each decode server."""
    frontend = find_frontend(recipe)
    if not (frontend and frontend.service_type and recipe.roles.decode):
        return []
    return [ServiceConfig.from_data({"name": frontend.service_type, "type": frontend.service_type})]


_IMPLICATIONS = (_imply_lmcache_server, _imply_companion_service)


def list_services(recipe: Recipe) -> list[ServiceConfig]:
    """Return the enabled services in start order: Mooncake's master, the implied ones, then the declared ones.

    A declared service replaces an implied one of the same name or type.
    """
    declared = {label for service in recipe.services for label in (service.name, service.type)}
    implied = [service for imply in _IMPLICATIONS for service in imply(recipe)]
    services = [service for service in implied if declared.isdisjoint((service.name, service.type))]
    services += [service for service in recipe.services if service.enabled]
    return sorted(services, key=lambda service: service.type != "mooncake-master")
