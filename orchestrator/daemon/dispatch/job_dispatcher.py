"""Runs the scheduling loop, and owns one runner task for each job that has left the queue."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Sequence

import structlog

from orchestrator.daemon.dispatch.job_persister import JobPersister
from orchestrator.daemon.lifecycle.canary_gate import CanaryGate
from orchestrator.daemon.lifecycle.job_runner import JobRunner, RunnerContext
from orchestrator.daemon.scheduling.node_exclusion import mark_quarantined_allocations, update_pending_exclusions
from orchestrator.daemon.scheduling.scheduler import ScheduleDecision, schedule_jobs
from orchestrator.daemon.scheduling.slurm_poller import SlurmPollerPool
from orchestrator.daemon.scheduling.tracked_allocation import QueueKey, TrackedAllocation, get_queue_key
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import JobRecord
from orchestrator.daemon.storage.job_store import IO_ERRORS, JobStore
from orchestrator.daemon.tasks import BackgroundTaskSet, wait_for_event
from orchestrator.model.canary import CanaryStatus
from orchestrator.model.job import INACTIVE_STATES

log = structlog.get_logger()

_PASS_RETRY_DELAY_S = 5.0


class JobDispatcher:
    def __init__(
        self, context: RunnerContext, pollers: SlurmPollerPool, persister: JobPersister, tasks: BackgroundTaskSet
    ) -> None:
        self._context = context
        self._registry = context.registry
        self._wakeup = context.control.wakeup
        self._pollers = pollers
        self._persister = persister
        self._tasks = tasks
        self._canary_gate = CanaryGate(context.registry, context.coordinator)
        self._runners: dict[TrackedJob, tuple[JobRunner, asyncio.Task[None]]] = {}

    def start(self) -> None:
        self._tasks.create_task(self._run_scheduling_loop())
        self._tasks.create_task(self._consume_changes())

    def enqueue_jobs(self, jobs: Sequence[TrackedJob]) -> None:
        self._registry.add_new_jobs(jobs)
        self._wakeup.set()

    def start_canary(self, jobs: Sequence[TrackedJob], canary: CanaryStatus) -> None:
        """Call it before the first `await` after `jobs` are queued, or they start without it."""
        self._canary_gate.apply_status(jobs, canary)

    def adopt_jobs(self, store: JobStore, records: Iterable[JobRecord]) -> None:
        """Take over the unfinished jobs that an earlier daemon left in `store`."""
        # If the store was moved, its jobs may still be cached or monitored under the old path.
        indexed_jobs = self._registry.index.list_store_jobs(store.key)
        moved_jobs = {
            job for job in self._registry.list_loaded_jobs() if job.id in indexed_jobs and job.store is not store
        }
        self._drop_jobs(moved_jobs, {a for a in self._pollers.list_allocations() if a.members & moved_jobs})
        for record in records:
            job = self._registry.adopt_job(record, store)
            if record.state in INACTIVE_STATES:
                self._persister.persist_soon(job)
            elif record.open_attempt:
                self._start_runner(job, None)
            elif record.state != "queued":
                self._context.coordinator.requeue_job(job)
            self._review_canary(job)
        self._wakeup.set()

    def release_jobs(self, store: JobStore) -> None:
        """Stop handling the jobs of `store`. Their Slurm jobs keep running."""
        self._drop_jobs(
            {job for job in self._registry.list_loaded_jobs() if job.store is store},
            {a for a in self._pollers.list_allocations() if a.queue.store_key == store.key},
        )

    async def commit_quarantine(self, store: JobStore) -> None:
        """Apply the changed quarantine of `store` to its queued and pending jobs, and save it."""
        self._wakeup.set()
        for poller in self._pollers:
            allocations = (a for a in poller.allocations.values() if a.queue.store_key == store.key)
            if jobs := [job for allocation in allocations for job in allocation.members]:
                self._tasks.create_task(update_pending_exclusions(jobs, poller.slurm))
                await mark_quarantined_allocations(jobs)
        await store.quarantine.save()

    async def _consume_changes(self) -> None:
        while True:
            job, record = await self._registry.tracker.changes.get()
            if job not in self._runners and not job.is_evicted:
                self._persister.persist_soon(job)
            if record.state in ("queued", "pending") or record.state in INACTIVE_STATES or record.stop_request:
                self._wakeup.set()
            if record.canary and job.id in record.canary.points:
                self._review_canary(job)

    def _review_canary(self, job: TrackedJob) -> None:
        if job.record.canary and job.record.canary.verdict == "running":
            self._tasks.create_task(self._canary_gate.review_canary(job))

    async def _run_scheduling_loop(self) -> None:
        while True:
            self._wakeup.clear()
            try:
                next_pass_at = self._run_scheduling_pass()
            except Exception:
                # If this task ended, no job would ever leave the queue again.
                log.exception("scheduling_pass_crashed")
                next_pass_at = time.time() + _PASS_RETRY_DELAY_S
            await wait_for_event(self._wakeup, None if next_pass_at is None else max(0.0, next_pass_at - time.time()))

    def _run_scheduling_pass(self) -> float | None:
        """Start the jobs that may start, and return when the next pass is due if nothing else changes."""
        queues: dict[QueueKey, dict[str, TrackedJob]] = {}
        for job in self._registry.active_jobs.values():
            if job.record.state == "queued" and job not in self._runners:
                queues.setdefault(get_queue_key(job), {})[job.id] = job
        for allocation in self._pollers.list_allocations():
            queues.setdefault(allocation.queue, {})
        pass_times = []
        for queue, jobs in queues.items():
            decision = self._schedule_queue(queue, list(jobs.values()))
            for job in filter(None, map(self._registry.get_job, decision.recalls)):
                job.recall_offer()
            for job_id, reason in decision.wait_reasons.items():
                jobs[job_id].set_reason(reason)
            for job_id, target in decision.starts.items():
                jobs[job_id].start_preparation()
                self._persister.persist_soon(jobs[job_id])
                self._start_runner(jobs[job_id], target)
            pass_times.append(decision.next_pass_at)
        return min(filter(None, pass_times), default=None)

    def _schedule_queue(self, queue: QueueKey, jobs: Sequence[TrackedJob]) -> ScheduleDecision:
        quarantine = jobs[0].store.quarantine.list_entries(queue.cluster) if jobs else ()
        return schedule_jobs(
            (job.record for job in jobs),
            starting=[
                (job.record, runner.target)
                for job, (runner, _) in self._runners.items()
                if runner.is_starting and get_queue_key(job) == queue
            ],
            allocations=[allocation for allocation in self._pollers.list_allocations() if allocation.queue == queue],
            quarantined=frozenset(entry.node for entry in quarantine),
            pause=self._context.control.pauses.get(queue),
            now=time.time(),
        )

    def _start_runner(self, job: TrackedJob, target: TrackedAllocation | None) -> None:
        runner = JobRunner(job, target, self._pollers.get_poller(job.store, job.record.slurm_env), self._context)
        self._runners[job] = (runner, self._tasks.create_task(self._run_job(job, runner)))

    async def _run_job(self, job: TrackedJob, runner: JobRunner) -> None:
        await runner.run()
        if job.store.quarantine.has_unsaved_changes:
            with contextlib.suppress(*IO_ERRORS):
                await self.commit_quarantine(job.store)
        del self._runners[job]
        self._persister.persist_soon(job)
        self._wakeup.set()

    def _drop_jobs(self, jobs: set[TrackedJob], allocations: set[TrackedAllocation]) -> None:
        for job in jobs:
            if job in self._runners:
                _, task = self._runners.pop(job)
                task.cancel()
            self._registry.drop_job(job)
        self._pollers.untrack_allocations(allocations)
