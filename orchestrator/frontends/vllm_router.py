"""vLLM's router. It gets a static worker list, except that MoRI-IO workers register with it over ZMQ."""

from collections import Counter
from collections.abc import Mapping
from typing import override

from orchestrator.engines.arguments import Flags
from orchestrator.engines.requirements import ServerSpec, WorkerRequirements
from orchestrator.engines.specs import InspectionSpec, ProgramSpec
from orchestrator.frontends.base import FrontendPlugin, PendingCondition, ProbeContext
from orchestrator.frontends.static_router import StaticRouter, count_servers
from orchestrator.frontends.vllm_connectors import MOONCAKE, MORIIO, NIXL, check_mooncake, check_moriio, uses_connector
from orchestrator.model import placeholders
lazy from orchestrator.engines.context import DeploymentContext, ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement

_EXPANSION_FLAG = "intra-node-data-parallel-size"
_DISCOVERY_PORT = "vllm-router-discovery"


def _compute_expansion(context: FrontendContext) -> int:
    """Return the number of data-parallel ranks into which the router expands every URL."""
    # The router numbers the ranks of each URL from 0, and a worker's later nodes start at another rank.
    if any(len(endpoint.servers) > 1 for endpoint in context.endpoints):
        return 1
    sizes = {
        endpoint.placement.role: endpoint.servers[0].dp_size if len(endpoint.placement.nodes) == 1 else 1
        for endpoint in context.endpoints
    }
    if len(set(sizes.values())) == 1:
        return max(sizes.values())
    # A NIXL prefill rank returns its own address, so the router need not choose the rank.
    if all(endpoint.connectors == (NIXL,) for endpoint in context.endpoints):
        return 1
    raise context.make_error(
        f"it has one --{_EXPANSION_FLAG}, and a server has {sizes['prefill']} data-parallel ranks in prefill"
        f" and {sizes['decode']} in decode",
        f"Give both roles the same `data-parallel-size`, or use {NIXL} alone.",
        ("roles", "decode", "args"),
    )


def _get_connector_name(context: FrontendContext) -> str | None:
    """Return the value of `--kv-connector`, or None for the router's default."""
    names = {MORIIO: "moriio", MOONCAKE: "mooncake"}
    return next((name for connector, name in names.items() if uses_connector(context, connector)), None)


class VllmRouterFrontend(StaticRouter):
    name = "vllm-router"
    engine_names = ("vllm",)
    command = ("vllm-router",)
    disaggregation_flag = "--vllm-pd-disaggregation"
    metrics_host = "127.0.0.1"
    log_label = "vllm-router"
    generated_flags = ("vllm-discovery-address",)
    lists_every_server = True
    sets_process_title = True
    has_native_build = True
    inspection = InspectionSpec(
        package="vllm_router",
        distribution="vllm-router",
        recorded_distributions=("vllm.router",),
        programs=(ProgramSpec(name="vllm-router", parser_functions=("vllm_router.launch_router:parse_router_args",)),),
    )

    @override
    def build_worker_requirements(
        self, deployment: DeploymentContext, node: int, discovery_env: Mapping[str, str]
    ) -> WorkerRequirements:
        return WorkerRequirements(
            expands_local_dp=True,
            moriio_routing="discovery",
            discovery_address=(placeholders.format_ip(node), deployment.ports.get_named_port(node, _DISCOVERY_PORT)),
            has_mooncake_bootstrap=True,
        )

    @override
    def check_deployment(self, context: FrontendContext) -> None:
        if uses_connector(context, MORIIO):
            check_moriio(context)
        elif uses_connector(context, MOONCAKE):
            check_mooncake(context, allows_rank_servers=False)
        required = {_EXPANSION_FLAG: _compute_expansion(context), "kv-connector": _get_connector_name(context)}
        for flag, value in required.items():
            if value and str(context.flags.get(flag, value)) != str(value):
                message = f"--{flag} is {context.flags[flag]}, and the workers need {value}"
                raise context.make_error(message, "Remove it.", context.locate_flag(flag))

    @override
    def allows_replicas(self, context: FrontendContext) -> bool:
        return not uses_connector(context, MORIIO)

    @override
    def waits_for_workers(self, context: FrontendContext) -> bool:
        """A MoRI-IO worker registers while it loads, and exits if it cannot reach the router."""
        return not uses_connector(context, MORIIO)

    @override
    def build_worker_arguments(self, context: FrontendContext, placement: FrontendPlacement) -> list[str]:
        if not uses_connector(context, MORIIO):
            return super().build_worker_arguments(context, placement)
        port = context.deployment.ports.get_named_port(placement.node, _DISCOVERY_PORT)
        return [self.disaggregation_flag, "--vllm-discovery-address", f"0.0.0.0:{port}"]

    @override
    def get_bootstrap_port(self, server: ServerSpec) -> str | None:
        return server.bootstrap_port or server.handshake_port

    @override
    def build_default_flags(self, context: FrontendContext, execution: ExecutionContext) -> Flags:
        expansion = _compute_expansion(context)
        return {
            _EXPANSION_FLAG: expansion if expansion > 1 else None,
            "worker-startup-timeout-secs": context.startup_timeout_s,
            "kv-connector": _get_connector_name(context),
        }

    @override
    def count_instances(self, context: FrontendContext) -> Counter[str]:
        """`/workers` omits the workers that have registered."""
        if uses_connector(context, MORIIO):
            return Counter()
        expansion = _compute_expansion(context)
        return Counter({role: count * expansion for role, count in count_servers(context).items()})

    @override
    async def check_readiness(self, context: ProbeContext) -> PendingCondition | None:
        if context.expected_instances:
            return await super().check_readiness(context)
        # With discovery, `/health` answers 503 until a worker of each role has registered.
        return await FrontendPlugin.check_readiness(self, context)
