"""Detects that Slurm has suspended and resumed the job."""

import asyncio
import signal

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.supervisor.common.clock import PausingEventLoop

SUSPENDED = Cause(code=CauseCode.SUSPENDED, cause="Slurm suspended the job.", retry="same-nodes", family="slurm")
# Leases in etcd and the engines' own timeouts expire in a suspension, and the steps fail soon after it.
_EFFECT_WINDOW_S = 60.0
_SIGNAL_LAG_S = 1.0


class SuspensionMonitor:
    """Slurm sends SIGTSTP, then stops the job's processes, and sends SIGCONT when it resumes them."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, PausingEventLoop)
        self.resumed = asyncio.Event()
        """Set on resumption, and cleared by the code that handles it."""
        self._loop = loop
        self._is_suspended = False
        self._signalled_at = float("-inf")
        loop.add_signal_handler(signal.SIGTSTP, self._handle_suspend)
        loop.add_signal_handler(signal.SIGCONT, self._handle_continue)

    def claim_failure(self, failed_at: float) -> bool:
        """Whether a suspension explains a failure at the loop time `failed_at`.

        Each suspension explains at most one.
        """
        is_explained = failed_at < self._signalled_at + _EFFECT_WINDOW_S
        self._signalled_at = float("-inf")
        return is_explained

    def _handle_suspend(self) -> None:
        self._is_suspended, self._signalled_at = True, self._loop.time()

    def _handle_continue(self) -> None:
        now = self._loop.time()
        # SIGCONT also precedes a cancel's SIGTERM, and it discards a SIGTSTP that is still pending.
        if self._is_suspended or now - self._loop.pause_ended_at < _SIGNAL_LAG_S:
            self._is_suspended, self._signalled_at = False, now
            self.resumed.set()
