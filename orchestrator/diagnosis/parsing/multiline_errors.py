"""Parses multi-line error messages, whose first line is often only a heading above the actual error."""

import re
from dataclasses import dataclass
from typing import Literal

from orchestrator.diagnosis.parsing import error_patterns
from orchestrator.diagnosis.parsing.line_parser import LogLine
from orchestrator.diagnosis.parsing.log_summary import ErrorEvent
from orchestrator.diagnosis.rules import LogRuleSet, get_failure_rule

_EMPTY_HEADING = re.compile(
    r"^[\w.()]+:$|\bat \d+:\d+:$|validation errors? for \S+$|\bray::\S+\(\) \("
    r"|\b(?:the following (?:error|exception)|(?:error|exception) occurred)\b[^:]*:$|" + error_patterns.HEADING.pattern
)
"""Headings without information on the error: a bare name, a location in a kernel, a count, a Ray task."""
_NESTED_ERROR = re.compile(r"[\w.]+(?:Error|Exception)\(['\"]|.* \[type=\w+|  Value error, ")
"""Triton repeats an exception in Python's notation, and pydantic marks each finding with its type."""
_SUBPROCESS = re.compile(r"Traceback|  File|\S+:\d+: \w*Warning: ")
"""The start of the quoted output of a Python subprocess."""
_CONTEXT_LINE = re.compile(r"\s|def |@|\S+$|.*:$")
"""Frames, source code, the name of a field, or a further heading."""
_CARET = re.compile(r"\s*\^$")
_MAX_MESSAGE_LINES = 300
"""Triton quotes a kernel up to the faulty statement."""
_MAX_DETAIL_LENGTH = 300


def is_empty_heading(message: str) -> bool:
    return _EMPTY_HEADING.search(message) is not None


def is_heading(message: str) -> bool:
    return message.endswith(":") or is_empty_heading(message)


@dataclass(slots=True)
class _OpenMessage:
    event: ErrorEvent
    heading: LogLine
    expects_message: bool = True
    """The next line of text is the error message."""

    def classify_line(self, line_number: int, line: LogLine) -> Literal["error", "detail", "context"] | None:
        """Classify the next line of the same process. Return None if the message has ended."""
        message = line.message
        has_ended = message.startswith(error_patterns.CHAIN) or line_number - self.event.line > _MAX_MESSAGE_LINES
        if has_ended or not line.is_continuation_of(self.heading):
            return None
        if self.event.detail:
            # A list of reasons is indented.
            return "detail" if message[0].isspace() else None
        if (
            error_patterns.HEADING.search(self.heading.message)
            or error_patterns.EXCEPTION.match(message)
            or _NESTED_ERROR.match(message)
        ):
            return "error"
        if _SUBPROCESS.match(message):
            self.expects_message = False
        elif self.expects_message and not is_empty_heading(self.heading.message):
            return "context" if message.endswith(":") else "detail"
        elif _CONTEXT_LINE.match(message):
            self.expects_message = bool(_CARET.match(message))
        else:
            return "error" if self.expects_message else None
        return "context"


class MultilineErrorParser:
    """Tracks the open message of each process in one log, and updates its event as further lines arrive."""

    def __init__(self, rules: LogRuleSet) -> None:
        self._rules = rules
        self._open_messages: dict[str, _OpenMessage] = {}

    def open_message(self, event: ErrorEvent, line: LogLine) -> None:
        if is_heading(line.message):
            self._open_messages[line.process] = _OpenMessage(event, line)

    def consume_line(self, line_number: int, line: LogLine) -> bool:
        """Return whether `line` was consumed as part of an earlier error's message."""
        open_message = self._open_messages.pop(line.process, None)
        if open_message is None or (line_kind := open_message.classify_line(line_number, line)) is None:
            return False
        event, message = open_message.event, line.message.strip("│ \t")
        if line_kind == "context":
            self._open_messages[line.process] = open_message
            return True
        matches = self._rules.match_message(message, event.phase)
        event.family = matches.get("family") or event.family
        if line_kind == "detail":
            self._open_messages[line.process] = open_message
            event.detail = f"{event.detail} {message}".strip()[:_MAX_DETAIL_LENGTH]
            # A compiler's output contains separate errors, so the line is not consumed.
            return False
        if not error_patterns.EXCEPTION.match(message) and error_patterns.EXCEPTION.match(event.message):
            event.heading = event.message
        event.line, event.text, event.message = line_number, line.text, message
        event.form, event.rule, event.frame_count = "crash", get_failure_rule(matches), 0
        self.open_message(event, line)
        return True
