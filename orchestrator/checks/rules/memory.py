"""Checks that the weights fit in GPU memory, and that cache pools and steps fit in host memory."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.checks.checkpoint import CheckpointInfo
from orchestrator.checks.context import GIB, CheckContext, MissingFact
from orchestrator.checks.registry import RuleResults, RuleViolation, make_error, make_warning, rule
from orchestrator.checks.role_settings import RoleSettings
from orchestrator.engines.arguments import parse_number
from orchestrator.model.plan import WORKER_ROLES
from orchestrator.planner.host_pools import find_fixed_pool, get_hicache_ratio

_OFFLOAD_FLAGS = ("cpu-offload-gb", "offload-group-size", "kt-weight-path")
_DEFAULT_MEMORY_FRACTION = 0.9
_MIN_CACHE_GIB = 2
# Used if the size of the weights is unknown. Eight B300 ranks at ratio 2.0 were seen to take 1.5 TB.
_TYPICAL_CACHE_FRACTION = 0.4
# The expected and maximum fraction of a GPU for replicated layers and draft models, beyond the weights.
_OVERHEAD_FRACTIONS = (0.18, 0.25)
# The rest is for loading weights, pinned buffers and the processes themselves.
_SAFE_NODE_FRACTION = 0.85
# A pool that is sized by a ratio is only estimated.
_SAFE_NODE_FRACTION_FOR_ESTIMATE = 0.7
_MIN_JOB_GIB = 16
_UNKNOWN_GPU_MEMORY = MissingFact("the cluster gives no `gpu_memory_gib`")


class _HostPool(NamedTuple):
    """A cache pool in host memory. The sizes are per GPU."""

    flag: str
    expected_gib: float
    min_gib: float


def _estimate_weights_gib(role: RoleSettings, model: CheckpointInfo) -> float:
    """Return a lower bound for the weights on each GPU."""
    dense_shards = role.args.get_size("tp") * role.args.get_size("pp")
    shard_count = role.parallelism.moe_weight_shards if model.expert_count else dense_shards
    quantization = str(role.args.get_value("quantization") or "")
    compression = 1 if not quantization or model.config.get("quantization_config") else 2 if "8" in quantization else 4
    # A ModelOpt checkpoint is quantized already, and says so in another file.
    return model.weight_bytes / GIB / shard_count / (1 if "modelopt" in quantization else compression)


@rule("weights-fit")
def check_weights_fit(context: CheckContext) -> RuleResults:
    for role in context.real_engine_roles:
        if any(map(role.args.get_value, _OFFLOAD_FLAGS)) or (context.cluster.fake_gpus and not context.gpu_memory_gib):
            continue
        if isinstance(context.checkpoint, MissingFact):
            yield context.checkpoint
            continue
        if not context.gpu_memory_gib:
            yield _UNKNOWN_GPU_MEMORY
            continue
        weights, gpu = _estimate_weights_gib(role, context.checkpoint), context.gpu_memory_gib
        usable = gpu * (parse_number(role.args.get_value("memory_share")) or _DEFAULT_MEMORY_FRACTION)
        requirement = f"the weights need at least {weights:.0f} GiB on each {role.name} GPU"
        fix = "Give each worker more GPUs, with a larger TP or PP."
        if weights > gpu:
            yield make_error(
                role.locate_arg("tp"), f"{requirement}, which has {gpu:.0f} GiB: CUDA out of memory while loading", fix
            )
        elif weights > usable - _MIN_CACHE_GIB:
            message = (
                f"{requirement}, and the engine may use {usable:.0f} GiB: too little memory is left for the KV cache"
            )
            yield make_warning(role.locate_arg("memory_share"), message, fix)


def _estimate_host_pool(context: CheckContext, role: RoleSettings) -> _HostPool | MissingFact | None:
    if fixed_pool := find_fixed_pool(role.args):
        flag, bytes_per_gpu = fixed_pool
        return _HostPool(flag, bytes_per_gpu / GIB, bytes_per_gpu / GIB)
    if not (ratio := get_hicache_ratio(role.args)):
        return None
    if not context.gpu_memory_gib:
        return _UNKNOWN_GPU_MEMORY
    static = context.gpu_memory_gib * (parse_number(role.args.get_value("memory_share")) or _DEFAULT_MEMORY_FRACTION)
    if isinstance(context.checkpoint, MissingFact) or context.checkpoint.weight_bytes < GIB:
        return _HostPool("hicache-ratio", ratio * static * _TYPICAL_CACHE_FRACTION, 0)
    free = static - _estimate_weights_gib(role, context.checkpoint)
    expected_gib, min_gib = (
        ratio * max(free - fraction * context.gpu_memory_gib, 0) for fraction in _OVERHEAD_FRACTIONS
    )
    return _HostPool("hicache-ratio", expected_gib, min_gib)


def _parse_mem_option_gib(options: Mapping[str, str]) -> float | None:
    """Return the value of `--mem`, or None if it is absent or 0, which means the whole node."""
    match = re.fullmatch(r"(\d{1,15})([KMGT]?)B?", options.get("mem", ""), re.IGNORECASE)
    return int(match[1]) * 1024.0 ** ("KMGT".index(match[2].upper() or "M") - 2) or None if match else None


def _get_node_memory_gib(context: CheckContext) -> float | None:
    nodes = [] if context.cluster.fake_gpus else context.list_nodes(context.list_partitions(context.plan.sbatch[0]))
    # Slurm reports 1 MiB for a node whose memory it does not track.
    reported = max((node.memory_mib / 1024 for node in nodes if node.memory_mib > 1), default=None)
    limits = (_parse_mem_option_gib(context.plan.sbatch[0]), context.cluster.node_memory_gib or reported)
    return min(filter(None, limits), default=None)


def _sum_worker_memory_gib(context: CheckContext) -> float | None:
    """Return the most memory that the workers of one node request, if each has a `mem` option."""
    requested_gib: dict[int, float] = {}
    for step in (step for step in context.plan.steps if step.role in WORKER_ROLES):
        if not (step_gib := _parse_mem_option_gib(step.srun_options)):
            return None
        requested_gib |= {node: requested_gib.get(node, 0) + step_gib for node in step.nodes}
    return max(requested_gib.values(), default=None)


@rule("host-memory")
def check_host_memory(context: CheckContext) -> RuleResults:
    expected_gib: Counter[int] = Counter()
    min_gib: Counter[int] = Counter()
    largest: tuple[float, RoleSettings, str] | None = None
    for role in context.real_engine_roles:
        pool = _estimate_host_pool(context, role)
        if isinstance(pool, MissingFact):
            yield pool
        elif pool:
            if largest is None or pool.expected_gib > largest[0]:
                largest = pool.expected_gib, role, pool.flag
            for step in (step for step in context.plan.steps if step.role == role.name):
                for node, gpus in step.gpus_by_node.items():
                    expected_gib[node] += round(pool.expected_gib * len(gpus))
                    min_gib[node] += round(pool.min_gib * len(gpus))
    if largest is None:
        return
    known_node_gib = _get_node_memory_gib(context)
    # A site need not enforce a step's request, so exceeding one is never an error.
    granted_gib = known_node_gib or _sum_worker_memory_gib(context)
    node_gib = granted_gib or context.typical_node_memory_gib
    if not granted_gib:
        yield MissingFact("the cluster gives no `node_memory_gib`")
    _, role, flag = largest
    safe_fraction = _SAFE_NODE_FRACTION_FOR_ESTIMATE if flag == "hicache-ratio" else _SAFE_NODE_FRACTION
    if node_gib and max(expected_gib.values()) > node_gib * safe_fraction:
        keys, flag = role.locate_arg(flag), flag.rpartition(".")[2]
        is_estimate = flag == "hicache-ratio" and isinstance(context.checkpoint, MissingFact)
        assumption = f"if the KV cache takes {_TYPICAL_CACHE_FRACTION:.0%} of each GPU, " if is_estimate else ""
        yield RuleViolation(
            keys,
            f"{assumption}`{flag}` makes host cache pools of about {max(expected_gib.values())} GiB on "
            f"one node, which {'gives the job' if granted_gib else 'usually has'} {node_gib:.0f} GiB of "
            "host memory: the kernel may kill the worker (oom_kill), with no traceback",
            f"Lower `{flag}` until the pools take at most {safe_fraction:.0%} of the node's memory.",
            is_error=known_node_gib is not None and max(min_gib.values()) > known_node_gib,
        )


@rule("job-memory")
def check_job_memory(context: CheckContext) -> RuleResults:
    if not context.real_engine_roles:
        return
    directives = context.plan.sbatch[0]
    fix = 'Set `mem: "0"`, the whole node, in `sbatch_directives` and `srun_options`.'
    effect = "the kernel kills an engine seconds after it starts (oom_kill)"
    for block, options in (
        ("sbatch_directives", directives),
        ("srun_options", context.real_engine_roles[0].steps[0].srun_options),
    ):
        if (requested_gib := _parse_mem_option_gib(options)) and requested_gib < _MIN_JOB_GIB:
            yield make_warning(
                (block, "mem"), f"`mem` allows {requested_gib:.3g} GiB of host memory on a node: {effect}", fix
            )
    if any(key.startswith("mem") for key in directives):
        return
    if isinstance(context.slurm, MissingFact):
        yield context.slurm
    for partition in context.list_partitions(directives):
        cpus = parse_number(directives.get("cpus-per-task")) or 1
        if "exclusive" in directives:
            cpus = max((node.cpus for node in context.list_nodes([partition])), default=1)
        mib = partition.default_memory_mib_per_node or (partition.default_memory_mib_per_cpu or 0) * cpus
        if 0 < mib < _MIN_JOB_GIB * 1024:
            message = f"no memory is asked for, and {partition.name} gives {mib / 1024:.3g} GiB by default: {effect}"
            yield make_warning(("sbatch_directives",), message, fix)
