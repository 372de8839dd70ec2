"""Collects a node's GPUs, RDMA ports, free space and resource limits, for the supervisor's node checks."""

import os
import resource
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from orchestrator.gpu.registry import SLURM_GPU_MASK_VARIABLES, detect_gpu_vendor
from orchestrator.gpu.vendor import GpuDevice, GpuQueryError
from orchestrator.supervisor.agent.tool_runner import run_tool


class NodeFacts(TypedDict):
    gpus: list[GpuDevice] | None
    """None if the GPUs were not queried, or if the query failed."""
    gpu_error: str | None
    allocated_gpus: list[str]
    rdma: dict[str, bool]
    missing_paths: list[str]
    free_bytes: dict[str, int]
    open_files: int
    """Like `memlock_bytes`, this limit is negative when it is unlimited."""
    memlock_bytes: int
    job_cpu_count: int
    node_cpu_count: int


def read_rdma_ports(root: Path = Path("/sys/class/infiniband")) -> dict[str, bool]:
    """Return whether each port, such as `mlx5_0:1`, is active."""
    return {
        f"{state.parents[2].name}:{state.parent.name}": "ACTIVE" in state.read_text()
        for state in root.glob("*/ports/*/state")
    }


def _count_cpus(pid: int) -> int:
    try:
        return len(os.sched_getaffinity(pid))
    except OSError:
        return os.cpu_count() or 0


def get_allocated_gpus() -> list[str]:
    mask = next(filter(None, map(os.environ.get, SLURM_GPU_MASK_VARIABLES)), "")
    return [gpu for gpu in mask.split(",") if gpu.isdigit()]


def collect_facts(*, with_gpus: bool, paths: Sequence[str], disks: Sequence[str]) -> NodeFacts:
    gpus = gpu_error = None
    if with_gpus and (vendor := detect_gpu_vendor()):
        try:
            gpus = vendor.list_devices(run_tool)
        except GpuQueryError as error:
            gpu_error = str(error)
    return NodeFacts(
        gpus=gpus,
        gpu_error=gpu_error,
        allocated_gpus=get_allocated_gpus(),
        rdma=read_rdma_ports(),
        missing_paths=[path for path in paths if not os.path.exists(path)],
        free_bytes={disk: shutil.disk_usage(disk).free for disk in disks if os.path.exists(disk)},
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        # Root has CAP_IPC_LOCK, which lifts the limit.
        memlock_bytes=resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] if os.geteuid() else -1,
        job_cpu_count=_count_cpus(0),
        # A whole lab, slurmstepd included, may be confined to a subset of the machine's CPUs.
        node_cpu_count=_count_cpus(1 if with_gpus else os.getppid()),
    )
