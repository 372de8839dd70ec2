"""Waits for a deployment to become ready, and fails a bring-up that times out or makes no progress."""

import asyncio
from collections.abc import Awaitable, Callable

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.plan import WORKER_ROLES, Plan
from orchestrator.model.records import replace
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.common.waiting import poll_until
from orchestrator.supervisor.deployment.health_monitor import HealthMonitor
from orchestrator.supervisor.deployment.readiness_checker import ReadinessChecker, ReadinessError, describe_counts
from orchestrator.supervisor.deployment.registration_watcher import RegistrationWatcher, count_expected_instances
from orchestrator.supervisor.deployment.step_manager import StepManager
from orchestrator.supervisor.deployment.weight_prefetcher import WeightPrefetcher

_POLL_INTERVAL_S = 0.25


class BringUpMonitor:
    def __init__(
        self,
        plan: Plan,
        steps: StepManager,
        health: HealthMonitor,
        readiness: ReadinessChecker | None,
        registrations: RegistrationWatcher | None,
    ) -> None:
        self.prefetcher = WeightPrefetcher(plan, steps)
        self._plan = plan
        self._steps = steps
        self._health = health
        self._readiness = readiness
        self._registrations = registrations
        self._pending_condition = ""
        self._first_request_at: float | None = None

    async def wait_until_ready(self) -> None:
        """Wait for the steps' probes, the registrations, the frontends' worker lists and a first completion."""
        self._first_request_at = None
        await poll_until(self._are_restarts_launched)
        await self._steps.wait_until_all_ready()
        await self.wait_for_registrations()
        if not (readiness := self._readiness):
            return
        await poll_until(lambda: self._passes_check(readiness.check_workers))
        await self.prefetcher.stop()
        started_at = self._first_request_at = get_loop_time()
        self._pending_condition = "the first completion"
        stall_s = self._plan.policy.stall_s

        async def has_completed_request() -> bool:
            requested_at = get_loop_time()
            if await self._passes_check(readiness.check_completion):
                return True
            if requested_at - max(started_at, self._health.get_last_compile_time()) > stall_s:
                raise self._build_not_ready_error(f"for {stall_s:g} s after all workers were listed")
            return False

        await poll_until(has_completed_request)

    async def wait_for_registrations(self) -> None:
        """Wait until exactly the planned instances are in etcd. Raise AttemptError if there are too many."""
        expected = count_expected_instances(self._plan)
        while self._registrations and (counts := self._registrations.count_instances()) != expected:
            description = describe_counts(counts, expected)
            self._pending_condition = f"registrations ({description})"
            if counts - expected:
                raise AttemptError(
                    Cause(
                        code=CauseCode.NOT_READY,
                        cause=f"More workers have registered than the plan holds: {description}.",
                        advice="Check the data-parallel flags, and that no other job uses this etcd.",
                        family="configuration",
                    )
                )
            await self._registrations.wait_for_change()

    async def watch_progress(self) -> None:
        """Publish what the bring-up is waiting for, until cancelled. Raise AttemptError on a timeout."""
        policy, serving, started_at = self._plan.policy, self._plan.serving, get_loop_time()
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            starting_steps = self._list_starting_steps()
            waiting_for = tuple(starting_steps or filter(None, [self._pending_condition]))
            if waiting_for != self._steps.status_writer.status.waiting_for:
                self._steps.status_writer.update_status(waiting_for=waiting_for)
            now = get_loop_time()
            if any(self._steps.by_name[name].role == "host-setup" for name in starting_steps):
                # It has a timeout of its own, and may wait for an hour until a node's GPUs are free.
                started_at = now
            if serving and now - started_at > serving.deadline_s:
                raise self._build_not_ready_error(f"within the recipe's {serving.deadline_s:g} s")
            names = starting_steps or [step.name for step in self._plan.steps if step.role in WORKER_ROLES]
            # Idle engines busy-wait, so after the first request only logs and reads count as progress.
            progress_at = max(
                self._health.get_last_progress_time(names, include_cpu=not self._first_request_at),
                self._first_request_at or started_at,
            )
            timeout_s = policy.stall_s if self._first_request_at else policy.silence_s
            if now - progress_at > timeout_s:
                raise self._build_not_ready_error(f"and nothing has progressed for {timeout_s:g} s")

    async def _passes_check(self, check: Callable[[], Awaitable[None]]) -> bool:
        try:
            await check()
        except ReadinessError as error:
            self._pending_condition = str(error)
            return False
        self._pending_condition = ""
        return True

    async def _are_restarts_launched(self) -> bool:
        return not self._steps.down_workers & self._steps.restarting_workers

    def _list_starting_steps(self) -> list[str]:
        starting = [step for step in self._plan.steps if self._steps.get_status(step.name).state == "starting"]
        return [step.name for step in starting if step.role != "frontend" or step.ready]

    def _build_not_ready_error(self, detail: str) -> AttemptError:
        starting_steps = self._list_starting_steps()
        awaited = ", ".join(starting_steps) or self._pending_condition
        message = f"The deployment was not ready {detail}. It was waiting for {awaited}."
        if starting_steps:
            step_cause = self._steps.build_cause(starting_steps[0], CauseCode.NOT_READY, "")
            return AttemptError(replace(step_cause, cause=message))
        advice = "Read the frontend's and the workers' logs."
        return AttemptError(Cause(code=CauseCode.NOT_READY, cause=message, advice=advice))
