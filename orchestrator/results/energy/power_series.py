"""One GPU's or CPU socket's power over time."""

from array import array
from bisect import bisect_left, bisect_right
from itertools import pairwise


class PowerSeries:
    def __init__(self) -> None:
        self.times = array("d")
        self.watts = array("d")
        self.uuids: dict[str, None] = {}

    def add_sample(self, timestamp: float, uuid: str, watts: float) -> bool:
        """Return False, and drop the sample, if the clock was set back since the previous one."""
        if self.times and timestamp <= self.times[-1]:
            return False
        self.times.append(timestamp)
        self.watts.append(watts)
        self.uuids[uuid] = None
        return True

    def find_max_gap_s(self, start: float, end: float) -> float | None:
        """Return the longest gap between samples, or None unless there is a sample on each side of the window."""
        first, last = self._find_enclosing_indices(start, end)
        if first < 0 or last == len(self.times):
            return None
        return max((later - earlier for earlier, later in pairwise(self.times[first : last + 1])), default=0.0)

    def integrate_joules(self, start: float, end: float) -> float:
        """Integrate power from `start` to `end` by linear interpolation. Samples must exist on both sides."""
        first, last = self._find_enclosing_indices(start, end)
        total = 0.0
        for index in range(first, last):
            left, right = self.times[index], self.times[index + 1]
            begin, stop = max(left, start), min(right, end)
            slope = (self.watts[index + 1] - self.watts[index]) / (right - left)
            total += (stop - begin) * (self.watts[index] + slope * ((begin + stop) / 2 - left))
        return total

    def _find_enclosing_indices(self, start: float, end: float) -> tuple[int, int]:
        return bisect_right(self.times, start) - 1, bisect_left(self.times, end)
