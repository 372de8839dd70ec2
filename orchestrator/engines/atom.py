"""ATOM, AMD's engine for ROCm: one server for each worker, on a single node."""

from collections.abc import Mapping
from typing import Any, override

from orchestrator.engines.arguments import (
    EngineArgs,
    format_compact_json,
    format_flags,
    format_json_port,
    normalize_flag_name,
    normalize_flags,
)
from orchestrator.engines.base import SIMULATED_EXPERT_ROUTING, EnginePlugin
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import LMCACHE_PORT
from orchestrator.engines.requirements import ServerSpec
from orchestrator.engines.specs import (
    CachePolicy,
    HubArgument,
    InspectionSpec,
    MetricNames,
    Parallelism,
    ProcessSpec,
    ProgramSpec,
    WorkerSpec,
    select_metrics,
)
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.engines.context import WorkerContext
lazy from orchestrator.engines.dynamo import DynamoCapabilities

_MODULE = "atom.entrypoints.openai_server"
_GENERATED_FLAGS = ("model", "host", "server-port", "grpc-port", "tp", "tensor-parallel-size", "kv-transfer-config")
# srt-slurm's own keys among the role's `args`. ATOM has no such flags.
_RECIPE_KEYS = ("grpc-mode", "extra-kv-connectors")
# A worker has TP times these many GPUs.
_SPLITTING_FLAGS = ("pipeline-parallel-size", "prefill-context-parallel-size", "data-parallel-size")
_LOCAL_DP_FLAG = "data-parallel-size-local"


