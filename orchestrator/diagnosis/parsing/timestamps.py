"""Parses log timestamps in many formats, and infers the time zone offsets between logs."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_TIME = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d(?:[.,]\d+)?)"
_FORMATS = (
    rf"(?P<year>\d{{4}})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T\ _-]{_TIME}"
    r"(?P<zone>Z|\ UTC|\ ?[+-]\d\d:?\d\d)?",
    rf"(?P<month>\d\d)/(?P<day>\d\d)/(?P<year>\d{{4}})[\ -]{_TIME}",  # TensorRT-LLM
    rf"(?P<month>\d\d)-(?P<day>\d\d)\ {_TIME}",  # vLLM
    rf"(?:[A-Z][a-z]{{2}}\ )?(?P<name>{'|'.join(_MONTHS)})\ +(?P<day>\d\d?)\ {_TIME}",  # syslog, dmesg
    r"(?P<epoch>1\d{9}\.\d+)",  # UCX
    _TIME,
)
_GLOG = rf"(?P<year>\d{{4}})?(?P<month>\d\d?)(?P<day>\d\d)\ {_TIME}"
_PATTERNS = [re.compile(pattern) for pattern in (*_FORMATS, _GLOG)]

TIMESTAMP_PATTERN = "|".join(re.sub(r"\?P<\w+>", "?:", pattern) for pattern in _FORMATS)
"""A regular expression for a timestamp, which also works with re.VERBOSE."""

_HOUR = 3600
_DAY = 24 * _HOUR
_ZONE_STEP = _HOUR // 2
_MAX_SPREAD_S = 600
"""The logs of one job start, or end, within this many seconds of each other."""


@lru_cache(maxsize=4096)
def parse_timestamp(timestamp: str, reference_time: float) -> tuple[float, bool] | None:
    """Return seconds since the epoch and whether `timestamp` has a zone, or None if it is invalid.

    A timestamp without a zone is read as UTC. A missing year or date is the one closest to `reference_time`.
    """
    parts = next(filter(None, (pattern.fullmatch(timestamp) for pattern in _PATTERNS)), None)
    if parts is None:
        return None
    fields = parts.groupdict()
    if fields.get("epoch"):
        return float(fields["epoch"]), True
    seconds = int(fields["hour"]) * _HOUR + int(fields["minute"]) * 60 + float(fields["second"].replace(",", "."))
    if not fields.get("day"):
        return seconds + round((reference_time - seconds) / _DAY) * _DAY, False
    zone = (fields.get("zone") or "").strip().replace(":", "")
    if zone[1:].isdigit():
        seconds -= int(f"{zone[0]}1") * (int(zone[1:3]) * _HOUR + int(zone[3:]) * 60)
    month = _MONTHS.index(fields["name"]) + 1 if fields.get("name") else int(fields["month"])
    this_year = datetime.fromtimestamp(reference_time, UTC).year
    times = []
    for year in [int(fields["year"])] if fields.get("year") else range(this_year - 1, this_year + 2):
        try:
            times.append(datetime(year, month, int(fields["day"]), tzinfo=UTC).timestamp() + seconds)
        except ValueError:
            continue
    return (min(times, key=lambda time: abs(time - reference_time)), bool(zone)) if times else None


def has_year(timestamp: str) -> bool:
    return re.search(r"20\d\d[-/ ]|^20\d{6} |^1\d{9}\.", timestamp) is not None


def infer_zone_offset(difference: float) -> float:
    """Return the zone offset that explains `difference` seconds between two nearly simultaneous events, or 0."""
    offset = round(difference / _ZONE_STEP) * _ZONE_STEP
    return offset if _HOUR <= abs(offset) <= _DAY and abs(difference - offset) <= _MAX_SPREAD_S else 0.0


@dataclass(frozen=True)
class LogTimeRange:
    """The first and last timestamps of a log."""

    start: float
    end: float

    def get_zone_offset(self, reference: LogTimeRange, *, starts_late: bool) -> float:
        """Return the seconds by which this log's zone is ahead of that of `reference`."""
        start_difference, end_difference = self.start - reference.start, self.end - reference.end
        if abs(start_difference) <= _MAX_SPREAD_S or abs(end_difference) <= _MAX_SPREAD_S:
            return 0.0
        is_disjoint = self.start > reference.end or self.end < reference.start
        return (0.0 if starts_late else infer_zone_offset(start_difference)) or (
            infer_zone_offset(end_difference) if is_disjoint else 0.0
        )

    def get_utc_offset(self, started_at: float, ended_by: float) -> float:
        """Return the seconds by which this log's zone is ahead of UTC, given the actual run time of its step."""
        if started_at - _MAX_SPREAD_S <= self.start and self.end <= ended_by + _MAX_SPREAD_S:
            return 0.0
        return (self.start - started_at + _MAX_SPREAD_S / 2) // _ZONE_STEP * _ZONE_STEP


def get_elapsed_s(earlier: str | None, later: str | None) -> float:
    """Return the seconds between two nearby timestamps of one log, whose zones may differ. 0 if one is unknown."""
    first, second = (parse_timestamp(timestamp, 0.0) if timestamp else None for timestamp in (earlier, later))
    if first is None or second is None:
        return 0.0
    # Dates may be missing, and zones differ by half hours.
    return (second[0] - first[0] + 60) % 1800 - 60
