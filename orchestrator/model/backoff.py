"""Delays between retries or polls."""

import math
from collections.abc import Iterator
from itertools import count


class Backoff:
    """A stateless schedule of delays in seconds: first `delays_s`, then the last one times powers of `factor`.

    `Backoff(1, factor=2, max_s=30)` yields 1, 2, 4, 8, 16, 30, 30... without end.
    `Backoff(0, 1, 5)` has no `factor`, so it ends after three delays.
    """

    def __init__(self, *delays_s: float, factor: float | None = None, max_s: float = math.inf) -> None:
        self._delays_s = delays_s
        self._factor = factor
        self._max_s = max_s

    def get_delay_s(self, index: int) -> float:
        """Return the delay at `index`, counted from 0. Past the end of a finite schedule, return its last."""
        last_index = len(self._delays_s) - 1
        delay_s = float(self._delays_s[min(index, last_index)])
        if self._factor and delay_s and index > last_index:
            try:
                delay_s *= math.pow(self._factor, index - last_index)
            except OverflowError:
                return self._max_s
        return min(delay_s, self._max_s)

    def __iter__(self) -> Iterator[float]:
        return map(self.get_delay_s, count() if self._factor else range(len(self._delays_s)))
