"""Records the GPUs' clocks and throttling, and invalidates a point in which a GPU slowed for heat or a fault."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from orchestrator.results.energy.window_audit import DeviceKey
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers import base
from orchestrator.supervisor.benchmark.observers.base import MeasurementWindow, PointObserver, WindowObservation
from orchestrator.supervisor.benchmark.observers.sampling import NodePoller, SampleFile
from orchestrator.supervisor.deployment.gpu_power import group_gpus_by_node

_INTERVAL_S = 1.0
_MAX_EMPTY_SCRAPES = 3
_COLUMNS = (
    *("timestamp_unix", "hostname", "gpu_index", "gpu_uuid"),
    *("clock_mhz", "memory_clock_mhz", "temperature_c", "throttle_reasons"),
)
# A power cap is how a GPU under full load normally runs, so it is no fault.
_FAULTS = {"thermal": "for heat", "hardware": "for a hardware fault"}
# A healthy GPU may report a slowdown for a moment while it changes its clocks.
_MIN_FAULT_COUNT, _MIN_FAULT_SHARE = 2, 0.01


class _ClockHistory:
    def __init__(self) -> None:
        self.times = array("d")
        self.clocks_mhz: list[float | None] = []
        self.throttle_reasons: list[tuple[str, ...] | None] = []

    def find_slice(self, start: float, end: float) -> slice:
        return slice(bisect_left(self.times, start), bisect_right(self.times, end))


class _ClockObserver(PointObserver):
    def __init__(self, context: BenchmarkContext, interval_s: float) -> None:
        self._context, self._gpus = context, group_gpus_by_node(context.plan)
        self.poller = NodePoller(self._gpus, interval_s, self._sample_node)
        self.samples = SampleFile(context.log_directory / "gpu_clocks.csv", _COLUMNS)
        self._histories: dict[DeviceKey, _ClockHistory] = defaultdict(_ClockHistory)

    async def get_observation(self, window: MeasurementWindow) -> WindowObservation:
        if window.point.evaluates:
            return WindowObservation()
        start, end = base.find_measured_span(self._context, window) or (window.started_at, window.ended_at)
        mean_clocks, power_caps, faults, notes = [], [], list[str](), list[str]()
        for (host, gpu), history in sorted(self._histories.items()):
            span = history.find_slice(start, end)
            if clocks := list(filter(None, history.clocks_mhz[span])):
                mean_clocks.append(sum(clocks) / len(clocks))
            samples = [reasons for reasons in history.throttle_reasons[span] if reasons is not None]
            power_caps += ["power_cap" in reasons for reasons in samples]
            for reason, description in _FAULTS.items():
                if count := sum(reason in reasons for reasons in samples):
                    is_fault = count >= max(min(_MIN_FAULT_COUNT, len(samples)), _MIN_FAULT_SHARE * len(samples))
                    message = f"GPU {gpu} of {host} slowed down {description} in {count} of {len(samples)} samples"
                    (faults if is_fault else notes).append(message)
        metrics = {"power_capped_share": sum(power_caps) / len(power_caps)} if power_caps else {}
        if mean_clocks:
            metrics |= {"mean_gpu_mhz": sum(mean_clocks) / len(mean_clocks), "slowest_gpu_mhz": min(mean_clocks)}
        return WindowObservation(metrics=metrics, validation=ValidationResult(tuple(faults), notes=tuple(notes)))

    async def _sample_node(self, node: int, timestamp: float, sequence: int) -> bool:
        host, readings = self._context.hosts[node], await self._context.read_gpu_power(node)
        for gpu in self._gpus[node]:
            if reading := readings.get(str(gpu)):
                history, reasons = self._histories[host, gpu], reading["throttle_reasons"]
                history.times.append(timestamp)
                history.clocks_mhz.append(reading["clock_mhz"])
                history.throttle_reasons.append(None if reasons is None else tuple(reasons))
                values = (reading["clock_mhz"], reading["memory_clock_mhz"], reading["temperature_c"])
                reason_text = "unknown" if reasons is None else " ".join(reasons)
                self.samples.add_row(timestamp, host, gpu, reading["uuid"], *values, reason_text)
        return sequence + 1 < _MAX_EMPTY_SCRAPES or bool(self._histories)


@asynccontextmanager
async def open_observer(context: BenchmarkContext) -> AsyncIterator[PointObserver | None]:
    power = context.plan.benchmark.instruments.power
    if context.plan.rehearsal or not base.has_measured_points(context):
        yield None
        return
    observer = _ClockObserver(context, min(power.interval_s, _INTERVAL_S) if power else _INTERVAL_S)
    async with observer.poller.poll_nodes(observer.samples):
        yield observer
