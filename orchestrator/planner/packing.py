"""Assigns GPUs to workers, in the order that srt-slurm does."""

from collections.abc import Mapping

from orchestrator.config.recipe import Recipe
from orchestrator.config.roles import RoleConfig
from orchestrator.engines.context import WorkerPlacement
from orchestrator.engines.errors import PlanError
from orchestrator.engines.registry import ENGINES

_GpuAssignment = dict[int, tuple[int, ...]]
"""The GPU indices of one worker, by offset in the worker nodes. The leader is first."""


class GpuPacker:
    """Fills `nodes` in order. A role's `nodes` sizes the job, but does not confine the role."""

    def __init__(self, recipe: Recipe, nodes: range, gpus_per_node: int, *, shares_nodes: bool = False) -> None:
        """`shares_nodes` means that the engine colocates prefill and decode."""
        self._recipe, self._nodes, self._gpus_per_node = recipe, nodes, gpus_per_node
        self._shares_nodes = shares_nodes
        self._free_gpus = [tuple(range(gpus_per_node))] * len(nodes)
        self._cursor = 0
        """The offset of the node that is being filled."""

    def place_workers(self, gpus_per_worker: Mapping[str, int]) -> list[WorkerPlacement]:
        """Raise PlanError if a worker does not fit."""
        roles, workers = self._recipe.roles.get_present(), []
        for name, gpu_count in gpus_per_worker.items():
            role = roles[name]
            if role.gpu_indices:
                assignments = self._assign_explicit_gpus(name, role, gpu_count)
            elif spread := self._spread_over_prefill_nodes(name, role, gpu_count):
                assignments = spread
            else:
                assignments = self._assign_next_gpus(name, role, gpu_count)
            for index, assignment in enumerate(assignments):
                gpus = tuple(assignment.values())
                nodes = tuple(self._nodes[offset] for offset in assignment)
                workers.append(WorkerPlacement(name, index, nodes, gpus[0], gpus if len(set(gpus)) > 1 else ()))
        return workers

    def _assign_explicit_gpus(self, name: str, role: RoleConfig, gpu_count: int) -> list[_GpuAssignment]:
        """The role's `gpu_indices` describe whole nodes, which it shares with no other role."""
        slots, worker_count = role.gpu_indices or (), role.workers or 1
        if (highest := max(map(max, slots))) >= self._gpus_per_node:
            raise PlanError(
                f"{name}: `gpu_indices` names GPU {highest}, and a node has {self._gpus_per_node} GPUs",
                at=("roles", name, "gpu_indices"),
                hint=f"Use indices from 0 to {self._gpus_per_node - 1}.",
            )
        start = self._find_unused_node()
        self._cursor = start + -(-worker_count // len(slots))
        if self._cursor > len(self._nodes):
            raise self._make_capacity_error(name, role, (len(self._nodes) - start) * len(slots), gpu_count)
        return [
            self._reserve_gpus({start + index // len(slots): tuple(sorted(slots[index % len(slots)]))})
            for index in range(worker_count)
        ]

    def _spread_over_prefill_nodes(self, name: str, role: RoleConfig, gpu_count: int) -> list[_GpuAssignment]:
        """Give spread decode workers the highest free GPUs of each prefill node in turn, which on most nodes belong
        to another CPU socket than the prefill worker's. Return [] if they belong on other nodes."""
        prefill = self._recipe.roles.prefill
        used_nodes = [offset for offset, free in enumerate(self._free_gpus) if len(free) < self._gpus_per_node]
        if not (self._recipe.resources.spread_workers and used_nodes and prefill and not prefill.gpu_indices):
            return []
        is_required = role.nodes == "colocate" or self._cursor >= len(self._nodes)
        if not is_required and not self._shares_nodes:
            return []
        free_gpus, assignments = list(self._free_gpus), []
        for index in range(role.workers or 1):
            offset = used_nodes[index % len(used_nodes)]
            if len(free := free_gpus[offset]) < gpu_count:
                if is_required:
                    raise self._make_capacity_error(name, role, index, gpu_count)
                return []
            free_gpus[offset] = free[:-gpu_count]
            assignments.append({offset: free[-gpu_count:]})
        self._free_gpus = free_gpus
        return assignments

    def _assign_next_gpus(self, name: str, role: RoleConfig, gpu_count: int) -> list[_GpuAssignment]:
        is_colocated = role.nodes == "colocate"
        if not is_colocated and not self._shares_nodes and self._find_unused_node() < len(self._nodes):
            self._cursor = self._find_unused_node()
        assignments = []
        for index in range(role.workers or 1):
            if gpu_count > self._gpus_per_node:
                assignment = self._find_nodes(name, role, gpu_count)
            else:
                assignment = self._find_node(self._cursor, gpu_count)
                if not assignment and is_colocated:
                    assignment = self._find_node(0, gpu_count)
            if not assignment:
                raise self._make_capacity_error(name, role, index, gpu_count)
            assignments.append(self._reserve_gpus(assignment))
            last = max(assignment)
            self._cursor = last + 1 if self._recipe.resources.spread_workers or not self._free_gpus[last] else last
            if len(assignment) > 1 and not self._packs_ranks(role):
                self._cursor = last + 1
        return assignments

    def _find_node(self, start: int, gpu_count: int) -> _GpuAssignment:
        for offset in range(start, len(self._nodes)):
            if len(free := self._free_gpus[offset]) >= gpu_count:
                return {offset: free[:gpu_count]}
        return {}

    def _find_nodes(self, name: str, role: RoleConfig, gpu_count: int) -> _GpuAssignment:
        """Return the GPUs of a worker that spans nodes, or {} if too few nodes are left."""
        start, node_count = self._find_unused_node(), -(-gpu_count // self._gpus_per_node)
        for offset in (self._cursor, start) if self._packs_ranks(role) else ():
            assignment = self._pack_ranks(offset, gpu_count)
            if assignment and _matches_rank_mapping(assignment):
                return assignment
        if start + node_count > len(self._nodes):
            return {}
        node_gpu_count, remainder = divmod(gpu_count, node_count)
        if remainder:
            raise PlanError(
                f"a {name} worker of {gpu_count} GPUs cannot be divided evenly over {node_count} nodes",
                at=("roles", name, "gpus"),
                hint=f"Use {node_gpu_count * node_count} or {(node_gpu_count + 1) * node_count} GPUs.",
            )
        return dict.fromkeys(range(start, start + node_count), tuple(range(node_gpu_count)))

    def _pack_ranks(self, start: int, gpu_count: int) -> _GpuAssignment:
        """Take every free GPU from the node at `start` onwards. The nodes with the most GPUs get the first ranks."""
        assignment = {}
        for offset in range(start, len(self._nodes)):
            assignment[offset] = self._free_gpus[offset][:gpu_count]
            gpu_count -= len(assignment[offset])
            if not gpu_count:
                return dict(sorted(assignment.items(), key=lambda item: -len(item[1])))
        return {}

    def _packs_ranks(self, role: RoleConfig) -> bool:
        return ENGINES[self._recipe.get_engine(role).type].packs_ranks

    def _find_unused_node(self) -> int:
        """Return the offset of the first unused node from the cursor, or the node count if there is none."""
        offsets = range(self._cursor, len(self._nodes))
        return next((i for i in offsets if len(self._free_gpus[i]) == self._gpus_per_node), len(self._nodes))

    def _reserve_gpus(self, assignment: _GpuAssignment) -> _GpuAssignment:
        for offset, gpus in assignment.items():
            self._free_gpus[offset] = tuple(gpu for gpu in self._free_gpus[offset] if gpu not in gpus)
        return assignment

    def _make_capacity_error(self, name: str, role: RoleConfig, index: int, gpu_count: int) -> PlanError:
        return PlanError(
            f"{name} worker {index + 1} of {role.workers} needs {gpu_count} GPUs, and the"
            f" {len(self._nodes)} worker nodes of {self._gpus_per_node} GPUs have no room left for it",
            at=("roles", name, "workers"),
            hint=f"Add {'prefill' if role.nodes == 'colocate' else name} nodes, or ask for fewer or smaller workers.",
        )


def _matches_rank_mapping(assignment: _GpuAssignment) -> bool:
    """Whether each rank finds its own GPU. TRT-LLM takes the rank modulo the GPU count of its node or the leader's."""
    first_rank, leader_gpu_count = 0, len(next(iter(assignment.values())))
    for gpus in assignment.values():
        if not gpus or first_rank % len(gpus) or first_rank % leader_gpu_count:
            return False
        first_rank += len(gpus)
    return True
