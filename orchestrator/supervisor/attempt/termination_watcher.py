"""Watches for the external events that end an allocation: termination signals and the time limit."""

import asyncio
import math
import signal
import time

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.slurm.allocation import SlurmAllocation
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.common.suspension_monitor import SuspensionMonitor

_RETRY_INTERVAL_S = 10.0
# Slurm signals the steps and the batch script together, so a step's exit may be seen first.
_SIGNAL_LAG_S = 2.0


class TerminationWatcher:
    def __init__(self, allocation: SlurmAllocation) -> None:
        loop = asyncio.get_running_loop()
        self.cause: asyncio.Future[Cause] = loop.create_future()
        self.ends_at: float | None = None
        self.suspension = SuspensionMonitor()
        self._allocation = allocation
        self._triggered_at = math.inf
        self._stop_at = math.inf
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            message = f"The job was terminated by {signal_number.name}."
            loop.add_signal_handler(
                signal_number,
                self._trigger_termination,
                Cause(code=CauseCode.TERMINATED, cause=message, family="slurm"),
            )

    def get_remaining_s(self) -> float:
        return self._stop_at - time.time()

    def find_cause_of_failure(self, failed_at: float) -> Cause | None:
        """Return the termination's cause, if it came early enough to explain a failure at the loop time `failed_at`."""
        return self.cause.result() if self._triggered_at < failed_at + _SIGNAL_LAG_S else None

    async def watch_time_limit(self, margin_s: float) -> None:
        """Terminate `margin_s` before Slurm's time limit, after querying the limit again in case it was extended."""
        started_at = time.time()
        while not self.cause.done():
            ends_at = await self._allocation.get_end_time() or self.ends_at
            if ends_at == math.inf:
                self.ends_at, self._stop_at = None, math.inf
                return
            if ends_at is None:
                await asyncio.sleep(_RETRY_INTERVAL_S)
                continue
            self.ends_at = ends_at
            self._stop_at = ends_at - min(margin_s, (ends_at - started_at) / 10)
            if self.get_remaining_s() <= 1:
                message = "The job reached its time limit. Its finished points are kept."
                advice = "Raise slurm.time_limit, or `slurmserve retry` the job to run the rest."
                self._trigger_termination(
                    Cause(code=CauseCode.TIME_LIMIT, cause=message, advice=advice, family="slurm")
                )
            # Slurm's limit is in wall-clock time, which advances while the loop's clock is paused.
            while self.get_remaining_s() > 0:
                await asyncio.sleep(min(self.get_remaining_s(), 1.0))

    def _trigger_termination(self, cause: Cause) -> None:
        if not self.cause.done():
            self._triggered_at = get_loop_time()
            self.cause.set_result(cause)
