"""llm-d's plug-in: the EPP, Envoy in front of it, and a sidecar in front of each decode server."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, override

lazy import yaml

from orchestrator.engines.ports import format_url
from orchestrator.engines.requirements import ServerSpec, WorkerRequirements
from orchestrator.frontends.base import CompanionSpec, FrontendSpec, PendingCondition, ProbeContext
from orchestrator.frontends.static_router import StaticRouter
from orchestrator.frontends.vllm_connectors import NIXL
from orchestrator.model import placeholders
from orchestrator.model.plan import ReadinessProbe
lazy from orchestrator.engines.context import DeploymentContext, ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement
lazy from orchestrator.frontends.llm_d.envoy import render_envoy_config
lazy from orchestrator.frontends.llm_d.epp_config import always_uses_prefill, build_epp_config, check_epp_config

_POOL = "slurmserve"
_ENDPOINTS_FILE = "llm-d-endpoints.yaml"
_EPP_FILE = "llm-d-epp-config.yaml"
_ENVOY_FILE = "llm-d-envoy.json"
_RANK_PROXY_FILE = "llm_d_dp_rank_proxy.py"
_EVENT_PORT = "llm-d-kv-events"
# The sidecar knows one bootstrap port for all prefill workers.
_SGLANG_BOOTSTRAP_PORT = 8998
_GENERATED_FLAGS = ("pool-name", "pool-namespace", "config-file", "config-text", "secure-serving")
_READY_ENDPOINTS = re.compile(r"^llm_d_epp_ready_endpoints(?:\{.*\})? (\S+)", re.MULTILINE)
_QUERY_RANK_VARIABLE = "SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK"


def _get_routed_port(deployment: DeploymentContext, role: str, server: ServerSpec) -> str:
    """Return the port of a decode server's sidecar, and any other server's own port."""
    return deployment.ports.get_named_port(server.node, f"sidecar-{server.port}") if role == "decode" else server.port


def _list_rank_ports(context: FrontendContext, role: str, server: ServerSpec) -> list[str]:
    """Return a proxy's port for each data-parallel rank that the EPP chooses, if SGLang serves several on one port."""
    if role == "decode" or server.dp_size == 1 or context.get_engine_name(role) != "sglang":
        return []
    ports = context.deployment.ports
    return [ports.get_named_port(server.node, f"rank-{rank}-{server.port}") for rank in range(server.dp_size)]


def _list_epp_endpoints(context: FrontendContext) -> Iterator[dict[str, Any]]:
    for endpoint in context.endpoints:
        role = endpoint.placement.role
        for index, server in enumerate(endpoint.servers):
            ports = _list_rank_ports(context, role, server) or [_get_routed_port(context.deployment, role, server)]
            for rank, port in enumerate(ports):
                yield {
                    "name": f"{endpoint.placement.name}-{index}" + (f"-dp{rank}" if len(ports) > 1 else ""),
                    "namespace": _POOL,
                    "address": server.host,
                    "port": port,
                    "labels": {
                        "llm-d.ai/role": "both" if role == "agg" else role,
                        "llm-d.ai/engine-type": context.get_engine_name(role),
                    },
                }


def _build_sidecars(context: FrontendContext) -> Iterator[CompanionSpec]:
    for endpoint in context.list_endpoints("decode"):
        is_sglang = context.get_engine_name("decode") == "sglang"
        for index, server in enumerate(endpoint.servers):
            port = _get_routed_port(context.deployment, "decode", server)
            yield CompanionSpec(
                name=f"{endpoint.placement.name}-{index}",
                kind="service",
                node=server.node,
                argv=(
                    "pd-sidecar",
                    f"--port={port}",
                    f"--model-server-port={server.port}",
                    f"--kv-connector={'sglang' if is_sglang else 'nixlv2'}",
                    "--secure-proxy=false",
                ),
                env={"SGLANG_BOOTSTRAP_PORT": context.list_servers("prefill")[0].bootstrap_port or ""}
                if is_sglang
                else {},
                gpus=server.gpus,
                ready=ReadinessProbe(kind="http", target=f"{format_url(server.node, port)}/health"),
            )


def _build_rank_proxies(context: FrontendContext) -> Iterator[CompanionSpec]:
    routes_by_node: dict[int, dict[str, str]] = defaultdict(dict)
    for role in ("prefill", "agg"):
        for server in context.list_servers(role):
            for rank, port in enumerate(_list_rank_ports(context, role, server)):
                routes_by_node[server.node][port] = f"{port}={server.url}#{rank}"
    for node, routes in routes_by_node.items():
        yield CompanionSpec(
            name=f"dp-rank-proxy-{node}",
            kind="worker_proxy",
            node=node,
            argv=(_RANK_PROXY_FILE, *routes.values()),
            ready=ReadinessProbe(kind="tcp", target=format_url(node, list(routes)[-1])),
        )