class AtomEngine(EnginePlugin):
    name = "atom"
    display_name = "ATOM"
    inspection = InspectionSpec(
        package="atom",
        distribution="atom",
        recorded_distributions=("atom", "amd-aiter", "aiter", "(amd-)?mori"),
        source_directories=("/app/ATOM",),
        programs=(ProgramSpec(name=_MODULE, parser_functions=("atom.entrypoints.openai.api_server:main",)),),
    )
    flag_aliases = frozendict(
        pp=("pipeline-parallel-size",),
        dp=("data-parallel-size",),
        context=("max-model-len",),
        memory_share=("gpu-memory-utilization",),
        page_size=("block-size",),
        kv_dtype=("kv-cache-dtype",),
        dp_attention=("enable-dp-attention",),
        overrides=("hf-overrides",),
    )
    # There is no `in_flight`: ATOM counts tokens only when a request ends, so a long request would look stalled.
    metrics = MetricNames(
        requests=select_metrics("atom:requests_finished_total"),
        output_tokens=select_metrics("atom:generation_tokens_total"),
        prompt_tokens=select_metrics("atom:prefix_cache_full_tokens_total"),
        cached_tokens=select_metrics("atom:prefix_cache_cached_tokens_total"),
        progress=select_metrics("atom:kv_cache_blocks_used", "atom:prompt_tokens_total"),
    )
    # The engine core and then the API server each refresh their figures once a second.
    counter_lag_s = 2.5
    draft_model_flags = (HubArgument(("draft-model",)),)
    synthetic_acceptance_flags = ("spec-decode-acceptance-length", "spec-decode-acceptance-rate")
    simulation_patterns = frozendict(
        {r"--load[-_]dummy": "the weights are dummy weights", r"--fake[-_]eplb": SIMULATED_EXPERT_ROUTING}
    )
    accepts_any_context_length = True
    adapts_moe_layers = True

    @override
    def build_worker(self, context: WorkerContext) -> WorkerSpec:
        placement, ports, flags = context.placement, context.deployment.ports, normalize_flags(context.role.args)
        _check_worker(context)
        node, is_grpc = placement.leader_node, bool(flags.get("grpc-mode"))
        port = context.allocate_http_port(node)
        server = ServerSpec(
            node=node,
            port=ports.allocate_port(node) if is_grpc else port,
            scheme="grpc" if is_grpc else "http",
            gpus=placement.gpus,
            dp_size=self.get_parallelism(self.parse_args(context.role.args), placement.gpu_count).attention_dp,
            # Each rank adds its index to this port.
            handshake_port=ports.allocate_port(node, placement.gpu_count) if context.role_flags else None,
        )
        generated_flags = {
            "model": context.execution.model_directory,
            "host": "0.0.0.0",
            "server-port": port,
            "grpc-port": server.port if is_grpc else None,
            "kv-transfer-config": _build_transfer_config(context, server),
        }
        # Older releases take each flag in one spelling only, and some have underscores.
        user_flags = {
            key: value for key, value in context.role.args.items() if normalize_flag_name(key) not in _RECIPE_KEYS
        }
        tp = str(_get_tp_size(context))
        process = ProcessSpec(
            nodes=(node,),
            gpus=placement.gpus,
            argv=["python3", "-m", _MODULE, "-tp", tp, *format_flags(generated_flags | user_flags)],
            env={"ATOM_HOST_IP": server.host},
            port=port,
            server=server,
            instance_count=1,
        )
        has_cache = "no-enable-prefix-caching" not in flags or "extra-kv-connectors" in flags
        return WorkerSpec(processes=[process], cache=CachePolicy(is_enabled=has_cache))

    @override
    def get_model_name(self, recipe: Recipe, dynamo: DynamoCapabilities, model_directory: str) -> str | None:
        return super().get_model_name(recipe, dynamo, model_directory) or model_directory

    @override
    def get_parallelism(self, args: EngineArgs, gpu_count: int) -> Parallelism:
        """TP takes the GPUs that the other sizes leave. With DP attention, each of its ranks is a group."""
        pp, cp, dp = map(args.get_size, _SPLITTING_FLAGS)
        dp = args.get_size(_LOCAL_DP_FLAG) if args.get_value(_LOCAL_DP_FLAG) else dp
        tp, has_dp_attention = max(gpu_count // (pp * cp * dp), 1), args.is_enabled("dp_attention")
        has_ep = args.is_enabled("enable-expert-parallel")
        return Parallelism(
            rank_count=tp * pp * cp * dp,
            attention_dp=tp * dp if has_dp_attention else dp,
            attention_tp=1 if has_dp_attention else tp,
            dense_tp=1 if has_dp_attention else tp,
            expert_groups=tp * dp if has_ep else 1,
            expert_tp=1 if has_ep else tp,
            moe_weight_shards=gpu_count,
            tp_divisors=(),
        )


def _check_worker(context: WorkerContext) -> None:
    placement, flags = context.placement, normalize_flags(context.role.args)
    context.reject_flags(*_GENERATED_FLAGS)
    if len(placement.nodes) > 1:
        raise PlanError(
            f"{placement.role}: an ATOM worker must fit on one node, and has {placement.gpu_count} GPUs",
            at=("roles", placement.role, "gpus"),
            hint=f"Give each worker at most {context.deployment.gpus_per_node} GPUs.",
        )
    if "connector" in context.settings.given and context.settings.connector != "mooncake":
        message = f"ATOM has no connector `{context.settings.connector}`"
        raise context.make_setting_error("connector", message, "Use `mooncake`.")
    if flags.get("grpc-mode") and context.parse_count(flags, "api-server-count") > 1:
        raise context.make_flag_error("api-server-count", "grpc-mode needs a single API server", "Remove it.")


def _get_tp_size(context: WorkerContext) -> int:
    flags, gpu_count = normalize_flags(context.role.args), context.placement.gpu_count
    tp = gpu_count
    # ATOM starts TP ranks for each data-parallel rank of this node.
    local_names = {"data-parallel-size": _LOCAL_DP_FLAG} if _LOCAL_DP_FLAG in flags else {}
    for name in (local_names.get(name, name) for name in _SPLITTING_FLAGS):
        tp, remainder = divmod(tp, size := context.parse_count(flags, name))
        if remainder:
            message = f"{name} is {size}, which leaves no whole tensor-parallel size for {gpu_count} GPUs"
            raise context.make_flag_error(name, message, "Make the parallel sizes divide the GPUs of one worker.")
    return tp


def _build_transfer_config(context: WorkerContext, server: ServerSpec) -> str | None:
    """Return Mooncake for a prefill or decode worker, and the role's `extra-kv-connectors`."""
    extra_connectors = normalize_flags(context.role.args).get("extra-kv-connectors", [])
    if not isinstance(extra_connectors, list) or not all(isinstance(each, dict) for each in extra_connectors):
        message = "extra-kv-connectors is not a list of maps"
        raise context.make_flag_error("extra-kv-connectors", message, "Give each connector's keys and values.")
    connectors = [_add_lmcache_port(connector) for connector in extra_connectors]
    if server.handshake_port:
        protocol = context.settings.mooncake_protocol
        mooncake = {
            "kv_role": "kv_producer" if context.placement.role == "prefill" else "kv_consumer",
            "kv_connector": "mooncake",
            "proxy_ip": server.host,
            "handshake_port": format_json_port(server.handshake_port),
        }
        connectors.insert(0, mooncake | ({"protocol": protocol} if protocol else {}))
    if len(connectors) > 1:
        return format_compact_json({"kv_connector": "multi", "connectors": connectors})
    return format_compact_json(connectors[0]) if connectors else None


def _add_lmcache_port(connector: dict[str, Any]) -> Mapping[str, Any]:
    extra = connector.get("kv_connector_extra_config") or {}
    if connector.get("kv_connector") != "lmcache_mp" or not isinstance(extra, dict):
        return connector
    return connector | {"kv_connector_extra_config": {"lmcache.mp.port": LMCACHE_PORT} | extra}
