"""One job in memory, with every transition of its record.

A transition takes effect in memory at once and is saved afterwards, so that a full disk or a lost connection
never stops the daemon from monitoring a job. Await `save` before a side effect that depends on a transition.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path

import structlog

from orchestrator.daemon.state.attempt_updates import merge_final_state, merge_report
from orchestrator.daemon.state.change_tracker import ChangeTracker
from orchestrator.daemon.storage.event_log import EventLog
from orchestrator.daemon.storage.job_files import JobFiles
from orchestrator.daemon.storage.job_record import AttemptRecord, JobRecord, JobSpec
from orchestrator.daemon.storage.job_store import IO_ERRORS, JobStore
from orchestrator.daemon.storage.time_accounting import accrue_wait_time
from orchestrator.daemon.tasks import wait_for_event
from orchestrator.model.attempt import AttemptClaim, AttemptOutcome, AttemptStatus
from orchestrator.model.canary import CanaryStatus
from orchestrator.model.cause import Cause
from orchestrator.model.codec import FormatError
from orchestrator.model.finding import Finding
from orchestrator.model.job import FINAL_STATES, STATE_TRANSITIONS, JobPoint, Refusal, State
from orchestrator.model.layout import AttemptDirectory, JobDirectory
from orchestrator.model.records import replace
from orchestrator.model.results import exclude_planned_points, merge_results
from orchestrator.model.secrets import SecretRedactor
from orchestrator.slurm.records import SlurmJob

log = structlog.get_logger()

_MAX_CONCURRENT_SAVES = 16
_STATE_BY_PHASE: dict[str, State] = {
    "starting": "starting",
    "running": "running",
    "stopping": "stopping",
    "ended": "stopping",
}


class TrackedJob:
    def __init__(self, record: JobRecord, store: JobStore, tracker: ChangeTracker[TrackedJob]) -> None:
        self.id = record.job
        self.store = store
        self.host = store.host
        self.directory = JobDirectory(record.path)
        self.files = JobFiles(store, self.directory)
        self.event_log = EventLog(store.host, self.directory)
        self.report: AttemptStatus | None = None
        """The latest report of the open attempt."""
        self.expected_start_at: float | None = None
        self.preparation_failure_count = 0
        self.needs_pin = False
        """It was retried after it had ended, so its images have to be pinned again."""
        self.is_offer_recalled = False
        """The scheduler wants the job back in the queue, unless a supervisor has taken its offer."""
        self.is_evicted = False
        """The registry has dropped this object, so its changes must not reach the index."""
        self.watched_until = 0.0
        """The monotonic time until which an API client is taken to wait for this job."""
        self.wakeup = asyncio.Event()
        self._record = record
        self._tracker = tracker
        self._version = self._saved_version = 0
        self._save_lock = asyncio.Lock()

    @property
    def record(self) -> JobRecord:
        """The current snapshot. Read it again after a transition or an `await`."""
        return self._record

    @property
    def last_attempt(self) -> AttemptRecord:
        return self._record.attempts[-1]

    @property
    def last_attempt_directory(self) -> AttemptDirectory:
        return self.directory.get_attempt(self.last_attempt.number)

    @property
    def is_saved(self) -> bool:
        return self._saved_version == self._version and self.event_log.is_written

    # Transitions that change `state`.

    def start_preparation(self) -> None:
        self._enter_state(self._record, "preparing")

    def begin_attempt(
        self,
        allocation_path: Path,
        *,
        owner_job: str | None = None,
        slurm_job_id: str | None = None,
        offer: str | None = None,
    ) -> None:
        """Open the next attempt. The keyword arguments describe an attached attempt."""
        record = self._record
        attempt = AttemptRecord(
            number=record.next_attempt,
            submitted_at=time.time(),
            allocation=str(allocation_path),
            owner_job=owner_job,
            slurm_job_id=slurm_job_id,
            offer=offer,
            is_scoring=bool(record.scored_attempt),
        )
        record = replace(record, attempts=(*record.attempts, attempt), next_attempt=attempt.number + 1)
        self._enter_state(record, "submitting")

    def mark_pending(self) -> None:
        self._enter_state(self._record, "pending")

    def apply_report(self, report: AttemptStatus, points: Sequence[JobPoint] | None) -> None:
        """Take over the supervisor's progress. `points` is None when the report's points are unchanged."""
        self.report, self.expected_start_at = report, None
        self._update_attempt(merge_report(self.last_attempt, report))
        if points is not None:
            self._commit_record(replace(self._record, points=merge_results(self._record.points, points)))
        if self._record.state != (state := _STATE_BY_PHASE[report.phase]):
            self._enter_state(self._record, state, at=report.started_at if self._record.state == "pending" else None)

    def return_to_queue(self, reason: str, delay_s: float) -> None:
        self.report = self.expected_start_at = None
        self.is_offer_recalled = False
        self._enter_state(replace(self._record, not_before=time.time() + delay_s), "queued", reason)

    def become_inactive(self, state: State, reason: str, cause: Cause | None, webhooks: Iterable[str]) -> None:
        """Enter a final state or `held`. `webhooks` are the ids of the job and sweeps whose end must be posted."""
        record = self._record
        self.report = self.expected_start_at = None
        # The attempt may have ended while no daemon was running.
        at = self.last_attempt.ended_at if record.state in _STATE_BY_PHASE.values() else None
        record = replace(record, stop_request=None, cause=cause, pending_webhooks=(*record.pending_webhooks, *webhooks))
        self._enter_state(record, state, reason, at=at)

    # Transitions of the last attempt.

    def record_slurm_job_id(self, slurm_job_id: str) -> None:
        self._update_attempt(replace(self.last_attempt, slurm_job_id=slurm_job_id))
        self.add_event("sbatch", f"submitted as Slurm job {slurm_job_id}")

    def move_attempt(self, claim: AttemptClaim) -> None:
        """Make the open attempt an attached attempt of the allocation that has claimed it."""
        path = JobDirectory(self.directory.path.parent / claim.job).get_attempt(claim.attempt).path
        message = f"runs on the nodes of job {claim.job}, so Slurm job {self.last_attempt.slurm_job_id} is cancelled"
        self.add_event("nodes_kept", message)
        self._update_attempt(
            replace(
                self.last_attempt,
                allocation=str(path),
                owner_job=claim.job,
                slurm_job_id=claim.slurm_job_id,
                slurm_state=None,
            )
        )

    def record_slurm_state(self, slurm_state: str) -> None:
        self._update_attempt(replace(self.last_attempt, slurm_state=slurm_state))

    def record_attempt_end(self, slurm_job: SlurmJob | None, *, is_allocation_needed: bool) -> None:
        self._update_attempt(
            merge_final_state(self.last_attempt, self.report, slurm_job, is_allocation_needed=is_allocation_needed)
        )

    def close_attempt(self, outcome: AttemptOutcome) -> None:
        """Record the outcome. The caller must change the job's state before its next `await`."""
        self._update_attempt(replace(self.last_attempt, outcome=outcome.state, cause=outcome.cause))

    def begin_scoring(self, attempt_number: int) -> None:
        """From now on, attempts only score that attempt's files. They share no deployment and no nodes."""
        digests = replace(self._record.digests, allocation="")
        self._update_record(replace(self._record, scored_attempt=attempt_number, can_share=False, digests=digests))

    def discard_attempt(self, *, reuse_number: bool) -> None:
        """Remove an attempt that never ran."""
        record = self._record
        next_attempt = self.last_attempt.number if reuse_number else record.next_attempt
        self._commit_record(replace(record, attempts=record.attempts[:-1], next_attempt=next_attempt))

    # Stop requests and retries.

    def request_cancel(self) -> None:
        self._commit_record(replace(self._record, stop_request="cancel"))
        self.wakeup.set()

    def request_hold(self, reason: str) -> None:
        self._commit_record(replace(self._record, stop_request="hold", stop_reason=reason))
        self.wakeup.set()

    def recall_offer(self) -> None:
        self.is_offer_recalled = True
        self.wakeup.set()

    def clear_stop_request(self) -> None:
        self._commit_record(replace(self._record, stop_request=None))

    def record_retried_failure(self, cause: Cause, excluded_nodes: Iterable[str]) -> None:
        nodes = tuple(dict.fromkeys((*self._record.excluded_nodes, *excluded_nodes)))
        self._update_record(replace(self._record, cause=cause, excluded_nodes=nodes))

    def reset_retry_budget(self) -> None:
        record = self._record
        self.preparation_failure_count, self.needs_pin = 0, True
        self._update_record(replace(record, first_counted_attempt=record.next_attempt, excluded_nodes=(), cause=None))

    # Checks, inputs and results.

    def record_checks(self, findings: tuple[Finding, ...], unchecked: tuple[str, ...]) -> None:
        self._update_record(replace(self._record, findings=findings, unchecked=unchecked))

    def add_warnings(self, warnings: Iterable[str]) -> None:
        """Add those of the masked `warnings` that are new."""
        merged = tuple(dict.fromkeys((*self._record.warnings, *warnings)))
        if merged != self._record.warnings:
            self._commit_record(replace(self._record, warnings=merged))

    def record_fingerprint(self, fingerprint: str | None) -> None:
        """Without a fingerprint, the job can no longer share a deployment."""
        can_share = self._record.can_share and fingerprint is not None
        self._commit_record(replace(self._record, fingerprint=fingerprint, can_share=can_share))

    def discard_points(self, points: Iterable[JobPoint]) -> None:
        """Remove `points`, along with the other results of the same planned points."""
        self._update_record(replace(self._record, points=exclude_planned_points(self._record.points, points)))

    def discard_earlier_points(self) -> None:
        """Keep only the points that the last attempt measured."""
        points = tuple(point for point in self._record.points if point.attempt == self.last_attempt.number)
        self._update_record(replace(self._record, points=points))

    # Sweeps, webhooks and progress.

    def join_sweeps(self, sweeps: Mapping[str, str]) -> None:
        record = self._record
        joined_at = frozendict(dict.fromkeys(sweeps, time.time())) | record.sweep_joined_at
        self._commit_record(replace(record, sweeps=record.sweeps | frozendict(sweeps), sweep_joined_at=joined_at))

    def record_sweep_refusals(self, sweep: str, refusals: Iterable[Refusal]) -> None:
        sweep_refusals = self._record.sweep_refusals | frozendict({sweep: tuple(refusals)})
        self._commit_record(replace(self._record, sweep_refusals=sweep_refusals))

    def record_canary(self, canary: CanaryStatus) -> None:
        self._commit_record(replace(self._record, canary=canary))

    def complete_webhook(self) -> None:
        self._commit_record(replace(self._record, pending_webhooks=self._record.pending_webhooks[1:]))

    def set_reason(self, reason: str) -> None:
        """Show what the job is waiting for."""
        if reason != self._record.reason:
            self._update_record(replace(self._record, reason=reason))

    def set_expected_start(self, expected_start_at: float | None) -> None:
        if expected_start_at != self.expected_start_at:
            self.expected_start_at = expected_start_at
            self.advance_revision()

    def add_event(self, kind: str, message: str, *, node: str | None = None) -> None:
        self.event_log.add_event(kind, message, node=node)
        self.advance_revision()

    def advance_revision(self) -> None:
        """Wake the API clients that wait for a change of this job."""
        self._update_record(self._record)

    async def wait_for_wakeup(self, timeout_s: float | None) -> None:
        await wait_for_event(self.wakeup, timeout_s)
        self.wakeup.clear()

    async def create_files(self, spec: JobSpec, env: dict[str, str], redactor: SecretRedactor) -> None:
        await self.files.create_directory(spec, env, redactor)
        self.event_log.add_event("state", "queued", state="queued")
        self._version += 1
        await self.save()

    async def save(self) -> None:
        async with self._save_lock:
            if self.is_saved:
                return
            version, record = self._version, self._record
            await self.event_log.write_pending(await self.files.get_partial_redactor())
            if version != self._saved_version:
                await self.files.write_record(record)
                self._saved_version = version

    async def try_save(self) -> None:
        """Log a failure instead of raising it. The daemon saves the job again periodically."""
        try:
            await self.save()
        except (*IO_ERRORS, FormatError) as error:
            log.warning("job_not_saved", job=self.id, error=str(error))

    def _enter_state(self, record: JobRecord, state: State, reason: str = "", *, at: float | None = None) -> None:
        if state not in STATE_TRANSITIONS[record.state]:
            raise AssertionError(f"job {self.id} cannot go from {record.state} to {state}")
        at = at or time.time()
        self.event_log.add_event("state", f"{state}: {reason}" if reason else state, state=state)
        log.info("job_moved", job=self.id, state=state, reason=reason)
        ended_at = at if state in FINAL_STATES else None
        self._commit_record(replace(accrue_wait_time(record, at), state=state, reason=reason, ended_at=ended_at))

    def _update_attempt(self, attempt: AttemptRecord) -> None:
        self._update_record(replace(self._record, attempts=(*self._record.attempts[:-1], attempt)))

    def _update_record(self, record: JobRecord) -> None:
        """Replace the record in memory. It reaches the index and the file with the next `_commit_record`."""
        self._record = replace(record, revision=self._tracker.advance_revision())

    def _commit_record(self, record: JobRecord) -> None:
        """Replace the record, index it, and mark it as unsaved."""
        self._update_record(record)
        self._version += 1
        if not self.is_evicted:
            self.store.try_update_index([self._record], is_active=True)
            self._tracker.publish_change(self, self._record)


async def save_jobs(jobs: Iterable[TrackedJob]) -> None:
    """Save in batches, since each job may have to read its spec."""
    for batch in batched(jobs, _MAX_CONCURRENT_SAVES, strict=False):
        await asyncio.gather(*(job.try_save() for job in batch))
