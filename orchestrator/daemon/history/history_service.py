"""Answers requests for the history, and brings it up to date in the background."""

import asyncio
import sqlite3
from pathlib import Path

import structlog

from orchestrator.daemon.history.history_index import HistoryIndex
from orchestrator.daemon.history.history_recorder import HistoryRecorder
from orchestrator.daemon.queries.provenance_reader import ProvenanceReader
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.storage.job_index import JobFilter
from orchestrator.daemon.storage.job_store import JobStoreCatalog
from orchestrator.daemon.tasks import BackgroundTaskSet
from orchestrator.model.errors import NotFoundError, UsageError
from orchestrator.model.history import DEFAULT_RUN_LIMIT, SeriesPage, SeriesSummary, SeriesView
from orchestrator.model.job import FINAL_STATES
lazy from orchestrator.report.history.grouping import assign_series, distinguish_summaries
lazy from orchestrator.report.history.series import build_series_view
lazy from orchestrator.report.measures import get_measure

log = structlog.get_logger()

_UPDATE_TIMEOUT_S = 0.3


class HistoryService:
    def __init__(
        self,
        home: Path,
        stores: JobStoreCatalog,
        registry: JobRegistry,
        provenance: ProvenanceReader,
        tasks: BackgroundTaskSet,
    ) -> None:
        self._index = HistoryIndex(home)
        self.recorder = HistoryRecorder(self._index, stores, registry, provenance)
        self._registry = registry
        self._tasks = tasks
        self._update_task: asyncio.Task[None] | None = None

    def close(self) -> None:
        self._index.close()

    def start_update(self) -> asyncio.Task[None]:
        """Add what the history lacks, in the background. Return the task, which may have been running already."""
        if self._update_task is None or self._update_task.done():
            self._update_task = self._tasks.create_task(self._update_history())
        return self._update_task

    async def list_series(self, *, search: str = "", limit: int = 50, cursor: str | None = None) -> SeriesPage:
        """`limit` counts recipe names, and `cursor` is the number of those on earlier pages."""
        if cursor and not (cursor.isascii() and cursor.isdigit()):
            raise UsageError("`cursor` is not a `next_cursor` of this list", hint="Start again without a cursor.")
        is_complete, start = await self._wait_for_update(), int(cursor or 0)
        async with self.recorder.index_mutex:
            names = self._index.list_recipes(search.strip())
            series = [summary for name in names[start : start + limit] for summary in await self._get_summaries(name)]
        return SeriesPage(
            series=series,
            total=len(names),
            next_cursor=str(start + limit) if start + limit < len(names) else None,
            is_complete=is_complete,
            damaged_files=self.recorder.list_damaged_files(),
        )

    async def get_series(self, ref: str, *, measure: str | None = None, limit: int = DEFAULT_RUN_LIMIT) -> SeriesView:
        """Return the latest `limit` runs of the series of `ref`, which is a run's id or a unique prefix of it."""
        selected_measure = get_measure(measure) if measure else None
        await self._wait_for_update()
        async with self.recorder.index_mutex:
            run_id, name = self._resolve_run(ref)
            await self._get_summaries(name)
            series = self._index.load_series(name, self._index.get_series_number(run_id))
        existing_jobs = set(self._registry.index.find_job_ids(JobFilter(search=name)))
        return await asyncio.to_thread(build_series_view, series, selected_measure, existing_jobs, limit)

    def _resolve_run(self, ref: str) -> tuple[str, str]:
        prefix = ref.strip().lower()
        runs = self._index.find_runs(prefix) if prefix.isascii() and prefix else []
        if not runs:
            hint = "A job is added when it ends with a result. `slurmserve history` lists the recipes."
            raise NotFoundError(f"the history has no run {ref!r}", hint=hint)
        if len(runs) > 1:
            run_ids = ", ".join(run_id for run_id, _ in runs)
            raise UsageError(f"{prefix} starts several ids: {run_ids}", hint="Give more of the id.")
        return runs[0]

    async def _wait_for_update(self) -> bool:
        """Return whether the update has finished. A long one must not delay a view."""
        done, _ = await asyncio.wait([self.start_update()], timeout=_UPDATE_TIMEOUT_S)
        return bool(done)

    async def _update_history(self) -> None:
        try:
            # A client can learn of a job's end before the job's own task has recorded it.
            for job in [job for job in self._registry.active_jobs.values() if job.record.state in FINAL_STATES]:
                await self.recorder.try_record_job(job)
            await self.recorder.synchronize_index()
            for name in self._index.list_stale_recipes():
                async with self.recorder.index_mutex:
                    await self._get_summaries(name)
        except (OSError, sqlite3.Error) as error:
            log.warning("history_index_not_written", error=str(error))

    async def _get_summaries(self, name: str) -> list[SeriesSummary]:
        """Return the recipe's series, and group its runs again if they have changed. The caller holds the mutex."""
        if (summaries := self._index.get_summaries(name)) is not None:
            return summaries
        conditions = self._index.list_conditions(name)
        numbers = await asyncio.to_thread(assign_series, [(each.engine_kind, each.facts) for each in conditions])
        self._index.put_series_numbers(name, conditions, numbers)
        summaries_with_facts = []
        for number in set(numbers):
            series = self._index.load_series(name, number)
            view = await asyncio.to_thread(build_series_view, series)
            summaries_with_facts.append((view.summary, series.runs[-1].facts))
        summaries = sorted(distinguish_summaries(summaries_with_facts), key=lambda summary: -summary.measured_at)
        self._index.put_summaries(name, summaries)
        return summaries
