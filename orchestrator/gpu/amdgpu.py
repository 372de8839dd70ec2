"""Reads AMD GPUs through the amdgpu driver's files in sysfs, which `amd-smi` reads too."""

import re
import struct
from pathlib import Path
from typing import NamedTuple

from orchestrator.gpu.vendor import GpuReading, GpuReadings

# In `gpu_metrics`, the firmware's cycle counter is followed by one counter for each throttler, of the cycles in which
# it was active: PROCHOT, the package power limit, and the temperatures of the socket, the regulators and the HBM.
_THROTTLE_REASONS = ("hardware", "power_cap", "thermal", "thermal", "thermal")
_COUNTER_OFFSETS = {(1, 6): 32, (1, 7): 40, (1, 8): 40}
_ATTRIBUTE_LIST_VERSION, _CYCLE_COUNTER_ID = (1, 9), 9
_UNSUPPORTED = 0xFFFFFFFF
# A cycle lasts a millisecond.
_MIN_CYCLES = 250
_MIN_ACTIVE_SHARE = 0.01


class AmdGpu(NamedTuple):
    directory: Path
    """The PCI device's directory."""
    kfd_id: str


def read_text(path: Path) -> str:
    """Return "" for an attribute that this GPU lacks, or that the job's cgroup hides."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def list_gpus(sysfs: Path) -> list[AmdGpu]:
    """Return the GPUs that this process may use, in the order by which `ROCR_VISIBLE_DEVICES` numbers them."""
    gpus = []
    for node in sorted(sysfs.glob("class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda path: int(path.name)):
        properties = dict(re.findall(r"(\w+) (\d+)", read_text(node / "properties")))
        if properties.get("simd_count", "0") != "0":
            directory = sysfs / f"class/drm/renderD{properties.get('drm_render_minor')}/device"
            gpus.append(AmdGpu(directory, read_text(node / "gpu_id")))
    return gpus


def parse_throttle_counters(table: bytes) -> tuple[int, ...] | None:
    """Return the cycle counter and the throttlers' counters in `gpu_metrics`, or None for another layout."""
    version, count = tuple(table[2:4]), 1 + len(_THROTTLE_REASONS)
    try:
        if version in _COUNTER_OFFSETS:
            return struct.unpack_from(f"<{count}I", table, _COUNTER_OFFSETS[table[2], table[3]])
        if version != _ATTRIBUTE_LIST_VERSION:
            return None
        values, offset = {}, 8
        for _ in range(struct.unpack_from("<i", table, 4)[0]):
            # Each attribute starts with its type, its id and its number of values.
            (encoding,) = struct.unpack_from("<Q", table, offset)
            size = 1 << (encoding >> 21 & 0x7)
            values[encoding >> 10 & 0x3FF] = int.from_bytes(table[offset + 8 : offset + 8 + min(size, 4)], "little")
            offset += 8 + size * (encoding & 0x3FF)
        return tuple(values[_CYCLE_COUNTER_ID + index] for index in range(count))
    except struct.error, KeyError:
        return None


def _read_number(directory: Path, *patterns: str, divisor: int = 1) -> float | None:
    texts = (read_text(path) for pattern in patterns for path in directory.glob(pattern))
    return next((int(text) / divisor for text in texts if text.isdecimal()), None)


class AmdgpuSensors:
    def __init__(self, sysfs: Path) -> None:
        self._directories = [gpu.directory for gpu in list_gpus(sysfs)]
        self._counters: dict[Path, tuple[int, ...]] = {}
        self._reasons: dict[Path, list[str]] = {}

    def read_gpus(self) -> GpuReadings:
        return {str(index): self._read_gpu(directory) for index, directory in enumerate(self._directories)}

    def _read_gpu(self, directory: Path) -> GpuReading:
        identities = (read_text(directory / name) for name in ("serial_number", "unique_id"))
        return GpuReading(
            uuid=next(filter(None, identities), directory.resolve().name),
            power_w=_read_number(directory, "hwmon/*/power1_input", "hwmon/*/power1_average", divisor=10**6),
            utilization_pct=_read_number(directory, "gpu_busy_percent"),
            # Sensor 2 is the junction. Instinct GPUs since the MI300 have no edge sensor.
            temperature_c=_read_number(directory, "hwmon/*/temp2_input", "hwmon/*/temp1_input", divisor=1000),
            clock_mhz=_read_number(directory, "hwmon/*/freq1_input", divisor=10**6),
            memory_clock_mhz=_read_number(directory, "hwmon/*/freq2_input", divisor=10**6),
            throttle_reasons=self._find_throttle_reasons(directory),
        )

    def _find_throttle_reasons(self, directory: Path) -> list[str] | None:
        """Return the throttlers that were active since the previous reading that is long enough ago."""
        try:
            counters = parse_throttle_counters((directory / "gpu_metrics").read_bytes())
        except OSError:
            return None
        if counters is None or counters[0] == _UNSUPPORTED:
            return None
        previous = self._counters.setdefault(directory, counters)
        cycles, *active_cycles = ((now - before) % 2**32 for now, before in zip(counters, previous, strict=True))
        if cycles >= _MIN_CYCLES:
            self._counters[directory] = counters
            shares = zip(_THROTTLE_REASONS, (count / cycles for count in active_cycles), strict=True)
            self._reasons[directory] = sorted({reason for reason, share in shares if share >= _MIN_ACTIVE_SHARE})
        return self._reasons.get(directory, [])
