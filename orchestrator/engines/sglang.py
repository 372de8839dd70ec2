"""SGLang, under Dynamo or with its own server."""

from collections.abc import Mapping
from typing import Any, override

from orchestrator.engines.arguments import EngineArgs, Flags, normalize_flags
from orchestrator.engines.base import SIMULATED_EXPERT_ROUTING, SIMULATED_KV_TRANSFER, EnginePlugin
from orchestrator.engines.sglang_processes import GRPC_MODE_FLAGS, build_processes
from orchestrator.engines.specs import (
    CachePolicy,
    HubArgument,
    InspectionSpec,
    MetricNames,
    Parallelism,
    ProfilerSettings,
    ProfilerSupport,
    ProfilerWindow,
    ProgramSpec,
    StoreConfigFile,
    WorkerSpec,
    select_metrics,
)
from orchestrator.model.records import replace
lazy from orchestrator.engines.context import WorkerContext

_CACHE_TIER_FLAGS = (
    "enable-hierarchical-cache",
    "hicache-storage-backend",
    "enable-lmcache",
    "disaggregation-decode-enable-offload-kvcache",
)
_PROFILER_ACTIVITIES = {"torch": ["CPU", "GPU"], "nsys": ["CUDA_PROFILER"]}


class SglangEngine(EnginePlugin):
    name = "sglang"
    display_name = "SGLang"
    inspection = InspectionSpec(
        package="sglang",
        distribution="sglang",
        recorded_distributions=("sglang.*", "sgl-.*"),
        pinned_distributions=("sglang.*", "sgl.kernel"),
        source_directories=("/sgl-workspace",),
        programs=(
            ProgramSpec(name="sglang.launch_server", parser_functions=("sglang.srt.server_args:prepare_server_args",)),
            ProgramSpec(name="dynamo.sglang", parser_functions=("dynamo.sglang.args:parse_args",)),
        ),
    )
    flag_aliases = frozendict(
        tp=("tensor-parallel-size", "tp-size", "tp"),
        pp=("pipeline-parallel-size", "pp-size", "pp"),
        dp=("data-parallel-size", "dp-size", "dp"),
        ep=("expert-parallel-size", "ep-size", "ep"),
        context=("context-length",),
        memory_share=("mem-fraction-static",),
        page_size=("page-size",),
        kv_dtype=("kv-cache-dtype",),
        transfer=("disaggregation-transfer-backend",),
        dp_attention=("enable-dp-attention",),
        attention_dp=("attn-dp-size", "attention-data-parallel-size"),
        state_dtype=("mamba-ssm-dtype",),
        overrides=("json-model-override-args",),
    )
    metrics = MetricNames(
        requests=select_metrics("sglang:num_requests_total"),
        in_flight=select_metrics("sglang:num_running_reqs"),
        output_tokens=select_metrics("sglang:generation_tokens_total"),
        prompt_tokens=select_metrics("sglang:prompt_tokens_total"),
        cached_tokens=select_metrics("sglang:cached_tokens_total"),
        # Older releases count a request's tokens only at its end, but their cache fills with each token.
        progress=select_metrics("sglang:realtime_tokens_total", "sglang:prompt_tokens_total", "sglang:num_used_tokens"),
    )
    profiler = ProfilerSupport(supported_types=("torch", "nsys", "nsys-time"))
    runs_on_cpu = True
    dynamo_components = ("backend", "decode")
    includes_run_eval = True
    draft_model_flags = (
        HubArgument(("speculative-draft-model-path", "speculative-draft-model"), "speculative-draft-model-revision"),
    )
    synthetic_acceptance_prefixes = ("SGLANG_SIMULATE_ACC_",)
    simulation_patterns = frozendict(
        {
            r"disaggregation[-_]transfer[-_]backend\W+fake": SIMULATED_KV_TRANSFER,
            r"ep[-_]dispatch[-_]algorithm\W+fake": SIMULATED_EXPERT_ROUTING,
        }
    )
    simulation_variables = frozendict(
        SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS=SIMULATED_EXPERT_ROUTING,
        SGLANG_SIMULATE_UNIFORM_EXPERTS=SIMULATED_EXPERT_ROUTING,
    )
    default_settings = frozendict({"transfer": "mooncake"})
    state_dtype_variable = "SGLANG_MAMBA_SSM_DTYPE"
    context_override_variable = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
    requires_even_experts = True

    @override
    def build_worker(self, context: WorkerContext) -> WorkerSpec:
        processes = build_processes(context, self.flag_aliases)
        return WorkerSpec(
            processes=processes,
            cache=_get_cache_policy(context, normalize_flags(context.role.args)),
            has_gateway=processes[0].instance_count > 1,
        )

    @override
    def build_store_config(self, context: WorkerContext, shared: Mapping[str, Any]) -> StoreConfigFile | None:
        if not shared or normalize_flags(context.role.args).get("hicache-storage-backend") != "mooncake":
            return None
        return StoreConfigFile(
            variable="SGLANG_HICACHE_MOONCAKE_CONFIG_PATH",
            name="mooncake_store_config",
            values=dict(shared),
            needs_metadata_server=True,
        )

    @override
    def get_parallelism(self, args: EngineArgs, gpu_count: int) -> Parallelism:
        tp, has_dp_attention = args.get_size("tp"), args.is_enabled("dp_attention")
        attention_dp = max(args.get_size("attention_dp"), args.get_size("dp") if has_dp_attention else 1)
        # With an all-to-all backend, SGLang sets EP to TP.
        uses_all_to_all = args.get_value("moe-a2a-backend") not in (None, "none")
        ep = tp if uses_all_to_all else args.get_size("ep")
        divisors = {"ep": not uses_all_to_all, "dp": has_dp_attention, "attention_dp": args.get_value("attention_dp")}
        return replace(
            super().get_parallelism(args, gpu_count),
            attention_dp=attention_dp,
            attention_tp=max(tp // attention_dp, 1),
            dense_tp=args.get_size("moe-dense-tp-size") if args.get_value("moe-dense-tp-size") else tp,
            expert_groups=ep,
            expert_tp=max(tp // ep, 1),
            replicates_shared_experts=uses_all_to_all,
            tp_divisors=tuple(setting for setting, applies in divisors.items() if applies),
        )

    @override
    def configure_profiler(self, window: ProfilerWindow) -> ProfilerSettings:
        return ProfilerSettings(
            start_request={
                "output_dir": window.output_directory,
                "start_step": window.start_step,
                "num_steps": window.stop_step - window.start_step,
                "activities": _PROFILER_ACTIVITIES[window.type],
            },
        )


def _get_cache_policy(context: WorkerContext, flags: Flags) -> CachePolicy:
    has_other_tiers = any(flag in flags for flag in _CACHE_TIER_FLAGS)
    if context.placement.role == "decode":
        has_radix_cache = "disaggregation-decode-enable-radix-cache" in flags
    else:
        has_radix_cache = "disable-radix-cache" not in flags
    deployment = context.deployment
    has_python_server = context.launch_mode == "native" and not deployment.requirements.uses_native_grpc
    # A flush does not empty a storage tier.
    if has_other_tiers or not has_radix_cache or flags.keys() & GRPC_MODE_FLAGS:
        return CachePolicy(is_enabled=has_other_tiers or has_radix_cache)
    if has_python_server:
        return CachePolicy(reset_path="/flush_cache")
    if context.launch_mode != "dynamo_worker" or not deployment.may_be_shared:
        return CachePolicy()
    if deployment.dynamo.has_sglang_engine_routes:
        return CachePolicy(reset_path="/engine/flush_cache", reset_env={"DYN_SGLANG_ENGINE_ROUTES": "flush_cache:tm"})
    if deployment.dynamo.has_sglang_rl_route:
        return CachePolicy(
            reset_path="/engine/call_tokenizer_manager",
            reset_body={"method": "flush_cache"},
            reset_env={"DYN_SGL_ENABLE_RL": "true"},
        )
    return CachePolicy()
