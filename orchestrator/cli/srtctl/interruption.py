"""Cancels a launcher's jobs when the launcher stops the command, as a CI runner does with SIGINT or SIGTERM."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class DeferredSignal:
    """Records a signal instead of raising, so that no job is created without the command learning its id."""

    def __init__(self) -> None:
        self.signal_number: int | None = None

    def record_signal(self, signal_number: int, _frame: object) -> None:
        self.signal_number = signal_number
        # A second signal ends the command at once.
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def defer_signals() -> Iterator[DeferredSignal]:
    interruption = DeferredSignal()
    handlers = {number: signal.signal(number, interruption.record_signal) for number in _SIGNALS}
    try:
        yield interruption
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
