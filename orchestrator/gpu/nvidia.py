"""NVIDIA GPUs, queried through nvidia-smi and NVML."""

import re
from collections.abc import Mapping
lazy import shutil

from orchestrator.gpu.vendor import GpuDevice, GpuModel, GpuQueryError, GpuSensors, PowerSource, ToolRunner
lazy from orchestrator.gpu.nvml import NvmlSensors

_TOOL = "nvidia-smi"
_CSV_FORMAT = "--format=csv,noheader,nounits"
_MAX_IDLE_MIB = 16
# These stay strings, so that the node agent does not compile them at start-up.
_GRACE_HOPPER_PATTERN = r"(?i)(?<![a-z])gh200"
_GRACE_BLACKWELL_OR_VERA_RUBIN_PATTERN = r"(?i)(?<![a-z])(?:(?:gb|vr)[2-9]00|vr[-_ ]?nvl|vera)"


def has_two_cpu_numa_nodes(gpu_name: str) -> bool:
    """Whether the GPU comes on a tray whose NVIDIA CPUs are NUMA nodes 0 and 1. A GH200 node has one to four.

    `gpu_name` is a recipe's `gpu_type` (`gb200`), a Gres type (`nvidia_gb200`) or a product name (`NVIDIA GB200`).
    """
    return re.search(_GRACE_BLACKWELL_OR_VERA_RUBIN_PATTERN, gpu_name) is not None


def _has_coherent_memory(gpu_name: str) -> bool:
    return has_two_cpu_numa_nodes(gpu_name) or re.search(_GRACE_HOPPER_PATTERN, gpu_name) is not None


def _parse_rows(output: str, column_count: int) -> list[list[str]]:
    rows = (line.split(", ", column_count - 1) for line in output.splitlines())
    return [row for row in rows if len(row) == column_count]


class NvidiaVendor:
    name = "nvidia"
    display_name = "NVIDIA"
    state_dump_argv: tuple[str, ...] = (_TOOL, "--query")
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    ignores_other_masks = True
    compiler_names = frozenset(("nvcc", "cicc", "cudafe++", "ptxas"))
    container_hook_prefix = "NVIDIA_"
    hide_devices_env: Mapping[str, str] = {"NVIDIA_VISIBLE_DEVICES": "void"}
    apptainer_option = "--nv"
    models: Mapping[str, GpuModel] = {
        "a100": GpuModel(80, 1024),
        "h100": GpuModel(80, 2048),
        "h200": GpuModel(140, 2048),
        "gh200": GpuModel(140, 480),
        "b200": GpuModel(179, 2048),
        "b300": GpuModel(268, 2048),
        "gb200": GpuModel(185, 900),
        "gb300": GpuModel(277, 900),
    }
    model_pattern = r"(?i)nvidia|tesla|rtx|(?<![a-z])(?:[abhlv]|g[bh]|vr)\d{2,3}"
    container_devices: tuple[str, ...] = ()
    power_source = PowerSource(
        "slurmserve.nvml-power", "nvmlDeviceGetPowerUsage", "gpu_device_board_as_reported_by_nvml"
    )

    def is_present(self) -> bool:
        return shutil.which(_TOOL) is not None

    def list_devices(self, run_tool: ToolRunner) -> list[GpuDevice]:
        exit_status, output = run_tool([_TOOL, "--query-gpu=index,uuid,memory.used,name", _CSV_FORMAT])
        if exit_status != 0:
            raise GpuQueryError(f"{_TOOL} fails: {output.strip()[:200]}")
        devices = {
            uuid: GpuDevice(
                index=int(index),
                used_mib=int(used_mib) if used_mib.isdigit() else 0,
                processes=[],
                has_coherent_memory=_has_coherent_memory(name),
            )
            for index, uuid, used_mib, name in _parse_rows(output, 4)
        }
        # The process query takes as long as the device query, so it is skipped when all GPUs are idle.
        if any(device["used_mib"] > _MAX_IDLE_MIB for device in devices.values()):
            _, output = run_tool([_TOOL, "--query-compute-apps=gpu_uuid,pid,process_name", _CSV_FORMAT])
            for uuid, pid, name in _parse_rows(output, 3):
                if uuid in devices:
                    devices[uuid]["processes"].append(f"{name} (pid {pid})")
        return list(devices.values())

    def open_sensors(self) -> GpuSensors:
        return NvmlSensors()