def _check_sglang_transfer(context: FrontendContext) -> None:
    backends = {context.parse_role_args(role).get_value("transfer") or "mooncake" for role in ("prefill", "decode")}
    if backends not in ({"nixl"}, {"mooncake"}):
        message = f"the sidecar has no protocol for the transfer backend {' with '.join(sorted(map(str, backends)))}"
        raise context.make_error(message, "Use nixl or mooncake in both roles.", ("roles", "decode", "args"))
    servers = context.list_servers("prefill")
    if len({server.bootstrap_port for server in servers}) > 1:
        raise context.make_error(
            "the sidecar uses one bootstrap port for all prefill workers, and theirs differ",
            "Give each prefill worker its own node, with `resources.spread_workers: true`.",
            ("roles", "prefill"),
        )
    recipe = context.deployment.recipe
    for name, role in recipe.roles.get_present().items() if servers[0].dp_size > 1 else ():
        value = context.deployment.get_variable(_QUERY_RANK_VARIABLE, role.env | recipe.environment) or ""
        if value.lower() not in ("1", "true", "yes", "y"):
            message = "SGLang rejects the data-parallel rank that the EPP chooses for a prefill"
            raise context.make_error(message, f"Set {_QUERY_RANK_VARIABLE}=1 in both roles.", ("roles", name))


class LlmdFrontend(StaticRouter):
    name = "llm-d"
    engine_names = ("vllm", "sglang")
    command = ("epp",)
    service_type = "llm-d-sidecar"
    runs_setup_script = False
    supports_replicas = False
    can_skip_prefill = True
    lists_every_server = True
    generated_flags = (*_GENERATED_FLAGS, "grpc-port", "grpc-health-port", "metrics-port")

    @override
    def build_worker_requirements(
        self, deployment: DeploymentContext, node: int, discovery_env: Mapping[str, str]
    ) -> WorkerRequirements:
        def build_kv_event_fields(role: str, server: ServerSpec) -> dict[str, str]:
            """The EPP attributes an event to the endpoint that its topic names."""
            port = deployment.ports.get_named_port(node, _EVENT_PORT)
            return {
                "endpoint": f"tcp://{placeholders.format_ip(node)}:{port}",
                "topic": f"kv@{server.host}:{_get_routed_port(deployment, role, server)}@{deployment.model_name}",
            }

        return WorkerRequirements(build_kv_event_fields=build_kv_event_fields, bootstrap_port=_SGLANG_BOOTSTRAP_PORT)

    @override
    def check_deployment(self, context: FrontendContext) -> None:
        context.require_http_workers()
        engine_name = context.require_single_engine()
        check_epp_config(context)
        if context.is_disaggregated and engine_name == "sglang":
            _check_sglang_transfer(context)
        elif not all(NIXL in endpoint.connectors for endpoint in context.list_endpoints("decode")):
            message = f"the sidecar needs {NIXL} in vLLM's decode workers"
            raise context.make_error(message, "Set `engine.connector: nixl`.", ("roles", "decode"))

    @override
    def build_process(
        self, context: FrontendContext, placement: FrontendPlacement, execution: ExecutionContext
    ) -> FrontendSpec:
        ports, node, directory = context.deployment.ports, placement.node, execution.log_directory
        grpc_port, health_port, metrics_port = (ports.allocate_port(node) for _ in range(3))
        epp_config = build_epp_config(
            context, f"{directory}/{_ENDPOINTS_FILE}", ports.get_named_port(node, _EVENT_PORT)
        )
        files = {
            _ENDPOINTS_FILE: yaml.safe_dump({"endpoints": list(_list_epp_endpoints(context))}, sort_keys=False),
            _EPP_FILE: yaml.safe_dump(epp_config, sort_keys=False),
            _ENVOY_FILE: render_envoy_config(placement.port, grpc_port, f"{directory}/llm-d-envoy-access.log"),
        }
        envoy = CompanionSpec(
            name="envoy",
            kind="ingress",
            node=node,
            # Hot restart takes a socket name that is the same for every Envoy on the node.
            argv=("envoy", "-c", f"{directory}/{_ENVOY_FILE}", "--disable-hot-restart"),
            ready=ReadinessProbe(kind="tcp", target=placement.url),
        )
        return FrontendSpec(
            # A Go Boolean flag takes its value only after `=`.
            command=(*self.command, "--secure-serving=false"),
            flags={
                "pool-name": _POOL,
                "pool-namespace": _POOL,
                "config-file": f"{directory}/{_EPP_FILE}",
                "grpc-port": grpc_port,
                "grpc-health-port": health_port,
                "metrics-port": metrics_port,
            },
            files=files,
            log_name=f"llm-d-epp_{placement.index}",
            waits_for_workers=True,
            ready=ReadinessProbe(kind="tcp", target=format_url(node, grpc_port)),
            metrics_url=f"{format_url(node, metrics_port)}/metrics",
            companions=(*_build_rank_proxies(context), *_build_sidecars(context), envoy),
        )

    @override
    def count_instances(self, context: FrontendContext) -> Counter[str]:
        roles = (endpoint["labels"]["llm-d.ai/role"] for endpoint in _list_epp_endpoints(context))
        return Counter("prefill" if role == "prefill" else "decode" for role in roles)

    @override
    def is_stateful(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        """Any plug-in may store prefixes or sessions."""
        return True

    @override
    def has_conditional_prefill(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        return context.is_disaggregated and not always_uses_prefill(context)

    @override
    async def check_readiness(self, context: ProbeContext) -> PendingCondition | None:
        """The EPP counts an endpoint as ready once it has scraped that endpoint's metrics."""
        response = await context.fetch_response(context.metrics_url)
        ready_count = sum(map(float, _READY_ENDPOINTS.findall(response.text))) if response is not None else 0
        expected_count = context.expected_instances.total()
        if ready_count >= expected_count:
            return None
        return PendingCondition(f"the EPP at {context.metrics_url} ({ready_count:g} of {expected_count} endpoints)")
