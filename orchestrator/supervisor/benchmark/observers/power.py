"""Measures the energy that the plan's GPUs use in each measurement window."""

import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext

from orchestrator.model.instruments import PowerSpec
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.results.energy.window_audit import check_coverage
from orchestrator.results.energy.window_files import PowerWindowFile, read_window_files, write_window_file
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers import cpu_power, nvswitch_power, power_manifest
from orchestrator.supervisor.benchmark.observers.base import (
    MeasurementWindow,
    PointObserver,
    WindowObservation,
    find_measured_span,
    has_measured_points,
)
from orchestrator.supervisor.benchmark.observers.power_sampler import PowerSampler
from orchestrator.supervisor.deployment.gpu_power import MAX_CLOCK_OFFSET_S, build_telemetry_error

# A GPU reports its mean over the last second, which blurs a window's two edges.
_MIN_ACCURATE_WINDOW_S = 10.0


class _PowerObserver(PointObserver):
    def __init__(self, context: BenchmarkContext, power: PowerSpec, sampler: PowerSampler, offset_s: float) -> None:
        """`offset_s` is how far the clock of the client's node is known to be from the supervisor's."""
        self._context, self._power, self._sampler, self._offset_s = context, power, sampler, offset_s
        self._start_times: dict[tuple[str, int], float] = {}
        self._end_times: dict[tuple[str, int], float] = {}

    async def on_window_start(self, point: BenchmarkPoint, repeat: int) -> None:
        self._start_times[point.name, repeat] = time.time()

    async def on_window_end(self, point: BenchmarkPoint, repeat: int) -> None:
        self._end_times[point.name, repeat] = time.time()
        self._sampler.poller.request_samples()

    async def get_observation(self, window: MeasurementWindow) -> WindowObservation:
        key = (window.point.name, window.repeat)
        opened_at, closed_at = self._start_times[key], self._end_times[key]
        if window.point.evaluates:
            return WindowObservation()
        span = find_measured_span(self._context, window)
        start, end = span or (window.started_at, window.ended_at)
        await self._sampler.poller.wait_for_scrapes(
            min(end, closed_at + MAX_CLOCK_OFFSET_S), self._power.closing_timeout_s
        )
        faults = self._list_faults(start, end)
        offset_s = max(opened_at - start, end - closed_at, self._offset_s)
        if self._power.check_clocks and offset_s > MAX_CLOCK_OFFSET_S:
            faults = [f"the client's clock is at least {offset_s:.1f} s off the supervisor's"]
        if faults:
            message = (f"GPU power is unknown: {'; '.join(faults)}",)
            validation = ValidationResult(message) if self._power.required else ValidationResult(notes=message)
            return WindowObservation(validation=validation)
        if span and window.file:
            self._write_window_file(window, window.file, start, end)
        return self._compute_energy(window, start, end, is_measured=span is not None)

    async def find_sampling_faults(self, start: float, end: float) -> list[str]:
        """Wait for a sample taken after `end`, and return the coverage faults between `start` and `end`."""
        self._sampler.poller.request_samples()
        await self._sampler.poller.wait_for_scrapes(end, self._power.closing_timeout_s)
        return self._list_faults(start, end)

    def _list_faults(self, start: float, end: float) -> list[str]:
        return list(check_coverage(self._sampler.series, start, end, self._sampler.max_gap_s)[1].values())

    def _write_window_file(self, window: MeasurementWindow, file: str, start: float, end: float) -> None:
        point, directory, type_name = window.point, self._sampler.directory, self._context.plan.benchmark.type
        concurrency = point.concurrency or int(window.metrics.get("max_concurrency", 0)) or None
        stored_windows = [stored for _, stored in read_window_files(directory) if stored] if point.step else []
        if any(stored.result_path == file for stored in stored_windows):
            return
        # A command may save one measurement under several names, and each expected concurrency has one window.
        expected = power_manifest.list_expected_windows(self._context, self._power)
        is_taken = any(stored.concurrency == concurrency for stored in stored_windows)
        if expected and (is_taken or (type_name, concurrency) not in expected):
            return
        window_file = PowerWindowFile(
            benchmark_type=type_name,
            result_path=file,
            concurrency=concurrency,
            benchmark_start_time_unix=start,
            benchmark_end_time_unix=end,
            duration=window.metrics.get("duration", end - start),
        )
        write_window_file(directory, window_file)

    def _compute_energy(
        self, window: MeasurementWindow, start: float, end: float, *, is_measured: bool
    ) -> WindowObservation:
        sampler = self._sampler
        joules = {device: sampler.series[device].integrate_joules(start, end) for device in sampler.assignments}
        total = sum(joules.values())
        metrics = {"gpu_joules": total, "mean_gpu_watts": total / (end - start) / len(joules)}
        for role in ("prefill", "decode"):
            if role_joules := [
                joules[key] for key, assignments in sampler.assignments.items() if assignments[0]["worker_role"] == role
            ]:
                metrics[f"{role}_gpu_joules"] = sum(role_joules)
        if not is_measured:
            note = "GPU energy covers the whole command, as its result does not say when it measured"
            return WindowObservation(metrics=metrics, validation=ValidationResult(notes=(note,)))
        if output := window.metrics.get("total_output_tokens"):
            metrics["joules_per_token"] = total / output
            metrics["joules_per_total_token"] = total / (output + window.metrics.get("total_input_tokens", 0))
        notes = (f"GPU energy is rough, as the window is shorter than {_MIN_ACCURATE_WINDOW_S:g} s",)
        return WindowObservation(
            metrics=metrics, validation=ValidationResult(notes=notes if end - start < _MIN_ACCURATE_WINDOW_S else ())
        )


