"""Parses one log line by line into a LogSummary of its errors and its progress."""

import re

from orchestrator.diagnosis.markers import SETUP_FINISHED
from orchestrator.diagnosis.parsing import error_patterns, tracebacks
from orchestrator.diagnosis.parsing.line_parser import (
    LogLevel,
    LogLine,
    parse_line,
    split_embedded_lines,
    split_terminal_lines,
)
from orchestrator.diagnosis.parsing.log_summary import (
    MAX_EVENTS,
    SERVING_PHASE,
    ErrorEvent,
    ErrorForm,
    LogSummary,
    advance_phase,
    sample_events,
)
from orchestrator.diagnosis.parsing.multiline_errors import MultilineErrorParser, is_heading
from orchestrator.diagnosis.parsing.reason_finder import ReasonFinder
from orchestrator.diagnosis.parsing.repeated_errors import RepeatedErrorDetector
from orchestrator.diagnosis.parsing.timestamps import TIMESTAMP_PATTERN
from orchestrator.diagnosis.rules import LogRuleSet, RuleMatches, get_failure_rule
from orchestrator.model.records import replace

_SLURM_TIMESTAMP = re.compile(rf"CANCELLED AT ({TIMESTAMP_PATTERN})")
_TASK_EXIT = re.compile(r"srun: error: \S+ tasks? [\d,-]+: ")
_TASK_EXIT_CODE = re.compile(rf"{_TASK_EXIT.pattern}Exited with exit code")
_BUILD_OUTPUT = " " * 6 + "Traceback (most"
"""pip and uv indent the output of a build."""
_POLLING_RULE = "polling"
"""Harmless unless logged as an error, as in "a worker died, shutting down"."""
_SHELL_TRACE = re.compile(r"\++ ")
_RECOVERED = re.compile(r"falling back|fall ?back to|continuing|ignoring", re.IGNORECASE)
_ABORTS = re.compile(r'\bF\d{3,8} |\[FTL\]|\d C \| |"level":"(?:fatal|panic)"')
"""The loggers of glog, NATS and etcd exit the process after such a line."""
_PYXIS_PREFIX = "error: pyxis:  "
"""Pyxis repeats all that enroot printed as errors."""
_COPIED_TAIL = re.compile(r"Last \d+ lines of log:")
_COPY_MARK = "[ERROR]   "
_MAX_TRACEBACK_LINES = 2000


