"""Detects a stuck process, which repeats one error message, at any log level, until it is stopped."""

from orchestrator.diagnosis.parsing.log_summary import ErrorEvent, LogSummary

_MIN_REPEAT_COUNT = 3
_MAX_TRACKED_ERRORS = 50
_MAX_TRAILING_ACTIVITY = 12
"""In activity lines. An error that is followed by more of them is no longer repeating."""


class RepeatedErrorDetector:
    """Counts the repeats of each error message since the log's last sign of progress."""

    def __init__(self, summary: LogSummary) -> None:
        self._summary = summary
        self._repeats: dict[str, tuple[ErrorEvent, set[int]]] = {}
        """The first occurrence of each message, and the activity counts at which it occurred."""

    def add_event(self, event: ErrorEvent) -> None:
        if event.signature not in self._repeats or self._repeats[event.signature][0].line < self._summary.progress_line:
            self._repeats[event.signature] = event, set()
        # Simultaneous messages from several ranks count once.
        self._repeats[event.signature][1].add(event.activity_before)
        if len(self._repeats) > _MAX_TRACKED_ERRORS:
            del self._repeats[next(iter(self._repeats))]

    def find_persistent_error(self) -> ErrorEvent | None:
        """Return the first occurrence of an error that repeats until the end of the log."""
        first_events = (
            first
            for first, activity_counts in self._repeats.values()
            if len(activity_counts) >= _MIN_REPEAT_COUNT
            and first.line > self._summary.progress_line
            and self._summary.activity_count - max(activity_counts) <= _MAX_TRAILING_ACTIVITY
        )
        return min(first_events, key=lambda first: first.line, default=None)
