"""Parses a log line into its process, timestamp, level and message, without terminal control codes."""

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import msgspec

from orchestrator.diagnosis.parsing import error_patterns
from orchestrator.diagnosis.parsing.timestamps import TIMESTAMP_PATTERN

MAX_LINE_LENGTH = 4000
"""In characters. Anything beyond this is assumed to be a data dump."""
NCCL_ERROR = "NCCL WARN"
_MAX_RECORD_LENGTH = 64_000
"""The same limit for a JSON record that contains a traceback."""


class LogLevel(IntEnum):
    NONE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3
    FATAL = 4


class LogLine(NamedTuple):
    text: str
    """The whole line, as a terminal displays it."""
    message: str
    """The text after the prefixes, including its indentation."""
    level: LogLevel
    timestamp: str | None
    process: str
    """Identifies the process, in a log that several share."""
    is_routine: bool = False
    """Neither the level nor the message suggests an error, so the patterns of errors need not be tried."""

    @property
    def prefix(self) -> str:
        return self.text.removesuffix(self.message)

    @property
    def is_nccl_error(self) -> bool:
        """NCCL has no error level, and logs its errors as warnings."""
        return NCCL_ERROR in self.text

    def is_continuation_of(self, first: LogLine) -> bool:
        """A logger gives continuation lines either no prefix or that of `first`, possibly with a later timestamp."""
        if self.timestamp is None:
            return not self.message.startswith(("srun: ", "slurmstepd"))
        old, new = (line.prefix.replace(line.timestamp or "", "") for line in (first, self))
        # Docker and CI runners add their own timestamp to each line.
        is_same_record = self.timestamp == first.timestamp or self.message.startswith(" ")
        return new.startswith(old) and bool(first.timestamp) and (self.level >= LogLevel.ERROR or is_same_record)


_LEVELS = {
    name: level
    for level, names in {
        LogLevel.INFO: "I D N V INFO INF DEBUG DBG TRACE TRC NOTICE DIAG",
        LogLevel.WARNING: "W WARN WARNING WRN",
        LogLevel.ERROR: "E ERR ERROR",
        LogLevel.FATAL: "C F FTL FATAL CRIT CRITICAL EMERG ALERT PANIC",
    }.items()
    for name in names.split()
}
_LEVEL_NAME = "|".join(sorted((name for name in _LEVELS if len(name) > 1), key=len, reverse=True))
_SOURCE = r"[\w./+-]+\.(?:py|cc|cpp|cu|c|h|hpp|rs|go):\d+"
# Dynamo's spans, then a Rust module or a Python `module.function`.
_LOGGER = r"(?:(?:[\w:{}=-]+:\ )?[a-z_]\w*(?:::\w+)+:|[a-z_]\w*(?:\.[a-z_<][a-z_0-9>]*)+:(?!\d))?"
_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")
# Each alternative takes at most one space after it, since indentation marks a traceback's frames.
_PREFIX = re.compile(
    rf"""(?:
      (?P<speaker>\([\w .:=-]{{0,60}}pid=\d+[^)]{{0,40}}\) | \[(?:rank|default)\ ?\d+\]:? | \[\d+,\d+\]<\w+>:
        | \ {{0,3}}\d{{1,4}}:(?=\ |$))
    | \[?(?P<glog>[IWEF])(?P<glog_stamp>\d{{3,8}}\ \d\d:\d\d:\d\d(?:\.\d+)?)\ [^\]]{{0,160}}\]
    | \[(?P<torch>[IWEF])\ {_SOURCE}\]
    | (?P<stamp>{TIMESTAMP_PATTERN})(?:\ [-|])?(?:\ +(?=(?:{_LEVEL_NAME}|[CEWNID]\ \|)))?
    | \[(?P<bracket>[^\[\]]{{1,100}})\](?:\ +(?=\[|{_SOURCE}))?:?
    | (?P<level>{_LEVEL_NAME})\b(?::[\w.]+:(?=\S)|:|\ +[-|](?=\ ))?\ *{_LOGGER}
    | {_SOURCE}(?:\]|(?=\ \[(?:{_LEVEL_NAME})\]))
    | time="(?=\d) | "?\ ?level=(?P<pair>(?ai:{_LEVEL_NAME}))\b
    | (?:slurmstepd[\w.-]*:\ )?error:\ pyxis:\ +(?=\[(?:INFO|WARN|ERROR)\])
    | nginx:(?=\ \[) | (?:(?:[\w.-]{{1,60}}\ )?-|LMCache|NIXL)(?=\ (?:{_LEVEL_NAME})[\ :])
    | (?P<etcd>[CEWNID])\ \|
    | (?:[\w.-]+:\d+:\d+\ \[\d+\]\ )?(?:{_SOURCE}\ +)?(?:NCCL|UCX|NVSHMEM)\ +(?P<library>{_LEVEL_NAME})\ *
    | [\w.-]+:\d+:\d+(?=\ \[\d+\])
    | \ {{2,8}}\|(?=\ |$) | \ {{2}}\+(?=\ Exception\ Group) | E\ {{3,}}(?=[\w.]+Error\b)
    )\ ?""",
    re.VERBOSE,
)
_PROGRESS_BAR_END = re.compile(rb"(?:it/s|s/it)\](?=[\[(\x1bA-Z\d])")
"""A progress bar writes no newline, so the next message follows on the same line."""
_INTERLEAVED_ERROR = re.compile(r"[)\]^](?=[\w.]{1,80}Error: )")
_TIMESTAMP = re.compile(TIMESTAMP_PATTERN)
_NCCL_MONITOR = re.compile(r"\bras/\w+\.cc:")
"""NCCL continues without its RAS subsystem, whose port is in use whenever two workers share a node."""
_RAY_LEVEL = re.compile(r" ([IWEC]) \d+ \d+$")
_RANK = re.compile(r"RANK \d+|\b(?:DP|TP|PP)\d+")
# Programs that name themselves first: `srun: error:`, `launch_server.py: error:`, `kernel.cu(41): error:`.
_PROGRAM_LEVEL = re.compile(
    r"(?:[\w./ -]{1,60}: |\S{1,200}\d\)?: )?(?:\w+ ){0,2}(error|fatal|warning)\b *[:!]|\S+:\d+: \w*(Warning): ",
    re.I | re.A,
)


