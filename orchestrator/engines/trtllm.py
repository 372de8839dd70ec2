"""TensorRT-LLM, under Dynamo or as `trtllm-serve`: one MPI step for each worker, one task for each GPU."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, override

lazy import yaml

from orchestrator.config.roles import uses_sidecar
from orchestrator.config.yaml_tree import get_nested
from orchestrator.engines.arguments import EngineArgs, Flags, format_flags
from orchestrator.engines.base import SIMULATED_EXPERT_ROUTING, SIMULATED_KV_TRANSFER, EnginePlugin
from orchestrator.engines.errors import PlanError
from orchestrator.engines.numa import NUMA_SCRIPT, NUMA_SCRIPT_NAME, build_numa_prefix
from orchestrator.engines.requirements import ServerSpec
from orchestrator.engines.specs import (
    CachePolicy,
    ConfigModelSpec,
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
from orchestrator.engines.trtllm_config import build_config
from orchestrator.model import placeholders
from orchestrator.model.records import replace
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.engines.context import WorkerContext
lazy from orchestrator.engines.dynamo import DynamoCapabilities

_STORE_MODULE = "tensorrt_llm._torch.pyexecutor.connectors.mooncake_store"
_PARALLEL_SIZE_KEYS = ("tensor_parallel_size", "moe_expert_parallel_size", "pipeline_parallel_size")


class TrtllmEngine(EnginePlugin):
    name = "trtllm"
    display_name = "TRT-LLM"
    extra_args_program = "trtllm-serve"
    inspection = InspectionSpec(
        package="tensorrt_llm",
        distribution="tensorrt-llm",
        recorded_distributions=("tensorrt-llm",),
        pinned_distributions=("tensorrt.*",),
        config_model=ConfigModelSpec(
            source_file="tensorrt_llm/llmapi/llm_args.py",
            root_class="TorchLlmArgs",
            reader_files=(
                *(f"tensorrt_llm/{name}/**/*.py" for name in ("llmapi", "commands", "serve")),
                "dynamo/trtllm/**/*.py",
            ),
        ),
        programs=(
            ProgramSpec(
                name="dynamo.trtllm",
                parser_functions=("dynamo.trtllm.args:parse_args", "dynamo.trtllm.utils.trtllm_utils:cmd_line_args"),
                rejects_leftovers=True,
            ),
        ),
    )
    flag_aliases = frozendict(
        tp=("tensor-parallel-size",),
        pp=("pipeline-parallel-size",),
        ep=("moe-expert-parallel-size",),
        context=("max-seq-len",),
        page_size=("kv-cache-config.tokens_per_block",),
        kv_dtype=("kv-cache-config.dtype",),
        transfer=("cache-transceiver-config.backend",),
        dp_attention=("enable-attention-dp",),
        state_dtype=("kv-cache-config.mamba_ssm_cache_dtype",),
        overrides=("model-kwargs",),
    )
    # There is no `in_flight`: trtllm-serve counts tokens only when a request ends, so a long request
    # would look stalled.
    metrics = MetricNames(
        requests=select_metrics("trtllm_request_success_total"),
        output_tokens=select_metrics("trtllm_generation_tokens_total"),
    )
    profiler = ProfilerSupport(
        supported_types=("nsys", "nsys-time"), extra_nsys_traces=("ucx",), nsys_sample="none", forks_under_dynamo=False
    )
    dynamo_components = ("backend", "tensorrt_llm")
    supports_kvbm = True
    mooncake_pool_keys = ("master_server_address", "metadata_server", "protocol", "model_key", "namespace")
    packs_ranks = True
    draft_model_config_keys = (HubArgument(("speculative-model", "speculative-model-dir")),)
    synthetic_acceptance_prefixes = ("TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS",)
    simulation_variables = frozendict(
        TRTLLM_DISAGG_BENCHMARK_GEN_ONLY=SIMULATED_KV_TRANSFER, ENABLE_PERFECT_ROUTER=SIMULATED_EXPERT_ROUTING
    )
    accepts_any_context_length = True
    adapts_moe_layers = True

    @override
    def build_worker(self, context: WorkerContext) -> WorkerSpec:
        placement, settings = context.placement, context.settings
        config, config_name = build_config(context)
        build_process = {
            "dynamo_worker": _build_dynamo_worker,
            "sidecar": _build_grpc_server,
            "native": _build_http_server,
        }
        process = build_process[context.launch_mode](
            context, config, f"{context.execution.log_directory}/{config_name}"
        )
        shared_memory_name = f"moe_shared_{placeholders.SLURM_JOB_ID}_{placement.role}_{placement.index}"
        dwdp_env, preamble = _configure_dwdp(context)
        process = replace(
            process,
            argv=[*build_numa_prefix(context), "trtllm-llmapi-launch", *process.argv],
            env={"TRTLLM_EPLB_SHM_NAME": shared_memory_name},
            default_env=_build_default_env(context) | dwdp_env,
            preamble=preamble,
            instance_count=1,
            task_count=placement.gpu_count,
            mpi="pmix",
            srun_options={"oversubscribe": "", "cpu-bind": "verbose,none"},
        )
        cache_config = config.get("kv_cache_config")
        is_disabled = isinstance(cache_config, dict) and cache_config.get("enable_block_reuse") is False
        files = {config_name: lambda: yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False)}
        return WorkerSpec(
            processes=[process],
            cache=CachePolicy(is_enabled=not is_disabled or "kv_connector_config" in config),
            files=files | ({NUMA_SCRIPT_NAME: lambda: NUMA_SCRIPT} if settings.numa_cpu_bind else {}),
            start_batch_size=settings.sequential_node_start,
            # trtllm-serve's /metrics returns iteration statistics as JSON, and drains them.
            metrics_path="/metrics" if context.launch_mode == "dynamo_worker" else "/prometheus/metrics",
        )

    @override
    def build_store_config(self, context: WorkerContext, shared: Mapping[str, Any]) -> StoreConfigFile | None:
        connector = context.role.args.get("kv_connector_config")
        if not isinstance(connector, dict):
            return None
        default_module = _STORE_MODULE if connector.get("connector") == "mooncake-store" else None
        if (connector.get("connector_module") or default_module) != _STORE_MODULE:
            return None
        if connector.get("mooncake_store") is not None:
            raise context.make_flag_error(
                "kv-connector-config",
                "TRT-LLM ignores `mooncake_store` when the job has a mooncake-master service",
                "Move its keys to the service's `store_config`, or to the role's `mooncake_store_config`.",
            )
        # A decode worker gets its prompts' KV cache from prefill, so it only lends memory.
        role = "capacity" if context.placement.role == "decode" else "both"
        values = {"role": role, "model_key": context.deployment.model_name, **shared}
        _check_store_sizes(context, values | context.role.mooncake_store_config)
        name = f"mooncake_store_config_{context.placement.role}"
        return StoreConfigFile(variable="MOONCAKE_CONFIG_PATH", name=name, values=values)

    @override
    def get_model_name(self, recipe: Recipe, dynamo: DynamoCapabilities, model_directory: str) -> str | None:
        """A sidecar registers its server's name, which is by default the model's whole path."""
        name = recipe.get_engine(next(iter(recipe.roles.get_present().values()))).served_model_name
        return name or (model_directory if uses_sidecar(recipe) else None)

    @override
    def get_parallelism(self, args: EngineArgs, gpu_count: int) -> Parallelism:
        parallelism = super().get_parallelism(args, gpu_count)
        return replace(parallelism, dense_tp=parallelism.attention_tp)

    @override
    def configure_profiler(self, window: ProfilerWindow) -> ProfilerSettings:
        step_range = f"{window.start_step}-{window.stop_step}"
        return ProfilerSettings(env={"TLLM_PROFILE_START_STOP": step_range, "TLLM_LLMAPI_ENABLE_NVTX": "1"})


def _build_dynamo_worker(context: WorkerContext, config: dict[str, Any], config_path: str) -> ProcessSpec:
    deployment, placement = context.deployment, context.placement
    flags: Flags = {
        "model-path": context.execution.model_directory,
        "served-model-name": deployment.model_name,
        **context.role_flags,
        "extra-engine-args": config_path,
        "request-plane": deployment.recipe.dynamo.request_plane,
        **_build_publishing_flags(context),
    }
    argv = ["python3", "-m", "dynamo.trtllm", *format_flags(flags)]
    return ProcessSpec(nodes=placement.nodes, gpus=placement.gpus, argv=argv)


def _build_http_server(context: WorkerContext, config: dict[str, Any], config_path: str) -> ProcessSpec:
    placement = context.placement
    port = context.allocate_http_port(placement.leader_node)
    flags = {"host": "0.0.0.0", "port": port} | {key: config.get(key) for key in _PARALLEL_SIZE_KEYS}
    flags |= {"config": config_path, "served_model_name": context.settings.served_model_name}
    return ProcessSpec(
        nodes=placement.nodes,
        gpus=placement.gpus,
        argv=["trtllm-serve", context.execution.model_directory, *format_flags(flags)],
        port=port,
        server=ServerSpec(node=placement.leader_node, port=port, gpus=placement.gpus),
    )


def _build_grpc_server(context: WorkerContext, config: dict[str, Any], config_path: str) -> ProcessSpec:
    """Return the OpenEngine server. It has no HTTP API, and a separate listener for metrics."""
    placement, model_directory = context.placement, context.execution.model_directory
    grpc_port, metrics_port = context.allocate_grpc_port(placement.leader_node), None
    if config.get("return_perf_metrics") or config.get("perf_metrics_output_dir") is not None:
        metrics_port = context.allocate_http_port(placement.leader_node)
    events = get_nested(config, "kv_cache_config", "kv_events_config") or {}
    has_events = bool(get_nested(events, "enable_kv_cache_events")) and events.get("publisher") in (None, "zmq")
    flags: Flags = {
        "grpc": True,
        "grpc-protocol": "openengine",
        "host": "127.0.0.1",
        "port": grpc_port,
        "extra_llm_api_options": config_path,
        "served_model_name": context.settings.served_model_name,
        **{key: config.get(key) for key in _PARALLEL_SIZE_KEYS},
        "openengine-enable-load-metrics": has_events or metrics_port is not None,
        "openengine-metrics-host": metrics_port and "0.0.0.0",
        "openengine-metrics-port": metrics_port,
    }
    context_length = context.deployment.recipe.dynamo.sidecar_context_length or config.get("max_seq_len")
    return ProcessSpec(
        nodes=placement.nodes,
        gpus=placement.gpus,
        argv=["python3", "-m", "tensorrt_llm.commands.serve", model_directory, *format_flags(flags)],
        sidecar=SidecarSpec(
            grpc_port=grpc_port,
            flags={"model-path": _get_sidecar_model(context), **context.role_flags, "context-length": context_length},
            runs_on_followers=has_events and bool(config.get("enable_attention_dp")),
        ),
        metrics_port=metrics_port,
    )


def _get_sidecar_model(context: WorkerContext) -> str:
    """Return an `hf:` model's id wherever the sidecar may register this argument as the model's name."""
    deployment = context.deployment
    needs_id = deployment.recipe.model.hf_snapshot_path or not deployment.dynamo.has_trtllm_sidecar_name
    return deployment.hub_id if needs_id and deployment.hub_id else context.execution.model_directory


def _check_store_sizes(context: WorkerContext, values: dict[str, Any]) -> None:
    """TRT-LLM reads these only once the weights have loaded, and refuses decimal units."""
    for key in ("global_segment_size", "local_buffer_size"):
        if not re.fullmatch(r"\s*\d+(\.\d+)?\s*(b|[kmgt]ib)?\s*", str(values.get(key, 0)), re.IGNORECASE):
            role_name = context.placement.role
            is_own = key in context.role.mooncake_store_config
            raise PlanError(
                f"{role_name}: TRT-LLM cannot read Mooncake's {key} {values[key]!r}",
                at=("roles", role_name, "mooncake_store_config", key) if is_own else ("services",),
                hint="Write a number of bytes, or use KiB, MiB, GiB or TiB.",
            )


def _configure_dwdp(context: WorkerContext) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the variables and the preamble of a worker that shares experts with the other workers of its role."""
    if not get_nested(context.role.args, "dwdp_config", "dwdp_size"):
        return {}, ()
    placement = context.placement
    master_node = context.find_first_worker(placement.role).leader_node
    # The members would race on the caches of remote code and of the autotuner.
    home = f"{context.execution.log_directory}/worker_priv/{placement.role}_w{placement.index}"
    env = {
        "TRTLLM_DWDP_RANK": str(placement.index),
        "TRTLLM_DWDP_MASTER_ADDR": placeholders.format_ip(master_node),
        "TRTLLM_DWDP_MASTER_PORT": context.deployment.ports.get_named_port(master_node, f"{placement.role}-dwdp"),
        "TRTLLM_DWDP_RENDEZVOUS_TIMEOUT_S": "3600",
        "HOME": home,
        "HF_MODULES_CACHE": f"{home}/hf_modules",
        "TLLM_AUTOTUNER_CACHE_PATH": f"{home}/autotune_cache.json",
    }
    return env, (shlex.join(("mkdir", "-p", env["HF_MODULES_CACHE"])),)


