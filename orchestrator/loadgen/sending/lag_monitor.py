"""Measures how late a sender's event loop runs, because data that it reads late may get a wrong arrival time."""

import asyncio
from array import array
from bisect import bisect
from time import monotonic

_SAMPLE_INTERVAL_S = 0.02


class LagMonitor:
    def __init__(self) -> None:
        self._due_times = array("d", [monotonic()])
        self._lags = array("d")
        """How late each wake-up of `_due_times` was. The last wake-up is pending, and has no entry."""

    async def sample_lags(self) -> None:
        """Run until cancelled."""
        while True:
            self._lags.append(self._get_lag(len(self._lags)))
            self._due_times.append(monotonic() + _SAMPLE_INTERVAL_S)
            await asyncio.sleep(_SAMPLE_INTERVAL_S)

    def list_lags(self) -> list[float]:
        return [*self._lags, self._get_lag(len(self._lags))]

    def estimate_delay(self, start: float, end: float) -> float:
        """Return how much of the interval from `start` to `end` may be due to a lag just before `end`."""
        index = max(0, bisect(self._due_times, end) - 1)
        return max(0.0, min(self._get_lag(index), end - self._due_times[index], end - start))

    def _get_lag(self, index: int) -> float:
        return self._lags[index] if index < len(self._lags) else max(0.0, monotonic() - self._due_times[index])
