"""TokenSpeed: inside Dynamo's worker, or as a headless engine that connects to the router over ZMQ."""

from collections.abc import Mapping
from typing import Any, override

from orchestrator.engines.arguments import (
    EngineArgs,
    Flags,
    format_flags,
    format_value,
    normalize_flag_name,
    normalize_flags,
    omit_flags,
)
from orchestrator.engines.base import SIMULATED_KV_TRANSFER, EnginePlugin
from orchestrator.engines.errors import PlanError
from orchestrator.engines.requirements import ServerSpec
from orchestrator.engines.specs import (
    KEEP_ENVIRONMENT_COMMAND,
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
from orchestrator.model import placeholders
lazy from orchestrator.engines.context import WorkerContext

# The leader binds --dist-init-addr's port, five above it, and one more for each attention-DP rank.
_DERIVED_PORT_COUNT = 6
_VERIFY_FLAG = "speculative-rejection-sample-method"
_HEADLESS_ARGUMENTS = ("serve", "--headless")
_HANDSHAKE_FLAGS = ("data-parallel-address", "data-parallel-rpc-port", "zmq-engine-index", "metrics-port")
_GENERATED_FLAGS = ("model", "model-path", "served-model-name", "metrics-reporters", "port")


class TokenSpeedEngine(EnginePlugin):
    name = "tokenspeed"
    display_name = "TokenSpeed"
    inspection = InspectionSpec(
        package="tokenspeed",
        distribution="tokenspeed",
        recorded_distributions=("tokenspeed.*",),
        pinned_distributions=("tokenspeed.*",),
        programs=(
            ProgramSpec(
                name="tokenspeed.cli",
                parser_functions=("tokenspeed.runtime.utils.server_args:prepare_server_args",),
                subcommand=_HEADLESS_ARGUMENTS,
            ),
            ProgramSpec(name="dynamo.tokenspeed", parser_functions=("dynamo.tokenspeed.args:parse_args",)),
        ),
    )
    flag_aliases = frozendict(
        tp=("attn-tp-size", "tensor-parallel-size", "tp"),
        pp=("pipeline-parallel-size",),
        dp=("data-parallel-size",),
        ep=("expert-parallel-size", "ep-size"),
        context=("max-model-len",),
        memory_share=("gpu-memory-utilization",),
        page_size=("block-size",),
        kv_dtype=("kv-cache-dtype",),
        transfer=("disaggregation-transfer-backend",),
        state_dtype=("mamba-ssm-dtype",),
        overrides=("hf-overrides",),
    )
    metrics = MetricNames(
        requests=select_metrics("tokenspeed:request_time_seconds_count"),
        in_flight=select_metrics("tokenspeed:num_requests_running"),
        output_tokens=select_metrics("tokenspeed:generation_tokens_total"),
        prompt_tokens=select_metrics("tokenspeed:prompt_tokens_total"),
        cached_tokens=select_metrics("tokenspeed:cache_hit_tokens_total"),
        progress=select_metrics("tokenspeed:prefix_prompt_tokens_total", "tokenspeed:num_used_tokens"),
    )
    dynamo_components = ("backend",)
    draft_model_flags = (HubArgument(("speculative-draft-model-path",), "speculative-draft-model-revision"),)
    synthetic_acceptance_prefixes = ("TOKENSPEED_SPEC_SIMULATED_ACCEPT_",)
    synthetic_acceptance_flags = ("synthetic-acceptance-length",)
    simulation_patterns = frozendict({r"disaggregation[-_]transfer[-_]backend\W+fake": SIMULATED_KV_TRANSFER})
    accepts_any_context_length = True
    adapts_moe_layers = True

    @override
    def build_worker(self, context: WorkerContext) -> WorkerSpec:
        deployment, placement, ports = context.deployment, context.placement, context.deployment.ports
        user_flags, is_dynamo = normalize_flags(context.role.args), context.launch_mode == "dynamo_worker"
        init_port = ports.allocate_port(placement.leader_node, _DERIVED_PORT_COUNT + placement.gpu_count)
        shared_flags: Flags = {
            "model": context.execution.model_directory,
            "served-model-name": deployment.model_name,
            "dist-init-addr": f"{placeholders.format_ip(placement.leader_node)}:{init_port}",
            "nnodes": len(placement.nodes),
            **context.role_flags,
        }
        if placement.role == "prefill":
            shared_flags["disaggregation-bootstrap-port"] = ports.allocate_port(placement.leader_node)
        server = None if is_dynamo else self._allocate_handshake(context)
        if server:
            shared_flags |= {
                "data-parallel-address": server.host,
                "data-parallel-rpc-port": server.port,
                "zmq-engine-index": 0,
            }
        if (config := user_flags.get("shared-l2-config")) is not None:
            # It names the owner of the shared cache, which a service runs on the head node.
            head_ip = placeholders.format_ip(context.head_node)
            user_flags["shared-l2-config"] = format_value(config).replace("{head_ip}", head_ip)
        reporters = user_flags.get("metrics-reporters", [])
        reporters = reporters if isinstance(reporters, list) else [reporters]
        has_metrics = "enable-metrics" in user_flags and "prometheus" in (reporters or ["prometheus"])
        command = ["dynamo.tokenspeed"] if is_dynamo else ["tokenspeed.cli", *_HEADLESS_ARGUMENTS]
        processes = []
        for rank, node in enumerate(placement.nodes):
            # The engine advertises --host to its peers for the KV transfer.
            flags = {"host": placeholders.format_ip(node), "port": ports.allocate_port(node), "node-rank": rank}
            metrics_port = ports.allocate_port(node) if server and has_metrics else None
            if metrics_port:
                flags |= {"metrics-host": "0.0.0.0", "metrics-port": metrics_port}
            arguments = format_flags(shared_flags | flags | omit_flags(user_flags, *_GENERATED_FLAGS))
            arguments += (argument for reporter in reporters for argument in ("--metrics-reporters", str(reporter)))
            processes.append(
                ProcessSpec(
                    nodes=(node,),
                    gpus=placement.gpus,
                    argv=["python3", "-m", *command, *arguments],
                    preamble=() if is_dynamo else (KEEP_ENVIRONMENT_COMMAND,),
                    server=None if rank else server,
                    metrics_port=metrics_port,
                    exports_metrics=not (rank and is_dynamo),
                    instance_count=int(not rank),
                )
            )
        has_cache = not {"disable-prefix-caching", "disable-kvstore"} <= user_flags.keys()
        return WorkerSpec(processes=processes, cache=CachePolicy(is_enabled=has_cache))

    @override
    def get_parallelism(self, args: EngineArgs, gpu_count: int) -> Parallelism:
        """The world is attention TP x DP x PP. `world-size` fills in the first of TP and DP that is absent."""
        tp, pp, dp, ep = map(args.get_size, ("tp", "pp", "dp", "ep"))
        world_size = args.get_size("world-size") if args.get_value("world-size") else tp * pp * dp
        if args.get_value("tp") is None:
            tp = max(world_size // (pp * dp), 1)
        elif args.get_value("dp") is None:
            dp = max(world_size // (pp * tp), 1)
        return Parallelism(
            rank_count=world_size,
            attention_dp=dp,
            attention_tp=tp,
            dense_tp=args.get_size("dense-tp-size") if args.get_value("dense-tp-size") else tp,
            expert_groups=ep,
            expert_tp=max(tp * dp // ep, 1),
            moe_weight_shards=world_size,
            tp_divisors=(),
        )

    @override
    def split_synthetic_acceptance(self, args: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, str]]:
        """The `synthetic` verify method needs the length. `block` verifies the same sampled drafts for real."""
        args, settings = super().split_synthetic_acceptance(args)
        flags = normalize_flags(args)
        if flags.get(_VERIFY_FLAG) != "synthetic":
            return args, settings
        replacement = {_VERIFY_FLAG: "block"} if flags.get("sampling-backend") == "flashinfer" else {}
        other_args = {key: value for key, value in args.items() if normalize_flag_name(key) != _VERIFY_FLAG}
        return other_args | replacement, settings | {_VERIFY_FLAG: "synthetic"}

    def _allocate_handshake(self, context: WorkerContext) -> ServerSpec:
        """Return the listener that the router opens for this worker."""
        node, placement = context.deployment.requirements.handshake_node, context.placement
        if node is None:
            raise PlanError("this frontend cannot serve TokenSpeed", at=("frontend", "type"), hint="Use smg or dynamo.")
        context.reject_flags(*_HANDSHAKE_FLAGS)
        return ServerSpec(
            node=node,
            port=context.deployment.ports.allocate_port(node),
            scheme="tcp",
            gpus=placement.gpus,
            dp_size=self.get_parallelism(self.parse_args(context.role.args), placement.gpu_count).attention_dp,
        )
