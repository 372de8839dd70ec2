"""For an error that only reports that an operation failed, finds the nearby line that gives the reason."""

import re
from collections import deque
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from orchestrator.diagnosis.parsing import error_patterns, tracebacks
from orchestrator.diagnosis.parsing.error_patterns import COMPILER_ERROR, RESPONSE_BODY
from orchestrator.diagnosis.parsing.line_parser import LogLevel, LogLine
from orchestrator.diagnosis.parsing.log_summary import ErrorEvent, ErrorReason, LogSummary
from orchestrator.diagnosis.parsing.multiline_errors import is_heading
from orchestrator.diagnosis.parsing.timestamps import get_elapsed_s
from orchestrator.diagnosis.rules import LogRuleSet, RuleMatches, get_failure_rule

_BUILD_FAILED_RULE = "build-failed"
_QUOTED_ERROR = re.compile(
    r"\s*(?:[-*]|\d+[.)]|[\w ]{1,40}:) +[\w.]+(?:Error|Exception): \S|\s+(?:error|ERROR|fatal): "
)
"""An error that a longer message lists or quotes."""
_HTTP_CLIENT_ERROR = re.compile(
    r"(?:Error: |Error code: |HTTP Error |status(?: code)?[ :=]+)4(?:00|04|05|13|15|22)\b[^{]*$"
)
"""An HTTP client error that is reported without the response body."""
_KERNEL_FAULT = re.compile(
    r"launch failure|illegal (?:instruction|memory access)|device-side assert|CUDA_ERROR_LAUNCH_FAILED", re.IGNORECASE
)
_BUILTIN_EXCEPTION = re.compile(r"(?!Runtime|Assertion|OS)[A-Z][A-Za-z]+Error: ")
"""A built-in exception, whose message describes the fault even if it is short."""
_NATIVE_LOGGER = re.compile(r"\.(?:c|cc|cpp|cu|h|rs|go):\d|\w::\w|\[TRT\]|\[TensorRT-LLM\]")
"""Matches the prefix of a native library's line. Such a library logs the reason, and returns only a status."""
_FAILURE_WORD = re.compile(r"error|exception|fail|fatal|crash", re.IGNORECASE)
_LEVEL = re.compile(r"\b(?:WARN(?:ING)?|ERROR)\b *")
_CAUSE_TREE_ITEM = re.compile(r"\s*[├╰]─▶ ")
"""uv prints its chain of causes as a tree."""
_MAX_CANDIDATES = 60
_MAX_DISTANCE_LINES = 400
"""A compiler's output, or the tracebacks of eight ranks, can separate an error from its reason."""
_MAX_DELAY_S = 5.0
_PREFIX_LENGTH = 12
"""The number of prefix characters that identify a logger."""


class _MissingDetail(Enum):
    """The information that an error message lacks."""

    SUBPROCESS_ERROR = auto()
    """The error of a subprocess."""
    RESPONSE_BODY = auto()
    """The server's response."""
    REASON = auto()
    """The reason why the named operation failed."""
    LIBRARY_ERROR = auto()
    """The error behind a library's status code."""
    KERNEL_OUTPUT = auto()
    """The output of a GPU kernel before it aborted."""
    MESSAGE_BODY = auto()
    """The remaining lines of the message."""


class _ReasonQuality(IntEnum):
    NONE = 0
    UNSPECIFIC = 1
    """An error message that gives no reason either."""
    SPECIFIC = 2
    DIAGNOSTIC = 3
    """The line has the format of a compiler diagnostic or a system error."""


@dataclass(slots=True)
class _ReasonCandidate:
    line_number: int
    line: LogLine
    matches: RuleMatches
    quality: _ReasonQuality
    activity_count: int
    timestamp: str | None

    @property
    def rank(self) -> tuple[bool, _ReasonQuality, bool]:
        return (bool(COMPILER_ERROR.search(self.line.message)), self.quality, self.line.level >= LogLevel.ERROR)

    @property
    def reason(self) -> ErrorReason:
        family = self.matches.get("family")
        # Identifiers in a compiler's message can match a family rule by accident.
        is_misleading = family and not family.local and COMPILER_ERROR.search(self.line.message)
        rule = get_failure_rule(self.matches)
        return ErrorReason(
            self.line_number, self.line.text, self.line.message.strip(), rule, None if is_misleading else family
        )


@dataclass(slots=True)
class _MessageBody:
    """The continuation lines of an error message."""

    event: ErrorEvent
    missing: _MissingDetail
    first_line: LogLine
    is_in_cause_list: bool = False
    """The message has reached a list of causes, of which the last is the root."""
    is_complete: bool = False


