"""Monitors a job's open attempt, through its report and through Slurm, until its outcome is known."""

import contextlib
import time

import msgspec

from orchestrator.daemon.lifecycle.attempt_launch import is_offer_published, withdraw_offer
from orchestrator.daemon.lifecycle.outcome_resolution import AttemptEvidence, resolve_outcome
from orchestrator.daemon.lifecycle.standby import read_claim, withdraw_standby
from orchestrator.daemon.scheduling.slurm_poller import SlurmPoller
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.record_file import migrate_points
from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.model.attempt import AttemptOutcome, AttemptStatus
from orchestrator.model.codec import FormatError
from orchestrator.model.job import JobPoint
from orchestrator.model.masking import mask_to_builtins
from orchestrator.model.stored_paths import decode_attempt_status
from orchestrator.slurm.records import SlurmJob

# The interval between reads of a report, as (minimum, increment per polling job). The increment bounds the total rate.
_WATCHED_INTERVAL_S = (0.05, 0.002)
_UNWATCHED_INTERVAL_S = (1.0, 0.05)
_MIN_REMOTE_INTERVAL_S = 0.5
_MAX_INTERVAL_S = 20.0
_PENDING_INTERVAL_S = 120.0
_ACCOUNTING_INTERVAL_S = 20.0
# On an idle cluster, a job starts this soon after its submission.
_IMMEDIATE_START_WINDOW_S = 3.0
_READ_STALL_THRESHOLD_S = 30.0


