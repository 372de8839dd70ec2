"""Runs an allocation's owner job, then each job that the daemon offers to it or that waits for equal nodes."""

import asyncio
import contextlib
import os
import time

from orchestrator.host.local import LocalHost
from orchestrator.model.attempt import AttemptOutcome, AttemptSpec
from orchestrator.model.codec import FormatError, decode_json
from orchestrator.model.layout import AttemptDirectory
from orchestrator.slurm.allocation import SlurmAllocation
from orchestrator.supervisor.attempt.attempt_runner import AttemptRunner
from orchestrator.supervisor.attempt.offer_queue import OfferQueue
from orchestrator.supervisor.attempt.standby_queue import StandbyQueue
from orchestrator.supervisor.attempt.termination_watcher import TerminationWatcher
from orchestrator.supervisor.common.logger import get_logger
from orchestrator.supervisor.deployment.cache_reset import find_reset_obstacle
from orchestrator.supervisor.nodes.allocation_resources import AllocationResources

# A standby job loses its position in Slurm's queue, and its bring-up, if the time limit then cuts it short.
_STANDBY_TIME_FACTOR = 1.25
# Without any estimate, a standby job is taken only if it gets this share of the time limit that it asked for.
_MIN_TIME_LIMIT_SHARE = 0.9


def _read_spec(directory: AttemptDirectory) -> AttemptSpec:
    return decode_json(directory.spec_file.read_bytes(), AttemptSpec, where=str(directory.spec_file))


class AllocationRunner:
    def __init__(self, owner_directory: AttemptDirectory) -> None:
        allocation = SlurmAllocation(LocalHost(), os.environ)
        self._owner_directory = owner_directory
        self._owner_spec = _read_spec(owner_directory)
        self._resources = AllocationResources(allocation)
        self._termination = TerminationWatcher(allocation)
        self._offers = OfferQueue(owner_directory)
        self._standby = StandbyQueue(owner_directory, self._owner_spec, allocation.job_id)
        self._started_at = time.time()
        self._longest_run_s: float | None = None
        """Of the jobs that have succeeded here, the longest time outside bring-up."""

    async def run(self) -> bool:
        """Run jobs until none is waiting, and return False if the owner job ran and did not succeed."""
        if self._owner_spec.allocation_digest and not self._standby.try_claim(self._owner_directory):
            get_logger().info("the job runs in another allocation")
            return True
        attempt = self._create_attempt(self._owner_directory, self._owner_spec)
        margin_s = attempt.spec.plan.policy.time_limit_margin_s
        time_limit_task = asyncio.create_task(self._termination.watch_time_limit(margin_s))
        outcome = first_outcome = await attempt.run(None)
        try:
            while following := await self._take_next_job(attempt, outcome):
                attempt.status_writer.record_outcome(outcome)
                attempt, outcome = following, await following.run(attempt.deployments.deployment)
            time_limit_task.cancel()
            attempt.status_writer.begin_span("teardown", time.time())
            await self._resources.close()
        finally:
            attempt.status_writer.record_outcome(outcome)
        return first_outcome.state == "succeeded"

    async def _take_next_job(self, previous: AttemptRunner, outcome: AttemptOutcome) -> AttemptRunner | None:
        """Return the next job, or None at once if none is waiting: nodes never idle.

        The deployment of `previous` is stopped, unless the next job has an equal one.
        """
        if outcome.state == "succeeded":
            self._longest_run_s = max(self._longest_run_s or 0.0, _measure_run_s(previous))
        if offered := await self._take_offered_job(previous):
            return offered
        await previous.deployments.tear_down()
        return await self._take_offered_job(previous) or await self._take_standby_job(previous)

    async def _take_offered_job(self, previous: AttemptRunner) -> AttemptRunner | None:
        while self._can_continue(previous) and (directory := self._offers.take_next()):
            try:
                spec = _read_spec(directory)
                if spec.fingerprint is None or spec.fingerprint != previous.spec.fingerprint:
                    await previous.deployments.tear_down()
                attached = self._create_attempt(directory, spec)
            except (OSError, FormatError) as error:
                # The job has no status file, so it gets its own allocation once this one has ended.
                get_logger().error("cannot take an offered job", directory=str(directory.path), error=str(error))
                continue
            if attached.is_cancelled():
                attached.status_writer.record_outcome(AttemptOutcome(state="cancelled"))
                continue
            needs_bring_up = previous.deployments.deployment is None or find_reset_obstacle(spec.plan)
            run_s = spec.expected_s or self._longest_run_s or 0.0
            if run_s + (self._resources.bring_up_s if needs_bring_up else 0.0) > self._termination.get_remaining_s():
                reason = "Too little of this allocation's time is left for the job"
            elif not self._resources.has_port_for(spec):
                reason = "The job may assume port 8000, which this allocation lacks"
            else:
                return attached
            attached.status_writer.emit_event("declined", reason)
            attached.status_writer.record_outcome(AttemptOutcome(state="declined"))
        return None

    async def _take_standby_job(self, previous: AttemptRunner) -> AttemptRunner | None:
        """A job that does not fit is left alone, and keeps its position in Slurm's queue."""
        waiting = await self._standby.list_waiting() if self._can_continue(previous) else ()
        # A signal may have arrived during the query.
        for directory, spec in waiting if self._can_continue(previous) else ():
            if spec.site == self._owner_spec.site and self._has_time_for(spec) and self._resources.has_port_for(spec):
                with contextlib.suppress(OSError):
                    if self._standby.try_claim(directory):
                        return self._create_attempt(directory, spec)
        return None

    def _has_time_for(self, spec: AttemptSpec) -> bool:
        remaining_s = self._termination.get_remaining_s()
        if (run_s := spec.expected_s or self._longest_run_s) is None:
            return remaining_s >= _MIN_TIME_LIMIT_SHARE * (remaining_s + time.time() - self._started_at)
        return remaining_s >= _STANDBY_TIME_FACTOR * (run_s + self._resources.bring_up_s)

    def _can_continue(self, previous: AttemptRunner) -> bool:
        return not (previous.ends_allocation or self._termination.cause.done())

    def _create_attempt(self, directory: AttemptDirectory, spec: AttemptSpec) -> AttemptRunner:
        is_attached = directory != self._owner_directory
        return AttemptRunner(directory, spec, self._resources, self._termination, self._offers, is_attached=is_attached)


def _measure_run_s(attempt: AttemptRunner) -> float:
    """Return the time since the start of `attempt`, without its bring-ups."""
    status, now = attempt.status_writer.status, time.time()
    bring_up_s = sum((span.end or now) - span.start for span in status.spans if span.kind == "bring-up")
    return now - status.started_at - bring_up_s


async def supervise_allocation(owner_directory: AttemptDirectory) -> bool:
    """Run `AllocationRunner`, which can only be created inside the event loop."""
    return await AllocationRunner(owner_directory).run()
