"""Reads the power of each CPU socket, and exports it under the metric names of srt-slurm's CPU power exporter."""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import override

from orchestrator.exporters.metrics_server import format_sample
from orchestrator.gpu.nvml import NvmlSensors
from orchestrator.gpu.vendor import GpuQueryError

# A reading that is older than this is not served, because a sensor's read may block for ever.
_MAX_AGE_S = 3.0
_MAX_MODULE_SPREAD = 0.05
# A firmware's label is `<rail> [Input] Power [in uW] Socket <n>`. `total` includes the socket's other rails.
_ACPI_LABEL = re.compile(r"(?i)\b([a-z]+)(?:\s+rail)?(?:\s+input)?\s+power(?:\s+in\s+uw)?\s+socket\s+(\d+)\b")
_RAIL_TYPES = {"grace": "total", "total": "total", "cpu": "cpu_rail", "soc": "soc", "sysio": "soc", "dram": "dram"}
# DCGM reads these fields from the same meters. It has no field for a socket's total.
_DCGM_FIELD_IDS = {"cpu_rail": 1130, "soc": 1132}


class SensorError(Exception):
    """The node has no sensor of the requested kind that this user can read."""


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


class AcpiMeters:
    """The channels of the kernel's `power_meter` driver, which report microwatts."""

    required_rail = "total"

    def __init__(self, sysfs: Path) -> None:
        self._labels: dict[Path, dict[str, object]] = {}
        for monitor in sorted((sysfs / "class/hwmon").glob("hwmon*")):
            # Older kernels keep the attributes on the device.
            directories = (monitor / "device", monitor)
            if any(_read_text(directory / "name") == "power_meter" for directory in directories):
                for path in (path for directory in directories for path in sorted(directory.glob("power*_average"))):
                    self._add_channel(path, monitor.name)
        if not any(labels["type"] == self.required_rail for labels in self._labels.values()):
            raise SensorError(
                f"no power_meter in {sysfs}/class/hwmon reports a socket's {self.required_rail}."
                " Load the acpi_power_meter module, or use `source: rapl` for x86 CPUs."
            )

    def read_lines(self) -> Iterator[str]:
        yield "# TYPE cpu_power_acpi_watts gauge"
        for labels, watts in self._read_meters():
            yield format_sample("cpu_power_acpi_watts", watts, **labels, source="acpi")

    def _read_meters(self) -> Iterator[tuple[dict[str, object], float]]:
        for path, labels in self._labels.items():
            # A meter reports 0 until it has a reading.
            if (text := _read_text(path)).isdecimal() and int(text):
                yield labels, int(text) / 1e6

    def _add_channel(self, path: Path, monitor: str) -> None:
        channel = path.name.removesuffix("_average")
        label = _read_text(path.with_name(f"{channel}_oem_info")) or _read_text(path.with_name(f"{channel}_label"))
        if (match := _ACPI_LABEL.search(label)) and (rail := _RAIL_TYPES.get(match[1].lower())):
            identity = {"type": rail, "socket": int(match[2])}
            if not any(identity.items() <= labels.items() for labels in self._labels.values()):
                self._labels[path] = {"sensor": f"{monitor}/{channel}", **identity, "oem_info": label}


class DcgmFieldMeters(AcpiMeters):
    """The meters behind DCGM's CPU power fields, read without DCGM."""

    required_rail = "cpu_rail"

    @override
    def read_lines(self) -> Iterator[str]:
        yield "# TYPE cpu_power_dcgm_watts gauge"
        for labels, watts in self._read_meters():
            if field_id := _DCGM_FIELD_IDS.get(str(labels["type"])):
                yield format_sample("cpu_power_dcgm_watts", watts, **labels, field_id=field_id, source="dcgm")


class ModuleMeters:
    """The power of each superchip: a CPU socket with its GPUs, all of which report the same meter through NVML."""

    def __init__(self, sysfs: Path) -> None:
        self._sysfs, self._sensors = sysfs, NvmlSensors()

    def read_lines(self) -> Iterator[str]:
        readings: dict[str, list[float]] = {}
        for address, watts in self._sensors.read_module_watts().items():
            if (socket := _read_text(self._sysfs / "bus/pci/devices" / address / "numa_node")).isdecimal():
                readings.setdefault(socket, []).append(watts)
        for socket, values in readings.items():
            # GPUs that disagree do not share a meter.
            if (watts := sum(values) / len(values)) > 0 and max(values) - min(values) <= _MAX_MODULE_SPREAD * watts:
                yield format_sample("cpu_power_nvml_watts", watts, type="module", socket=socket, source="nvml")


class RaplPackages:
    """The energy counters of x86 CPU packages. A reading is the mean power since the previous one."""

    def __init__(self, sysfs: Path) -> None:
        self._sockets: dict[Path, int] = {}
        self._previous: dict[Path, tuple[float, int]] = {}
        for zone in sorted((sysfs / "class/powercap").glob("intel-rapl:*")):
            if zone.name.count(":") == 1 and (match := re.fullmatch(r"package-(\d+)", _read_text(zone / "name"))):
                self._sockets[zone] = int(match[1])
                if not _read_text(zone / "energy_uj"):
                    raise SensorError(f"{zone}/energy_uj cannot be read. Ask the operators to make it readable.")
        if not self._sockets:
            raise SensorError(f"{sysfs}/class/powercap has no RAPL package. Use `source: acpi` for NVIDIA's CPUs.")

    def read_lines(self) -> Iterator[str]:
        yield "# TYPE cpu_power_rapl_watts gauge"
        for zone, socket in self._sockets.items():
            previous = self._previous.pop(zone, None)
            with contextlib.suppress(ValueError):
                now, energy_uj = self._previous[zone] = time.monotonic(), int(_read_text(zone / "energy_uj"))
                if previous and energy_uj != previous[1]:
                    range_uj = int(_read_text(zone / "max_energy_range_uj")) if energy_uj < previous[1] else 0
                    watts = (energy_uj + range_uj - previous[1]) / 1e6 / (now - previous[0])
                    labels = {"sensor": zone.name, "type": "package", "socket": socket, "source": "rapl"}
                    yield format_sample("cpu_power_rapl_watts", watts, **labels)


class SensorPoller:
    """Reads the sensors in a thread, so that scrapes neither wait for them nor shorten RAPL's averaging period."""

    def __init__(self, read_lines: Callable[[], Iterator[str]], interval_s: float) -> None:
        self._read_lines, self._interval_s = read_lines, interval_s
        self._latest: tuple[float, list[str]] = (0.0, [])

    def poll_sensors(self) -> None:
        while True:
            started_at = time.monotonic()
            lines = list(self._read_lines())
            self._latest = time.monotonic(), lines
            time.sleep(max(started_at + self._interval_s - time.monotonic(), self._interval_s / 2))

    def get_lines(self) -> list[str]:
        read_at, lines = self._latest
        return lines if time.monotonic() - read_at < self._interval_s + _MAX_AGE_S else []


def start_poller(source: str, sysfs: Path, interval_s: float) -> SensorPoller:
    """Raise SensorError if the node lacks the sensors."""
    acpi_class = DcgmFieldMeters if source == "dcgm" else AcpiMeters
    readers = [(RaplPackages(sysfs) if source == "rapl" else acpi_class(sysfs)).read_lines]
    if source != "rapl":
        with contextlib.suppress(GpuQueryError):
            readers.append(ModuleMeters(sysfs).read_lines)
    poller = SensorPoller(lambda: (line for read_lines in readers for line in read_lines()), interval_s)
    threading.Thread(target=poller.poll_sensors, daemon=True).start()
    return poller
