"""The command line and the ports of each process of an SGLang worker."""

from collections.abc import Mapping

from msgspec import Struct

from orchestrator.engines.arguments import Flags, format_flags, normalize_flags, omit_flags
from orchestrator.engines.ports import LMCACHE_PORT
from orchestrator.engines.requirements import ServerLauncher, ServerSpec
from orchestrator.engines.specs import ProcessSpec, SidecarSpec
from orchestrator.model import placeholders
lazy from orchestrator.engines.context import WorkerContext

# SGLang derives further ports from those that it is given (`PortArgs` in its server_args.py): up to 13 and
# one for each rank above --dist-init-addr, which is 233 above --port for DP attention on a single node.
_DERIVED_PORT_COUNT = 14
_DP_ATTENTION_PORT_OFFSET = 233

_GENERATED_FLAGS = (
    "model-path",
    "served-model-name",
    "nccl-port",
    "port",
    "disaggregation-bootstrap-port",
    "grpc-http-sidecar-port",
    "smg-http-sidecar-port",
)
GRPC_MODE_FLAGS = ("grpc-mode", "smg-grpc-mode")
_RUST_SERVER_VARIABLE = "SGLANG_RUST_SERVER"
# With context parallelism, SGLang enables DP attention by itself for some models.
_DP_ATTENTION_FLAGS = (
    "enable-dp-attention",
    "enable-nsa-prefill-context-parallel",
    "enable-dsa-prefill-context-parallel",
    "enable-prefill-context-parallel",
    "enable-prefill-cp",
)


