"""Divides a vLLM worker into processes, and gives each the flags with which it finds the others."""

from msgspec import Struct

from orchestrator.engines.arguments import Flags, omit_flags
from orchestrator.engines.ports import DEFAULT_PUBLIC_PORT
from orchestrator.model import placeholders
lazy from orchestrator.engines.context import WorkerContext

_SERVE_FLAGS = ("host", "port", "headless", "master-addr", "nnodes", "node-rank")
_LOCAL_DP_FLAGS = ("data-parallel-size-local", "data-parallel-start-rank", "data-parallel-hybrid-lb")
_DP_ADDRESS_FLAGS = ("data-parallel-address", "data-parallel-rpc-port")
_PYTHON_FRONTEND_FLAGS = ("grpc", "data-parallel-external-lb", "data-parallel-multi-port-external-lb")


class RankPlacement(Struct, frozen=True):
    node: int
    gpus: tuple[int, ...]
    flags: Flags
    dp_rank: int = 0
    dp_size: int = 1
    """The number of data-parallel ranks behind this process's API."""


type PlacedRanks = tuple[list[RankPlacement], Flags]
"""A worker's processes, and those of the recipe's flags that they keep."""


def place_dynamo_ranks(context: WorkerContext, user_flags: Flags) -> PlacedRanks:
    if _get_dp_size(context, user_flags) == 1:
        return _place_node_ranks(context, user_flags, {}), user_flags
    user_flags = omit_flags(user_flags, "data-parallel-rpc-port")
    if context.settings.dp_launch_mode == "per_gpu":
        # The checks reject a layout that does not match the GPUs, because a check can be waived.
        return _place_replica_ranks(context, user_flags), user_flags
    ranks = _place_dp_node_ranks(context, user_flags)
    return ranks, _drop_generated_flags(context, user_flags, _LOCAL_DP_FLAGS, ranks[0].flags)


def place_server_ranks(context: WorkerContext, user_flags: Flags) -> PlacedRanks:
    """A worker has one API, unless the router balances its data-parallel ranks."""
    is_data_parallel = _get_dp_size(context, user_flags) > 1
    expands_dp = is_data_parallel and context.deployment.requirements.expands_local_dp
    generated_names: tuple[str, ...] = _SERVE_FLAGS
    if expands_dp:
        _require_process_per_node(context, "this frontend")
    if expands_dp and len(context.placement.nodes) > 1:
        ranks = _place_dp_node_ranks(context, user_flags)
        generated_names += (*_LOCAL_DP_FLAGS, *_DP_ADDRESS_FLAGS)
    elif is_data_parallel and "data-parallel-external-lb" in user_flags and not (expands_dp or context.is_public):
        _check_replica_layout(context, user_flags)
        ranks = _place_replica_ranks(context, user_flags)
        generated_names += (*_LOCAL_DP_FLAGS, *_DP_ADDRESS_FLAGS, "data-parallel-rank")
    else:
        ranks = _place_node_ranks(context, user_flags, {})
    generated_flags = ranks[0].flags | {"host": "0.0.0.0", "port": DEFAULT_PUBLIC_PORT}
    return ranks, _drop_generated_flags(context, user_flags, generated_names, generated_flags)


def place_sidecar_ranks(context: WorkerContext, user_flags: Flags) -> PlacedRanks:
    """Each node that holds whole replicas runs a Rust frontend. A replica that spans nodes has one on its leader."""
    _require_process_per_node(context, "a sidecar")
    placement, dp_size = context.placement, _get_dp_size(context, user_flags)
    if len(placement.nodes) > 1:
        _check_rust_frontend_flags(context, user_flags)
    generated_names: tuple[str, ...] = (*_SERVE_FLAGS, *_LOCAL_DP_FLAGS, "data-parallel-address", "data-parallel-rank")
    if dp_size == 1:
        flags = {"distributed-executor-backend": "mp"} if len(placement.nodes) > 1 else {}
        ranks = _place_node_ranks(context, user_flags, flags)
        generated_names += ("master-port", *flags)
    elif _count_replica_gpus(context, user_flags) > len(placement.gpus):
        raise context.make_flag_error(
            "data-parallel-size",
            f"a sidecar serves one replica that spans nodes, and data-parallel-size is {dp_size}",
            "Use more workers, each with `data-parallel-size: 1`.",
        )
    else:
        ranks = _place_dp_node_ranks(context, user_flags)
        generated_names += ("data-parallel-rpc-port",)
        if len(ranks) == 1:
            flags = omit_flags(ranks[0].flags, "data-parallel-start-rank", "data-parallel-hybrid-lb")
            ranks = [RankPlacement(placement.leader_node, placement.gpus, flags, dp_size=dp_size)]
    return ranks, _drop_generated_flags(context, user_flags, generated_names, ranks[0].flags)


def _get_dp_size(context: WorkerContext, flags: Flags) -> int:
    return context.parse_count(flags, "data-parallel-size")


def _count_replica_gpus(context: WorkerContext, flags: Flags) -> int:
    tp, pp, cp = (
        context.parse_count(flags, f"{kind}-parallel-size") for kind in ("tensor", "pipeline", "prefill-context")
    )
    return tp * pp * cp