async def _wait_for_first_samples(sampler: PowerSampler, power: PowerSpec, started_at: float) -> None:
    """A window needs a sample before its start. Unless power is required, one attempt on each node is awaited."""
    if not power.required:
        await sampler.poller.wait_for_scrapes(started_at, power.request_timeout_s)
        return
    await sampler.poller.wait_until(lambda: not sampler.list_unsampled_gpus(started_at), power.startup_timeout_s)
    for host, gpu in sampler.list_unsampled_gpus(started_at):
        source, timeout_s = sampler.reader.source_name, power.startup_timeout_s
        raise build_telemetry_error(f"GPU {gpu} of {host} gave no power through {source} in {timeout_s:g} s.", host)


@asynccontextmanager
async def _sample_power(context: BenchmarkContext, power: PowerSpec) -> AsyncIterator[_PowerObserver]:
    sampler, started_at, is_complete = PowerSampler(context, power), time.time(), False
    client_node = context.plan.benchmark.node
    offset_s = await context.measure_clock_offset_s(client_node) if power.check_clocks else 0.0
    skewed_hosts = [context.hosts[client_node]] if offset_s > MAX_CLOCK_OFFSET_S else []
    if power.is_requested:
        (sampler.directory / "windows").mkdir(parents=True, exist_ok=True)
    try:
        async with sampler.sample_nodes(), nvswitch_power.sample_switches(context, power):
            await _wait_for_first_samples(sampler, power, started_at)
            yield _PowerObserver(context, power, sampler, offset_s)
            is_complete = True
    finally:
        if power.is_requested or sampler.has_samples:
            power_manifest.write_manifest(context, sampler, power, skewed_hosts, is_complete=is_complete)


@asynccontextmanager
async def sample_serving_power(context: BenchmarkContext) -> AsyncIterator[None]:
    """Sample power for a job without points, if requested. Raises AttemptError if required samples are missing."""
    instruments = context.plan.benchmark.instruments
    power = instruments.power
    if not (power and power.is_requested):
        yield
        return
    async with AsyncExitStack() as stack:
        for spec in instruments.cpu_power:
            await stack.enter_async_context(cpu_power.sample_cpu_power(context, spec))
        observer = await stack.enter_async_context(_sample_power(context, power))
        started_at = time.time()
        yield
        if (faults := await observer.find_sampling_faults(started_at, time.time())) and power.required:
            raise build_telemetry_error(f"GPU power is unknown: {'; '.join(faults)}.")


def open_observer(context: BenchmarkContext) -> AbstractAsyncContextManager[PointObserver | None]:
    power = context.plan.benchmark.instruments.power
    return _sample_power(context, power) if power and has_measured_points(context) else nullcontext()