def _get_missing_detail(event: ErrorEvent) -> _MissingDetail | None:
    message = event.message
    if event.rule:
        return (
            _MissingDetail.SUBPROCESS_ERROR if event.rule.id == _BUILD_FAILED_RULE and event.form != "warning" else None
        )
    if not event.is_error or event.is_copy:
        return None
    if _HTTP_CLIENT_ERROR.search(message):
        return _MissingDetail.RESPONSE_BODY
    if is_heading(message):
        return _MissingDetail.MESSAGE_BODY
    is_bare = event.form == "crash" and " " not in message
    if is_bare or error_patterns.lacks_reason(message):
        return _MissingDetail.REASON
    if _KERNEL_FAULT.search(message):
        return _MissingDetail.KERNEL_OUTPUT
    is_terse = event.form == "crash" and not (
        error_patterns.states_reason(message) or _BUILTIN_EXCEPTION.match(message)
    )
    return _MissingDetail.LIBRARY_ERROR if is_terse else None


def _get_reason_quality(line: LogLine) -> _ReasonQuality:
    if line.is_routine:
        return _ReasonQuality.NONE
    message = line.message[:1000]
    is_warning = line.level is LogLevel.WARNING or ": warning" in message
    is_diagnostic = (
        COMPILER_ERROR.search(message) or _QUOTED_ERROR.match(message) or error_patterns.SYSTEM_ERROR.search(message)
    )
    if (
        is_diagnostic
        and not is_warning
        and line.level is not LogLevel.INFO
        and not error_patterns.EXCEPTION.match(message)
    ):
        return _ReasonQuality.DIAGNOSTIC
    if message[0].isspace() or error_patterns.ADVICE.match(message) or tracebacks.HEADER.search(message):
        return _ReasonQuality.NONE
    if (
        line.level >= LogLevel.ERROR
        or line.is_nccl_error
        or RESPONSE_BODY.search(message)
        or error_patterns.FAILURE.search(message)
    ):
        return (
            _ReasonQuality.UNSPECIFIC
            if message.endswith(":") or error_patterns.lacks_reason(message)
            else _ReasonQuality.SPECIFIC
        )
    return _ReasonQuality.NONE


class ReasonFinder:
    """Reads the lines of one log, and sets `reason` on the error events that lack one."""

    def __init__(self, rules: LogRuleSet, summary: LogSummary) -> None:
        self._summary = summary
        self._rules = rules
        self._candidates: deque[_ReasonCandidate] = deque(maxlen=_MAX_CANDIDATES)
        self._bodies: dict[str, _MessageBody] = {}

    def add_line(self, line_number: int, line: LogLine) -> None:
        """Process a line that is not part of a traceback."""
        if line.is_routine and not self._bodies:
            return
        quality = _get_reason_quality(line)
        body = self._get_open_body(line_number, line)
        if not quality and not body:
            return
        matches = self._rules.match_message(line.message)
        rule = get_failure_rule(matches)
        is_summary = rule and (rule.kind not in ("cause", "vague") or rule.id == _BUILD_FAILED_RULE)
        if is_summary or "harmless" in matches:
            return
        candidate = _ReasonCandidate(
            line_number, line, matches, quality, self._summary.activity_count, self._summary.last_timestamp
        )
        if body:
            _extend_body(body, candidate)
        # A logger repeats its level on every line of a message.
        is_candidate = quality is _ReasonQuality.DIAGNOSTIC if body else quality
        if is_candidate and not error_patterns.EXCEPTION.match(line.message.removeprefix("Error")):
            self._candidates.append(candidate)

    def find_reason(self, event: ErrorEvent, line: LogLine, first_line_number: int) -> None:
        """Search for the reason of `event`, which spans from `first_line_number` to `line`."""
        if (missing := _get_missing_detail(event)) is None:
            return
        if event.reason is None and (candidate := self._find_preceding_reason(missing, event, first_line_number)):
            event.reason = candidate.reason
        # A compiler's summary lines are part of the message that quotes them.
        is_inside_body = line.process in self._bodies and first_line_number == event.line
        if (" " in event.message or missing is _MissingDetail.MESSAGE_BODY) and not is_inside_body:
            self._bodies[line.process] = _MessageBody(event, missing, line)

    def clear_candidates(self) -> None:
        """Discard the lines seen so far, because the program has recovered."""
        self._candidates.clear()

    def _get_open_body(self, line_number: int, line: LogLine) -> _MessageBody | None:
        # Some loggers put their prefix on a message's first line only.
        process = line.process if line.prefix else next(reversed(self._bodies), "")
        body = self._bodies.get(process)
        if body is None:
            return None
        has_ended = line.message.startswith(error_patterns.CHAIN) or tracebacks.HEADER.search(line.message)
        if (
            has_ended
            or line_number - body.event.line > _MAX_DISTANCE_LINES
            or not line.is_continuation_of(body.first_line)
        ):
            del self._bodies[process]
            return None
        return body

    def _find_preceding_reason(
        self, missing: _MissingDetail, error: ErrorEvent, first_line_number: int
    ) -> _ReasonCandidate | None:
        nearby = [
            candidate
            for candidate in self._candidates
            if 0 < first_line_number - candidate.line_number <= _MAX_DISTANCE_LINES
            and _may_explain(candidate, missing, error, first_line_number, self._summary)
        ]
        return max(nearby, key=lambda candidate: candidate.rank, default=None)