def _build_dp_address_flags(context: WorkerContext) -> Flags:
    node = context.placement.leader_node
    return {
        "data-parallel-address": placeholders.format_ip(node),
        "data-parallel-rpc-port": context.deployment.ports.allocate_port(node),
    }


def _place_node_ranks(context: WorkerContext, user_flags: Flags, flags: Flags) -> list[RankPlacement]:
    """Return one process for each node. Only the first serves requests."""
    placement, dp_size = context.placement, _get_dp_size(context, user_flags)
    if len(placement.nodes) == 1:
        return [RankPlacement(placement.leader_node, placement.gpus, flags, dp_size=dp_size)]
    flags = flags | {
        "master-addr": placeholders.format_ip(placement.leader_node),
        "master-port": context.deployment.ports.allocate_port(placement.leader_node),
        "nnodes": len(placement.nodes),
    }
    return [
        RankPlacement(
            node, placement.gpus, flags | {"node-rank": rank} | ({"headless": True} if rank else {}), dp_size=dp_size
        )
        for rank, node in enumerate(placement.nodes)
    ]


def _place_dp_node_ranks(context: WorkerContext, user_flags: Flags) -> list[RankPlacement]:
    """Return one process for each node. Each serves its own replicas, unless a replica spans nodes."""
    _check_replica_layout(context, user_flags)
    placement, flags = context.placement, _build_dp_address_flags(context)
    local_dp = len(placement.gpus) // _count_replica_gpus(context, user_flags)
    if not local_dp:
        return _place_node_ranks(context, user_flags, flags)
    flags |= {"data-parallel-size-local": local_dp, "data-parallel-hybrid-lb": True}
    return [
        RankPlacement(
            node, placement.gpus, flags | {"data-parallel-start-rank": rank * local_dp}, rank * local_dp, local_dp
        )
        for rank, node in enumerate(placement.nodes)
    ]


def _place_replica_ranks(context: WorkerContext, user_flags: Flags) -> list[RankPlacement]:
    """Return one process for each data-parallel rank."""
    placement, flags = context.placement, _build_dp_address_flags(context)
    size = _count_replica_gpus(context, user_flags)
    if size > len(placement.gpus):
        raise context.make_flag_error(
            "tensor-parallel-size",
            f"each data-parallel rank is a process, and its {size} GPUs (TP x PP) do not fit on one node",
            "Reduce TP x PP, or start one process for each node.",
        )
    groups = [
        (node, placement.gpus[start : start + size])
        for node in placement.nodes
        for start in range(0, len(placement.gpus), size)
    ]
    return [
        RankPlacement(node, gpus, flags | {"data-parallel-rank": rank}, rank)
        for rank, (node, gpus) in enumerate(groups)
    ]


def _drop_generated_flags(
    context: WorkerContext, user_flags: Flags, names: tuple[str, ...], generated_flags: Flags
) -> Flags:
    """Return `user_flags` without `names`, and warn of each value that differs from the generated one."""
    for name in names:
        # Another port changes nothing that a recipe can observe, unless it is the public one.
        is_private_port = name.endswith("-port") or (name == "port" and not context.is_public)
        if name in user_flags and str(user_flags[name]) != str(generated_flags.get(name)) and not is_private_port:
            context.deployment.add_warning(
                f"{context.placement.role}: --{name} follows from the topology; the recipe's is not used",
                context.locate_flag(name),
            )
    return omit_flags(user_flags, *names)


def _require_process_per_node(context: WorkerContext, reason: str) -> None:
    if context.settings.dp_launch_mode != "per_node":
        raise context.make_setting_error(
            "dp_launch_mode", f"{reason} needs one vLLM process for each node", "Remove `dp_launch_mode`."
        )


def _check_rust_frontend_flags(context: WorkerContext, flags: Flags) -> None:
    conflicts = [name for name in _PYTHON_FRONTEND_FLAGS if name in flags]
    for name, required in (("api-server-count", "1"), ("distributed-executor-backend", "mp")):
        conflicts += [name] if str(flags.get(name, required)) != required else []
    if conflicts:
        message = f"{conflicts[0]} does not work with a sidecar, for a worker on several nodes"
        raise context.make_flag_error(conflicts[0], message, "Remove it.")


def _check_replica_layout(context: WorkerContext, flags: Flags) -> None:
    worker_gpus, node_gpus = context.placement.gpu_count, len(context.placement.gpus)
    replica_count, replica_gpus = _get_dp_size(context, flags), _count_replica_gpus(context, flags)
    if "headless" in flags:
        raise context.make_flag_error("headless", "headless follows from the topology", "Remove it.")
    if replica_count * replica_gpus != worker_gpus:
        raise context.make_flag_error(
            "data-parallel-size",
            f"{replica_count} replicas of {replica_gpus} GPUs (TP x PP) need {replica_count * replica_gpus},"
            f" and a worker has {worker_gpus}",
            "Make DP x TP x PP equal the GPUs of one worker.",
        )
    if max(replica_gpus, node_gpus) % min(replica_gpus, node_gpus):
        raise context.make_flag_error(
            "tensor-parallel-size",
            f"replicas of {replica_gpus} GPUs (TP x PP) do not tile nodes of {node_gpus}",
            "Make TP x PP a divisor or a multiple of the GPUs on a node.",
        )
