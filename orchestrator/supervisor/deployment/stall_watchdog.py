"""Detects a benchmark point whose requests make no progress, as when a rank spins in a collective."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.model.attempt import PointProgress
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.plan import WORKER_ROLES, Plan
from orchestrator.model.records import replace
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.deployment.deployment import RunningDeployment
from orchestrator.supervisor.deployment.worker_stall_detector import CHUNK_METRICS, PAUSE_FACTOR, WorkerStallDetector

_POLL_INTERVAL_S = 5.0
_MIN_TIMEOUT_S = 40.0
"""With two polls to notice that progress has ended, a stall is reported within a minute."""
_MIN_TIMEOUT_SHARE = 2 / 15
"""Of `policy.stall_s`, so that raising it also raises the short timeout."""
_MIN_RANGE_RATIO = 0.5
_UNCHUNKED_PREFILL = re.compile(r"chunked.prefill.size[ =]-1|no.enable.chunked.prefill")
_ADVICE = "Read the workers' logs and their stacks in stacks/. policy.stall_s sets the limit."


@dataclass(kw_only=True)
class PointPace:
    """The pace of the deployment during one point."""

    point: str
    progress_at: float
    longest_pause_s: float = 0.0
    """The longest interval without progress that progress then ended."""
    has_progressed: bool = False
    has_generated: bool = False
    """The client has received tokens, so a whole prefill has completed."""
    paused_since: float | None = None
    """The start of the current pause, not counting a compile, which says nothing about the pace."""

    def record_progress(self, now: float) -> None:
        if self.paused_since is not None:
            self.longest_pause_s = max(self.longest_pause_s, now - self.paused_since)
        self.progress_at, self.has_progressed, self.paused_since = now, True, None

    def get_short_timeout_s(self, stall_s: float) -> float:
        return max(_MIN_TIMEOUT_S, _MIN_TIMEOUT_SHARE * stall_s, PAUSE_FACTOR * self.longest_pause_s)


class StallWatchdog:
    """`get_traffic` returns the running point, and the load generator's counts of requests in flight and received."""

    def __init__(
        self,
        plan: Plan,
        deployment: RunningDeployment,
        get_traffic: Callable[[], tuple[PointProgress | None, int, int]],
    ) -> None:
        self._plan = plan
        self._deployment = deployment
        self._get_traffic = get_traffic

    async def watch_points(self) -> None:
        """Run until cancelled. Raise AttemptError if requests in flight make no progress.

        The timeout is `policy.stall_s`, or a shorter one where the point's pace rules out a long prefill.
        """
        stall_s, metrics = self._plan.policy.stall_s, self._deployment.metrics
        pace = PointPace(point="", progress_at=0.0)
        workers = WorkerStallDetector(self._plan, self._deployment)
        previous_received, previous_counters = 0, None
        while True:
            await asyncio.sleep(min(_POLL_INTERVAL_S, stall_s / 5))
            current, sent_count, received = self._get_traffic()
            point = current.point if current and not self._deployment.steps.restarting_workers else ""
            if current is None or not point or point != pace.point:
                pace = PointPace(point=point, progress_at=get_loop_time())
                workers = WorkerStallDetector(self._plan, self._deployment)
                previous_received, previous_counters = received, None
                continue
            # The headers of each response count as received too.
            pace.has_generated |= sent_count > 0 and received > current.done + sent_count
            if received != previous_received:
                previous_received = received
                pace.record_progress(get_loop_time())
                await self._check_workers(workers, pace)
                continue
            # Scraping only while the client receives nothing keeps a healthy point unperturbed.
            (in_flight, tokens), work = await asyncio.gather(
                metrics.read_frontend_activity(), metrics.read_work_total()
            )
            in_flight = sent_count or in_flight
            if previous_counters is not None and (tokens, work) != previous_counters:
                pace.record_progress(get_loop_time())
                await self._check_workers(workers, pace)
            elif not in_flight:
                pace.progress_at, pace.paused_since = get_loop_time(), None
            elif timeout_s := await self._find_expired_timeout(pace, is_counted_by_client=sent_count > 0):
                message = f"Point {point} stalled: {in_flight:.0f} requests made no progress for {timeout_s:g} s."
                raise AttemptError(self._build_stall_cause(message, await metrics.list_busy_steps()))
            previous_counters = tokens, work

    async def _check_workers(self, workers: WorkerStallDetector, pace: PointPace) -> None:
        """Raise AttemptError if one worker has stalled while the deployment still makes progress."""
        stalled = await workers.find_stalled_worker(pace.get_short_timeout_s(self._plan.policy.stall_s))
        if stalled and await self._is_pace_predictive(pace):
            step_name, pause_s = stalled
            message = f"Point {pace.point} stalled: one worker's requests made no progress for {pause_s:.0f} s."
            raise AttemptError(self._build_stall_cause(message, [step_name]))

    async def _find_expired_timeout(self, pace: PointPace, *, is_counted_by_client: bool) -> float | None:
        stall_s, health, metrics = self._plan.policy.stall_s, self._deployment.health, self._deployment.metrics
        pace.progress_at = max(pace.progress_at, health.get_last_compile_time())
        pace.paused_since = max(pace.progress_at, health.get_last_memory_activity_time())
        if get_loop_time() - pace.progress_at >= stall_s:
            return stall_s
        timeout_s = pace.get_short_timeout_s(stall_s)
        if get_loop_time() - pace.paused_since < timeout_s:
            return None
        # A frontend's gauge can keep counting a request that its client has abandoned.
        is_confirmed = is_counted_by_client or bool(await metrics.list_busy_steps())
        return round(timeout_s) if is_confirmed and await self._is_pace_predictive(pace) else None

    async def _is_pace_predictive(self, pace: PointPace) -> bool:
        """Whether no legitimate step of an engine can take much longer than those which the point has shown."""
        benchmark = self._plan.benchmark
        load = next((point.load for point in benchmark.points if point.name == pace.point), None)
        if benchmark.instruments.profiling or (load and load.slow_down):
            return False
        if load and load.workload == "random" and load.range_ratio >= _MIN_RANGE_RATIO:
            return pace.has_generated
        commands = (" ".join(step.argv) for step in self._plan.steps if step.role in WORKER_ROLES)
        is_chunked = not any(map(_UNCHUNKED_PREFILL.search, commands))
        return pace.has_progressed and is_chunked and await self._deployment.metrics.has_worker_series(CHUNK_METRICS)

    def _build_stall_cause(self, message: str, busy_steps: list[str]) -> Cause:
        message += f" They are in {', '.join(busy_steps)}." if busy_steps else ""
        if len(busy_steps) == 1:
            return replace(
                self._deployment.steps.build_cause(busy_steps[0], CauseCode.STALLED, "", _ADVICE), cause=message
            )
        return Cause(code=CauseCode.STALLED, cause=message, advice=_ADVICE)