def _build_default_env(context: WorkerContext) -> dict[str, str]:
    deployment, placement = context.deployment, context.placement
    # enroot's PyTorch hook would choose the first node of Slurm's sorted list, and one port for the whole job.
    env = {
        "MASTER_ADDR": placeholders.format_ip(placement.leader_node),
        "MASTER_PORT": deployment.ports.allocate_port(placement.leader_node),
    }
    if context.settings.numa_cpu_bind:
        # Otherwise TRT-LLM replaces the CPU mask that the rank was started with.
        env["TLLM_NUMA_AWARE_WORKER_AFFINITY"] = "0"
    if context.launch_mode != "dynamo_worker":
        return env
    if len(placement.nodes) > 1:
        # Dynamo falls back on SLURM_STEP_NODELIST, which trtllm-llmapi-launch unsets.
        env["DYN_TRTLLM_KV_EVENT_HOSTS"] = ",".join(map(placeholders.format_ip, placement.nodes))
    if context.settings.publish_metrics and not any(_build_publishing_flags(context).values()):
        # A Dynamo without `--publish-metrics` exits at the flag, but ignores the variable.
        env["DYN_TRTLLM_PUBLISH_METRICS"] = "true"
    return env


def _build_publishing_flags(context: WorkerContext) -> Flags:
    if context.settings.publish_events_and_metrics:
        return {"publish-events-and-metrics": True}
    has_flag = context.deployment.dynamo.has_trtllm_metrics_flag
    return {"publish-metrics": context.settings.publish_metrics and has_flag}
