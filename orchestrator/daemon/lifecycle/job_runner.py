"""Runs one job after it has left the queue. Each step starts from the record alone, so any can be repeated."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import structlog

from orchestrator.daemon.lifecycle import attempt_launch
from orchestrator.daemon.lifecycle.attempt_monitor import AttemptMonitor
from orchestrator.daemon.lifecycle.input_tracking import verify_inputs, warn_of_mismatch
from orchestrator.daemon.lifecycle.job_coordinator import JobCoordinator
from orchestrator.daemon.lifecycle.postmortem import complete_cause
from orchestrator.daemon.lifecycle.preparation import CheckFailedError, PreparedJob, prepare_job
from orchestrator.daemon.lifecycle.scoring import find_attempt_to_score, prepare_scoring
from orchestrator.daemon.lifecycle.standby import publish_standby
from orchestrator.daemon.queries.estimates import estimate_run_time_s
from orchestrator.daemon.scheduling.node_exclusion import (
    TooFewNodesError,
    get_nodes_to_avoid,
    get_usable_nodes,
    select_excluded_nodes,
)
from orchestrator.daemon.scheduling.scheduler_control import SchedulerControl
from orchestrator.daemon.scheduling.slurm_poller import SlurmPoller
from orchestrator.daemon.scheduling.tracked_allocation import TrackedAllocation, get_queue_key
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import JobRecord
from orchestrator.daemon.storage.job_store import IO_ERRORS
from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.host.base import HostUnreachableError
from orchestrator.images.errors import ImageError
from orchestrator.model.attempt import AttemptOutcome
from orchestrator.model.backoff import Backoff
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode, get_cause_properties
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.job import INACTIVE_STATES
from orchestrator.model.records import replace
from orchestrator.model.secrets import SecretRedactor
from orchestrator.slurm.errors import SlurmUnavailableError, SubmitLimitError, SubmitRefusedError, SubmitUnknownError

log = structlog.get_logger()

_RETRY_DELAY_S = 5.0
_UNEXPECTED_ERROR_DELAY_S = 30.0


@dataclass(frozen=True, kw_only=True)
class RunnerContext:
    """What all runners of a daemon share."""

    registry: JobRegistry
    coordinator: JobCoordinator
    control: SchedulerControl
    timeouts: DaemonTimeouts


class JobRunner:
    def __init__(
        self, job: TrackedJob, target: TrackedAllocation | None, poller: SlurmPoller, context: RunnerContext
    ) -> None:
        """`target` is the allocation to attach to after preparation, or None to request a new one."""
        self.target = target
        self._job = job
        self._poller = poller
        self._context = context
        self._coordinator = context.coordinator
        self._monitor: AttemptMonitor | None = None
        self._unconfirmed_since = time.time()
        self._track_allocation()

    @property
    def is_starting(self) -> bool:
        """The job has left the queue, and is not yet a member of an allocation."""
        return self._monitor is None and self._job.record.state in ("preparing", "submitting")

    @property
    def _is_done(self) -> bool:
        return self._job.record.state == "queued" or self._job.record.state in INACTIVE_STATES

    async def run(self) -> None:
        """Return when the job has ended, is held, or is queued again."""
        try:
            while not self._is_done:
                try:
                    await self._run_step()
                except Exception as error:
                    await self._handle_error(error)
        finally:
            if self._monitor:
                self._poller.remove_member(self._job, self._monitor.allocation)

    async def _run_step(self) -> None:
        job = self._job
        if job.record.open_attempt is None:
            await self._launch_attempt()
        elif job.last_attempt.slurm_job_id is None:
            await self._reconcile_submission()
        else:
            if job.record.state == "submitting":
                if not job.record.is_managed:
                    await attempt_launch.link_srtctl_log(job)
                if job.last_attempt.owner_job is None:
                    await job.save()
                    await publish_standby(job)
                job.mark_pending()
            self._track_allocation()
            assert self._monitor is not None
            await self._monitor_attempt(self._monitor)

    async def _launch_attempt(self) -> None:
        job, target = self._job, self.target
        prepared = await self._prepare_unless_stopped()
        partitions = (
            await self._poller.slurm.list_partitions() if prepared and not target and get_nodes_to_avoid(job) else ()
        )
        if prepared is None or job.record.stop_request:
            self._coordinator.complete_stop_request(job)
            return
        if target and not (target.is_attachable and _can_run_in(target, job.record)):
            target.mismatched_job_ids.add(job.id)
            owner = self._context.registry.get_job(target.owner_job)
            if owner and job.record.fingerprint not in (None, target.fingerprint):
                await warn_of_mismatch(job, owner)
            self._coordinator.requeue_job(job)
            return
        expected_s = estimate_run_time_s(self._context.registry.index, job.record.digests)
        if job.record.scored_attempt:
            prepared, expected_s = await prepare_scoring(job, prepared), None
        try:
            if target:
                await attempt_launch.offer_attempt(job, prepared, target, expected_s)
            else:
                excluded_nodes = select_excluded_nodes(job, prepared.spec.plan, partitions) if partitions else ()
                job.record_slurm_job_id(await attempt_launch.submit_attempt(job, prepared, excluded_nodes, expected_s))
        except TooFewNodesError as error:
            self._handle_too_few_nodes(str(error))
        except SubmitUnknownError as error:
            self._unconfirmed_since = time.time()
            job.add_event("sbatch", f"{error.what}; looking for the job before submitting again")
        except (SubmitLimitError, SubmitRefusedError, OSError) as error:
            await attempt_launch.abandon_attempt(job)
            if isinstance(error, SubmitRefusedError):
                raise
            if isinstance(error, SubmitLimitError):
                pause_s = self._context.timeouts.submit_limit_pause_s
                self._context.control.pause_submissions(get_queue_key(job), pause_s, error.what)
            delay_s = _RETRY_DELAY_S if isinstance(error, OSError) else 0.0
            self._coordinator.requeue_job(job, _format_error(error), delay_s)
        self._track_allocation()

    async def _prepare_unless_stopped(self) -> PreparedJob | None:
        """Return None if a stop request arrives first."""
        job = self._job
        task = asyncio.create_task(prepare_job(job, self._poller.slurm, self._context.timeouts))
        task.add_done_callback(lambda _: job.wakeup.set())
        try:
            while not (task.done() or job.record.stop_request):
                await job.wait_for_wakeup(None)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        return None if job.record.stop_request else task.result()

    def _handle_too_few_nodes(self, problem: str) -> None:
        job, record = self._job, self._job.record
        advice = "`slurmserve nodes clear` lets jobs use those nodes again."
        if not record.is_managed:
            cause = Cause(code=CauseCode.QUARANTINE, cause=problem, advice=advice)
            self._coordinator.finish_job(job, "failed", cause=cause)
        elif record.cause:
            self._coordinator.finish_job(job, "failed", f"not retried: {problem}. {advice}", record.cause)
        else:
            self._coordinator.finish_job(job, "held", f"{problem}. {advice} `slurmserve retry` then releases it.")

    async def _reconcile_submission(self) -> None:
        """After a crash or an `sbatch` timeout, find the Slurm job by its tag, or establish that none exists."""
        job, started_at = self._job, time.time()
        if job.record.stop_request:
            with contextlib.suppress(FileNotFoundError):
                await job.host.write_file(job.last_attempt_directory.cancel_file, b"")
        slurm_jobs = await self._poller.wait_for_poll()
        has_answer = slurm_jobs is not None
        is_overdue = started_at > self._unconfirmed_since + self._context.timeouts.late_submission_s
        if slurm_job_id := await attempt_launch.find_slurm_job_id(job, slurm_jobs or {}):
            job.record_slurm_job_id(slurm_job_id)
            self._track_allocation()
        elif is_overdue and (has_answer or job.record.stop_request):
            await attempt_launch.abandon_attempt(job, may_exist=True)
            self._coordinator.requeue_job(job, "sbatch made no job, so it is submitted again")
        else:
            job.set_reason(
                "looking in Slurm for a job that sbatch may have made" if has_answer else "Slurm does not answer"
            )
            await asyncio.sleep(1.0)

    def _track_allocation(self) -> None:
        """Call it before the first `await` after the Slurm job id is known, or the scheduler misses the job."""
        attempt = self._job.record.open_attempt
        if self._monitor is None and attempt and attempt.slurm_job_id:
            self._monitor = AttemptMonitor(self._job, self._poller, self._context.registry, self._context.timeouts)

    async def _monitor_attempt(self, monitor: AttemptMonitor) -> None:
        outcome = await monitor.wait_for_outcome()
        job, allocation = self._job, monitor.allocation
        if outcome is None:
            if not (job.record.stop_request or job.is_offer_recalled):
                allocation.accepts_offers = False
            await attempt_launch.abandon_attempt(job)
            self._coordinator.requeue_job(job)
            return
        cause = outcome.cause
        if outcome.state == "declined" or (cause and (cause.retry == "other-nodes" or not job.last_attempt.was_ready)):
            allocation.accepts_offers = False
        if cause:
            # If the batch node is unreachable, Slurm would hold the healthy nodes for minutes.
            allocation.has_lost_node |= get_cause_properties(cause.code).is_node_loss
            outcome = replace(outcome, cause=await complete_cause(cause, job, self._poller.slurm))
        await self._complete_attempt(outcome)

    async def _complete_attempt(self, outcome: AttemptOutcome) -> None:
        job, has_succeeded = self._job, outcome.state == "succeeded"
        has_results = has_succeeded or any(point.attempt == job.last_attempt.number for point in job.record.points)
        if has_results and not job.record.scored_attempt and not await verify_inputs(job):
            # It is repeated only once, since a job that rewrites its own inputs would never end.
            if has_succeeded and all(attempt.outcome != "succeeded" for attempt in job.record.attempts):
                job.close_attempt(outcome)
                job.discard_points(job.record.points)
                self._coordinator.requeue_job(job, "its inputs changed between two points, so all are measured again")
                return
            job.discard_earlier_points()
        if has_succeeded and (attempt_number := await find_attempt_to_score(job)):
            job.close_attempt(outcome)
            job.begin_scoring(attempt_number)
            self._coordinator.requeue_job(job, "its GPUs are released, and score_command runs next")
            return
        partition_nodes: set[str] = set()
        if outcome.state == "failed" and outcome.cause and outcome.cause.suspect_nodes:
            with contextlib.suppress(OSError, SlurmserveError):
                partitions = await self._poller.slurm.list_partitions()
                partition_nodes = get_usable_nodes(partitions, (await job.files.read_spec()).plan)
        self._coordinator.complete_attempt(job, outcome, partition_nodes)

    async def _handle_error(self, error: Exception) -> None:
        job = self._job
        is_expected = isinstance(error, (*IO_ERRORS, SlurmserveError))
        if not is_expected:
            log.exception("job_step_crashed", job=job.id)
        redactor = SecretRedactor()
        with contextlib.suppress(*IO_ERRORS):
            redactor = await job.files.get_partial_redactor()
        message, record = redactor(_format_error(error)), job.record
        if self._is_done:
            return
        if record.open_attempt:
            # The attempt may hold nodes, so the step is repeated until it succeeds.
            job.set_reason(f"the daemon cannot monitor it at present: {message}")
            await job.wait_for_wakeup(_RETRY_DELAY_S if is_expected else _UNEXPECTED_ERROR_DELAY_S)
        elif isinstance(error, HostUnreachableError | SlurmUnavailableError):
            self._coordinator.requeue_job(job, message, _RETRY_DELAY_S)
        elif (
            isinstance(error, ImageError)
            and error.transient
            and job.preparation_failure_count + 1 < record.max_attempts
        ):
            delay_s = Backoff(record.retry_backoff_s, factor=2).get_delay_s(job.preparation_failure_count)
            job.preparation_failure_count += 1
            self._coordinator.requeue_job(job, message, delay_s)
        else:
            self._coordinator.finish_job(job, "failed", "no node was held", _create_cause(error, message, redactor))


def _can_run_in(allocation: TrackedAllocation, record: JobRecord) -> bool:
    """Whether the prepared job can share the deployment of `allocation` as intended, or else use just its nodes."""
    if allocation.has_deployment_of(record):
        return allocation.fingerprint == record.fingerprint
    return bool(allocation.digest) and allocation.digest == record.digests.allocation


def _format_error(error: Exception) -> str:
    if isinstance(error, SlurmserveError):
        return f"{error.where}: {error.what}" if error.where else error.what
    return str(error) if isinstance(error, OSError) else f"the daemon failed with {error!r}"


def _create_cause(error: Exception, message: str, redactor: SecretRedactor) -> Cause:
    """Return the cause for a job that failed with `error` before it had an allocation."""
    if not isinstance(error, SlurmserveError):
        code = CauseCode.STORAGE if isinstance(error, OSError) else CauseCode.INTERNAL
        return Cause(code=code, cause=message, advice="The daemon's log has the details.")
    cause = Cause(code=error.code, cause=message, advice=redactor(error.hint), family="configuration")
    if isinstance(error, CheckFailedError):
        finding = error.first_error
        return replace(cause, file=finding.recipe, line=finding.line, rule=finding.rule)
    if isinstance(error, ImageError) and error.transient:
        return replace(cause, family="transient", retry="same-nodes")
    return cause
