"""Assigns nodes to the job's components, and GPUs to each worker."""

from typing import Any

from msgspec import Struct

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.frontend import PlacementConfig
from orchestrator.config.recipe import Recipe
from orchestrator.engines.context import WorkerPlacement
from orchestrator.engines.errors import ErrorCollector, PlanError
from orchestrator.engines.registry import ENGINES
from orchestrator.planner.packing import GpuPacker

_DEFAULT_GPUS_PER_NODE = 4
# Far beyond any real job, and low enough that a typing error is rejected immediately.
_MAX_NODES = 4096
_MAX_GPUS_PER_NODE = 128


class NodeLayout(Struct, frozen=True, kw_only=True):
    gpus_per_node: int
    components: tuple[int, ...]
    """The node count of each component of a heterogeneous job, or of the whole job."""
    worker_nodes: range
    pools: dict[str, range]
    """The nodes that services add, by service."""
    workers: tuple[WorkerPlacement, ...]
    gpus_per_worker: dict[str, int]
    """The GPU count of one worker of each role."""
    head_node: int
    infra_node: int
    frontend_node: int
    """Where a single frontend runs."""
    client_node: int
    is_provisional: bool = False
    """The workers did not fit. The layout has one worker of each role, and serves only to find further errors."""

    @property
    def node_count(self) -> int:
        return sum(self.components)

    @property
    def compute_nodes(self) -> list[int]:
        """The worker nodes and the services' pools."""
        return [*self.worker_nodes, *(node for pool in self.pools.values() for node in pool)]

    def count_role_gpus(self, role: str) -> int:
        return sum(self.gpus_per_worker[role] for worker in self.workers if worker.role == role)


def compute_layout(recipe: Recipe, cluster: ClusterConfig, collector: ErrorCollector) -> NodeLayout:
    """Nodes are numbered in this order: dedicated infra and frontend, workers, services' pools, a dedicated client."""
    gpus_per_node = recipe.resources.gpus_per_node or cluster.gpus_per_node or _DEFAULT_GPUS_PER_NODE
    roles = recipe.roles.get_present()
    role_nodes = {name: role.nodes if isinstance(role.nodes, int) else 0 for name, role in roles.items()}
    pool_nodes = {service.name: service.nodes for service in recipe.services if service.enabled and service.nodes}
    _check_size(sum(role_nodes.values()) + sum(pool_nodes.values()), gpus_per_node)
    gpus_per_worker = {name: _count_worker_gpus(recipe, name, role_nodes[name] * gpus_per_node) for name in roles}

    leading_groups, trailing_group = _group_dedicated_nodes(recipe)
    is_heterogeneous = False
    with collector.collect_error():
        is_heterogeneous = _is_heterogeneous(recipe, cluster)
    first_node = len(leading_groups)
    worker_nodes = range(first_node, first_node + sum(role_nodes.values()))
    is_provisional = False
    try:
        if is_heterogeneous:
            parts = {"prefill": worker_nodes[: role_nodes["prefill"]], "decode": worker_nodes[role_nodes["prefill"] :]}
            workers = [
                worker
                for name, nodes in parts.items()
                for worker in GpuPacker(recipe, nodes, gpus_per_node).place_workers({name: gpus_per_worker[name]})
            ]
        elif node_limit := _count_colocation_candidates(recipe, gpus_per_worker, gpus_per_node):
            packer = GpuPacker(recipe, range(first_node, first_node + node_limit), gpus_per_node, shares_nodes=True)
            workers = packer.place_workers(gpus_per_worker)
            worker_nodes = range(first_node, max(max(worker.nodes) for worker in workers) + 1)
        else:
            workers = GpuPacker(recipe, worker_nodes, gpus_per_node).place_workers(gpus_per_worker)
    except PlanError as error:
        if not (workers := _place_first_workers(gpus_per_worker, first_node, gpus_per_node)):
            raise
        collector.add_error(error)
        worker_nodes, is_provisional = range(first_node, workers[-1].nodes[-1] + 1), True

    pools, end = {}, worker_nodes.stop
    for name, count in pool_nodes.items():
        pools[name], end = range(end, end + count), end + count
    reserved = {
        component: node for node, components in enumerate(leading_groups) for component in components
    } | dict.fromkeys(trailing_group, end)
    total_nodes = max(1, end + bool(trailing_group))
    head_node = reserved.get("frontend", min(worker_nodes.start, total_nodes - 1))
    first_component_size = worker_nodes.start + role_nodes["prefill"] if is_heterogeneous else total_nodes
    nodes_by_component = dict.fromkeys(("frontend", "benchmark"), head_node)
    for component, settings in (("frontend", recipe.frontend), ("benchmark", recipe.benchmark)):
        with collector.collect_error():
            nodes_by_component[component] = _resolve_node(settings.placement, component, workers, head_node)
    return NodeLayout(
        gpus_per_node=gpus_per_node,
        components=(first_component_size, total_nodes - first_component_size) if is_heterogeneous else (total_nodes,),
        worker_nodes=worker_nodes,
        pools=pools,
        workers=tuple(workers),
        gpus_per_worker=gpus_per_worker,
        head_node=head_node,
        infra_node=reserved.get("infra", head_node),
        frontend_node=nodes_by_component["frontend"],
        client_node=reserved.get("client", nodes_by_component["benchmark"]),
        is_provisional=is_provisional,
    )


