"""Runs one attempt of a job: handles interruptions, decides on restarts and determines the outcome."""

import asyncio
import contextlib
import json
import os
import time

from orchestrator.model.attempt import AttemptOutcome, AttemptSpec, AttemptStatus, PointProgress
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode, get_cause_properties
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.model.secrets import SecretRedactor
from orchestrator.slurm.environment import filter_job_environment
from orchestrator.supervisor.attempt.deployment_manager import DeploymentManager
from orchestrator.supervisor.attempt.log_directory import create_log_directory
from orchestrator.supervisor.attempt.offer_queue import OfferQueue
from orchestrator.supervisor.attempt.restart_budget import RestartBudget
from orchestrator.supervisor.attempt.root_cause import diagnose_failure, find_allocation_cause
from orchestrator.supervisor.attempt.termination_watcher import TerminationWatcher
from orchestrator.supervisor.benchmark.point_outcomes import (
    build_interrupted_result,
    find_invalid_point_cause,
    has_only_optional_points_pending,
)
from orchestrator.supervisor.common.attempt_error import AttemptError, convert_to_cause
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.common.status_writer import StatusWriter
from orchestrator.supervisor.common.suspension_monitor import SUSPENDED
from orchestrator.supervisor.common.waiting import wait_for_first
from orchestrator.supervisor.deployment.cache_reset import find_reset_obstacle
from orchestrator.supervisor.deployment.cold_retry import list_suspect_caches
from orchestrator.supervisor.deployment.deployment import RunningDeployment
from orchestrator.supervisor.deployment.step_environment import get_allocation_variables
from orchestrator.supervisor.nodes.allocation_resources import AllocationResources

_CANCEL_POLL_INTERVAL_S = 0.2
# Longer than the time that a point's result gets to be saved, plus the time to stop its steps.
_CLEANUP_TIMEOUT_S = 300.0
_CANCELLED = Cause(code=CauseCode.CANCELLED, cause="The job was cancelled.")


def _ends_allocation(cause: Cause, *, was_ready: bool) -> bool:
    """Whether `cause` would also keep the next attached job from running."""
    return cause.code != CauseCode.CANCELLED and (
        (not was_ready and cause.role != "client")
        or cause.retry == "other-nodes"
        or cause.shared in ("image", "model")
        or cause.code == CauseCode.DISK_FULL
        or get_cause_properties(cause.code).is_external
    )


