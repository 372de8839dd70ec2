"""AMD GPUs, queried through sysfs, because ROCm's tools are often only in the containers."""

from collections.abc import Mapping
from pathlib import Path

from orchestrator.gpu.vendor import GpuDevice, GpuModel, GpuQueryError, GpuSensors, PowerSource, ToolRunner
lazy from orchestrator.gpu import amdgpu

# The driver may take half an hour to free the last of an exited process's memory. Up to 2% by `rocm-smi`, which
# rounds down, does not count as used.
_MAX_RESIDUE_SHARE = 0.03


class AmdVendor:
    name = "amd"
    display_name = "AMD"
    state_dump_argv: tuple[str, ...] = (
        "sh",
        "-c",
        'PATH="$PATH:/opt/rocm/bin"; amd-smi metric || rocm-smi --showallinfo',
    )
    visible_devices_variable = "ROCR_VISIBLE_DEVICES"
    ignores_other_masks = False
    compiler_names = frozenset(
        ("hipcc", "amdclang++", "clang", "clang++", "lld", "ld.lld", *(f"clang-{major}" for major in range(18, 30)))
    )
    container_hook_prefix = "AMD_VISIBLE_"
    hide_devices_env: Mapping[str, str] = {}
    apptainer_option = "--rocm"
    container_devices: tuple[str, ...] = ("/dev/kfd", "/dev/dri")
    model_pattern = r"(?i)(?<![a-z])(amd|instinct|mi\d{2,3})"
    models: Mapping[str, GpuModel] = {
        "mi300x": GpuModel(192, 2048),
        "mi325x": GpuModel(256, 2304),
        "mi350x": GpuModel(288, 3072),
        "mi355x": GpuModel(288, 3072),
    }
    power_source = PowerSource("slurmserve.amdgpu-power", "power1_input", "gpu_socket_as_reported_by_amdgpu")

    def __init__(self, sysfs: str = "/sys") -> None:
        self._sysfs = Path(sysfs)

    def is_present(self) -> bool:
        return (self._sysfs / "class/kfd/kfd/topology").exists()

    def list_devices(self, run_tool: ToolRunner) -> list[GpuDevice]:
        if not (gpus := amdgpu.list_gpus(self._sysfs)):
            raise GpuQueryError("the amdgpu driver shows this job no GPU")
        return [self._describe_device(index, gpu) for index, gpu in enumerate(gpus)]

    def open_sensors(self) -> GpuSensors:
        return amdgpu.AmdgpuSensors(self._sysfs)

    def _describe_device(self, index: int, gpu: amdgpu.AmdGpu) -> GpuDevice:
        paths = sorted(self._sysfs.glob(f"class/kfd/kfd/proc/*/vram_{gpu.kfd_id}"))
        bytes_by_pid = {path.parent.name: size for path in paths if (size := _read_size(path))}
        used_bytes, total_bytes = (_read_size(gpu.directory / f"mem_info_vram_{name}") for name in ("used", "total"))
        owned_bytes = sum(bytes_by_pid.values())
        is_residue_small = used_bytes - owned_bytes < _MAX_RESIDUE_SHARE * total_bytes
        return GpuDevice(
            index=index,
            used_mib=(owned_bytes if is_residue_small else used_bytes) >> 20,
            processes=[
                f"{amdgpu.read_text(Path('/proc', pid, 'comm')) or 'a process'} (pid {pid})" for pid in bytes_by_pid
            ],
            has_coherent_memory=False,
        )


def _read_size(path: Path) -> int:
    return int(amdgpu.read_text(path) or 0)
