"""Parses every log of a job, and converts their timestamps to a common clock."""

import bisect
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.diagnosis.log_sources import CLIENT_ROLE, SERVICE_ROLES, SUPERVISOR_ROLE, LogSource
from orchestrator.diagnosis.parsing.log_parser import LogParser
from orchestrator.diagnosis.parsing.log_sampler import LogSampler
from orchestrator.diagnosis.parsing.log_summary import LogSummary
from orchestrator.diagnosis.parsing.timestamps import LogTimeRange, has_year, infer_zone_offset, parse_timestamp
from orchestrator.diagnosis.rules import LogRuleSet
from orchestrator.model.records import replace

_FIRST_EXIT = re.compile(r"Critical process '(\w+?)_(\d+)_([^']+)' exited")


@dataclass(eq=False)
class ParsedLog:
    source: LogSource
    summary: LogSummary
    reference_time: float
    """Supplies the year and the date for timestamps that lack them."""
    local_offset_s: float = 0.0
    """The offset of the log's timestamps without a zone from those with one."""
    clock_offset_s: float = 0.0
    """The offset of the log's clock from the common clock."""

    def resolve_timestamp(self, timestamp: str | None) -> float | None:
        parsed = parse_timestamp(timestamp, self.reference_time) if timestamp else None
        if parsed is None:
            return None
        seconds, has_zone = parsed
        return seconds - self.clock_offset_s - (0 if has_zone else self.local_offset_s)

    @property
    def time_range(self) -> LogTimeRange | None:
        first = next((timestamp for _, timestamp in self.summary.first_timestamps.values()), None)
        start, end = self.resolve_timestamp(first), self.resolve_timestamp(self.summary.last_timestamp)
        return None if start is None or end is None else LogTimeRange(start, end)


def read_logs(sources: Sequence[LogSource], rules: LogRuleSet, ended_by: float | None) -> list[ParsedLog]:
    """`ended_by` is the actual time of the failure, if known. An unreadable log is skipped."""
    sampler = LogSampler(rules, max(len(sources), 1))
    logs = []
    for source in sources:
        parser = LogParser(rules)
        try:
            for line_number, raw in sampler.read_lines(source.path):
                parser.add_line(line_number, raw)
            modified_at = source.path.stat().st_mtime
            summary = parser.build_summary()
            logs.append(ParsedLog(_infer_role(source, summary), summary, reference_time=modified_at))
        except OSError:
            continue
    if first := find_first_exited_log(logs):
        # Under srt-slurm, `srun` reports the exit in the batch script's log and not in the step's.
        first.summary.exit_line = first.summary.exit_line or sys.maxsize
    for log in logs:
        if log.summary.final_message and (log is first or log.source.role in SERVICE_ROLES):
            bisect.insort(log.summary.events, log.summary.final_message, key=lambda event: event.line)
    _set_reference_times(logs)
    for log in logs:
        log.local_offset_s = _infer_local_offset(log)
    _set_clock_offsets(logs, ended_by)
    return logs


def _infer_role(source: LogSource, summary: LogSummary) -> LogSource:
    """Infer the role from the content if the file name is not enough. `slurm-7.out` may be an engine's log."""
    if summary.phase_line or summary.serving_line:
        is_misnamed = source.role == SUPERVISOR_ROLE or (source.role == CLIENT_ROLE and summary.serving_line)
        return replace(source, role=None) if is_misnamed else source
    if source.role or not summary.roles:
        return source
    if len(summary.roles) == 1:
        return replace(source, role=min(summary.roles))
    return replace(source, role="infra") if summary.roles <= set(SERVICE_ROLES) else source


def find_first_exited_log(logs: Sequence[ParsedLog]) -> ParsedLog | None:
    """Return the log of the process that srt-slurm's own log names as the first to exit."""
    exits = (_FIRST_EXIT.search(event.message) for log in logs for event in log.summary.events)
    if first := next(filter(None, exits), None):
        role, index, node = first.groups()
        return next((log for log in logs if (log.source.step, log.source.nodes) == (f"{role}-{index}", (node,))), None)
    return None


def _set_reference_times(logs: list[ParsedLog]) -> None:
    """Copied logs have lost their modification times, so a full date in any log takes precedence."""
    timestamps = [(timestamp, log) for log in logs for _, timestamp in log.summary.first_timestamps.values()]
    timestamps.sort(key=lambda pair: (not has_year(pair[0]), " " not in pair[0]))
    reference_time = next(
        (time for timestamp, log in timestamps if (time := log.resolve_timestamp(timestamp)) is not None), None
    )
    for log in logs:
        log.reference_time = reference_time or log.reference_time


def _infer_local_offset(log: ParsedLog) -> float:
    """Dynamo writes UTC into the same log in which an engine writes local time."""
    for before, timestamp in log.summary.first_timestamps.values():
        old = before and parse_timestamp(before, log.reference_time)
        new = parse_timestamp(timestamp, log.reference_time)
        if old and new and old[1] != new[1]:
            return infer_zone_offset(new[0] - old[0] if old[1] else old[0] - new[0])
    return 0.0


def _set_clock_offsets(logs: list[ParsedLog], ended_by: float | None) -> None:
    time_ranges = {log: time_range for log in logs if (time_range := log.time_range)}
    if not time_ranges:
        return
    reference = max(time_ranges.values(), key=lambda time_range: time_range.end - time_range.start)
    for log, time_range in time_ranges.items():
        if log.source.started_at is not None:
            log.clock_offset_s = time_range.get_utc_offset(log.source.started_at, ended_by or math.inf)
        else:
            log.clock_offset_s = time_range.get_zone_offset(reference, starts_late=log.source.role == CLIENT_ROLE)


def resolve_host_timestamp(logs: Sequence[ParsedLog], timestamp: str) -> float | None:
    """Resolve a timestamp of Slurm's. It has the host's zone, like the batch script and unlike containers."""
    host = next((log for log in logs if log.source.role == SUPERVISOR_ROLE), None)
    return (host or replace(logs[0], local_offset_s=0.0, clock_offset_s=0.0)).resolve_timestamp(timestamp)