class AttemptRunner:
    def __init__(
        self,
        directory: AttemptDirectory,
        spec: AttemptSpec,
        resources: AllocationResources,
        termination: TerminationWatcher,
        offers: OfferQueue,
        *,
        is_attached: bool,
    ) -> None:
        self.directory = directory
        self.spec = spec
        self.ends_allocation = False
        """Whether the attempt's failure means that no further job may run in this allocation."""
        self._resources = resources
        self._termination = termination
        self._offers = offers
        self._is_attached = is_attached
        self._results_to_repeat: list[PointResult] = []
        """The results of points that were interrupted by an unrelated deployment failure, and will run again."""
        self._restart_budget = RestartBudget(self.spec.plan.policy)
        submitter_env: dict[str, str] = json.loads(directory.job_directory.environment_file.read_bytes())["variables"]
        if not is_attached:
            resources.variables = get_allocation_variables(submitter_env | self.spec.site.env)
        env = filter_job_environment(submitter_env) | resources.variables | self.spec.site.env
        log_directory, echo_path = create_log_directory(directory, self.spec, resources.allocation.job_id)
        now = time.time()
        allocation = resources.allocation
        status = AttemptStatus(
            slurm_job_id=allocation.job_id, nodes=allocation.nodes, phase="starting", started_at=now, updated_at=now
        )
        redactor = SecretRedactor(submitter_env, *((step.all_env, step.argv) for step in self.spec.plan.all_steps))
        self.status_writer = StatusWriter(directory, status, redactor, echo_path)
        self.deployments = DeploymentManager(
            directory,
            self.spec,
            resources,
            self.status_writer,
            offers,
            env=env,
            log_directory=log_directory,
            get_final_results=self.get_final_results,
        )

    def get_final_results(self) -> tuple[PointResult, ...]:
        """Return the results of the points that will not run again: all, even invalid ones, but those to repeat."""
        return (
            *self.spec.finished_points,
            *(p for p in self.status_writer.status.points if p not in self._results_to_repeat),
        )

    def is_cancelled(self) -> bool:
        # NFS caches a negative lookup until the directory is listed.
        with contextlib.suppress(OSError):
            return self.directory.cancel_file.name in os.listdir(self.directory.path)
        return False

    async def run(self, inherited: RunningDeployment | None) -> AttemptOutcome:
        """Return the outcome, and never raise. The caller passes on or tears down `deployments.deployment`."""
        if inherited:
            self.deployments.inherit_deployment(inherited)
        try:
            return await self._run_with_restarts()
        except Exception as error:
            self.ends_allocation = True
            return AttemptOutcome(state="failed", cause=convert_to_cause(error))

    async def _run_with_restarts(self) -> AttemptOutcome:
        self.status_writer.begin_span("bring-up", self.status_writer.status.started_at)
        self.status_writer.emit_event(
            "allocated",
            f"Running in Slurm job {self._resources.allocation.job_id}",
            nodes=self._resources.allocation.nodes,
        )
        first_hang: Cause | None = None
        while cause := await self._run_until_interrupted():
            current = self.status_writer.status.current
            interrupted = self._invalidate_current_point(cause)
            was_ready = bool(self.deployments.deployment and self.deployments.deployment.steps.is_serving)
            if await self._try_keep_deployment(cause, current):
                return self._build_outcome(cause)
            if await self._try_resume_in_place(cause):
                self._results_to_repeat += filter(None, [interrupted])
                continue
            cause = await self._tear_down_and_diagnose(cause)
            if get_cause_properties(cause.code).is_point_hung:
                first_hang = first_hang or (cause if not interrupted or interrupted.required else None)
            elif interrupted:
                self._results_to_repeat.append(interrupted)
            if not self._try_grant_restart(cause):
                self.ends_allocation = _ends_allocation(cause, was_ready=was_ready)
                if self._try_abandon_evaluation(cause, interrupted):
                    break
                return self._build_outcome(cause)
            message = f"{cause.cause} Restarting the deployment in this allocation."
            self.deployments.begin_restart(message, str(self._restart_budget.restart_count), cause=cause)
        return await self._build_outcome_from_points(first_hang)

    def _try_abandon_evaluation(self, cause: Cause, interrupted: PointResult | None) -> bool:
        """Turn the failure into a warning and return True, if only optional evaluation points are pending."""
        plan = self.spec.plan
        is_fatal = get_cause_properties(cause.code).is_external or cause.code == CauseCode.WRONG_OUTPUT
        if is_fatal or not has_only_optional_points_pending(plan, self.get_final_results()):
            return False
        self.status_writer.emit_warning(f"The evaluation was abandoned. {cause.cause}")
        for name in () if interrupted else self.deployments.get_pending_point_names(plan):
            self.status_writer.record_results(build_interrupted_result(plan, name, cause))
        return True

    async def _run_until_interrupted(self) -> Cause | None:
        """Run the stages, and return the cause that interrupted them, or None if they finished.

        Cancelled tasks clean up concurrently with the deployment's teardown.
        """
        if self.is_cancelled():
            return _CANCELLED
        coroutines = self.deployments.run_stages(), self._watch_external_events()
        tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        self.deployments.cleanup_tasks |= pending
        return next((convert_to_cause(error) for task in done if (error := task.exception())), None)

    async def _watch_external_events(self) -> None:
        """Raise AttemptError on a cancel, a signal, the time limit, a write error, or a suspension in a point."""
        resumed = self._termination.suspension.resumed
        while not self.is_cancelled():
            if self.status_writer.write_error:
                raise self.status_writer.write_error
            if (ends_at := self._termination.ends_at) != self.status_writer.status.time_limit_at:
                self.status_writer.update_status(time_limit_at=ends_at)
            if self._termination.cause.done():
                raise AttemptError(self._termination.cause.result())
            if resumed.is_set():
                resumed.clear()
                self.status_writer.emit_event("resumed", "Slurm suspended the job, and has resumed it")
                if self.status_writer.status.phase == "running" and self.spec.plan.benchmark.points:
                    raise AttemptError(SUSPENDED)
            resume_task = asyncio.create_task(resumed.wait())
            try:
                await wait_for_first(self._termination.cause, resume_task, timeout_s=_CANCEL_POLL_INTERVAL_S)
            finally:
                resume_task.cancel()
        raise AttemptError(_CANCELLED)

    async def _try_resume_in_place(self, cause: Cause) -> bool:
        """After a suspension, keep the deployment if it can be drained and flushed to repeat the point."""
        if cause.code != CauseCode.SUSPENDED or find_reset_obstacle(self.spec.plan):
            return False
        return await self.deployments.try_keep_deployment(has_requests_in_flight=True)

    async def _try_keep_deployment(self, cause: Cause, current: PointProgress | None) -> bool:
        """After a cancel or a failure to generate prompts, keep the deployment running for the offered jobs."""
        if not get_cause_properties(cause.code).keeps_deployment_usable or not self._offers.list_pending():
            return False
        # A load generator that rejects a load has already reported its traffic. A cancelled one may not have.
        has_requests_in_flight = cause.code == CauseCode.CANCELLED or bool(current and current.stage != "preparing")
        return await self.deployments.try_keep_deployment(has_requests_in_flight=has_requests_in_flight)

    def _invalidate_current_point(self, cause: Cause) -> PointResult | None:
        if not (current := self.status_writer.status.current):
            return None
        self.status_writer.record_results(build_interrupted_result(self.spec.plan, current.point, cause))
        return self.status_writer.status.points[-1]

    async def _tear_down_and_diagnose(self, cause: Cause) -> Cause:
        """Stop all steps first, then return the root cause of `cause`."""
        failed_at = get_loop_time()
        if get_cause_properties(cause.code).is_external or cause.code == CauseCode.SUSPENDED:
            await self.deployments.tear_down(cause)
        else:
            if self.deployments.deployment:
                cause = await self.deployments.deployment.health.find_frozen_infrastructure(cause)
            cause, _ = await asyncio.gather(
                find_allocation_cause(cause, self._resources), self.deployments.tear_down(cause)
            )
        cleanup = asyncio.gather(*self.deployments.cleanup_tasks, return_exceptions=True)
        await asyncio.wait([cleanup], timeout=_CLEANUP_TIMEOUT_S)
        if self.is_cancelled():
            return _CANCELLED
        if cause.code != CauseCode.PREEMPTED:
            cause = self._termination.find_cause_of_failure(failed_at) or cause
        properties = get_cause_properties(cause.code)
        if properties.is_external:
            return cause
        is_suspension_effect = (
            self._termination.suspension.claim_failure(failed_at) and properties.may_follow_suspension
        )
        if is_suspension_effect or cause.code == CauseCode.SUSPENDED:
            return replace(SUSPENDED, time=cause.time)
        return await diagnose_failure(cause, self.deployments.log_directory, self.status_writer, self.spec)

    def _try_grant_restart(self, cause: Cause) -> bool:
        if any(node.is_lost or node.has_exited for node in self._resources.nodes):
            return False
        valid_count = sum(point.verdict != "invalid" for point in self.status_writer.status.points)
        pending_count = len(self.deployments.get_pending_point_names(self.spec.plan))
        suspects = list_suspect_caches(cause, self.status_writer.status.compile_caches)
        has_work_left = pending_count or not self.spec.plan.benchmark.points
        if suspects and has_work_left and self._restart_budget.try_grant_cold_retry():
            self.deployments.suspect_caches = suspects
            self.status_writer.emit_warning("The deployment failed with a warm compile cache. It is retried cold.")
            return True
        return self._restart_budget.try_grant(cause, valid_count=valid_count, pending_count=pending_count)

    def _build_outcome(self, cause: Cause) -> AttemptOutcome:
        if cause.code == CauseCode.CANCELLED:
            return AttemptOutcome(state="cancelled")
        if cause.code == CauseCode.TIME_LIMIT and self._is_attached:
            return AttemptOutcome(state="declined")
        has_served = any(span.kind == "serving" for span in self.status_writer.status.spans)
        has_terminal_steps = any(step.lifetime == "terminal" for step in self.spec.plan.steps)
        if cause.code == CauseCode.TIME_LIMIT and has_served and not has_terminal_steps:
            return AttemptOutcome(state="succeeded")
        return AttemptOutcome(state="failed", cause=cause)

    async def _build_outcome_from_points(self, first_hang: Cause | None) -> AttemptOutcome:
        if not (cause := find_invalid_point_cause(self.status_writer)):
            return AttemptOutcome(state="succeeded")
        cause = first_hang or await diagnose_failure(
            cause, self.deployments.log_directory, self.status_writer, self.spec
        )
        return AttemptOutcome(state="failed", cause=cause)
