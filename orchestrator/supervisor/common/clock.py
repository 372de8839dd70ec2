"""An event loop whose clock excludes the time for which the supervisor was not running."""

import asyncio
import time

_TICK_S = 0.5
_MIN_PAUSE_S = 2.0


class PausingEventLoop(asyncio.SelectorEventLoop):
    """No timeout expires because Slurm suspended the job or a filesystem call blocked the supervisor.

    A timer reads the clock every `_TICK_S`, so a longer gap between two readings is a pause.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._paused_s = 0.0
        self.pause_ended_at = float("-inf")
        super().__init__()
        self._schedule_tick()

    def time(self) -> float:
        now = time.monotonic()
        gap_s, self._read_at = now - self._read_at, now
        if gap_s >= _MIN_PAUSE_S:
            self._paused_s += gap_s - _TICK_S
            self.pause_ended_at = now - self._paused_s
        return now - self._paused_s

    def _schedule_tick(self) -> None:
        self.call_later(_TICK_S, self._schedule_tick)


def get_loop_time() -> float:
    """Return the time of the monotonic clock that all of the supervisor's timeouts use."""
    return asyncio.get_running_loop().time()
