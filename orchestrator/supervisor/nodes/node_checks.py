"""Checks each node's facts against the plan's requirements, before any weights load."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.plan import WORKER_ROLES, Plan, Step
lazy from orchestrator.supervisor.agent.node_facts import NodeFacts

# An idle GPU shows a few hundred MiB on some drivers, and a monitoring agent may hold as much.
_BUSY_MIB = 2048
# etcd preallocates 128 MiB when it starts.
_MIN_LOCAL_BYTES, _MIN_SHARED_BYTES = 256 << 20, 16 << 20
_SPARE_FILE_COUNT = 256
# The usual defaults are 64 KiB and 8 MiB, and an RDMA node has no limit.
_MIN_MEMLOCK_BYTES = 128 << 20
_RDMA_VARIABLES = ("UCX_NET_DEVICES", "NCCL_IB_HCA", "NVSHMEM_HCA_LIST", "MOONCAKE_DEVICE")
_RDMA_FLAG = re.compile(r"--(?:disaggregation|mooncake)-ib-device[ =](\S+)")

BUSY_GPU_RULE = "node-gpus-idle"


@dataclass(frozen=True)
class NodeProblem:
    rule: str
    node: int
    message: str
    advice: str
    is_node_fault: bool = True
    """False if the problem would occur on any other node too."""


class NodeRequirements(NamedTuple):
    gpus: set[int]
    paths: list[str]
    open_files: int
    rdma: bool
    rdma_selectors: frozenset[str] = frozenset()
    """The workers' device lists, such as the value of `NCCL_IB_HCA`. Without any, they use every port."""


def get_requirements(plan: Plan, node: int, model_path: str, env: Mapping[str, str]) -> NodeRequirements:
    """Return what the bound `plan` requires of `node`. `env` is the environment that its steps inherit."""
    steps = [step for step in plan.all_steps if node in step.nodes]
    workers = [step for step in steps if step.role in WORKER_ROLES]
    # A task, such as host set-up or staging, may create paths later, so they cannot be required now.
    has_tasks = any(step.lifetime == "task" and step.role != "container" for step in plan.steps)
    paths = {mount.source for step in steps if step.container for mount in step.container.mounts}
    paths |= {model_path} if workers and model_path.startswith("/") else set()
    carries_load = node == plan.benchmark.node or any(step.role in ("frontend", "nginx") for step in steps)
    concurrency = max((point.concurrency or 0 for point in plan.benchmark.points), default=0)
    return NodeRequirements(
        gpus={gpu for step in workers for gpu in step.gpus_by_node[node]},
        paths=[] if has_tasks else sorted(paths),
        open_files=2 * concurrency + _SPARE_FILE_COUNT if carries_load else 0,
        rdma=bool(workers) and _crosses_nodes(plan),
        rdma_selectors=frozenset(selector for step in workers for selector in _get_rdma_selectors(step, env)),
    )


def _get_rdma_selectors(step: Step, env: Mapping[str, str]) -> list[str]:
    values = (step.env.get(name, env.get(name)) for name in _RDMA_VARIABLES)
    return [*filter(None, values), *_RDMA_FLAG.findall(" ".join(step.argv))]


def _selects_port(selector: str, port: str) -> bool:
    """In NCCL's syntax, `^` negates the list. A family name, such as `mlx5`, selects all of its devices."""
    device = port.partition(":")[0]
    entries = [":".join(entry.split(":")[:2]) for entry in re.findall(r"[A-Za-z][\w.:]*", selector)]
    is_listed = any(entry in ("all", port, device, device.rpartition("_")[0]) for entry in entries)
    return is_listed != selector.startswith("^")


def _crosses_nodes(plan: Plan) -> bool:
    """Whether any traffic uses the RDMA fabric. Aggregated workers that each fit on one node send none."""
    nodes_by_step = {step.name: step.nodes for step in plan.steps}
    return any(
        worker.role != "agg" or len({node for name in worker.steps for node in nodes_by_step[name]}) > 1
        for worker in plan.workers
    )


def _check_gpus(node: int, facts: NodeFacts, requirements: NodeRequirements) -> Iterator[NodeProblem]:
    if error := facts["gpu_error"]:
        yield NodeProblem("node-gpus", node, error, "Ask the site's operators to check its driver.")
    if (devices := facts["gpus"]) is None:
        return
    if len(devices) <= max(requirements.gpus):
        message = f"it shows {len(devices)} GPUs, and the plan uses {max(requirements.gpus) + 1}"
        yield NodeProblem(
            "node-gpus",
            node,
            message,
            "Check `gpus_per_node`. If it is correct, a GPU is no longer visible to the driver.",
        )
    allocated = facts["allocated_gpus"]
    planned_indices = {int(allocated[gpu]) if gpu < len(allocated) else gpu for gpu in requirements.gpus}
    for device in devices:
        # In coherent memory, the page cache shows as used.
        is_cache = device["has_coherent_memory"] and not device["processes"]
        if device["index"] in planned_indices and device["used_mib"] > _BUSY_MIB and not is_cache:
            holders = ", ".join(device["processes"]) or "a process that this job cannot see"
            message = f"GPU {device['index']} is not idle: {device['used_mib']} MiB are held by {holders}"
            yield NodeProblem(BUSY_GPU_RULE, node, message, "Ask its owner or the operators to end that process.")


