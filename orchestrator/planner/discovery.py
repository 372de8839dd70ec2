"""etcd and NATS, through which Dynamo's processes find each other."""

from typing import Literal

from orchestrator.config.services import ServiceConfig
from orchestrator.engines.context import ExecutionContext
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import format_url
from orchestrator.frontends.base import FrontendPlugin
from orchestrator.frontends.registry import find_frontend
from orchestrator.model import placeholders
from orchestrator.model.plan import ReadinessProbe
from orchestrator.model.records import replace
from orchestrator.planner import services
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.phases import Prerequisites
from orchestrator.planner.service_readiness import apply_readiness_timeout

_READY_TIMEOUT_S = 300.0
_MIB = 1024 * 1024
_NATS_PENDING_MIB = 64
_YEAR_S = 365 * 24 * 3600
_ADDRESS_VARIABLES = ("DYN_TCP_RPC_HOST", "DYN_EVENT_PLANE_HOST")
_RESPONSE_STREAM_VARIABLE = "DYN_TCP_RESPONSE_STREAM_HOST"


def add_discovery(builder: PlanBuilder, setup_steps: tuple[str, ...]) -> Prerequisites:
    """Add etcd and NATS, if the recipe declares them or its Dynamo needs them."""
    inputs, prerequisites = builder.inputs, Prerequisites(setup_steps=setup_steps, after=setup_steps)
    frontend = find_frontend(inputs.recipe) or FrontendPlugin()
    needs_etcd = frontend.uses_dynamo or frontend.uses_etcd
    etcd = _find_service(inputs, "etcd", is_implied=needs_etcd)
    if needs_etcd and not etcd:
        raise PlanError(
            f"{'Dynamo' if frontend.uses_dynamo else frontend.name}'s workers register in etcd,"
            " which the recipe switches off",
            at=("services",),
            hint="Remove `enabled: false`, or name another etcd with `external`.",
        )
    if frontend.uses_etcd and etcd and etcd.external:
        raise PlanError(
            f"{frontend.name} would route to the workers of every job that uses the external etcd",
            at=(*services.locate_service(inputs, etcd), "external"),
            hint="Remove `external`.",
        )
    nats = _find_service(inputs, "nats", is_implied=inputs.uses_dynamo and _needs_nats(inputs))
    env = {}
    if etcd:
        env["ETCD_ENDPOINTS"] = _get_external_url(etcd, "http") or _add_etcd(
            builder, etcd, prerequisites, has_authentication=not frontend.uses_etcd
        )
    if nats:
        env["NATS_SERVER"] = _get_external_url(nats, "nats") or _add_nats(builder, nats, prerequisites)
    if frontend.runs_dynamo:
        env |= _build_dynamo_env(inputs)
    if frontend.uses_dynamo and etcd and etcd.external:
        # Other jobs register there too, and a frontend must not send this job's requests to them.
        env["DYN_NAMESPACE"] = f"job{placeholders.SLURM_JOB_ID}"
    steps = [service.type for service in (etcd, nats) if service and not service.external]
    return replace(prerequisites, after=(*setup_steps, *steps), discovery_env=env)


def _find_service(inputs: PlanInputs, kind: Literal["etcd", "nats"], *, is_implied: bool) -> ServiceConfig | None:
    declared = [service for service in inputs.recipe.services if kind in (service.type, service.name)]
    if len(declared) > 1:
        raise PlanError(f"there are {len(declared)} {kind} services", at=("services",), hint="Keep one.")
    if not declared:
        return ServiceConfig(name=kind, type=kind) if is_implied else None
    if declared[0].enabled and declared[0].type != kind:
        raise PlanError(
            f"the service named {kind} has the type {declared[0].type}",
            at=services.locate_service(inputs, declared[0]),
            hint=f"Give it `type: {kind}`, or another name.",
        )
    return declared[0] if declared[0].enabled else None


def _needs_nats(inputs: PlanInputs) -> bool:
    recipe = inputs.recipe
    envs = [recipe.frontend.env, recipe.environment, *(role.env for role in recipe.roles.get_present().values())]
    planes = [env.get(name) for env in envs for name in ("DYN_REQUEST_PLANE", "DYN_EVENT_PLANE")]
    if "nats" in (recipe.dynamo.request_plane, recipe.dynamo.event_plane, *planes):
        return True
    return inputs.dynamo.needs_nats and not (inputs.dynamo.has_zmq_events and recipe.dynamo.event_plane == "zmq")


