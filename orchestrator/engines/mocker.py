"""Dynamo's mocker: an engine's scheduler and timing, without weights or GPUs."""

from typing import override

from orchestrator.engines.arguments import Flags, format_flags, normalize_flags
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.dynamo import DYNAMO_INSPECTION, DynamoCapabilities
from orchestrator.engines.sglang import SglangEngine
from orchestrator.engines.specs import (
    CachePolicy,
    ProcessSpec,
    ProfilerSettings,
    ProfilerWindow,
    ProgramSpec,
    WorkerSpec,
)
from orchestrator.model.records import replace
lazy from orchestrator.config.field_schema import differs_from_default
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.engines.context import WorkerContext

_MAX_WORKERS = 1024
_REQUIRED_SETTINGS = (
    "engine_type",
    "speedup_ratio",
    "data_parallel_size",
    "num_gpu_blocks_override",
    "max_num_seqs",
    "max_num_batched_tokens",
)
# Passed only when they differ from their defaults.
_OPTIONAL_SETTINGS = (
    "decode_speedup_ratio",
    "num_workers",
    "block_size",
    "startup_time",
    "kv_transfer_bandwidth",
    "kv_cache_dtype",
    "preemption_mode",
)


class MockerEngine(EnginePlugin):
    name = "mocker"
    display_name = "The mocker"
    inspection = replace(
        DYNAMO_INSPECTION,
        programs=(ProgramSpec(name="dynamo.mocker", parser_functions=("dynamo.mocker.args:parse_args",)),),
    )
    flag_aliases = frozendict({"context": ("max-model-len",)})
    profiler = SglangEngine.profiler
    is_simulated = True
    dynamo_components = ("backend",)
    registers_while_loading = True

    @override
    def build_worker(self, context: WorkerContext) -> WorkerSpec:
        deployment, placement = context.deployment, context.placement
        flags: Flags = {"model-path": context.execution.model_directory}
        if deployment.dynamo.has_mocker_model_name:
            flags["model-name"] = deployment.model_name
        if deployment.dynamo.has_role_flag:
            flags |= context.role_flags
        elif placement.role != "agg":
            flags[f"is-{placement.role}-worker"] = True
        flags |= _build_setting_flags(context) | {"request-plane": deployment.recipe.dynamo.request_plane}
        flags |= normalize_flags(context.role.args)
        instance_count = context.parse_count(flags, "num-workers")
        if instance_count > _MAX_WORKERS:
            raise context.make_flag_error(
                "num-workers", f"num_workers is {instance_count}", f"Use at most {_MAX_WORKERS}."
            )
        processes = []
        for node in placement.nodes:
            node_flags: Flags = {}
            if placement.role == "prefill" and "bootstrap-ports" not in flags:
                ports = [deployment.ports.allocate_port(node) for _ in range(instance_count)]
                node_flags["bootstrap-ports"] = ",".join(ports)
            processes.append(
                ProcessSpec(
                    nodes=(node,),
                    gpus=placement.gpus,
                    argv=["python3", "-m", "dynamo.mocker", *format_flags(flags | node_flags)],
                    # Without this, /health answers 503 even while the mocker serves.
                    env={"DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]'},
                    instance_count=instance_count,
                )
            )
        is_disabled = "no-enable-prefix-caching" in flags and "enable-prefix-caching" not in flags
        return WorkerSpec(
            processes=processes, cache=CachePolicy(is_enabled=not is_disabled or "extra-engine-args" in flags)
        )

    @override
    def get_model_name(self, recipe: Recipe, dynamo: DynamoCapabilities, model_directory: str) -> str | None:
        for role in recipe.roles.get_present().values():
            if name := normalize_flags(role.args).get("model-name"):
                return str(name)
        # A mocker without a name serves under its model's path.
        return None if dynamo.has_mocker_model_name else model_directory

    @override
    def configure_profiler(self, window: ProfilerWindow) -> ProfilerSettings:
        """The mocker is configured like the default engine, so that a profiling recipe can run in a lab."""
        return SglangEngine().configure_profiler(window)


def _build_setting_flags(context: WorkerContext) -> Flags:
    settings = context.settings
    changed_names = [name for name in _OPTIONAL_SETTINGS if differs_from_default(settings, name)]
    flags = normalize_flags({name: getattr(settings, name) for name in (*_REQUIRED_SETTINGS, *changed_names)})
    if not context.deployment.dynamo.has_mocker_engine_type and not differs_from_default(settings, "engine_type"):
        del flags["engine-type"]
    return flags | normalize_flags(
        {
            "no-enable-prefix-caching": not settings.enable_prefix_caching,
            "no-enable-chunked-prefill": not settings.enable_chunked_prefill,
        }
    )
