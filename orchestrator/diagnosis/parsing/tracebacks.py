"""Classifies a Python traceback by its context, and finds the root of an exception chain."""

import re
from dataclasses import dataclass

from orchestrator.diagnosis.parsing import error_patterns
from orchestrator.diagnosis.parsing.line_parser import LogLevel, LogLine
from orchestrator.diagnosis.parsing.log_summary import ErrorEvent
from orchestrator.diagnosis.parsing.multiline_errors import is_empty_heading
from orchestrator.diagnosis.rules import RuleMatches

HEADER = re.compile(r"Traceback \(most recent call last\)(?::| ─+╮)?$")
_IGNORED_HEADERS = ("Exception ignored", "--- Logging error", "Error in atexit")
_BACKGROUND_HEADERS = ("Exception in thread", "Exception in ASGI", "Task exception was never", "Exception in callback")
"""These exceptions end a thread or a task, and the process continues."""
FRAME = re.compile(r'\s+File ".+", line \d+, in ')
_ENTRY_POINT = re.compile(r"^(?!.*-packages/).* in (?:<module>|_run_module_as_main|_bootstrap)$")
"""An exception that has propagated to this frame was not caught, whatever line precedes it."""
_MAX_LOOKUP_FRAMES = 3


@dataclass(slots=True)
class ParsedTraceback:
    line: int
    timestamp: str | None
    is_ignored: bool
    may_be_warning: bool
    is_fatal: bool
    is_caught: bool
    chained_to: ErrorEvent | None = None
    frame_count: int = 0
    statement: str = ""
    """The source line of its last frame."""

    def add_line(self, message: str) -> None:
        """Process one indented line of the traceback."""
        if FRAME.match(message):
            if not self.frame_count and _ENTRY_POINT.search(message):
                self.may_be_warning = False
            self.frame_count, self.statement = self.frame_count + 1, ""
        else:
            self.statement = self.statement or message.strip()


def start_traceback(
    line_number: int, line: LogLine, matches: RuleMatches, previous_line: LogLine, previous_matches: RuleMatches
) -> ParsedTraceback:
    """Create a traceback from its header `line` and the process's `previous_line`."""
    is_bare = line.message.startswith("Traceback")
    context, context_matches = (previous_line.message, previous_matches) if is_bare else (line.message, matches)
    follows_warning = (
        is_bare and not line.level and (previous_line.level is LogLevel.WARNING or "harmless" in context_matches)
    )
    may_be_warning = bool(
        (follows_warning or error_patterns.TOLERATED.search(context)) and error_patterns.FAILURE.search(context)
    )
    follows_error = is_bare and (previous_line.level >= LogLevel.ERROR or error_patterns.FAILURE.search(context))
    is_logged = line.timestamp or line.level or (follows_error and (previous_line.timestamp or previous_line.level))
    traceback = ParsedTraceback(
        line_number,
        line.timestamp,
        is_ignored="harmless" in matches or context.startswith(_IGNORED_HEADERS) or line.level is LogLevel.WARNING,
        may_be_warning=may_be_warning or line.level is LogLevel.INFO,
        is_fatal="fatal" in context_matches,
        # Handlers that report a fatal error match a `fatal` or `symptom` rule.
        is_caught=context.startswith(_BACKGROUND_HEADERS)
        or (bool(is_logged) and not context_matches.keys() & {"fatal", "symptom"}),
    )
    if follows_error and not line.timestamp:
        traceback.timestamp = previous_line.timestamp
    return traceback


def is_duplicate_of(earlier: ErrorEvent, traceback: ParsedTraceback, exception: ErrorEvent) -> bool:
    """Whether `earlier` is a handler's line just before `traceback`, with the exception's message or only its
    location."""
    exception_text = exception.message.partition(": ")[2][:80]
    is_adjacent = earlier.line < traceback.line and earlier.activity_before == exception.activity_before
    repeats = bool(exception_text) and exception_text in earlier.message
    is_handler_line = earlier.form == "error" and not earlier.effective_rule and traceback.is_caught
    introduces = earlier.line == traceback.line - 1 and (
        earlier.is_symptom if exception.is_symptom else is_handler_line
    )
    return is_adjacent and (repeats or introduces) and not error_patterns.EXCEPTION.match(earlier.message)


def order_root_first(earlier: ErrorEvent, later: ErrorEvent) -> tuple[ErrorEvent, ErrorEvent]:
    """Return two chained exceptions, the more specific first. In a tie, `earlier` is the root."""
    exception_text = earlier.message.partition(": ")[2]
    is_restated = _is_lookup(earlier) and bool(exception_text) and exception_text.strip("'\"") in later.message
    if is_restated and not _is_lookup(later) and later.message.endswith(f": {exception_text}"):
        # `later` only adds a prefix to the message.
        return earlier, later

    def get_specificity(event: ErrorEvent) -> tuple[bool, ...]:
        return (
            not event.is_symptom,
            not is_empty_heading(event.message),
            not _is_lookup(event) or (is_restated and event is later),
            not error_patterns.BARE_TIMEOUT.match(event.message),
            event.may_be_cause,
        )

    return (later, earlier) if get_specificity(later) > get_specificity(earlier) else (earlier, later)


def _is_lookup(event: ErrorEvent) -> bool:
    """A routine lookup miss is caught within a few frames. One that propagated further is a failure."""
    return bool(error_patterns.CONTROL_FLOW.match(event.message)) and 0 < event.frame_count <= _MAX_LOOKUP_FRAMES
