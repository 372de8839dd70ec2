"""vLLM: inside Dynamo's worker, as `vllm serve`, or as its Rust frontend with a Dynamo sidecar."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, override

from msgspec import Struct
lazy from packaging.version import Version

from orchestrator.engines.arguments import EngineArgs, Flags, format_flags, normalize_flags, omit_flags
from orchestrator.engines.base import SIMULATED_EXPERT_ROUTING, SIMULATED_KV_TRANSFER, EnginePlugin
from orchestrator.engines.dynamo import get_dynamo_capabilities, parse_runtime_version
from orchestrator.engines.requirements import ServerSpec
from orchestrator.engines.specs import (
    CachePolicy,
    HubArgument,
    InspectionSpec,
    MetricNames,
    Parallelism,
    ProcessSpec,
    ProfilerSettings,
    ProfilerSupport,
    ProfilerWindow,
    ProgramSpec,
    SidecarSpec,
    StoreConfigFile,
    WorkerSpec,
    select_metrics,
)
from orchestrator.engines.tilert import TILERT_PREFILL_MODULE, has_tilert_handoff
from orchestrator.engines.vllm_connectors import KvConnector, bind_connector, resolve_connector
from orchestrator.engines.vllm_ranks import RankPlacement, place_dynamo_ranks, place_server_ranks, place_sidecar_ranks
from orchestrator.model.records import replace
from orchestrator.model.versions import parse_release
lazy from orchestrator.config.roles import EngineConfig
lazy from orchestrator.engines.context import WorkerContext

# vLLM scans for free ports upwards from VLLM_PORT, and two processes that scan one range race.
_SCANNED_PORT_COUNT = 50
_MIN_DEVICE_IDS_VERSION = "0.24"
_CLI_MODULE = "vllm.entrypoints.cli.main"
_SERVE_PROGRAM = ProgramSpec(
    name="vllm serve",
    parser_functions=(
        "vllm.entrypoints.launchers.cli_args:make_arg_parser",
        "vllm.entrypoints.openai.cli_args:make_arg_parser",
    ),
    parser_classes=(
        "vllm.utils.argparse_utils:FlexibleArgumentParser",
        "vllm.utils:FlexibleArgumentParser",
    ),
)


class _WorkerCommand(Struct, frozen=True):
    """What the processes of a worker run."""

    command: list[str]
    flags: Flags
    ranks: list[RankPlacement]
    user_flags: Flags
    env: dict[str, str] = {}


class VllmEngine(EnginePlugin):
    name = "vllm"
    display_name = "vLLM"
    inspection = InspectionSpec(
        package="vllm",
        distribution="vllm",
        recorded_distributions=("vllm.*",),
        pinned_distributions=("vllm",),
        source_directories=("/vllm-workspace",),
        programs=(
            _SERVE_PROGRAM,
            replace(_SERVE_PROGRAM, name=_CLI_MODULE),
            ProgramSpec(name="dynamo.vllm", parser_functions=("dynamo.vllm.args:parse_args",)),
        ),
    )
    flag_aliases = frozendict(
        tp=("tensor-parallel-size",),
        pp=("pipeline-parallel-size",),
        dp=("data-parallel-size",),
        context=("max-model-len",),
        memory_share=("gpu-memory-utilization",),
        page_size=("block-size",),
        kv_dtype=("kv-cache-dtype",),
        state_dtype=("mamba-ssm-cache-dtype",),
        overrides=("hf-overrides",),
    )
    metrics = MetricNames(
        requests=select_metrics("vllm:request_success_total"),
        in_flight=select_metrics("vllm:num_requests_running"),
        output_tokens=select_metrics("vllm:generation_tokens_total"),
        prompt_tokens=select_metrics("vllm:prefix_cache_queries_total"),
        cached_tokens=select_metrics("vllm:prefix_cache_hits_total"),
        # A prompt's tokens are counted at its first output, but the cache fills with each chunk.
        progress=select_metrics("vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc"),
    )
    profiler = ProfilerSupport(supported_types=("torch", "nsys", "nsys-time"))
    runs_on_cpu = True
    dynamo_components = ("backend",)
    supports_kvbm = True
    mooncake_pool_keys = ("master_server_address", "metadata_server", "protocol", "tenant_id")
    draft_model_flags = (HubArgument(("speculative-config.model",), "speculative-config.revision"),)
    draft_model_config_keys = (HubArgument(("model",), "revision"),)
    simulation_patterns = frozendict({"DecodeBenchConnector": SIMULATED_KV_TRANSFER})
    simulation_variables = frozendict({"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": SIMULATED_EXPERT_ROUTING})
    context_override_variable = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"

    @override
    def build_worker(self, context: WorkerContext) -> WorkerSpec:
        connector = resolve_connector(context)
        user_flags = omit_flags(normalize_flags(context.role.args), "connector", "kv-transfer-config")
        launch = {
            "dynamo_worker": _launch_dynamo_worker,
            "sidecar": _launch_grpc_server,
            "native": _launch_http_server,
        }[context.launch_mode](context, user_flags)
        # A process that has all of its node's GPUs needs neither the flag nor a mask.
        is_partial = len(launch.ranks[0].gpus) < context.deployment.gpus_per_node
        uses_device_ids = is_partial and context.launch_mode != "sidecar" and _accepts_device_ids(context)
        return WorkerSpec(
            processes=[
                _build_process(context, launch, index, connector, uses_device_ids) for index in range(len(launch.ranks))
            ],
            cache=_get_cache_policy(context, user_flags, connector),
            selects_gpus=uses_device_ids,
            connectors=connector.classes,
        )

    @override
    def build_store_config(self, context: WorkerContext, shared: Mapping[str, Any]) -> StoreConfigFile | None:
        return StoreConfigFile(variable="MOONCAKE_CONFIG_PATH", name="mooncake_store_config", values=dict(shared))

    @override
    def get_colocation(self, settings: EngineConfig) -> Literal["never", "one_node", "always"]:
        if not settings.allow_prefill_decode_colocation:
            return "never"
        return "always" if settings.allow_prefill_decode_colocation_across_nodes else "one_node"

    @override
    def get_parallelism(self, args: EngineArgs, gpu_count: int) -> Parallelism:
        """Expert layers span the data-parallel ranks too."""
        tp, pp, dp = map(args.get_size, ("tp", "pp", "dp"))
        has_ep = args.is_enabled("enable-expert-parallel")
        return replace(
            super().get_parallelism(args, gpu_count),
            expert_groups=tp * dp if has_ep else 1,
            expert_tp=1 if has_ep else tp * dp,
            moe_weight_shards=tp * pp * dp,
            replicates_shared_experts=has_ep and dp > 1,
        )

    @override
    def split_synthetic_acceptance(self, args: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, str]]:
        settings: dict[str, str] = {}
        for flag in ("speculative-config", "speculative_config"):
            try:
                config = json.loads(args[flag]) if isinstance(args.get(flag), str) else args.get(flag)
            except ValueError:
                continue  # vLLM rejects it.
            if isinstance(config, dict) and config.get("rejection_sample_method") == "synthetic":
                keys = [k for k in config if k == "rejection_sample_method" or k.startswith("synthetic_")]
                settings |= {key: str(config[key]) for key in keys}
                args = {**args, flag: omit_flags(config, *keys)}
        return args, settings

    @override
    def configure_profiler(self, window: ProfilerWindow) -> ProfilerSettings:
        config: dict[str, object] = {"profiler": "cuda"}
        if window.type == "torch":
            config = {"profiler": "torch", "torch_profiler_dir": window.output_directory}
        config["delay_iterations"] = window.start_step
        config["max_iterations"] = window.stop_step - window.start_step
        extra_argv = () if "--profiler-config" in window.argv else ("--profiler-config", json.dumps(config))
        return ProfilerSettings(extra_argv=extra_argv, start_request={})


def _launch_dynamo_worker(context: WorkerContext, user_flags: Flags) -> _WorkerCommand:
    deployment = context.deployment
    if context.role_flags and not deployment.dynamo.has_role_flag:
        deployment.add_warning(
            f"vLLM under Dynamo {deployment.dynamo_version} has no --disaggregation-mode; pin 1.0 or later",
            ("dynamo", "source") if deployment.recipe.dynamo.install else ("model", "container"),
        )
    ranks, user_flags = place_dynamo_ranks(context, user_flags)
    module = TILERT_PREFILL_MODULE if has_tilert_handoff(context) else "dynamo.vllm"
    flags = {"model": context.execution.model_directory, "served-model-name": deployment.model_name}
    return _WorkerCommand(["python3", "-m", module], flags | context.role_flags, ranks, user_flags)


def _launch_http_server(context: WorkerContext, user_flags: Flags) -> _WorkerCommand:
    ranks, user_flags = place_server_ranks(context, user_flags)
    program = context.settings.vllm_serve_binary if context.is_public else "vllm"
    command = [program, "serve", context.execution.model_directory]
    return _WorkerCommand(command, {"served-model-name": context.deployment.model_name}, ranks, user_flags)


def _launch_grpc_server(context: WorkerContext, user_flags: Flags) -> _WorkerCommand:
    """Return vLLM's Rust frontend. Its own launcher runs on one node only, so Python's starts it on several."""
    ranks, user_flags = place_sidecar_ranks(context, user_flags)
    program, env = ["vllm-rs"], {}
    if len(ranks) > 1:
        program, env = ["python3", "-m", _CLI_MODULE], {"VLLM_USE_RUST_FRONTEND": "1"}
        parser = str(user_flags.get("reasoning-parser")).strip().lower()
        if parser == "auto":
            raise context.make_flag_error(
                "reasoning-parser",
                "reasoning-parser is `auto`, which the launcher of a worker on several nodes does not accept",
                "Name a parser, or remove the flag.",
            )
        if parser == "none":
            user_flags = omit_flags(user_flags, "reasoning-parser")
    command = [*program, "serve", context.execution.model_directory]
    flags = {"served-model-name": context.deployment.model_name}
    return _WorkerCommand(command, flags, ranks, omit_flags(user_flags, "model", "served-model-name", "grpc-port"), env)


def _build_process(
    context: WorkerContext, launch: _WorkerCommand, index: int, connector: KvConnector, uses_device_ids: bool
) -> ProcessSpec:
    ports, placement, rank = context.deployment.ports, context.placement, launch.ranks[index]
    flags, user_flags, is_headless = launch.flags | rank.flags, launch.user_flags, "headless" in rank.flags
    if uses_device_ids:
        flags["device-ids"] = ",".join(map(str, rank.gpus))
    port = None
    if context.launch_mode == "dynamo_worker":
        flags |= context.build_dynamo_flags(index)
    elif is_headless:
        # `vllm serve` rejects a count of API servers on a rank that has none.
        user_flags = omit_flags(user_flags, "api-server-count")
    else:
        port = context.allocate_http_port(rank.node)
        flags |= {"host": "0.0.0.0", "port": port}
    is_grpc = context.launch_mode == "native" and "grpc" in user_flags
    server = ServerSpec(
        node=rank.node,
        port=port or "0",
        scheme="grpc" if is_grpc else "http",
        gpus=rank.gpus,
        dp_rank=rank.dp_rank,
        dp_size=rank.dp_size,
    )
    server, transfer_config, env = bind_connector(context, connector, server)
    # Each data-parallel rank adds its index to this port.
    env["DYN_VLLM_KV_EVENT_PORT"] = event_port = ports.allocate_port(rank.node, placement.gpu_count)
    # MoRI-IO opens listeners in each tensor-parallel process, and those would all scan from the same port.
    if len(placement.nodes) == 1 and not connector.is_moriio:
        env["VLLM_PORT"] = ports.allocate_port(rank.node, _SCANNED_PORT_COUNT)
    sidecar = None
    if context.launch_mode == "sidecar" and port:
        component = "prefill" if placement.role == "prefill" else None
        flags["grpc-port"] = grpc_port = context.allocate_grpc_port(rank.node)
        sidecar = SidecarSpec(grpc_port=grpc_port, flags=context.role_flags | {"component": component})
    flags |= {"kv-transfer-config": transfer_config} | _build_event_flags(context, server, event_port)
    return ProcessSpec(
        nodes=(rank.node,),
        gpus=rank.gpus,
        argv=[*launch.command, *format_flags(flags | user_flags)],
        env=env | launch.env,
        # A plug-in may replace the output types that the Rust frontend decodes.
        default_env={"VLLM_PLUGINS": ""} if context.launch_mode == "sidecar" else {},
        unset_variables=("VLLM_PORT",) if len(placement.nodes) > 1 else (),
        port=None if is_grpc else port,
        server=server if port and context.launch_mode == "native" else None,
        sidecar=sidecar,
        exports_metrics=not is_headless,
        instance_count=int(not is_headless),
    )


def _build_event_flags(context: WorkerContext, server: ServerSpec, port: str) -> Flags:
    flags = context.build_kv_event_flags(port, enable_kv_cache_events=True)
    if not flags or context.launch_mode == "dynamo_worker":
        return flags
    role_name = context.placement.role
    if context.launch_mode == "sidecar":
        # The sidecar learns this endpoint from the engine, and connects to it.
        fields = {"endpoint": f"tcp://{server.host}:{port}"}
    elif build_fields := context.deployment.requirements.build_kv_event_fields:
        fields = build_fields(role_name, server)
    else:
        message = f"{role_name}: `kv_events` has no effect, because this frontend does not subscribe to them"
        context.deployment.add_warning(message, ("roles", role_name, "kv_events"))
        return {}
    return {"kv-events-config": flags["kv-events-config"] | fields}


def _accepts_device_ids(context: WorkerContext) -> bool:
    """Follow `set_visible_devices` if the recipe gives it, and otherwise the vLLM release if it is known."""
    if "set_visible_devices" in context.settings.given:
        return not context.settings.set_visible_devices
    if runtime_version := parse_runtime_version(context.image_reference):
        return get_dynamo_capabilities(runtime_version).has_vllm_device_ids
    tag = re.search(r"vllm-openai[:+_-](v\d+\.\d+)[^/]*$", context.image_reference)
    identity = context.deployment.recipe.identity
    version = tag[1] if tag else identity.frameworks.get("vllm", "") if identity else ""
    release = parse_release(version)
    # A single number is the start of a commit hash.
    return release is not None and len(release.release) > 1 and release >= Version(_MIN_DEVICE_IDS_VERSION)


def _get_cache_policy(context: WorkerContext, flags: Flags, connector: KvConnector) -> CachePolicy:
    if (
        connector.may_store_blocks
        or any(name.startswith(("kv-transfer-config.", "kv-offloading")) for name in flags)
        or context.get_variable("DYN_CONNECTOR") not in (None, "nixl", "none")
    ):
        return CachePolicy()
    if context.launch_mode == "dynamo_worker":
        reset_path = "/engine/flush_cache" if context.deployment.dynamo.has_vllm_flush_route else None
    else:
        has_route = context.launch_mode == "native" and context.get_variable("VLLM_SERVER_DEV_MODE") == "1"
        reset_path = "/reset_prefix_cache" if has_route else None
    is_disabled = "no-enable-prefix-caching" in flags and "enable-prefix-caching" not in flags
    return CachePolicy(is_enabled=not is_disabled, reset_path=reset_path)
