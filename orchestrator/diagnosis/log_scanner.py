"""Scans a growing log for the worker's startup phase and for fatal errors."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from orchestrator.diagnosis.keyword_matcher import KeywordMatcher
from orchestrator.diagnosis.markers import SETUP_FINISHED
from orchestrator.diagnosis.parsing.line_parser import MAX_LINE_LENGTH, LogLevel, parse_line, split_terminal_lines
from orchestrator.diagnosis.parsing.log_parser import LogParser
from orchestrator.diagnosis.parsing.log_summary import STARTUP_PHASES, advance_phase
from orchestrator.diagnosis.quoting import quote_log_line
from orchestrator.diagnosis.rules import LogRuleSet, load_rules
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode

_HEADER = b"Traceback (most recent call last)"
_CHAINED = b"above exception"
_MAX_CHAIN_GAP_BYTES = 400
"""The maximum distance between the sentence that chains two tracebacks and the second traceback."""
_CONTEXT_LINE_COUNT = 50
_HISTORY_BYTES = 32_000
"""Enough to include the start of a traceback."""


@cache
def _build_matcher(rules: LogRuleSet) -> KeywordMatcher:
    return KeywordMatcher(rules.get_keywords("fatal", "phase", "teardown"))


class LogScanner:
    """Scans one log. `extra_fatal` holds the recipe's regular expressions, which are matched against whole lines.

    No line is fatal until `setup_count` tasks have logged the end of their setup scripts.
    """

    def __init__(
        self,
        extra_fatal: Sequence[str] = (),
        rule_dirs: Sequence[str | Path] = (),
        fatal_markers: bool = True,
        *,
        setup_count: int = 0,
    ) -> None:
        self.phase = STARTUP_PHASES[0]
        self.compile_line_count = 0
        self._setup_count = setup_count
        self._rules = load_rules(rule_dirs)
        self._extra_patterns = [re.compile(pattern) for pattern in extra_fatal]
        self._uses_fatal_markers = fatal_markers
        self._history = b""
        self._partial_line = b""
        self._line_count = 0

    def scan_chunk(self, chunk: bytes) -> Cause | None:
        """Return the first fatal line that `chunk` completes. The caller adds the file, the step and the time."""
        data = self._partial_line + chunk
        # A progress bar ends its lines with a carriage return, and may write no newline for minutes.
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        data, self._partial_line = data[:end], data[end : end + MAX_LINE_LENGTH]
        while self._setup_count and data:
            skipped, marker, data = data.partition(SETUP_FINISHED.encode())
            self._line_count += skipped.count(b"\n")
            self._setup_count -= bool(marker)
        causes = [cause for cause in (self._match_catalogue(data), self._match_extra_patterns(data)) if cause]
        self._line_count += data.count(b"\n")
        self._history = (self._history + data[-_HISTORY_BYTES:])[-_HISTORY_BYTES:]
        return min(causes, key=lambda cause: cause.line or 0, default=None)

    def _match_catalogue(self, data: bytes) -> Cause | None:
        end = 0
        for _, position in _build_matcher(self._rules).find_keywords(data):
            if position <= end:
                continue
            start = max(data.rfind(b"\n", end, position), end - 1) + 1
            end = data.find(b"\n", position) + 1 or len(data)
            for text in split_terminal_lines(data[start:end].rstrip(b"\n")):
                line = parse_line(text)
                matches = self._rules.match_message(line.message, self.phase)
                if "phase" in matches:
                    self.phase = advance_phase(self.phase, matches["phase"].phase or "")
                    self.compile_line_count += matches["phase"].phase == "compiling"
                if "teardown" in matches and "harmless" not in matches:
                    # Engines report the exits that follow a requested stop as crashes.
                    self._uses_fatal_markers = False
                may_be_error = line.level not in (LogLevel.INFO, LogLevel.WARNING)
                is_fatal = (
                    self._uses_fatal_markers and may_be_error and "fatal" in matches and "harmless" not in matches
                )
                if is_fatal and not self._was_caught(
                    self._history + data[max(start - _HISTORY_BYTES, 0) : start], text
                ):
                    return self._build_cause(self._line_count + data.count(b"\n", 0, start) + 1, text)
        return None

    def _was_caught(self, before: bytes, text: str) -> bool:
        """Whether `text` is part of a traceback that was logged as a warning."""
        start = before.rfind(_HEADER)
        while start > 0 and _CHAINED in before[max(start - _MAX_CHAIN_GAP_BYTES, 0) : start]:
            start = before.rfind(_HEADER, 0, start)
        if start < 0:
            return False
        # The process's preceding line shows whether the traceback belongs to a warning. Other ranks may write between
        # the two.
        parser = LogParser(self._rules)
        for raw in before.split(b"\n")[max(before.count(b"\n", 0, start) - _CONTEXT_LINE_COUNT, 0) :]:
            parser.add_line(0, raw)
        return parser.is_in_handled_traceback(text)

    def _match_extra_patterns(self, data: bytes) -> Cause | None:
        if not self._extra_patterns:
            return None
        for line_number, raw in enumerate(data.split(b"\n"), self._line_count + 1):
            for text in split_terminal_lines(raw):
                if any(pattern.search(text) for pattern in self._extra_patterns):
                    return self._build_cause(line_number, text)
        return None

    def _build_cause(self, line_number: int, text: str) -> Cause:
        return Cause(
            code=CauseCode.FATAL_LOG, cause="A fatal line was logged.", line=line_number, text=quote_log_line(text)
        )