class AttemptMonitor:
    def __init__(self, job: TrackedJob, poller: SlurmPoller, registry: JobRegistry, timeouts: DaemonTimeouts) -> None:
        self.allocation = poller.add_member(job)
        self._job = job
        self._poller = poller
        self._registry = registry
        self._timeouts = timeouts
        self._attempt_number = job.last_attempt.number
        self._has_offer = job.last_attempt.offer is not None
        self._is_standby = bool(job.record.digests.allocation) and job.last_attempt.owner_job is None
        """Another allocation may still claim the attempt."""
        self._directory = job.last_attempt_directory
        self._report_bytes: bytes | None = None
        self._report_error: FormatError | None = None
        self._changed_at = self._report_changed_at = self._read_at = time.time()
        self._marker_written_at: float | None = None
        self._accounting_entry: SlurmJob | None = None
        self._accounting_due_at = 0.0
        self._slurm_reason = ""

    async def wait_for_outcome(self) -> AttemptOutcome | None:
        """Return None for an attached attempt that never ran and whose offer has been withdrawn."""
        job = self._job
        if self._has_offer and not await is_offer_published(job):
            return None
        while True:
            # Slurm comes first: if it reports that the job has ended, the report that is read next is final.
            slurm_job, polled_at = await self._refresh_slurm_state(), self.allocation.polled_at
            if await self._follow_claim():
                continue
            await self._read_report()
            if job.report and job.report.slurm_job_id != self.allocation.slurm_job_id and await self._follow_claim():
                continue
            self._discount_read_stall()
            if (
                job.record.stop_request == "hold"
                and job.report
                and not (job.record.canary and job.record.canary.verdict == "failed")
                and not await job.host.stat_path(self._directory.cancel_file)
            ):
                # The job already has its nodes, so holding it would not save an allocation.
                job.clear_stop_request()
            if job.is_offer_recalled and self._has_offer and not job.report and await withdraw_offer(job):
                return None
            if job.record.stop_request and self._marker_written_at is None:
                if self._has_offer and not job.report and await withdraw_offer(job):
                    return None
                await self._write_cancel_marker()
            evidence = self._collect_evidence(slurm_job, polled_at)
            outcome = resolve_outcome(evidence, self._timeouts) or self._resolve_unconfirmed_cancel()
            if self._has_offer and not job.report and (outcome or self.allocation.has_ended):
                if not job.record.stop_request and any(member.report for member in self.allocation.members):
                    # The running member's failure may quarantine a node or hold this job, so it is handled first.
                    outcome = None
                elif await withdraw_offer(job):
                    return None
                elif outcome and not job.record.stop_request:
                    outcome = AttemptOutcome(state="declined")
            elif outcome and job.last_attempt.owner_job and not (job.report or job.record.stop_request):
                outcome = AttemptOutcome(state="declined")
            update_wait_reason(job, slurm_job, is_slurm_unreachable=self._poller.is_unreachable)
            if outcome:
                await withdraw_standby(job)
                job.record_attempt_end(slurm_job, is_allocation_needed=self.allocation.is_needed)
                return outcome
            await job.try_save()
            await self._wait_for_next_read(slurm_job)

    async def _follow_claim(self) -> bool:
        """Return True if another allocation has claimed the attempt, which is then monitored there."""
        job = self._job
        if not (self._is_standby and (claim := await read_claim(job))):
            return False
        self._is_standby = False
        await withdraw_standby(job)
        if claim.slurm_job_id == self.allocation.slurm_job_id:
            return False
        job.move_attempt(claim)
        superseded, self.allocation = self.allocation, self._poller.add_member(job)
        superseded.is_superseded = True
        self._poller.remove_member(job, superseded)
        self._poller.record_job_start(job, self.allocation)
        self._accounting_entry = None
        return True

    async def _refresh_slurm_state(self) -> SlurmJob | None:
        """Return the latest polled state, or the accounting entry of a job that `squeue` no longer lists."""
        allocation = self.allocation
        slurm_job = allocation.slurm_job or self._accounting_entry
        if slurm_job is None and allocation.missing_since and time.time() > self._accounting_due_at:
            self._accounting_due_at = time.time() + _ACCOUNTING_INTERVAL_S
            entry = await self._poller.slurm.get_final_state(allocation.slurm_job_id)
            if entry and entry.has_ended and allocation.matches_tag(entry):
                slurm_job = self._accounting_entry = entry
        if slurm_job is None:
            return None
        if slurm_job.state != self._job.last_attempt.slurm_state:
            self._job.record_slurm_state(slurm_job.state)
            self._changed_at = time.time()
        if slurm_job.reason != self._slurm_reason:
            self._slurm_reason, self._changed_at = slurm_job.reason, time.time()
        if slurm_job.has_ended:
            # NFS caches a file's absence until its directory is listed.
            with contextlib.suppress(FileNotFoundError):
                await self._job.host.list_dir(self._directory.path)
        return slurm_job

    async def _read_report(self) -> None:
        job, path = self._job, self._directory.status_file
        try:
            data = await job.host.read_file(path)
            report = None if data == self._report_bytes else decode_attempt_status(data, self._directory)
        except FileNotFoundError:
            return
        except FormatError as error:
            job.store.damage.add_file(path, error, job.id)
            self._report_error = error
            return
        job.store.damage.discard_file(path)
        self._report_error = None
        if await job.event_log.copy_attempt_events(self._attempt_number):
            job.advance_revision()
        if report:
            previous = job.report
            has_new_points = report.points != (previous.points if previous else ())
            job.apply_report(report, await self._convert_points(report) if has_new_points else None)
            self._report_bytes = data
            self._changed_at = self._report_changed_at = time.time()
            if previous is None and not report.outcome:
                self._poller.record_job_start(job, self.allocation)
            if report.outcome or previous is None:
                self._poller.request_poll(0.0 if report.outcome else 1.0)

    async def _convert_points(self, report: AttemptStatus) -> tuple[JobPoint, ...]:
        """Return the report's points with their secrets masked, and with the paths of their result files."""
        job, points = self._job, []
        redactor = await job.files.get_partial_redactor()
        for result in report.points:
            path = str(self._directory.logs_directory / result.file) if result.file else None
            location = {"attempt": self._attempt_number, "file": result.file, "path": path}
            points.append(msgspec.convert(mask_to_builtins(result, redactor) | location, JobPoint))
        return await migrate_points(points, report.format, job.host, job.directory.path)

    def _discount_read_stall(self) -> None:
        """Restart the silence timer after a stalled read, since the filesystem has blocked the supervisor too."""
        now = time.time()
        if now - self._read_at > _READ_STALL_THRESHOLD_S:
            self._changed_at = now
        self._read_at = now

    async def _write_cancel_marker(self) -> None:
        # If the write fails, as on a full disk, the poller still cancels the allocation once no job needs it.
        with contextlib.suppress(OSError):
            await self._job.host.write_file(self._directory.cancel_file, b"")
            self._marker_written_at = time.time()
        self._poller.request_poll()

    def _collect_evidence(self, slurm_job: SlurmJob | None, polled_at: float) -> AttemptEvidence:
        report, allocation = self._job.report, self.allocation
        missing_since = None if slurm_job else allocation.missing_since
        return AttemptEvidence(
            outcome=report.outcome if report else None,
            reported_at=report.updated_at if report else None,
            unchanged_s=time.time() - self._changed_at,
            slurm_job=slurm_job,
            is_slurm_newer=polled_at > self._report_changed_at,
            missing_s=max(allocation.polled_at - missing_since, 1e-3) if missing_since else 0.0,
            is_stop_requested=self._job.record.stop_request is not None,
            is_attached=self._job.last_attempt.owner_job is not None,
            report_error=self._report_error,
        )

    def _resolve_unconfirmed_cancel(self) -> AttemptOutcome | None:
        """Return `cancelled` when Slurm will not confirm it. The cancel marker alone stops the attempt."""
        if self._marker_written_at is None:
            return None
        is_kept_for_others = self._job.report is None and self.allocation.is_needed and not self._has_offer
        idle_s = time.time() - max(self._marker_written_at, self._changed_at)
        has_timed_out = self._poller.is_unreachable and idle_s > self._timeouts.cancel_without_slurm_s
        return AttemptOutcome(state="cancelled") if is_kept_for_others or has_timed_out else None

    async def _wait_for_next_read(self, slurm_job: SlurmJob | None) -> None:
        job, poller, now = self._job, self._poller, time.monotonic()
        is_urgent = job.watched_until > now or job.record.stop_request or (job.report and job.report.outcome)
        has_nodes = job.report is not None or (slurm_job is not None and slurm_job.phase != "pending")
        is_new = time.time() - job.last_attempt.submitted_at < _IMMEDIATE_START_WINDOW_S
        if not (is_urgent or has_nodes or is_new or self.allocation.has_ended):
            await job.wait_for_wakeup(_PENDING_INTERVAL_S)
            return
        is_watched = is_urgent or self._registry.watched_until > now
        min_s, increment_s = _WATCHED_INTERVAL_S if is_watched else _UNWATCHED_INTERVAL_S
        poller.report_reader_count += 1
        try:
            interval_s = min(increment_s * poller.report_reader_count, _MAX_INTERVAL_S)
            await job.wait_for_wakeup(max(interval_s, min_s if job.host.is_local else _MIN_REMOTE_INTERVAL_S))
        finally:
            poller.report_reader_count -= 1


def update_wait_reason(job: TrackedJob, slurm_job: SlurmJob | None, *, is_slurm_unreachable: bool) -> None:
    """Set the reason and the expected start time that `status` shows for the open attempt."""
    expected_start_at = None
    if job.record.stop_request:
        if job.record.stop_request == "cancel":
            job.set_reason("cancelling")
    elif is_slurm_unreachable and not job.report:
        job.set_reason("Slurm does not answer")
    elif job.report or slurm_job is None:
        job.set_reason("")
    elif slurm_job.phase == "pending":
        expected_start_at = slurm_job.start_estimate
        job.set_reason(f"Slurm: {slurm_job.reason}" if slurm_job.reason else "")
    elif owner_job := job.last_attempt.owner_job:
        job.set_reason(f"waits for its turn in the allocation of job {owner_job}")
    else:
        job.set_reason("the batch script is starting")
    job.set_expected_start(expected_start_at)
