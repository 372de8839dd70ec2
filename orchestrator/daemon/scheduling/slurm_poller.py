"""Polls Slurm for all of the daemon's allocations with one query, and cancels those that no job needs."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import structlog

from orchestrator.daemon.scheduling.scheduler_control import SchedulerControl
from orchestrator.daemon.scheduling.tracked_allocation import TrackedAllocation, get_queue_key
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_store import JobStore
from orchestrator.daemon.tasks import BackgroundTaskSet, wait_for_event
from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.model.backoff import Backoff
from orchestrator.model.errors import SlurmserveError
from orchestrator.slurm.client import SlurmClient
from orchestrator.slurm.records import SlurmJob

log = structlog.get_logger()

_MIN_INTERVAL_S = 0.25
_MAX_INTERVAL_S = 10.0
_FAILURE_BACKOFF = Backoff(0, 1, factor=2, max_s=30)
# A supervisor exits by itself when its last job has ended.
_EXIT_GRACE_S = 30.0


class SlurmPoller:
    def __init__(self, slurm: SlurmClient, control: SchedulerControl, timeouts: DaemonTimeouts) -> None:
        self.slurm = slurm
        self.allocations: dict[Path, TrackedAllocation] = {}
        self.query_count = self.failure_count = 0
        self.is_unreachable = False
        self.report_reader_count = 0
        """The number of jobs that are polling their report."""
        self._control = control
        self._timeouts = timeouts
        self._waiters: list[asyncio.Future[dict[str, SlurmJob] | None]] = []
        self._wakeup = asyncio.Event()
        self._interval_s = _MIN_INTERVAL_S
        self._due_at = self._not_before = 0.0

    def add_member(self, job: TrackedJob) -> TrackedAllocation:
        """Add `job` to the allocation of its open attempt, and track that allocation if it is new."""
        path = Path(job.last_attempt.allocation)
        if path not in self.allocations:
            self.allocations[path] = TrackedAllocation.from_record(job.record, get_queue_key(job))
            self.request_poll(2 * _MIN_INTERVAL_S)
        if job.last_attempt.owner_job is None:
            # After a restart of the daemon, an attached job may have been the first member.
            self.allocations[path].adopt_deployment(job.record)
        self.allocations[path].members.add(job)
        return self.allocations[path]

    def remove_member(self, job: TrackedJob, allocation: TrackedAllocation) -> None:
        allocation.members.discard(job)
        self._wake_standby_jobs([allocation])
        self.request_poll()

    def record_job_start(self, job: TrackedJob, allocation: TrackedAllocation) -> None:
        allocation.adopt_deployment(job.record)
        self._control.wakeup.set()

    def request_poll(self, within_s: float = 0.0) -> None:
        """Poll within `within_s`, and reset the interval, which doubles after each poll."""
        self._interval_s = min(self._interval_s, max(within_s, _MIN_INTERVAL_S))
        self._due_at = min(self._due_at, time.monotonic() + within_s)
        self._wakeup.set()

    async def wait_for_poll(self) -> dict[str, SlurmJob] | None:
        """Return the jobs from a query that is sent after this call, or None if Slurm does not answer."""
        self._waiters.append(asyncio.Future())
        self.request_poll()
        return await self._waiters[-1]

    async def run(self) -> None:
        consecutive_failures = 0
        while True:
            self._wakeup.clear()
            has_work = bool(self.allocations or self._waiters)
            wait_s = max(self._due_at, self._not_before) - time.monotonic()
            if not has_work or wait_s > 0:
                await wait_for_event(self._wakeup, wait_s if has_work else None)
                continue
            waiters, self._waiters = self._waiters, []
            started_at = time.monotonic()
            self._due_at = started_at + self._interval_s
            self._interval_s = min(2 * self._interval_s, _MAX_INTERVAL_S)
            slurm_jobs = await self._poll_once()
            consecutive_failures = consecutive_failures + 1 if slurm_jobs is None else 0
            # A slow controller is overloaded, so queries take at most a fifth of the time.
            now = time.monotonic()
            idle_s = max(
                min(4 * (now - started_at), _MAX_INTERVAL_S), _FAILURE_BACKOFF.get_delay_s(consecutive_failures)
            )
            self._not_before = max(started_at + _MIN_INTERVAL_S, now + idle_s)
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(slurm_jobs)

    async def _poll_once(self) -> dict[str, SlurmJob] | None:
        polled_at = time.time()
        self.query_count += 1
        try:
            slurm_jobs = await self.slurm.list_jobs()
        except Exception:
            # Every job depends on this task, so unparsable output counts as one failed query.
            log.exception("slurm_query_crashed")
            slurm_jobs = None
        self.is_unreachable = slurm_jobs is None
        if slurm_jobs is None:
            self.failure_count += 1
            return None
        covered = [a for a in self.allocations.values() if a.tracked_since <= polled_at]
        for allocation in covered:
            self._update_allocation(allocation, slurm_jobs.get(allocation.slurm_job_id), polled_at)
        self._wake_standby_jobs([a for a in covered if not a.is_needed])
        await self._cancel_jobs([a.slurm_job_id for a in covered if self._check_cancel_deadline(a)])
        return slurm_jobs

    def _wake_standby_jobs(self, vacated: Iterable[TrackedAllocation]) -> None:
        """Make the pending jobs that a `vacated` allocation may have claimed read their claim files."""
        if digests := {allocation.digest for allocation in vacated} - {""}:
            for allocation in self.allocations.values():
                for job in allocation.members if allocation.digest in digests else ():
                    if job.report is None:
                        job.wakeup.set()

    def _update_allocation(self, allocation: TrackedAllocation, slurm_job: SlurmJob | None, polled_at: float) -> None:
        if slurm_job and not allocation.matches_tag(slurm_job):
            slurm_job = None
        if slurm_job is None or slurm_job != allocation.slurm_job:
            for job in allocation.members:
                job.wakeup.set()
        allocation.slurm_job, allocation.polled_at = slurm_job, polled_at
        allocation.missing_since = None if slurm_job else allocation.missing_since or polled_at
        if allocation.has_ended and not allocation.members:
            del self.allocations[allocation.path]
            self._control.resume_submissions(allocation.queue)

    def _check_cancel_deadline(self, allocation: TrackedAllocation) -> bool:
        """Start or reset the grace period of `allocation`, and return whether it has expired."""
        slurm_job = allocation.slurm_job
        if allocation.is_needed or slurm_job is None or slurm_job.has_ended or slurm_job.state == "COMPLETING":
            allocation.unneeded_since = None
            return False
        allocation.unneeded_since = allocation.unneeded_since or time.monotonic()
        deadline = allocation.unneeded_since
        if slurm_job.phase != "pending":
            is_stopping = allocation.members or allocation.has_lost_node
            deadline += self._timeouts.stop_grace_s if is_stopping else _EXIT_GRACE_S
        self._due_at = min(self._due_at, max(deadline, time.monotonic() + 1))
        return time.monotonic() >= deadline

    async def _cancel_jobs(self, slurm_job_ids: list[str]) -> None:
        if not slurm_job_ids:
            return
        try:
            await self.slurm.cancel_jobs(*slurm_job_ids)
        except SlurmserveError as error:
            log.warning("scancel_failed", slurm_job_ids=slurm_job_ids, error=error.what)
        else:
            self.request_poll()


class SlurmPollerPool:
    """One running poller for each combination of SSH host and Slurm variables."""

    def __init__(self, tasks: BackgroundTaskSet, control: SchedulerControl, timeouts: DaemonTimeouts) -> None:
        self._tasks = tasks
        self._control = control
        self._timeouts = timeouts
        self._pollers: dict[tuple[str | None, frozendict[str, str]], SlurmPoller] = {}

    def __iter__(self) -> Iterator[SlurmPoller]:
        return iter(self._pollers.values())

    def get_poller(self, store: JobStore, slurm_env: Mapping[str, str]) -> SlurmPoller:
        key = (store.address.ssh, frozendict(slurm_env))
        if key not in self._pollers:
            self._pollers[key] = SlurmPoller(SlurmClient(store.host, slurm_env), self._control, self._timeouts)
            self._tasks.create_task(self._pollers[key].run())
        return self._pollers[key]

    def list_allocations(self) -> list[TrackedAllocation]:
        return [allocation for poller in self for allocation in poller.allocations.values()]

    def untrack_allocations(self, allocations: set[TrackedAllocation]) -> None:
        """Stop polling `allocations`, without cancelling them."""
        for poller in self:
            poller.allocations = {path: a for path, a in poller.allocations.items() if a not in allocations}
