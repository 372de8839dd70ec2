"""Brings the index up to date with the job directories of one store."""

import asyncio
from collections.abc import Collection
from itertools import batched
from pathlib import Path

from orchestrator.daemon.storage.damage_registry import READ_ERRORS, DamageRegistry
from orchestrator.daemon.storage.job_index import JobIndex
from orchestrator.daemon.storage.job_record import RECORD_FILE, SPEC_FILE, JobRecord
from orchestrator.daemon.storage.record_file import read_record
from orchestrator.daemon.storage.record_recovery import rebuild_record
from orchestrator.host.base import Host
from orchestrator.model.codec import NewerFormatError
from orchestrator.model.job import FINAL_STATES
from orchestrator.model.layout import JOB_ID_PATTERN, JobDirectory

_BATCH_SIZE = 64


class StoreScanner:
    def __init__(self, host: Host, path: Path, store_key: str, index: JobIndex, damage: DamageRegistry) -> None:
        self._host = host
        self._path = path
        self._store_key = store_key
        self._index = index
        self._damage = damage

    async def scan_all(self, *, trust_index: bool) -> list[JobRecord]:
        """Return the records of the jobs that still need the daemon."""
        job_ids, indexed_jobs = await self._list_jobs(), self._index.list_store_jobs(self._store_key)
        self._index.delete_jobs(indexed_jobs.keys() - job_ids)
        active_records: list[JobRecord] = []

        def index_records(records: Collection[JobRecord]) -> None:
            active_ids = {
                r.job for r in records if r.state not in FINAL_STATES or r.pending_webhooks or indexed_jobs.get(r.job)
            }
            self._index.put_records(self._store_key, (r for r in records if r.job in active_ids), is_active=True)
            self._index.put_records(self._store_key, (r for r in records if r.job not in active_ids), is_active=False)
            active_records.extend(record for record in records if record.job in active_ids)

        damaged = {file.job for file in self._damage.list_files()}
        unread = [
            job_id for job_id in job_ids if not trust_index or indexed_jobs.get(job_id, True) or job_id in damaged
        ]
        unreadable = []
        for batch in batched(unread, _BATCH_SIZE, strict=False):
            records = await asyncio.gather(*map(self._read_record, batch))
            index_records([record for record in records if record])
            unreadable += [job_id for job_id, record in zip(batch, records, strict=True) if record is None]
        # These come last, since rebuilding an attached job's record looks up its owner job in the index.
        for job_id in unreadable:
            if record := await self._recover_record(job_id, is_indexed=job_id in indexed_jobs):
                index_records([record])
            elif job_id in indexed_jobs:
                self._index.delete_jobs([job_id])
        return active_records

    async def scan_ended(self, repaired: Collection[str] | None = None) -> list[str]:
        """Index the ended jobs in `repaired`, or by default those copied into the store, and return their ids.

        An unfinished job is skipped, since it may be in the middle of a submission or have a runner.
        """
        indexed_jobs = self._index.list_store_jobs(self._store_key)
        job_ids = await self._list_jobs() - indexed_jobs.keys() if repaired is None else repaired
        indexed = []
        for job_id in job_ids:
            record = await self._read_record(job_id)
            if record and record.state in FINAL_STATES and not self._index.is_active(job_id):
                self._index.put_records(self._store_key, [record], is_active=False)
                indexed.append(job_id)
        return indexed

    async def _list_jobs(self) -> set[str]:
        return {entry.name for entry in await self._host.list_dir(self._path) if JOB_ID_PATTERN.fullmatch(entry.name)}

    async def _read_record(self, job: str) -> JobRecord | None:
        directory = self._path / job
        try:
            record = await read_record(self._host, directory)
        except NotADirectoryError:
            return None
        except READ_ERRORS as error:
            # The record is written last, so an interrupted submission has neither a record nor an attempt.
            if not isinstance(error, FileNotFoundError) or await self._has_started(directory):
                self._damage.add_file(directory / RECORD_FILE, error, job)
            return None
        self._damage.discard_file(directory / RECORD_FILE)
        # A copy under another name must not replace the original in the index.
        return record if record.job == job and not await self._is_active_elsewhere(job) else None

    async def _is_active_elsewhere(self, job: str) -> bool:
        """Whether this is a copy of an unfinished job, whose supervisor writes only to the original."""
        indexed = self._index.get_entry(job) if self._index.is_active(job) else None
        if indexed is None or indexed.store_key == self._store_key:
            return False
        return await self._host.stat_path(indexed.record.path) is not None

    async def _has_started(self, directory: Path) -> bool:
        return all([await self._host.stat_path(directory / job_id) for job_id in (SPEC_FILE, "attempts")])

    async def _recover_record(self, job: str, *, is_indexed: bool) -> JobRecord | None:
        directory = self._path / job
        if directory / RECORD_FILE not in self._damage:
            return None
        try:
            await read_record(self._host, directory)
        except NewerFormatError, PermissionError:
            # It belongs to a newer release or to another account, so this daemon must not write to it.
            return None
        except READ_ERRORS:
            pass
        indexed = self._index.get_entry(job) if is_indexed else None
        return indexed.record if indexed else await rebuild_record(self._host, JobDirectory(directory), self._index)