def _extend_body(body: _MessageBody, candidate: _ReasonCandidate) -> None:
    event, message = body.event, candidate.line.message
    if message.startswith("Caused by"):
        body.is_in_cause_list = True
    elif body.is_in_cause_list and not message[0].isspace():
        body.is_in_cause_list, body.is_complete = False, True
    if body.is_in_cause_list or _CAUSE_TREE_ITEM.match(message):
        if not message.endswith(":") and not message.lstrip().startswith(("at ", "... ")):
            event.reason = candidate.reason
    elif not body.is_complete and event.form == "crash":
        follows_heading = event.reason is not None and event.reason.message.endswith(":")
        is_response = body.missing is _MissingDetail.RESPONSE_BODY and RESPONSE_BODY.search(message)
        if candidate.quality is _ReasonQuality.DIAGNOSTIC or follows_heading or is_response:
            event.reason, body.is_complete = candidate.reason, not message.endswith(":")


def _get_logger_prefix(text: str, message: str) -> str:
    return _LEVEL.sub("", text.removesuffix(message))[:_PREFIX_LENGTH]


def _may_explain(
    candidate: _ReasonCandidate, missing: _MissingDetail, error: ErrorEvent, first_line_number: int, summary: LogSummary
) -> bool:
    line, distance = candidate.line, first_line_number - candidate.line_number
    activity_between = error.activity_before - candidate.activity_count
    if missing is _MissingDetail.RESPONSE_BODY:
        return activity_between <= 2 and distance <= 20 and RESPONSE_BODY.search(line.message) is not None
    if missing is _MissingDetail.SUBPROCESS_ERROR and candidate.quality is _ReasonQuality.DIAGNOSTIC:
        # The other ranks keep logging while one compiles.
        return activity_between <= (16 if COMPILER_ERROR.search(line.message) else 2)
    if (
        error_patterns.TOLERATED.search(line.message)
        or line.level is LogLevel.INFO
        or missing is _MissingDetail.MESSAGE_BODY
    ):
        return False
    if missing is _MissingDetail.SUBPROCESS_ERROR:
        return (
            not activity_between
            and distance <= 20
            and line.level is not LogLevel.WARNING
            and candidate.quality > _ReasonQuality.UNSPECIFIC
        )
    if missing is _MissingDetail.KERNEL_OUTPUT:
        # A kernel's output has no prefix, and the host may detect the fault minutes later.
        return (
            not (line.prefix or line.level or activity_between)
            and distance <= 20
            and candidate.quality > _ReasonQuality.UNSPECIFIC
        )
    has_continued = summary.activity_lines.get(line.process, 0) > candidate.line_number
    if has_continued or distance > 20 or get_elapsed_s(candidate.timestamp, error.timestamp) > _MAX_DELAY_S:
        return False
    is_native = line.is_nccl_error or (line.level >= LogLevel.ERROR and _NATIVE_LOGGER.search(line.prefix) is not None)
    if missing is _MissingDetail.LIBRARY_ERROR:
        return is_native and candidate.quality > _ReasonQuality.UNSPECIFIC
    if candidate.quality is _ReasonQuality.DIAGNOSTIC:
        return True
    if is_native or (line.level >= LogLevel.ERROR and not _FAILURE_WORD.search(line.message)):
        return candidate.quality > _ReasonQuality.UNSPECIFIC or " " not in error.message
    # A warning or a handler's message is usually unrelated, unless it has the same subject as the error.
    shared_topics = error_patterns.extract_topics(line.message) & error_patterns.extract_topics(error.message)
    is_adjacent = error.form == "error" and distance == 1 and candidate.timestamp == error.timestamp
    is_same_logger = (
        is_adjacent
        and line.level is LogLevel.WARNING
        and _get_logger_prefix(error.text, error.message) == _get_logger_prefix(line.text, line.message)
    )
    return (
        candidate.quality > _ReasonQuality.UNSPECIFIC
        and not activity_between
        and distance <= 3
        and bool(shared_topics or is_same_logger)
    )