def _parse_json_line(text: str) -> LogLine | None:
    try:
        record = msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError, RecursionError:
        return None
    level = _LEVELS.get(str(record.get("level", "")).upper())
    if level is None:
        return None
    parts = [str(record[key]) for key in ("message", "msg", "event", "error", "exception") if key in record]
    timestamp_match = _TIMESTAMP.search(str(record.get("time") or record.get("ts") or record.get("timestamp")))
    return LogLine(text, ": ".join(parts), level, timestamp_match[0] if timestamp_match else None, "")


def parse_line(text: str) -> LogLine:
    level, timestamp, process, position = LogLevel.NONE, None, "", 0
    while prefix := _PREFIX.match(text, position):
        kind = prefix.lastgroup
        value = prefix[kind] if kind else ""
        if kind == "speaker":
            process += value.strip()
        elif kind == "stamp":
            timestamp = timestamp or value
        elif kind == "glog_stamp":
            level, timestamp = _LEVELS[prefix["glog"]], timestamp or value
        elif kind == "bracket":
            if value.strip().upper() in _LEVELS:
                level = _LEVELS[value.strip().upper()]
            elif timestamp_match := _TIMESTAMP.search(value):
                timestamp = timestamp or timestamp_match[0]
                if ray := _RAY_LEVEL.search(value):
                    level = _LEVELS[ray[1]]
            elif value.startswith("Errno"):
                break
            elif _RANK.match(value):
                process += value
        elif kind:
            level = LogLevel.INFO if _NCCL_MONITOR.search(prefix[0]) else _LEVELS[value.upper()]
        position = prefix.end()
    message = text[position:]
    if message.startswith('{"') and not level and (line := _parse_json_line(message)):
        return line._replace(text=text, timestamp=line.timestamp or timestamp, process=process)
    if level < LogLevel.WARNING and error_patterns.is_routine(message):
        return LogLine(text, message, level, timestamp, process, is_routine=True)
    if level is LogLevel.NONE and (program_level := _PROGRAM_LEVEL.match(message)):
        # A fatal error of a tool such as git is not fatal to the program that ran it.
        level = min(_LEVELS[(program_level[1] or program_level[2]).upper()], LogLevel.ERROR)
    return LogLine(text, message, level, timestamp, process)


def is_json_traceback(raw: bytes) -> bool:
    """Whether `raw` is a JSON record that contains a traceback."""
    return raw.startswith(b'{"') and rb"(most recent call last):\n" in raw


def split_embedded_lines(line: LogLine) -> list[LogLine]:
    """Split a JSON record that contains a traceback, or the interleaved output of two ranks, into lines.

    Any other line is returned unchanged.
    """
    if line.message.startswith("  ") and (interleaved := _INTERLEAVED_ERROR.search(line.message)):
        return [
            line._replace(message=part)
            for part in (line.message[: interleaved.end()], line.message[interleaved.end() :])
        ]
    if "(most recent call last):\n" not in line.message:
        return [line]
    parts = (part[:MAX_LINE_LENGTH] for part in line.message.split("\n"))
    return [line._replace(text=part, message=part) for part in parts]


def _terminate_progress_bar(end: re.Match[bytes]) -> bytes:
    """Append a carriage return, unless the bar follows a quotation mark and so is part of a logged prompt."""
    before = end.string[max(end.start() - MAX_LINE_LENGTH, 0) : end.start()].rpartition(b"\r")[2]
    return end[0] if b"'" in before or b'"' in before else end[0] + b"\r"


def split_terminal_lines(raw: bytes) -> Iterator[str]:
    """Split one line of a file at carriage returns and progress bars. An error may follow the last bar."""
    has_bar = b"it/s]" in raw or b"s/it]" in raw
    for part in (_PROGRESS_BAR_END.sub(_terminate_progress_bar, raw) if has_bar else raw).split(b"\r"):
        max_length = _MAX_RECORD_LENGTH if is_json_traceback(part) else MAX_LINE_LENGTH
        text = part[: 4 * max_length].decode(errors="replace")
        if text := (text if text.isprintable() else _CONTROL.sub("", text))[:max_length].rstrip():
            yield text
