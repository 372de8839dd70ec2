"""Writes the records of jobs and imports, and keeps the index equal to the record files."""

import asyncio
import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import batched
from typing import Literal

import structlog

from orchestrator.daemon.history import record_files
from orchestrator.daemon.history.history_index import HistoryIndex
from orchestrator.daemon.queries.provenance_reader import ProvenanceReader
from orchestrator.daemon.queries.views import build_job_view
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.damage_registry import READ_ERRORS, describe_damage
from orchestrator.daemon.storage.job_store import IO_ERRORS, JobStore, JobStoreCatalog, translate_storage_errors
from orchestrator.diagnosis.quoting import mask_log_text
from orchestrator.model.codec import FormatError
from orchestrator.model.history import HistoryImport, RecordedRun
from orchestrator.model.job import INACTIVE_STATES, DamagedFile
from orchestrator.model.records import replace
from orchestrator.model.secret_names import is_secret_name
from orchestrator.model.secrets import MASK
lazy from orchestrator.report.history.records import build_record, derive_import_id
lazy from orchestrator.report.sources.jobs import load_job
lazy from orchestrator.report.sources.normalization import normalize_run

log = structlog.get_logger()

_BATCH_SIZE = 16
_DAMAGE_HINT = "Its run is missing from the history. Restore the file, or remove it to record the run again."