def _build_dynamo_env(inputs: PlanInputs) -> dict[str, str]:
    dynamo = inputs.recipe.dynamo
    env = {"DYN_REQUEST_PLANE": str(dynamo.request_plane), "DYN_SKIP_SGLANG_LOG_FORMATTING": "1"}
    if dynamo.event_plane:
        env["DYN_EVENT_PLANE"] = dynamo.event_plane
    if dynamo.source and dynamo.source.wheel:
        env["DYNAMO_VERSION"] = dynamo.source.wheel
        env["DYNAMO_WHEEL_NAME"] = f"ai_dynamo-{dynamo.source.wheel}-py3-none-any.whl"
    if inputs.cluster.shared_ports:
        # Dynamo looks for its address along the default route, which such a host may not have.
        env |= dict.fromkeys(_ADDRESS_VARIABLES, "127.0.0.1") | {_RESPONSE_STREAM_VARIABLE: "lo"}
    return env


def build_address_env(inputs: PlanInputs, node: int) -> dict[str, str]:
    """Keep a Dynamo process on the cluster's `network_interface`. By itself it follows the default route."""
    if not inputs.cluster.network_interface or inputs.cluster.shared_ports:
        return {}
    names = (*_ADDRESS_VARIABLES, *([_RESPONSE_STREAM_VARIABLE] * inputs.dynamo.has_response_stream_address))
    return {name: placeholders.format_ip(node) for name in names if name not in inputs.inherited_env}


def _get_external_url(service: ServiceConfig, scheme: str) -> str | None:
    address = service.external
    return f"{scheme}://{address}" if address and "://" not in address else address


def _add_etcd(
    builder: PlanBuilder, service: ServiceConfig, prerequisites: Prerequisites, *, has_authentication: bool
) -> str:
    """Return the server's URL."""
    services.check_options(builder, service)
    node = services.get_singleton_node(builder.inputs, service)
    client_url, peer_url = (
        format_url(node, builder.ports.allocate_port(node)),
        f"http://127.0.0.1:{builder.ports.allocate_port(node)}",
    )
    argv = (
        "etcd",
        f"--data-dir={placeholders.SCRATCH}/etcd",
        f"--listen-client-urls={client_url}",
        f"--advertise-client-urls={client_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        # A single member has no peers, but by default waits a second to elect itself.
        "--heartbeat-interval=10",
        "--election-timeout=100",
        # The password is random and dies with the job, so a slow hash would only delay each login.
        "--bcrypt-cost=4",
        f"--auth-token-ttl={_YEAR_S}",
    )
    # A probe of kind `etcd` enables authentication.
    probe = ReadinessProbe(kind="etcd", target=client_url, timeout_s=_READY_TIMEOUT_S)
    if not has_authentication:
        probe = replace(probe, kind="http", target=f"{client_url}/health")
    _add_server(builder, service, node, argv, probe, prerequisites)
    return client_url


def _add_nats(builder: PlanBuilder, service: ServiceConfig, prerequisites: Prerequisites) -> str:
    """Return the server's URL."""
    services.check_options(builder, service)
    node = services.get_singleton_node(builder.inputs, service)
    address = f"{placeholders.format_ip(node)}:{builder.ports.allocate_port(node)}"
    lines = [
        f'listen: "{address}"',
        "authorization { token: $NATS_AUTH_TOKEN }",
        f'jetstream {{ store_dir: "{placeholders.SCRATCH}/nats" }}',
    ]
    if (size_mib := service.options.get("max_payload_mb")) is not None:
        if not str(size_mib).isdecimal() or not 0 < int(size_mib) < 2048:
            raise PlanError(
                f"max_payload_mb is {size_mib!r}",
                at=(*services.locate_service(builder.inputs, service), "options", "max_payload_mb"),
                hint="Write a whole number of MiB, from 1 to 2047.",
            )
        # NATS refuses to start with a payload limit above its pending limit.
        lines += [
            f"max_payload: {int(size_mib) * _MIB}",
            f"max_pending: {max(int(size_mib), _NATS_PENDING_MIB) * _MIB}",
        ]
    builder.files["nats.conf"] = "\n".join(lines) + "\n"
    probe = ReadinessProbe(kind="nats", target=address, timeout_s=_READY_TIMEOUT_S)
    argv = ("nats-server", "--config", f"{placeholders.LOGS}/nats.conf")
    _add_server(builder, service, node, argv, probe, prerequisites)
    return f"nats://{address}"


def _add_server(
    builder: PlanBuilder,
    service: ServiceConfig,
    node: int,
    argv: tuple[str, ...],
    probe: ReadinessProbe,
    prerequisites: Prerequisites,
) -> None:
    name = service.type
    if service.container:
        message = f"{name} runs on the node, from the cluster's own build; its `container` is not used"
        builder.add_warning(message, (*services.locate_service(builder.inputs, service), "container"))
    service = services.expand_singleton(builder.inputs, service, node, prerequisites)
    step = services.build_service_step(service, name, name, node, f"{name}.out", argv)
    probe = apply_readiness_timeout(probe, service)
    builder.add_step(replace(step, after=prerequisites.setup_steps, ready=(probe,)), ExecutionContext())