class _RankLayout(Struct, frozen=True, kw_only=True):
    replica_count: int
    attention_dp: int
    tp: int
    pp: int

    @property
    def dp_rank_count(self) -> int:
        return self.replica_count * self.attention_dp

    def count_listeners(self, node_rank: int, node_count: int) -> int:
        """The Rust server has a listener for each data-parallel rank, on the node of that rank's first scheduler."""
        if self.attention_dp == 1:
            return 0 if node_rank else self.replica_count
        node_tp = max(self.tp // max(node_count // self.pp, 1), 1)
        first_ranks = range(0, self.tp, max(self.tp // self.attention_dp, 1))
        return sum(rank // node_tp == node_rank for rank in first_ranks)


def build_processes(context: WorkerContext, aliases: Mapping[str, tuple[str, ...]]) -> list[ProcessSpec]:
    """Return one process for each node. `aliases` holds the flags of each parallel size."""
    deployment, placement, ports = context.deployment, context.placement, context.deployment.ports
    user_flags, layout = normalize_flags(context.role.args), _parse_layout(context, aliases)
    serves_native_grpc = context.launch_mode == "sidecar" or deployment.requirements.uses_native_grpc
    shared_flags = {
        "model-path": context.execution.model_directory,
        "served-model-name": deployment.model_name,
        "host": "0.0.0.0",
    } | context.role_flags
    if not {"enable-metrics", "enable_metrics"} & context.role.args.keys():
        shared_flags["enable-metrics"] = True
    if context.role_flags and context.launch_mode != "dynamo_worker":
        # The warm-up request of a disaggregated server has no peer, and may block until its timeout.
        shared_flags["skip-server-warmup"] = True
    if len(placement.nodes) > 1:
        init_port = ports.allocate_port(placement.leader_node, _DERIVED_PORT_COUNT + placement.gpu_count)
        shared_flags |= {
            "dist-init-addr": f"{placeholders.format_ip(placement.leader_node)}:{init_port}",
            "nnodes": len(placement.nodes),
        }
    if serves_native_grpc:
        return _build_grpc_processes(context, layout, shared_flags, user_flags)
    return _build_python_processes(context, layout, shared_flags, user_flags)


def _parse_layout(context: WorkerContext, aliases: Mapping[str, tuple[str, ...]]) -> _RankLayout:
    flags = normalize_flags(context.role.args)
    dp, attention_dp, tp, pp = (
        max(context.parse_count(flags, flag) for flag in aliases[setting])
        for setting in ("dp", "attention_dp", "tp", "pp")
    )
    if "enable-dp-attention" in flags and attention_dp == 1:
        dp, attention_dp = 1, dp
    return _RankLayout(replica_count=dp, attention_dp=attention_dp, tp=tp, pp=pp)


def _build_python_processes(
    context: WorkerContext, layout: _RankLayout, shared_flags: Flags, user_flags: Flags
) -> list[ProcessSpec]:
    """Return the processes of Dynamo's Python worker, or of SGLang's Python server."""
    placement, ports = context.placement, context.deployment.ports
    is_dynamo, build_launcher = context.launch_mode == "dynamo_worker", context.deployment.requirements.build_launcher
    is_grpc = not is_dynamo and any(flag in user_flags for flag in GRPC_MODE_FLAGS)
    requested_port, bootstrap_port = user_flags.get("disaggregation-bootstrap-port"), None
    if placement.role == "prefill":
        bootstrap_port = ports.prefer_port(
            placement.leader_node, requested_port or context.deployment.requirements.bootstrap_port, placement.name
        )
    # On decode the flag names the prefill side's port, and binds nothing.
    shared_flags = shared_flags | {"disaggregation-bootstrap-port": bootstrap_port or requested_port}
    processes = []
    for rank, node in enumerate(placement.nodes):
        port = context.allocate_http_port(node, user_flags.get("port"), _count_http_ports(context, layout))
        flags = (
            shared_flags | {"port": port} | _build_rank_flags(context, layout, rank) | _build_event_flags(context, node)
        )
        http_port, server = None if is_dynamo else port, None
        if is_dynamo:
            flags |= context.build_dynamo_flags(rank)
        elif not rank:
            server = ServerSpec(
                node=node,
                port=port,
                scheme="grpc" if is_grpc else "http",
                bootstrap_port=bootstrap_port,
                gpus=placement.gpus,
                dp_size=layout.dp_rank_count,
            )
            if is_grpc:
                http_port = flags["grpc-http-sidecar-port"] = ports.allocate_port(node)
        launcher = ServerLauncher(module="dynamo.sglang" if is_dynamo else "sglang.launch_server")
        if build_launcher:
            launcher = build_launcher(placement.role, node)
        flags |= omit_flags(user_flags, *_GENERATED_FLAGS)
        processes.append(
            ProcessSpec(
                nodes=(node,),
                gpus=placement.gpus,
                argv=["python3", "-m", launcher.module, *launcher.args, *format_flags(flags)],
                default_env=_build_default_env(context) | launcher.env,
                port=None if rank else http_port,
                server=server,
                metrics_port=http_port,
                exports_metrics=not rank or (layout.dp_rank_count > 1 and (is_dynamo or "enable-metrics" in flags)),
                instance_count=0 if rank else _count_instances(context, user_flags),
            )
        )
    return processes


def _build_grpc_processes(
    context: WorkerContext, layout: _RankLayout, shared_flags: Flags, user_flags: Flags
) -> list[ProcessSpec]:
    """Return the processes of a server with native gRPC. Listener k of a node binds k above both of its ports."""
    placement = context.placement
    # An image that runs SGLang from a checkout would try to rebuild the gRPC extension, and has no cargo.
    default_env = _build_default_env(context) | {"SGLANG_RUST_BUILD_MODE": "never"}
    if context.deployment.dynamo.has_sglang_rust_protocol:
        default_env[_RUST_SERVER_VARIABLE] = "1"
    is_rust = (default_env | context.env).get(_RUST_SERVER_VARIABLE, "").lower() in ("1", "true")
    # The Rust server has the bootstrap registry on its HTTP port, and rejects another.
    if placement.role == "prefill" and not is_rust:
        bootstrap_port = context.deployment.ports.allocate_port(placement.leader_node)
        shared_flags = shared_flags | {"disaggregation-bootstrap-port": bootstrap_port}
    user_flags = omit_flags(user_flags, *_GENERATED_FLAGS, "host", "grpc-port", "disaggregation-mode")
    if not {"incremental-streaming-output", "incremental_streaming_output"} & context.role.args.keys():
        # Dynamo reads each chunk as a delta. Cumulative chunks would repeat text and inflate token counts.
        user_flags["incremental-streaming-output"] = True
    processes = []
    for rank, node in enumerate(placement.nodes):
        listener_count = layout.count_listeners(rank, len(placement.nodes)) if is_rust else int(not rank)
        port = context.allocate_http_port(node, count=max(_count_http_ports(context, layout), listener_count))
        flags = (
            shared_flags | {"port": port} | _build_rank_flags(context, layout, rank) | _build_event_flags(context, node)
        )
        server = sidecar = None
        if listener_count:
            flags["grpc-port"] = grpc_port = context.allocate_grpc_port(node, listener_count)
            if context.launch_mode == "sidecar":
                # Decode fetches the KV cache from the prefill node that holds it.
                bootstrap_host = placeholders.format_ip(node) if placement.role == "prefill" else None
                sidecar = SidecarSpec(grpc_port=grpc_port, flags={"bootstrap-host": bootstrap_host})
            else:
                server = ServerSpec(
                    node=node, port=grpc_port, scheme="grpc", gpus=placement.gpus, dp_size=listener_count
                )
        flags |= user_flags
        processes.append(
            ProcessSpec(
                nodes=(node,),
                gpus=placement.gpus,
                argv=["python3", "-m", "sglang.launch_server", *format_flags(flags)],
                default_env=default_env,
                port=port if listener_count else None,
                server=server,
                sidecar=sidecar,
                metrics_port=port,
                exports_metrics="enable-metrics" in flags and (not rank or layout.dp_rank_count > 1),
                instance_count=int(listener_count > 0),
            )
        )
    return processes


def _build_rank_flags(context: WorkerContext, layout: _RankLayout, rank: int) -> Flags:
    nodes = context.placement.nodes
    return {
        # Each replica would bind the same port. Without the flag, each finds a free one.
        "nccl-port": context.deployment.ports.allocate_port(nodes[rank]) if layout.replica_count == 1 else None,
        "node-rank": rank if len(nodes) > 1 else None,
    }


def _build_event_flags(context: WorkerContext, node: int) -> Flags:
    if not context.role.kv_events:
        return {}
    # Each data-parallel rank adds its index to this port.
    return context.build_kv_event_flags(context.deployment.ports.allocate_port(node, context.placement.gpu_count))


def _count_http_ports(context: WorkerContext, layout: _RankLayout) -> int:
    flags = normalize_flags(context.role.args)
    has_dp_attention = layout.attention_dp > 1 or any(flag in flags for flag in _DP_ATTENTION_FLAGS)
    if len(context.placement.nodes) > 1 or not has_dp_attention:
        return 1
    return _DP_ATTENTION_PORT_OFFSET + _DERIVED_PORT_COUNT + context.placement.gpu_count


def _build_default_env(context: WorkerContext) -> dict[str, str]:
    # SGLang takes its own exit after SIGTERM for a crash: it runs py-spy, and waits 60 s for CUDA core dumps.
    env = {"SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0"}
    if (context.get_variable("SGLANG_CUDA_COREDUMP") or "").lower() not in ("1", "true"):
        env["SGLANG_CUDA_COREDUMP_BEFORE_CRASH"] = "0"
    flags = normalize_flags(context.role.args)
    if "enable-lmcache" in flags and "lmcache-config-file" not in flags and "LMCACHE_MP_HOST" not in context.env:
        env |= {"LMCACHE_MP_HOST": "127.0.0.1", "LMCACHE_MP_PORT": str(LMCACHE_PORT)}
    return env


def _count_instances(context: WorkerContext, flags: Flags) -> int:
    """Dynamo's gateway runs one process for each tokenizer worker, and each of them registers."""
    if context.launch_mode != "dynamo_worker" or not context.deployment.dynamo.has_sglang_gateway:
        return 1
    default_flags = {"gateway-workers": context.get_variable("DYN_SGL_GATEWAY_WORKERS") or 1}
    gateway_count = context.parse_count(default_flags | flags, "gateway-workers")
    return max(gateway_count, context.parse_count(flags, "tokenizer-worker-num"))