class HistoryRecorder:
    def __init__(
        self, index: HistoryIndex, stores: JobStoreCatalog, registry: JobRegistry, provenance: ProvenanceReader
    ) -> None:
        self.index_mutex = asyncio.Lock()
        """Held while runs are added to the index or removed, so that a reader can await between its queries."""
        self._index = index
        self._stores = stores
        self._registry = registry
        self._provenance = provenance
        self._examined_runs: dict[JobStore, set[str]] = {}
        """For each store whose files have been scanned, the ids that need no further pass."""
        self._problems: dict[tuple[JobStore, str], DamagedFile] = {}
        self._write_mutexes = [asyncio.Lock() for _ in range(4 * _BATCH_SIZE)]

    def list_damaged_files(self) -> list[DamagedFile]:
        return list(self._problems.values())

    async def record_job(self, job: TrackedJob) -> None:
        """Create or replace the job's record. Raises FormatError if its file is damaged or newer, or an I/O error."""
        async with self._get_write_mutex(job.id):
            existing = await self._read_record(job.store, job.id)
            if job.record.points or existing:
                view, facts = build_job_view(job), (await self._provenance.read_facts([job]))[job.id]
                if existing and not facts.facts:
                    # The job's files are gone, and the record is the only copy of its provenance.
                    facts = replace(facts, facts=existing.facts)
                record = build_record(normalize_run(await asyncio.to_thread(load_job, view, facts)), view.directory)
                await self._store_record(job.store, job.id, record, existing)

    async def try_record_job(self, job: TrackedJob) -> None:
        """Record a job that has ended or is held. A failure is reported, and `synchronize_index` tries again."""
        if job.record.state in INACTIVE_STATES and job.store.is_served and job.record.attempts:
            with self._report_failure(job.store, job.id):
                await self.record_job(job)

    async def can_record_job(self, job: TrackedJob) -> bool:
        """Return False if the job's record file exists and must not be overwritten."""
        try:
            await self._read_record(job.store, job.id)
        except READ_ERRORS:
            return False
        return True

    async def import_runs(self, store: JobStore, records: Sequence[RecordedRun]) -> HistoryImport:
        outcomes, mask_text = Counter[str](), cache(mask_log_text)
        with translate_storage_errors(store.path):
            for received in records:
                # Any API client can send runs, so their facts may not be masked yet.
                facts = {
                    key: MASK if is_secret_name(key.rpartition(".")[2]) else mask_text(value)
                    for key, value in received.facts.items()
                }
                record = replace(received, facts=facts)
                async with self._get_write_mutex(run_id := derive_import_id(record)):
                    existing = await self._read_record(store, run_id)
                    if existing and len(existing.facts) > len(record.facts):
                        # A copy of the result files alone lacks the recipe.
                        record = existing
                    outcomes[await self._store_record(store, run_id, record, existing)] += 1
        return HistoryImport(**outcomes)

    async def synchronize_index(self) -> None:
        """Index the record files of each newly served store, and record the ended jobs that have none."""
        async with self.index_mutex:
            for key in self._index.list_store_keys():
                if not self._stores.get_store(key):
                    self._index.delete_runs(self._index.list_versions(key))
        for store in list(self._examined_runs):
            if not store.is_served:
                del self._examined_runs[store]
        self._problems = {key: problem for key, problem in self._problems.items() if key[0].is_served}
        for store in self._stores:
            if store.is_served:
                try:
                    await self._synchronize_store(store)
                except IO_ERRORS as error:
                    log.warning("history_not_read", store=store.key, error=str(error))

    async def _synchronize_store(self, store: JobStore) -> None:
        if store not in self._examined_runs:
            self._examined_runs[store] = await self._scan_files(store)
        examined = self._examined_runs[store]
        jobs = self._registry.index.list_store_jobs(store.key)
        run_ids = {job_id for job_id, is_active in jobs.items() if not is_active} - examined
        run_ids.update(run_id for owner, run_id in self._problems if owner is store)
        for batch in batched(run_ids, _BATCH_SIZE, strict=False):
            await asyncio.gather(*(self._examine_run(store, run_id) for run_id in batch))
            examined.update(batch)

    async def _scan_files(self, store: JobStore) -> set[str]:
        """Return the ids of the store's record files."""
        indexed_versions = self._index.list_versions(store.key)
        versions = await record_files.list_record_versions(store)
        changed_ids = [
            run_id for run_id in versions | indexed_versions if versions.get(run_id) != indexed_versions.get(run_id)
        ]
        for batch in batched(changed_ids, _BATCH_SIZE, strict=False):
            await asyncio.gather(*(self._index_file(store, run_id) for run_id in batch))
        return set(versions)

    async def _examine_run(self, store: JobStore, run_id: str) -> None:
        job = self._registry.get_job(run_id)
        await (self.try_record_job(job) if job and job.store is store else self._index_file(store, run_id))

    async def _index_file(self, store: JobStore, run_id: str) -> None:
        async with self._get_write_mutex(run_id):
            record = None
            with self._report_failure(store, run_id):
                if record := await self._read_record(store, run_id):
                    await self._store_record(store, run_id, record, record)
            if record is None:
                async with self.index_mutex:
                    self._index.delete_runs([run_id])

    async def _read_record(self, store: JobStore, run_id: str) -> RecordedRun | None:
        try:
            record = await record_files.read_record(store, run_id)
        except READ_ERRORS as error:
            path = record_files.get_record_path(store, run_id)
            self._problems[store, run_id] = describe_damage(path, error, hint=_DAMAGE_HINT)
            raise
        self._problems.pop((store, run_id), None)
        return record

    async def _store_record(
        self, store: JobStore, run_id: str, record: RecordedRun, existing: RecordedRun | None
    ) -> Literal["added", "updated", "unchanged"]:
        if record != existing:
            await record_files.write_record(store, run_id, record)
        version = await record_files.read_record_version(store, run_id)
        # The file is the durable copy, so a failure of the index is only reported.
        with self._report_failure(store, run_id):
            async with self.index_mutex:
                self._index.put_run(store.key, run_id, version, record)
        return "unchanged" if record == existing else "updated" if existing else "added"

    @contextlib.contextmanager
    def _report_failure(self, store: JobStore, run_id: str) -> Iterator[None]:
        try:
            yield
        except (*IO_ERRORS, FormatError, sqlite3.Error) as error:
            path = record_files.get_record_path(store, run_id)
            problem = DamagedFile(path=str(path), problem=f"cannot be updated: {error}", hint="The daemon tries again.")
            self._problems.setdefault((store, run_id), problem)

    def _get_write_mutex(self, run_id: str) -> asyncio.Lock:
        return self._write_mutexes[hash(run_id) % len(self._write_mutexes)]
