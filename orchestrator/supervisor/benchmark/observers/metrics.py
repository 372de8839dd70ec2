"""Saves the servers' Prometheus pages at both ends of each window, and periodically if `scrape_interval_s` is set."""

import asyncio
import gzip
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from orchestrator.model.plan import BenchmarkPoint
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers.base import (
    MeasurementWindow,
    PointObserver,
    WindowObservation,
    fetch_page,
)

# The GPUs are idle during a snapshot, so a slower scrape continues in the background.
_MAX_BLOCKING_S = 0.1
_TIMEOUT_S = 5.0

_MetricsPages = dict[str, str]
"""Pages by step name. A step that does not respond is omitted."""


class _MetricsObserver(PointObserver):
    def __init__(self, context: BenchmarkContext, urls: dict[str, str]) -> None:
        self._context, self._urls = context, urls
        self._snapshot_tasks: dict[tuple[str, int], list[asyncio.Task[_MetricsPages]]] = {}
        self._series_task: asyncio.Task[None] | None = None

    async def on_window_start(self, point: BenchmarkPoint, repeat: int) -> None:
        await self._take_snapshot(point, repeat)
        if interval_s := self._context.plan.benchmark.instruments.scrape_interval_s:
            self._series_task = asyncio.create_task(
                self._scrape_periodically(self._get_directory(point, repeat), interval_s)
            )

    async def on_window_end(self, point: BenchmarkPoint, repeat: int) -> None:
        if self._series_task:
            self._series_task.cancel()
        await self._take_snapshot(point, repeat)

    async def get_observation(self, window: MeasurementWindow) -> WindowObservation:
        # A command with several results has one pair of scrapes, which its first result saves.
        if not (scrapes := self._snapshot_tasks.pop((window.point.name, window.repeat), None)):
            return WindowObservation()
        before, after = await asyncio.gather(*scrapes)
        await asyncio.to_thread(_save_snapshots, self._get_directory(window.point, window.repeat), before, after)
        missing = ", ".join(name for name in before if name not in after)
        return WindowObservation(
            validation=ValidationResult(notes=(f"no closing metrics came from {missing}",) if missing else ())
        )

    def cancel_tasks(self) -> None:
        for task in filter(
            None, (self._series_task, *(task for tasks in self._snapshot_tasks.values() for task in tasks))
        ):
            task.cancel()

    def _get_directory(self, point: BenchmarkPoint, repeat: int) -> Path:
        return self._context.log_directory / "metrics" / (f"{point.name}.{repeat}" if repeat else point.name)

    async def _take_snapshot(self, point: BenchmarkPoint, repeat: int) -> None:
        task = asyncio.create_task(self._scrape_pages())
        self._snapshot_tasks.setdefault((point.name, repeat), []).append(task)
        await asyncio.wait([task], timeout=_MAX_BLOCKING_S)

    async def _scrape_periodically(self, directory: Path, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            timestamp = time.time()
            await asyncio.to_thread(_append_to_series, directory, timestamp, await self._scrape_pages())

    async def _scrape_pages(self) -> _MetricsPages:
        pages = await asyncio.gather(
            *(fetch_page(self._context, url, timeout=_TIMEOUT_S, follow_redirects=True) for url in self._urls.values())
        )
        return {name: text for name, text in zip(self._urls, pages, strict=True) if text is not None}


def _save_snapshots(directory: Path, before: _MetricsPages, after: _MetricsPages) -> None:
    for end, pages in (("before", before), ("after", after)):
        for name, text in pages.items():
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{name}.{end}.prom").write_text(text)


def _append_to_series(directory: Path, timestamp: float, pages: _MetricsPages) -> None:
    """Each scrape is a whole gzip member, so a job that is killed leaves a readable file."""
    lines = (json.dumps({"time": timestamp, "step": name, "text": text}) + "\n" for name, text in pages.items())
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "series.jsonl.gz").open("ab") as file:
        file.write(gzip.compress("".join(lines).encode(), compresslevel=3))


@asynccontextmanager
async def open_observer(context: BenchmarkContext) -> AsyncIterator[PointObserver | None]:
    urls = {step.name: step.metrics_url for step in context.plan.steps if step.metrics_url}
    for step in context.plan.steps:
        urls |= {f"{step.name}.{name}": url for name, url in step.named_metrics_urls.items()}
    observer = _MetricsObserver(context, urls)
    try:
        yield observer if urls else None
    finally:
        observer.cancel_tasks()
