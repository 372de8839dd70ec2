"""Plans which checkpoints each node reads into its page cache while its workers start."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from orchestrator.engines.arguments import EngineArgs, normalize_flag_name, parse_flags
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.context import WorkerPlacement
from orchestrator.engines.registry import get_role_engines
from orchestrator.gpu.registry import find_gpu_model
from orchestrator.model import placeholders
from orchestrator.model.bring_up import WeightPrefetchPlan, WeightSource
from orchestrator.model.plan import Step
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.host_pools import estimate_pool_bytes

_SAFETENSORS = ("*.safetensors",)
_DEFAULT_PATTERNS = (*_SAFETENSORS, "*.bin", "*.pt")
# Any other `load-format` reads no checkpoint, only a rank's own files, or bypasses the page cache.
_PATTERNS_BY_FORMAT = {
    "auto": _DEFAULT_PATTERNS,
    "hf": _DEFAULT_PATTERNS,
    "safetensors": _SAFETENSORS,
    "fastsafetensors": _SAFETENSORS,
    "runai_streamer": _SAFETENSORS,
    "mistral": ("consolidated*.safetensors",),
    "pt": ("*.pt",),
}
# Each rank reads a share of the files and sends it to the others.
_DISTRIBUTED_FORMATS = ("fastsafetensors", "runai_streamer")
# For a GPU of unknown size.
_LARGEST_GPU_GIB = 288


def plan_weight_prefetches(builder: PlanBuilder) -> tuple[WeightPrefetchPlan, ...]:
    inputs = builder.inputs
    engines, roles = get_role_engines(inputs.recipe), inputs.recipe.roles.get_present()
    gpu_model = find_gpu_model(inputs.gpu_type)
    gpu_memory_gib = inputs.cluster.gpu_memory_gib or (gpu_model.memory_gib if gpu_model else _LARGEST_GPU_GIB)
    sources: dict[int, list[WeightSource]] = defaultdict(list)
    reserved_bytes: dict[int, float] = defaultdict(float)
    for name, role in roles.items():
        workers = [worker for worker in inputs.layout.workers if worker.role == name]
        if engines[name].is_simulated or not inputs.policy.prefetch_weights or not workers:
            continue
        args = engines[name].parse_args({**role.args, **parse_flags(role.extra_args)})
        leader = builder.steps[workers[0].name]
        pool_bytes = estimate_pool_bytes(args, repr((args.values, leader.env)), gpu_memory_gib)
        load_format = str(args.get_value("load-format") or "auto").lower()
        patterns = _PATTERNS_BY_FORMAT.get(load_format, ())
        model_directory = builder.containers.staged_model_directory or placeholders.MODEL
        model = WeightSource(directory=model_directory, file_patterns=patterns)
        drafts = [
            WeightSource(directory=directory, file_patterns=_DEFAULT_PATTERNS)
            for path in _iterate_draft_paths(engines[name], args)
            if (directory := _find_host_path(path, leader)) not in ("", placeholders.MODEL, model_directory)
        ]
        for worker in workers:
            node_count = len(worker.nodes)
            for position, node in enumerate(worker.nodes):
                reserved_bytes[node] += pool_bytes * worker.gpu_count / node_count
                if patterns and not (node_count > 1 and load_format in _DISTRIBUTED_FORMATS):
                    sources[node] += [_partition_source(model, engines[name], args, position, worker), *drafts]
    return tuple(
        WeightPrefetchPlan(
            node=node, sources=tuple(dict.fromkeys(sources[node])), reserved_bytes=int(reserved_bytes[node])
        )
        for node in sorted(sources)
    )


def _partition_source(
    source: WeightSource, engine: EnginePlugin, args: EngineArgs, position: int, worker: WorkerPlacement
) -> WeightSource:
    """Restrict `source` to the pipeline stages or the experts of the worker's node at `position`."""
    node_count, gpu_count = len(worker.nodes), worker.gpu_count
    stage_count = min(args.get_size("pp"), node_count)
    count = stage_count if stage_count > 1 else min(engine.get_parallelism(args, gpu_count).expert_groups, node_count)
    if count == 1:
        return source
    return replace(
        source,
        partition_by="layers" if stage_count > 1 else "experts",
        partition_index=position * count // node_count,
        partition_count=count,
    )


def _iterate_draft_paths(engine: EnginePlugin, args: EngineArgs) -> Iterator[str]:
    config: Any = args.get_value("speculative-config")
    try:
        config = json.loads(config) if isinstance(config, str) else config
    except ValueError:
        config = None  # the engine reports it
    for values, arguments in ((args.values, engine.draft_model_flags), (config, engine.draft_model_config_keys)):
        names = {name for argument in arguments for name in argument.names}
        for key, value in values.items() if isinstance(values, dict) else ():
            if isinstance(value, str) and normalize_flag_name(str(key)) in names:
                yield value


def _find_host_path(path: str, step: Step) -> str:
    """Return the node's path for `path` in `step`, or "" if it lies inside the image."""
    if step.container is None or placeholders.PATTERN.fullmatch(path):
        return path
    for mount in sorted(step.container.mounts, key=lambda mount: -len(mount.target)):
        if PurePosixPath(path).is_relative_to(mount.target):
            return str(mount.source / PurePosixPath(path).relative_to(mount.target))
    return ""
