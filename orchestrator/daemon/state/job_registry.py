"""Finds jobs in memory or in the index, and lets API clients wait for their changes."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from orchestrator.daemon.state.change_tracker import ChangeTracker
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_index import JobFilter, JobIndex
from orchestrator.daemon.storage.job_record import SWEEP_PREFIX, JobRecord
from orchestrator.daemon.storage.job_store import JobStore, JobStoreCatalog
from orchestrator.model.errors import NotFoundError, UsageError
from orchestrator.model.job import FINAL_STATES

_WATCH_DURATION_S = 2.0


class JobRegistry:
    def __init__(self, index: JobIndex, stores: JobStoreCatalog) -> None:
        self.index = index
        self.tracker = ChangeTracker[TrackedJob]()
        self.active_jobs = self.tracker.active_jobs
        self.watched_until = 0.0
        """The monotonic time until which an API client is taken to wait for any job."""
        self._stores = stores
        # One object per job, so that two copies of a job never diverge.
        self._loaded_jobs: weakref.WeakValueDictionary[str, TrackedJob] = weakref.WeakValueDictionary()
        self._recent_jobs: deque[TrackedJob] = deque(maxlen=16)

    def load_job(self, record: JobRecord, store: JobStore) -> TrackedJob:
        """Create the object for `record`, which replaces any earlier object of that job."""
        self.evict_jobs([record.job])
        job = self._loaded_jobs[record.job] = TrackedJob(record, store, self.tracker)
        return job

    def add_new_jobs(self, jobs: Sequence[TrackedJob]) -> None:
        """Activate and index `jobs`, which are in one store and whose files are written."""
        for job in jobs:
            self.active_jobs[job.id] = job
            job.advance_revision()
        if jobs:
            jobs[0].store.try_update_index([job.record for job in jobs], is_active=True)

    def adopt_job(self, record: JobRecord, store: JobStore) -> TrackedJob:
        """Activate a job that is already indexed."""
        job = self.active_jobs[record.job] = self.load_job(record, store)
        return job

    def deactivate_if_complete(self, job: TrackedJob) -> None:
        record = job.record
        is_complete = record.state in FINAL_STATES and job.is_saved and not record.pending_webhooks
        if is_complete and job.id in self.active_jobs and job.store.try_update_index([record], is_active=False):
            del self.active_jobs[job.id]

    def drop_job(self, job: TrackedJob) -> None:
        """Remove `job` from memory, even if it is active."""
        self.active_jobs.pop(job.id, None)
        self.evict_jobs([job.id])

    def evict_jobs(self, job_ids: Iterable[str]) -> None:
        """Remove cached objects, so that the next lookup reads the index."""
        for job_id in job_ids:
            if job := self._loaded_jobs.pop(job_id, None):
                job.is_evicted = True

    def list_loaded_jobs(self) -> list[TrackedJob]:
        return list(self._loaded_jobs.values())

    def get_job(self, job_id: str) -> TrackedJob | None:
        if job := self.active_jobs.get(job_id) or self._loaded_jobs.get(job_id):
            return job
        entry = self.index.get_entry(job_id)
        store = entry and self._stores.get_store(entry.store_key)
        return self.load_job(entry.record, store) if entry and store else None

    def find_jobs(self, job_filter: JobFilter, *, before: float = float("inf"), limit: int = -1) -> list[TrackedJob]:
        """Return the matching jobs that were created before `before`, newest first."""
        job_ids = self.index.find_job_ids(job_filter, before=before, limit=limit)
        return [job for job_id in job_ids if (job := self.get_job(job_id))]

    def resolve_job(self, ref: str) -> TrackedJob:
        """Find a job by id, unique id prefix or Slurm id. A shared allocation's id selects its owner job."""
        ref = ref.strip().lower()
        if ref.isdigit():
            job = next(iter(self.find_jobs(JobFilter(labels=[("slurm", ref)]), limit=1)), None)
        else:
            job = self.active_jobs.get(ref) or self.get_job(self._expand_prefix("job", ref))
        if job is None:
            raise _create_not_found_error("job", ref)
        # A client that follows a log resolves its job for each chunk, and the object caches the redactor.
        self._recent_jobs.append(job)
        return job

    def resolve_sweep(self, ref: str) -> str:
        ref = ref.strip().lower()
        return self._expand_prefix("sweep", ref if ref.startswith(SWEEP_PREFIX) else SWEEP_PREFIX + ref)

    def select_jobs(self, refs: Sequence[str]) -> list[TrackedJob]:
        """Resolve `refs` without duplicates. A sweep expands to its jobs, oldest first."""
        jobs: list[TrackedJob] = []
        for ref in refs:
            if ref.strip().lower().startswith(SWEEP_PREFIX):
                jobs += reversed(self.find_jobs(JobFilter(labels=[("sweep", self.resolve_sweep(ref))])))
            else:
                jobs.append(self.resolve_job(ref))
        return list(dict.fromkeys(jobs))

    async def wait_until(self, condition: Callable[[], bool], timeout_s: float, job: TrackedJob | None = None) -> None:
        """Return when `condition` holds or after `timeout_s`.

        Meanwhile the report of `job`, or by default of every running job, is polled at a higher rate.
        """
        deadline = time.monotonic() + timeout_s
        while not condition() and (remaining_s := deadline - time.monotonic()) > 0:
            self._mark_watched(job)
            await self.tracker.wait_for_next_revision(min(remaining_s, _WATCH_DURATION_S / 2))

    async def wait_for_change(self, job: TrackedJob, revision: int | None, timeout_s: float) -> None:
        await self.wait_until(lambda: job.record.revision != revision, timeout_s, job)

    def _mark_watched(self, job: TrackedJob | None) -> None:
        now = time.monotonic()
        target = job or self
        if target.watched_until < now:
            for watched_job in [job] if job else self.active_jobs.values():
                if job or watched_job.report:
                    watched_job.wakeup.set()
        target.watched_until = now + _WATCH_DURATION_S

    def _expand_prefix(self, kind: Literal["job", "sweep"], prefix: str) -> str:
        ids = self.index.find_by_prefix(kind, prefix) if prefix.isascii() and prefix else []
        if not ids:
            raise _create_not_found_error(kind, prefix)
        if len(ids) > 1:
            raise UsageError(f"{prefix} starts several ids: {', '.join(ids)}", hint="Give more of the id.")
        return ids[0]


def _create_not_found_error(kind: str, ref: str) -> NotFoundError:
    return NotFoundError(f"there is no {kind} {ref!r}", hint="`slurmserve status` lists the jobs.")
