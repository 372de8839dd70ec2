"""The inputs of the scheduling loop that are not part of any job's record."""

import asyncio
import time
from typing import NamedTuple

from orchestrator.daemon.scheduling.tracked_allocation import QueueKey


class SubmitPause(NamedTuple):
    until: float
    reason: str


class SchedulerControl:
    """Runners and pollers write it, and the dispatcher reads it."""

    def __init__(self) -> None:
        self.wakeup = asyncio.Event()
        """Set to request a scheduling pass."""
        self.pauses: dict[QueueKey, SubmitPause] = {}

    def pause_submissions(self, queue: QueueKey, duration_s: float, reason: str) -> None:
        self.pauses[queue] = SubmitPause(time.time() + duration_s, reason)

    def resume_submissions(self, queue: QueueKey) -> None:
        self.pauses.pop(queue, None)
        self.wakeup.set()
