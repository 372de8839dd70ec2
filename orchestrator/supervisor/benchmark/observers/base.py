"""The observer interface, for work alongside a measurement window, such as power sampling or profiling."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

lazy import httpx

from orchestrator.model.plan import BenchmarkPoint
from orchestrator.results.energy.window_files import read_window_files
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext


@dataclass(frozen=True, kw_only=True)
class MeasurementWindow:
    point: BenchmarkPoint
    repeat: int = 0
    started_at: float
    ended_at: float
    metrics: Mapping[str, float]
    """The metrics from the load generator or the result parser."""
    file: str | None = None
    """The result's path relative to the log directory, if the point is valid."""


@dataclass(frozen=True, kw_only=True)
class WindowObservation:
    metrics: dict[str, float] = field(default_factory=dict)
    validation: ValidationResult = field(default_factory=ValidationResult)


class PointObserver:
    """The GPUs are idle during the two `on_window_` calls. `get_observation` may overlap the next point."""

    async def on_window_start(self, point: BenchmarkPoint, repeat: int) -> None:
        """Called after the warm-up, just before the measured traffic or the command starts."""

    async def on_window_end(self, point: BenchmarkPoint, repeat: int) -> None:
        """Called when the traffic has ended, unless the point is cancelled."""

    async def get_observation(self, window: MeasurementWindow) -> WindowObservation:
        return WindowObservation()


class CompositeObserver(PointObserver):
    def __init__(self, members: Sequence[PointObserver]) -> None:
        self._members = members

    async def on_window_start(self, point: BenchmarkPoint, repeat: int) -> None:
        await asyncio.gather(*(member.on_window_start(point, repeat) for member in self._members))

    async def on_window_end(self, point: BenchmarkPoint, repeat: int) -> None:
        await asyncio.gather(*(member.on_window_end(point, repeat) for member in self._members))

    async def get_observation(self, window: MeasurementWindow) -> WindowObservation:
        observations = await asyncio.gather(*(member.get_observation(window) for member in self._members))
        return WindowObservation(
            metrics={name: value for each in observations for name, value in each.metrics.items()},
            validation=sum((each.validation for each in observations), ValidationResult()),
        )


def has_measured_points(context: BenchmarkContext) -> bool:
    return any(not point.evaluates for point in context.plan.benchmark.points)


def find_measured_span(context: BenchmarkContext, window: MeasurementWindow) -> tuple[float, float] | None:
    """Return the measured span from the result or its window file. A command's run includes its warm-up."""
    start, end = (window.metrics.get(f"benchmark_{edge}_time_unix") for edge in ("start", "end"))
    if (start is None or end is None) and (power := context.plan.benchmark.instruments.power):
        for _, stored in read_window_files(context.log_directory / power.directory):
            if stored and stored.result_path == window.file:
                start, end = stored.benchmark_start_time_unix, stored.benchmark_end_time_unix
    return (start, end) if start is not None and end is not None and start < end else None


async def fetch_page(context: BenchmarkContext, url: str, **options: Any) -> str | None:
    """Return the body of a successful GET of `url`, or None. `options` go to httpx."""
    try:
        reply = await context.get_http_client(url).get(url, **options)
    except httpx.HTTPError:
        return None
    return reply.text if reply.is_success else None
