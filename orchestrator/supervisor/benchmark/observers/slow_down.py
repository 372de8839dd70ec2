"""Slows SGLang's decode workers for the first seconds of a point, as the `slow_down_*` keys specify."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx

from orchestrator.model.load import SlowDownSpec
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers.base import MeasurementWindow, PointObserver, WindowObservation

_TIMEOUT_S = 60


class _SlowDownObserver(PointObserver):
    def __init__(self, context: BenchmarkContext) -> None:
        self._context = context
        self._faults: dict[tuple[str, int], list[str]] = {}
        self._reset_due = asyncio.Event()
        self.reset_task: asyncio.Task[None] | None = None

    async def on_window_start(self, point: BenchmarkPoint, repeat: int) -> None:
        if setting := point.load and point.load.slow_down:
            faults = self._faults[point.name, repeat] = await self._set_sleep_time(setting, setting.sleep_s)
            self._reset_due.clear()
            self.reset_task = asyncio.create_task(self._reset_when_due(setting, faults))

    async def on_window_end(self, point: BenchmarkPoint, repeat: int) -> None:
        self._reset_due.set()
        if self.reset_task:
            await self.reset_task

    async def get_observation(self, window: MeasurementWindow) -> WindowObservation:
        faults = self._faults.pop((window.point.name, window.repeat), [])
        return WindowObservation(validation=ValidationResult(reasons=tuple(faults)))

    async def _reset_when_due(self, setting: SlowDownSpec, faults: list[str]) -> None:
        timer = asyncio.get_running_loop().call_later(setting.wait_s, self._reset_due.set)
        await self._reset_due.wait()
        timer.cancel()
        faults += await self._set_sleep_time(setting, None)

    async def _set_sleep_time(self, setting: SlowDownSpec, sleep_s: float | None) -> list[str]:
        """Set `forward_sleep_time` on every worker, and return a message for each request that failed."""
        faults = []

        async def post_to_worker(url: str) -> None:
            body = {"forward_sleep_time": sleep_s}
            try:
                reply = await self._context.get_http_client(url).post(url, json=body, timeout=_TIMEOUT_S)
            except httpx.HTTPError as error:
                faults.append(f"{url} failed: {error!r}")
            else:
                if not reply.is_success:
                    faults.append(f"{url} answered HTTP {reply.status_code}")

        await asyncio.gather(*(post_to_worker(f"{base}/slow_down") for base in setting.urls))
        return sorted(faults)


@asynccontextmanager
async def open_observer(context: BenchmarkContext) -> AsyncIterator[PointObserver]:
    observer = _SlowDownObserver(context)
    try:
        yield observer
    finally:
        if observer.reset_task:
            observer.reset_task.cancel()
