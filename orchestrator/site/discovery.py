"""`cluster init`: queries a site's Slurm and login node, and proposes a profile."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from orchestrator.config.problems import suggest_choice
from orchestrator.gpu.registry import DEFAULT_GPU_VENDOR, find_vendor_by_model
from orchestrator.gpu.vendor import GpuVendor
from orchestrator.host.base import Host
from orchestrator.host.variables import read_login_variables
from orchestrator.model.errors import SlurmserveError, UsageError
from orchestrator.slurm.client import SlurmClient
from orchestrator.slurm.parsing import format_duration
from orchestrator.slurm.records import SlurmNode, SlurmPartition

_DEFAULT_TIME_LIMIT_S = 4 * 3600


@dataclass(frozen=True)
class DiscoveredSite:
    keys: dict[str, Any]
    """The keys of the proposed profile."""
    slurm_version: str
    notes: list[str]
    """Guesses and gaps that the user should review."""


async def discover_site(
    host: Host, name: str, *, ssh: str | None, root: str | None, partition: str | None, account: str | None
) -> DiscoveredSite:
    """`root` is the shared directory for jobs, images and tools. The default is in the account's home."""
    login_env = await read_login_variables(host)
    slurm = SlurmClient(host)
    version = await slurm.get_version()
    partitions, all_nodes, accounts = await asyncio.gather(
        slurm.list_partitions(), slurm.list_nodes(), slurm.list_accounts()
    )
    chosen = _choose_partition(partitions, all_nodes, partition)
    members = set(chosen.nodes)
    nodes = [node for node in all_nodes if node.name in members]
    nodes = [node for node in nodes if node.gpus] or nodes
    gpus = _find_most_common(node.gpus for node in nodes)
    runtime = await _detect_runtime(host, slurm)
    limit_s = min(chosen.max_time_s or _DEFAULT_TIME_LIMIT_S, _DEFAULT_TIME_LIMIT_S)
    directory = (root or f"{login_env['HOME']}/.local/share/slurmserve/{name}").rstrip("/")
    gpu_type = _find_most_common(node.gpu_type for node in nodes)
    vendor = find_vendor_by_model(gpu_type or "")
    keys = {
        "cluster": name,
        "ssh": ssh,
        "default_partition": chosen.name,
        "default_account": account or next(iter(accounts), None),
        "default_time_limit": format_duration(limit_s),
        "gpus_per_node": gpus,
        "default_gpu_type": gpu_type,
        **build_vendor_keys(vendor, runtime),
        # Where memory is not scheduled, Slurm leaves RealMemory at 1.
        "node_memory_gib": _find_most_common(node.memory_mib // 1024 for node in nodes),
        "architecture": _find_most_common(node.architecture for node in nodes),
        "runtime": runtime,
        "use_gpus_per_node_directive": bool(gpus),
        # Otherwise a job may get one CPU per node, and share its nodes with jobs that disturb the measurement.
        "use_exclusive_sbatch_directive": True,
        "use_segment_sbatch_directive": await slurm.has_segment(),
        **{f"{kind}_dir": f"{directory}/{kind}" for kind in ("jobs", "images", "cache")},
        "env": {"SLURM_CONF": login_env["SLURM_CONF"]} if "SLURM_CONF" in login_env else None,
    }
    other_partitions = ", ".join(other.name for other in partitions if other is not chosen)
    notes = {
        f"The other partitions are {other_partitions}; --partition chooses one.": other_partitions and not partition,
        f"Your other accounts are {', '.join(accounts[1:])}; --account chooses one.": accounts[1:] and not account,
        "Slurm counts no GPUs in this partition: set gpus_per_node by hand.": not gpus,
        "Slurm does not name the GPUs' vendor, so NVIDIA is assumed. `cluster check` tests that.": gpus and not vendor,
        "The partition's nodes differ in their GPUs or architecture: narrow it with exclude_nodes or a "
        "constraint.": len({(n.gpus, n.gpu_type, n.architecture) for n in nodes if n.architecture}) > 1,
        "No node has reported its architecture: set architecture by hand.": not keys["architecture"],
        "Neither Pyxis nor Apptainer was found, so recipes cannot use images.": runtime == "none",
        f"Images take tens of GB each in {directory}. If your home is small, run this again with --root and "
        "--force.": not root,
    }
    return DiscoveredSite(
        {key: value for key, value in keys.items() if value is not None},
        version,
        [note for note, applies in notes.items() if applies],
    )


def build_vendor_keys(vendor: GpuVendor | None, runtime: str) -> dict[str, Any]:
    """Return the profile's keys for GPUs other than the default vendor's."""
    if vendor is None or vendor is DEFAULT_GPU_VENDOR:
        return {}
    mounts = {path: path for path in vendor.container_devices} if runtime == "pyxis" else None
    return {"visible_devices_env": vendor.visible_devices_variable, "default_mounts": mounts}


def _choose_partition(
    partitions: list[SlurmPartition], nodes: list[SlurmNode], requested: str | None
) -> SlurmPartition:
    by_name = {partition.name: partition for partition in partitions}
    if requested:
        if requested not in by_name:
            raise UsageError(f"there is no partition `{requested}`", hint=suggest_choice(requested, sorted(by_name)))
        return by_name[requested]
    if not partitions:
        raise SlurmserveError("this Slurm shows you no partition", hint="Ask the site for access to one.")
    gpus = {node.name: node.gpus for node in nodes}

    def rank_partition(partition: SlurmPartition) -> tuple[bool, bool, bool, int]:
        total = sum(gpus.get(node, 0) for node in partition.nodes)
        return partition.is_up, total > 0, partition.is_default, total

    return max(partitions, key=rank_partition)


async def _detect_runtime(host: Host, slurm: SlurmClient) -> str:
    if await slurm.has_pyxis():
        return "pyxis"
    return "none" if (await host.run_command(["apptainer", "--version"])).status else "apptainer"


def _find_most_common[T](values: Iterable[T]) -> T | None:
    return next((value for value, _ in Counter(filter(None, values)).most_common(1)), None)
