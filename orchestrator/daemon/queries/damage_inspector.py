"""Looks for damage in the files of the jobs that `status` shows."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial

from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_index import JobFilter
from orchestrator.daemon.storage.job_record import RECORD_FILE
from orchestrator.daemon.storage.job_store import IO_ERRORS, JobStore, JobStoreCatalog
from orchestrator.model.job import DamagedFile

_RECENT_JOB_COUNT = 20
_RECENT_INTERVAL_S = 5.0
# A filesystem that hangs must not hang `status`, which otherwise reads only the index.
_TIMEOUT_S = 2.0


class DamageInspector:
    def __init__(self, stores: JobStoreCatalog, registry: JobRegistry) -> None:
        self._stores = stores
        self._registry = registry
        self._recent_due_at = 0.0

    async def verify_job(self, job: TrackedJob) -> None:
        await self._run_check(job.store, partial(job.store.damage.verify_job, job.record))

    async def list_damaged_files(self) -> list[DamagedFile]:
        checks = [self._run_check(store, store.damage.refresh_files) for store in self._stores]
        checks += [self._run_check(store, store.quarantine.reload_if_damaged) for store in self._stores]
        if time.monotonic() >= self._recent_due_at:
            self._recent_due_at = time.monotonic() + _RECENT_INTERVAL_S
            checks += map(self.verify_job, self._registry.find_jobs(JobFilter(), limit=_RECENT_JOB_COUNT))
        await asyncio.gather(*checks)
        return [file for store in self._stores if store.is_served for file in store.damage.list_files()]

    async def _run_check(self, store: JobStore, check: Callable[[], Awaitable[None]]) -> None:
        """If `check` finds a record file repaired, that file replaces the recovered record."""
        if not store.is_served or store.problem:
            return
        damaged_before = _list_damaged_records(store)
        with contextlib.suppress(*IO_ERRORS):
            async with asyncio.timeout(_TIMEOUT_S):
                await check()
                if repaired := damaged_before - _list_damaged_records(store):
                    self._registry.evict_jobs(await store.scanner.scan_ended(repaired))


def _list_damaged_records(store: JobStore) -> set[str]:
    return {file.job for file in store.damage.list_files() if file.job and file.path.endswith(RECORD_FILE)}
