"""Samples the power of each CPU socket in srt-slurm's format, and measures its energy in each window."""

import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from orchestrator.host.source_commit import get_source_commit
from orchestrator.model.instruments import CpuPowerSpec
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.results.energy.exporter_page import parse_cpu_page
from orchestrator.results.energy.power_series import PowerSeries
from orchestrator.results.energy.window_audit import MAX_GAP_S, DeviceKey, check_coverage
from orchestrator.results.json_files import write_json
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers import base
from orchestrator.supervisor.benchmark.observers.base import MeasurementWindow, PointObserver, WindowObservation
from orchestrator.supervisor.benchmark.observers.sampling import NodePoller, SampleFile
from orchestrator.supervisor.deployment.gpu_power import build_telemetry_error, group_gpus_by_node

_SCHEMA_VERSION = 3
_COMPONENT_RAILS = ("cpu_rail", "soc", "dram", "module")
_COLUMNS = (
    *("schema_version", "timestamp_unix", "hostname", "source", "sensor", "socket_id", "power_w"),
    *(f"{rail}_w" for rail in _COMPONENT_RAILS),
    "total_power_w",
)
# The rail that each source gives as a socket's power, and that sensor's name.
_SOCKET_METERS = {
    "acpi": ("total", "cpuSidePowerUsageW"),
    "rapl": ("package", "packagePowerUsageW"),
    "dcgm": ("cpu_rail", "cpuPowerUsageW"),
}


class _CpuPowerObserver(PointObserver):
    def __init__(self, context: BenchmarkContext, spec: CpuPowerSpec) -> None:
        gpus = group_gpus_by_node(context.plan)
        self._context, self._spec = context, spec
        # A node that no worker uses is no part of the system under test.
        self._urls = {node: url for node, url in spec.urls if node in gpus or not gpus}
        self.poller = NodePoller(self._urls, spec.interval_s, self._sample_node)
        self.samples = SampleFile(context.log_directory / spec.directory / "samples.csv", _COLUMNS)
        self._series: dict[DeviceKey, PowerSeries] = defaultdict(PowerSeries)
        self._sources: dict[int, str] = {}
        self._scrape_counts: Counter[int] = Counter()
        self._error_counts: Counter[int] = Counter()

    def list_unsampled_hosts(self) -> list[str]:
        return [self._context.hosts[node] for node in self._urls if node not in self._sources]

    async def on_window_end(self, point: BenchmarkPoint, repeat: int) -> None:
        self.poller.request_samples()

    async def get_observation(self, window: MeasurementWindow) -> WindowObservation:
        if window.point.evaluates:
            return WindowObservation()
        start, end = base.find_measured_span(self._context, window) or (window.started_at, window.ended_at)
        await self.poller.wait_for_scrapes(min(end, time.time()), self._spec.request_timeout_s + self._spec.interval_s)
        faults = [f"{host} gave no reading" for host in self.list_unsampled_hosts()[:1]]
        max_gap_s = max(MAX_GAP_S, 1.5 * self._spec.interval_s)
        if faults := faults or list(check_coverage(self._series, start, end, max_gap_s, "socket")[1].values()):
            message = (f"CPU power is unknown: {'; '.join(faults)}",)
            validation = ValidationResult(message) if self._spec.required else ValidationResult(notes=message)
            return WindowObservation(validation=validation)
        joules = sum(series.integrate_joules(start, end) for series in self._series.values())
        watts = joules / (end - start) / len(self._series)
        if "dcgm" in self._sources.values():
            # The CPU rail is about half of a socket's power, and must not be compared with a total.
            return WindowObservation(metrics={"cpu_rail_joules": joules, "mean_cpu_rail_watts": watts})
        return WindowObservation(metrics={"cpu_joules": joules, "mean_cpu_socket_watts": watts})

    def write_manifest(self, started_at: float) -> None:
        nodes = {
            self._context.hosts[node]: {
                "resolved_mode": self._sources.get(node, "unknown"),
                "scrape_count": self._scrape_counts[node],
                "error_count": self._error_counts[node],
            }
            for node in self._urls
        }
        manifest = {
            "schema_version": 1,
            "producer": "srt-slurm.cpu-power",
            "producer_git_commit": get_source_commit(),
            "started_at_unix": started_at,
            "stopped_at_unix": time.time(),
            "nodes": nodes,
        }
        write_json(self.samples.path.with_name("cpu_manifest.json"), manifest)

    async def _sample_node(self, node: int, timestamp: float, sequence: int) -> bool:
        page = await base.fetch_page(self._context, self._urls[node], timeout=self._spec.request_timeout_s)
        host, samples = self._context.hosts[node], parse_cpu_page(page or "")
        # A component rail without its socket's total would understate the socket.
        socket_watts = [sample.watts_by_rail.get(_SOCKET_METERS[sample.source][0]) for sample in samples]
        total_watts = sum(filter(None, socket_watts)) if all(socket_watts) else None
        for (source, socket, rails), watts in zip(samples, socket_watts, strict=True):
            sensor, series = f"CPU{socket}:{_SOCKET_METERS[source][1]}", self._series[host, socket]
            if watts and series.add_sample(timestamp, sensor, watts):
                self._sources[node] = source
                values = (watts, *map(rails.get, _COMPONENT_RAILS), total_watts)
                self.samples.add_row(_SCHEMA_VERSION, timestamp, host, source, sensor, socket, *values)
        self._scrape_counts[node] += 1
        self._error_counts[node] += not any(socket_watts)
        return True


@asynccontextmanager
async def sample_cpu_power(context: BenchmarkContext, spec: CpuPowerSpec) -> AsyncIterator[PointObserver]:
    """Raises AttemptError if the power is required and a node gives no first reading."""
    observer, started_at = _CpuPowerObserver(context, spec), time.time()
    try:
        async with observer.poller.poll_nodes(observer.samples):
            await observer.poller.wait_for_scrapes(started_at, spec.request_timeout_s)
            if spec.required:
                await observer.poller.wait_until(lambda: not observer.list_unsampled_hosts(), spec.startup_timeout_s)
                for host in observer.list_unsampled_hosts():
                    raise build_telemetry_error(f"{host} gave no CPU power in {spec.startup_timeout_s:g} s.", host)
            yield observer
    finally:
        observer.write_manifest(started_at)


@asynccontextmanager
async def open_observer(context: BenchmarkContext) -> AsyncIterator[PointObserver | None]:
    specs = context.plan.benchmark.instruments.cpu_power if base.has_measured_points(context) else ()
    async with AsyncExitStack() as stack:
        observers = [await stack.enter_async_context(sample_cpu_power(context, spec)) for spec in specs]
        yield base.CompositeObserver(observers) if observers else None