class LogParser:
    def __init__(self, rules: LogRuleSet) -> None:
        self.summary = LogSummary()
        self._rules = rules
        self._open_tracebacks: dict[str, tracebacks.ParsedTraceback] = {}
        self._closed_tracebacks: dict[str, tuple[tracebacks.ParsedTraceback, ErrorEvent | None]] = {}
        self._chaining_processes: set[str] = set()
        self._awaiting_timestamp: list[ErrorEvent] = []
        self._multiline_parser = MultilineErrorParser(rules)
        self._reason_finder = ReasonFinder(rules, self.summary)
        self._repeat_detector = RepeatedErrorDetector(self.summary)
        self._previous_line = parse_line("")
        self._last_lines: dict[str, tuple[LogLine, RuleMatches]] = {}
        """The last line of each process, and the rules that it matched."""
        self._traceback_prefix = ""
        self._exception_prefix: str | None = None
        self._is_copying = False
        self._is_stopped = False
        self._is_setup_finished = False

    def add_line(self, line_number: int, raw: bytes) -> None:
        self.summary.last_line = line_number
        if not self._is_setup_finished and raw.rstrip().endswith(SETUP_FINISHED.encode()):
            self._is_setup_finished = True
            self.summary.events.clear()
            self._open_tracebacks.clear()
            return
        for text in split_terminal_lines(raw):
            line = parse_line(text)
            if line.timestamp and "CANCELLED AT" in line.message:
                # This is the host's time, after a gap of any length, so it is no evidence of this log's zone.
                line = line._replace(timestamp=None)
            if line.timestamp:
                self._record_timestamp(line.timestamp)
            self._is_copying = self._is_copying and (_COPY_MARK in text or not line.message)
            if self._is_copying:
                line = parse_line(text.partition(_COPY_MARK)[2])._replace(text=text, timestamp=None)
            elif _COPIED_TAIL.match(line.message):
                self._is_copying = True
                continue
            if self._open_tracebacks and self._traceback_prefix and line.message.startswith(self._traceback_prefix):
                line = line._replace(message=line.message.removeprefix(self._traceback_prefix))
            for part in split_embedded_lines(line):
                if part.message.strip():
                    self._last_lines[part.process] = part, self._process_line(line_number, part)
                    self._previous_line = part

    def build_summary(self) -> LogSummary:
        """Return the summary, after the last line has been added."""
        # A handler may log an exception, stop the servers and re-raise it, which is no effect of that stop.
        last = self.summary.last_event
        is_reraised = last and last.is_after_teardown and last.frame_count and last.line == self.summary.last_line
        reraised = last.message.partition(": ")[2] if last and is_reraised else ""
        first_events = {event.message: event for event in reversed(self.summary.events)}
        for event in self.summary.events:
            # A process that repeats an exception between requests, and serves afterwards, has caught it.
            is_repeat = first_events[event.message].activity_before < event.activity_before
            event.is_caught |= is_repeat and event.line < self.summary.serving_line
            event.is_fatal |= bool(reraised) and event.form == "error" and event.message.endswith(reraised)
            last_activity = max(self.summary.activity_lines.get(event.process, 0), self.summary.phase_line)
            if event.is_fatal_by_level and last_activity > event.line:
                event.form, event.is_fatal = "error", False
            event.move_to_reason()
        if repeated_error := self._repeat_detector.find_persistent_error():
            self.summary.events.append(replace(repeated_error, is_persistent=True))
        self.summary.events.sort(key=lambda event: event.line)
        return self.summary

    def is_in_handled_traceback(self, text: str) -> bool:
        """Whether `text`, as the next line, would belong to a traceback that the process probably survives."""
        line = parse_line(text)
        is_traceback_line = line.message.startswith(" ") or error_patterns.EXCEPTION.match(line.message)
        traceback = self._open_tracebacks.get(line.process) or next(reversed(self._open_tracebacks.values()), None)
        is_handled = traceback and (traceback.is_ignored or traceback.may_be_warning or traceback.is_caught)
        return bool(is_traceback_line and is_handled)

    def _record_timestamp(self, timestamp: str) -> None:
        summary = self.summary
        summary.first_timestamps.setdefault(len(timestamp), (summary.last_timestamp, timestamp))
        summary.last_timestamp = timestamp
        for event in self._awaiting_timestamp:
            event.next_timestamp = timestamp
        self._awaiting_timestamp.clear()

    def _process_line(self, line_number: int, line: LogLine) -> RuleMatches:
        message = line.message
        in_frames = message[0].isspace() and (
            line.process in self._open_tracebacks or (self._open_tracebacks and not line.prefix)
        )
        if not (in_frames or self._is_copying or tracebacks.FRAME.match(message)):
            self._reason_finder.add_line(line_number, line)
        if self._multiline_parser.consume_line(line_number, line):
            return {}
        may_lack_header = line.level >= LogLevel.ERROR or (not line.level and message.startswith("    "))
        if may_lack_header and not self._open_tracebacks and tracebacks.FRAME.match(message):
            # The logger deduplicated the traceback's header, or a script printed the indented tail of another log.
            self._traceback_prefix = message[2 : message.index("File")]
            self._open_traceback(line_number, line._replace(message=""), {})
        if (
            message[0] in " \t│╭╰"
            and not error_patterns.HEADING.match(message)
            and not (message[0] == "╭" and tracebacks.HEADER.search(message))
            and (line.level < LogLevel.ERROR or self._open_tracebacks or message.startswith("    "))
            and not error_patterns.NATIVE_ERROR.match(message)
            and not (message.startswith(_BUILD_OUTPUT) and not self._open_tracebacks)
        ):
            if traceback := self._open_tracebacks.get(line.process):
                traceback.add_line(message)
            return {}
        if _SHELL_TRACE.match(message) and not tracebacks.HEADER.search(message):
            return {}
        if message.startswith(error_patterns.CHAIN):
            self._chaining_processes.add(line.process)
            return {}
        matches = self._rules.match_message(message, self.summary.phase)
        if "role" in matches and not self._is_copying:
            self.summary.roles.add(matches["role"].role or "")
        if header := tracebacks.HEADER.search(message):
            # An unrecognised prefix also precedes the other lines of the traceback.
            self._traceback_prefix = message[: header.start()]
            self._open_traceback(line_number, line, matches)
        elif (traceback := self._pop_finished_traceback(line_number, line)) is not None:
            self._close_traceback(line_number, line, traceback, matches)
        elif "harmless" not in matches or (line.level >= LogLevel.ERROR and matches["harmless"].id == _POLLING_RULE):
            self._classify_line(line_number, line, matches)
        elif "phase" in matches:
            self._record_progress(line_number, line, matches)
        return matches

    def _get_previous_line(self, line: LogLine) -> tuple[LogLine, RuleMatches]:
        """Return the previous line of the same process. For a line without a prefix, return the line above it."""
        process = line.process if line.process and line.process in self._last_lines else self._previous_line.process
        return self._last_lines.get(process, (self._previous_line, {}))

    def _open_traceback(self, line_number: int, line: LogLine, matches: RuleMatches) -> None:
        traceback = tracebacks.start_traceback(line_number, line, matches, *self._get_previous_line(line))
        if line.process in self._chaining_processes and line.process in self._closed_tracebacks:
            first, root = self._closed_tracebacks[line.process]
            traceback = replace(first, line=line_number, frame_count=0, chained_to=root)
        self._chaining_processes.discard(line.process)
        self._open_tracebacks[line.process] = traceback

    def _pop_finished_traceback(self, line_number: int, line: LogLine) -> tracebacks.ParsedTraceback | None:
        # Some loggers put their prefix on a traceback's first line only.
        is_attributed = line.process in self._open_tracebacks or line.timestamp
        process = line.process if is_attributed else next(reversed(self._open_tracebacks), "")
        traceback = self._open_tracebacks.get(process)
        if traceback is None or (line.process and line.process != process):
            return None
        if line_number - traceback.line > _MAX_TRACEBACK_LINES:
            del self._open_tracebacks[process]
            return None
        after_frame = self._get_previous_line(line)[0].message.startswith((" ", "╰"))
        if error_patterns.EXCEPTION.match(line.message) or (
            after_frame and error_patterns.ANY_EXCEPTION_NAME.match(line.message)
        ):
            return self._open_tracebacks.pop(process)
        return None

    def _close_traceback(
        self, line_number: int, line: LogLine, traceback: tracebacks.ParsedTraceback, matches: RuleMatches
    ) -> None:
        event = None
        if not traceback.is_ignored and "harmless" not in matches:
            event = self._add_event(
                line_number, line._replace(timestamp=line.timestamp or traceback.timestamp), "crash", matches
            )
            event.may_be_warning, event.is_fatal = traceback.may_be_warning, traceback.is_fatal
            event.is_caught, event.frame_count = traceback.is_caught, traceback.frame_count
            if " " not in line.message and not is_heading(line.message):
                event.detail = traceback.statement and f"at `{traceback.statement}`"
            self._remove_duplicate_events(traceback, event)
            if earlier := traceback.chained_to:
                kept, discarded = tracebacks.order_root_first(earlier, event)
                self._remove_event(discarded)
                kept.family = kept.family or discarded.family
                event = kept
            self._reason_finder.find_reason(event, line, traceback.line)
        self._closed_tracebacks[line.process] = traceback, event
        self.summary.final_message = None
        self._exception_prefix = line.prefix if line.level else None

    def _remove_duplicate_events(self, traceback: tracebacks.ParsedTraceback, exception: ErrorEvent) -> None:
        for earlier in self.summary.events[-4:-1]:
            if tracebacks.is_duplicate_of(earlier, traceback, exception):
                exception.is_fatal |= earlier.is_fatal
                self._remove_event(earlier)

    def _classify_line(self, line_number: int, line: LogLine, matches: RuleMatches) -> None:
        message, level = line.message, line.level
        is_known = get_failure_rule(matches) is not None
        if line.is_routine and not is_known:
            self._record_progress(line_number, line, matches)
            return
        if error_patterns.has_few_failed_requests(self._previous_line.message, message):
            return
        if not (is_known or self._is_stopped or self._is_copying) and error_patterns.FAILURE.search(message):
            self._repeat_detector.add_event(self._build_event(line_number, line, "remark", matches))
        form: ErrorForm | None = None
        is_system_error = not (level or line.timestamp) and error_patterns.SYSTEM_ERROR.search(message)
        if level is LogLevel.INFO:
            is_relevant = "teardown" in matches or any(rule.any_level for rule in matches.values())
            form = "remark" if is_relevant else None
        elif (
            level is LogLevel.FATAL
            or error_patterns.NATIVE_ERROR.match(message)
            or error_patterns.HEADING.search(message)
            or (
                level is not LogLevel.WARNING
                and error_patterns.EXCEPTION.match(message)
                and not message.startswith("Error")
            )
        ):
            form = "crash"
        elif level is LogLevel.ERROR:
            relayed = message.partition(_PYXIS_PREFIX)[2]
            is_informational = relayed and not (is_known or error_patterns.FAILURE.search(relayed))
            form = "remark" if is_informational or error_patterns.TOLERATED.search(message) else "error"
            # A logger repeats its level on each line of an exception's message, and on any advice that follows.
            has_exception_prefix = self._exception_prefix is not None and line.prefix.startswith(self._exception_prefix)
            is_continuation = has_exception_prefix and not error_patterns.FAILURE.search(message)
            if (is_continuation or error_patterns.ADVICE.match(message)) and not is_known:
                return
        elif is_known or line.is_nccl_error or error_patterns.FAILURE.search(message) or is_system_error:
            tolerated = error_patterns.TOLERATED.search(message) and not ("symptom" in matches or "teardown" in matches)
            form = None if tolerated else "warning" if level is LogLevel.WARNING else "remark"
        if form is None or not any(map(str.isalpha, message)):
            self._record_progress(line_number, line, matches)
            return
        final_message = self.summary.final_message
        if final_message and final_message.line == line_number - 1 and _TASK_EXIT_CODE.match(message):
            self.summary.events.append(final_message)
        if "teardown" not in matches and not self._is_stopped:
            self.summary.final_message = None
        event = self._add_event(line_number, line, form, matches)
        self._reason_finder.find_reason(event, line, line_number)

    def _record_progress(self, line_number: int, line: LogLine, matches: RuleMatches) -> None:
        summary = self.summary
        failure = not line.is_routine and line.level is LogLevel.INFO and error_patterns.FAILURE.search(line.message)
        reports_failure = failure and not error_patterns.TOLERATED.search(line.message)
        if not self._is_stopped:
            is_plain = not line.level and matches.keys() <= {"family", "role"} and (matches or not line.timestamp)
            is_message = reports_failure or (is_plain and error_patterns.SENTENCE.match(line.message))
            summary.final_message = (
                replace(self._build_event(line_number, line, "remark", matches), is_plain_text=True)
                if is_message
                else None
            )
        if not line.is_routine and (line.level or line.timestamp) and _RECOVERED.search(line.message):
            self._reason_finder.clear_candidates()
            if (last := summary.last_event) and line_number - last.line <= 2 and not last.is_fatal:
                summary.events.pop()
        if "finished" in matches:
            summary.finished_line = line_number
        # A restarted worker continues in the same log.
        self._is_stopped = self._is_stopped and not ("phase" in matches or "ready" in matches)
        if self._is_stopped or self._is_copying:
            return
        phase = advance_phase(summary.phase, matches["phase"].phase or "") if "phase" in matches else summary.phase
        if phase != summary.phase or ("phase" in matches and not summary.phase_line):
            summary.phase, summary.phase_line = phase, line_number
        if "ready" in matches:
            summary.phase = SERVING_PHASE
            summary.ready_line, summary.ready_timestamp = line_number, summary.last_timestamp
        if "serving" in matches:
            summary.phase = SERVING_PHASE
            summary.serving_line, summary.serving_timestamp = line_number, summary.last_timestamp
        is_informational = line.level is LogLevel.INFO and not reports_failure and "NCCL INFO" not in line.text
        if is_informational or (line.timestamp and not line.level):
            summary.activity_count += 1
            summary.activity_timestamp = summary.last_timestamp
            if not line.message.startswith("Waiting for"):
                summary.activity_lines[line.process] = line_number

    def _build_event(self, line_number: int, line: LogLine, form: ErrorForm, matches: RuleMatches) -> ErrorEvent:
        summary = self.summary
        slurm_timestamp = _SLURM_TIMESTAMP.search(line.message)
        return ErrorEvent(
            line=line_number,
            text=line.text,
            message=line.message.strip("│ "),
            form=form,
            rule=get_failure_rule(matches),
            family=matches.get("family"),
            phase=summary.phase,
            timestamp=line.timestamp or summary.last_timestamp,
            next_timestamp=line.timestamp,
            slurm_timestamp=slurm_timestamp[1] if slurm_timestamp else None,
            activity_before=summary.activity_count,
            process=line.process,
            is_copy=self._is_copying,
            starts_teardown="teardown" in matches and not self._is_copying,
            is_after_teardown=self._is_stopped,
            is_fatal="fatal" in matches or line.level is LogLevel.FATAL,
            is_fatal_by_level=line.level is LogLevel.FATAL and "fatal" not in matches and not _ABORTS.search(line.text),
        )

    def _add_event(self, line_number: int, line: LogLine, form: ErrorForm, matches: RuleMatches) -> ErrorEvent:
        summary = self.summary
        event = self._build_event(line_number, line, form, matches)
        if _TASK_EXIT.match(line.message) and not self._is_stopped and not self._is_copying:
            summary.exit_line = line_number
        # Slurm stops a step's other tasks when one has failed, and that one's output may come last.
        self._is_stopped |= event.starts_teardown and not summary.exit_line
        if event.is_fatal and summary.last_event and summary.last_event.activity_before == summary.activity_count:
            summary.last_event.is_fatal = True
        if not line.timestamp and len(self._awaiting_timestamp) < MAX_EVENTS:
            self._awaiting_timestamp.append(event)
        if form == "crash":
            self._multiline_parser.open_message(event, line)
        summary.events.append(event)
        if len(summary.events) > MAX_EVENTS:
            summary.events = sample_events(summary.events)
        return event

    def _remove_event(self, event: ErrorEvent) -> None:
        if event in self.summary.events:
            self.summary.events.remove(event)