def _check_storage(
    node: int, facts: NodeFacts, requirements: NodeRequirements, shared_disk: str, missing_everywhere: set[str]
) -> Iterator[NodeProblem]:
    for path in facts["missing_paths"]:
        advice = "Correct the path, or have its filesystem mounted there."
        yield NodeProblem(
            "node-paths", node, f"{path} does not exist", advice, is_node_fault=path not in missing_everywhere
        )
    for disk, free_bytes in facts["free_bytes"].items():
        if free_bytes < (_MIN_SHARED_BYTES if disk == shared_disk else _MIN_LOCAL_BYTES):
            message = f"only {free_bytes >> 20} MiB are free in {disk}"
            yield NodeProblem("node-disk", node, message, "Free some space there.", is_node_fault=disk != shared_disk)
    if 0 <= facts["open_files"] < requirements.open_files:
        limit, required = facts["open_files"], requirements.open_files
        message = f"a process may open {limit} files, and the largest point needs {required}"
        advice = "Ask the operators to raise slurmd's LimitNOFILE, or lower the concurrency."
        yield NodeProblem("node-open-files", node, message, advice, is_node_fault=False)


def _check_limits(node: int, facts: NodeFacts, requirements: NodeRequirements) -> Iterator[NodeProblem]:
    cpu_count, gpu_count = facts["job_cpu_count"], len(requirements.gpus)
    if cpu_count < min(gpu_count, facts["node_cpu_count"]):
        message = f"Slurm confines the job to {cpu_count} of its CPUs, for the engines of {gpu_count} GPUs"
        advice = "Set `use_exclusive_sbatch_directive`, or `cpus-per-gpu` in `sbatch_directives`."
        yield NodeProblem("node-cpus", node, message, advice, is_node_fault=False)
    if requirements.rdma and any(facts["rdma"].values()) and 0 <= facts["memlock_bytes"] < _MIN_MEMLOCK_BYTES:
        message = f"a process may lock {facts['memlock_bytes'] >> 10} KiB of memory, too little for RDMA"
        advice = "Ask the operators to set slurmd's LimitMEMLOCK to infinity."
        yield NodeProblem("node-memlock", node, message, advice, is_node_fault=False)


def _check_rdma(facts: list[NodeFacts], requirements: list[NodeRequirements]) -> Iterator[NodeProblem]:
    """Report a node that lacks an active port which most others have. Ports that are down on all are unused."""
    active = {
        node: frozenset(port for port, is_active in entry["rdma"].items() if is_active)
        for node, entry in enumerate(facts)
        if requirements[node].rdma
    }
    if len(active) < 2:
        return
    votes = Counter(active.values())
    majority_ports = max(votes, key=lambda ports: (votes[ports], len(ports)))
    for node, ports in active.items():
        selectors = requirements[node].rdma_selectors or {"all"}
        missing = sorted(port for port in majority_ports - ports if any(_selects_port(s, port) for s in selectors))
        if missing and (ports < majority_ports or 2 * votes[majority_ports] > len(active)):
            message = f"its RDMA ports {', '.join(missing)} are down or missing, unlike the others'"
            yield NodeProblem("node-rdma", node, message, "Ask the site's operators to check its adapters.")


def find_problems(facts: list[NodeFacts], requirements: list[NodeRequirements], shared_disk: str) -> list[NodeProblem]:
    problems: list[NodeProblem] = []
    required_counts = Counter(path for entry in requirements for path in entry.paths)
    missing = Counter(path for entry in facts for path in entry["missing_paths"])
    missing_everywhere = {path for path, count in missing.items() if count == required_counts[path]}
    for node, (node_facts, node_requirements) in enumerate(zip(facts, requirements, strict=True)):
        problems += _check_gpus(node, node_facts, node_requirements)
        problems += _check_storage(node, node_facts, node_requirements, shared_disk, missing_everywhere)
        problems += _check_limits(node, node_facts, node_requirements)
    return [*problems, *_check_rdma(facts, requirements)]


def build_check_cause(problems: list[NodeProblem], hosts: tuple[str, ...]) -> Cause:
    first = problems[0]
    faulty = tuple(dict.fromkeys(hosts[problem.node] for problem in problems if problem.is_node_fault))
    return Cause(
        code=CauseCode.NODE_CHECK,
        rule=first.rule,
        cause=f"Node {hosts[first.node]} failed its check: {first.message}.",
        advice=f"{first.advice} To run anyway, add {first.rule} to policy.waive.",
        retry="other-nodes" if all(problem.is_node_fault for problem in problems) else "no",
        family="hardware" if first.is_node_fault else "configuration",
        node=hosts[first.node],
        suspect_nodes=faulty,
    )