def _place_first_workers(gpus_per_worker: dict[str, int], node: int, gpus_per_node: int) -> list[WorkerPlacement]:
    """Give one worker of each role nodes of its own, from `node`. Return [] if a worker's size is itself invalid."""
    workers = []
    for name, gpu_count in gpus_per_worker.items():
        node_count = -(-gpu_count // gpus_per_node)
        if gpu_count % node_count or node_count > _MAX_NODES:
            return []
        nodes, node = tuple(range(node, node + node_count)), node + node_count
        workers.append(WorkerPlacement(name, 0, nodes, tuple(range(gpu_count // node_count))))
    return workers


def _check_size(nodes: int, gpus_per_node: int) -> None:
    if nodes > _MAX_NODES or gpus_per_node > _MAX_GPUS_PER_NODE:
        raise PlanError(
            f"the job asks for {nodes} nodes of {gpus_per_node} GPUs",
            at=("roles",) if nodes > _MAX_NODES else ("resources", "gpus_per_node"),
            hint=f"A job has at most {_MAX_NODES} nodes of {_MAX_GPUS_PER_NODE} GPUs.",
        )


def _count_worker_gpus(recipe: Recipe, name: str, available_gpus: int) -> int:
    role = recipe.roles.get_present()[name]
    gpus = role.gpus or (role.gpu_indices and len(role.gpu_indices[0])) or available_gpus // (role.workers or 1)
    if not gpus:
        raise PlanError(
            f"{role.workers} {name} workers cannot share {available_gpus} GPUs",
            at=("roles", name, "workers"),
            hint="Add nodes or remove workers.",
        )
    return gpus


def _group_dedicated_nodes(recipe: Recipe) -> tuple[list[list[str]], list[str]]:
    """Return the components on each dedicated node before the workers, and on the one after them."""
    placements: dict[str, list[Any]] = {
        "infra": [service.placement for service in recipe.services if service.enabled and not service.external],
        "frontend": [recipe.frontend.placement],
        "client": [recipe.benchmark.placement],
    }
    components = [
        component
        for component, candidates in placements.items()
        if any(getattr(placement, "node", None) == "dedicated" for placement in candidates)
    ]
    groups = [components] if recipe.benchmark.colocate_with_frontend else [[component] for component in components]
    trailing_group = groups.pop() if "client" in components else []
    return [group for group in groups if group], trailing_group


def _is_heterogeneous(recipe: Recipe, cluster: ClusterConfig) -> bool:
    requested, decode = recipe.resources.het_jobs, recipe.roles.decode
    is_possible = decode is not None and decode.nodes != "colocate"
    if requested and not is_possible:
        raise PlanError(
            "a heterogeneous job needs prefill and decode on nodes of their own",
            at=("resources", "het_jobs"),
            hint="Remove het_jobs, or give both roles their nodes.",
        )
    return is_possible and (cluster.use_het_jobs if requested is None else requested)


def _count_colocation_candidates(recipe: Recipe, gpus_per_worker: dict[str, int], gpus_per_node: int) -> int:
    """If the engine colocates prefill and decode, return a node count that is certain to hold them, and otherwise 0.

    Such a job gets the nodes that its workers then use, whatever the roles' `nodes` say.
    """
    decode = recipe.roles.decode
    if decode is None or (decode.nodes == "colocate" and recipe.resources.spread_workers):
        return 0
    engine = recipe.get_engine(decode)
    colocation = ENGINES[engine.type].get_colocation(engine)
    sizes = [(role.workers or 1, gpus_per_worker[name]) for name, role in recipe.roles.get_present().items()]
    total_gpus = sum(worker_count * gpu_count for worker_count, gpu_count in sizes)
    if colocation == "never" or (colocation == "one_node" and total_gpus > gpus_per_node):
        return 0
    _check_size(-(-total_gpus // gpus_per_node), gpus_per_node)
    return sum(worker_count * -(-gpu_count // gpus_per_node) for worker_count, gpu_count in sizes)


def _resolve_node(
    placement: PlacementConfig | None, component: str, workers: list[WorkerPlacement], head_node: int
) -> int:
    if placement is None or placement.node in ("head", "dedicated"):
        return head_node
    leaders = [worker.leader_node for worker in workers if worker.role == "decode"]
    if not leaders:
        raise PlanError(
            f"the {component} is placed at {placement.node}, but there is no decode worker",
            at=(component, "placement"),
            hint="Use head or dedicated.",
        )
    return leaders[0] if placement.node == "first_decode" else leaders[-1]
