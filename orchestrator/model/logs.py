"""The REST API's types for the lines of logs."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LogLines:
    """Whole lines as a terminal shows them: without escape codes or overwritten text, and truncated if very long."""

    attempt: int
    first_line: int | None
    """The number of the first of `lines`, from 1. None while the daemon is still counting a large file's lines."""
    lines: list[str]
    """The lines, without their line ends."""
    is_tail: bool
    """The last of `lines` is the last line of the file."""
    size: int
    """The size of the whole file in bytes."""
    has_ended: bool
    """The attempt has ended, so the file does not grow."""


@dataclass(frozen=True, kw_only=True)
class LogMatch:
    attempt: int
    name: str
    """The log's file name."""
    step: str | None
    line: int
    """The line's number, from 1."""
    text: str
    """The line without escape codes. Of a very long line, the part around the match."""


@dataclass(frozen=True, kw_only=True)
class LogMatchPage:
    matches: list[LogMatch]
    """In the order of attempt, file name and line."""
    next_cursor: str | None
    """Set if the search stopped at `limit` or after 10 s, in which case `matches` may be empty."""
