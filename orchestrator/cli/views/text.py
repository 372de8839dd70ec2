"""Formats times, counts, colours and tables."""

import os
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

import click

from orchestrator.cli.output import format_table

_COLOURS = {
    **dict.fromkeys(("succeeded", "valid", "ready", "done"), "green"),
    **dict.fromkeys(("failed", "invalid", "error"), "red"),
    **dict.fromkeys(("held", "unverified", "warning", "rehearsal"), "yellow"),
    **dict.fromkeys(("starting", "running", "stopping"), "cyan"),
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def supports_styling(output: TextIO) -> bool:
    """Return whether `output` is a terminal that accepts colours and redrawing."""
    return output.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def colorize_state(state: str) -> str:
    """Return a state or verdict with its ANSI colour, if standard output supports it."""
    colour = _COLOURS.get(state)
    return click.style(state, fg=colour) if colour and supports_styling(sys.stdout) else state


def sanitize_text(text: str) -> str:
    """Replace control characters, so that names and log lines cannot inject terminal escape sequences."""
    if text.isprintable():
        return text
    return _CONTROL_CHARACTERS.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def indent_lines(text: str, indent: str) -> str:
    return f"\n{indent}".join(sanitize_text(line) for line in text.splitlines())


def format_styled_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Like `format_table`, but sanitize the cells and colour the STATE or VERDICT column."""
    cells = ([None if cell is None else sanitize_text(str(cell)) for cell in row] for row in rows)
    first, *lines = format_table(header, cells).split("\n")
    if column := re.search("STATE|VERDICT", first):
        offset = column.start()
        lines = [line[:offset] + re.sub(r"^\w+", lambda word: colorize_state(word[0]), line[offset:]) for line in lines]
    return "\n".join([first, *lines])


def format_columns(columns: Mapping[str, Sequence[object]]) -> str:
    """Return a styled table of the columns that have a value, or an empty string if none has."""
    visible = {title: cells for title, cells in columns.items() if any(cell is not None for cell in cells)}
    return format_styled_table(list(visible), zip(*visible.values(), strict=True)) if visible else ""


def format_fields(pairs: Iterable[tuple[str, str | None]]) -> str:
    """Return one line for each (label, value) pair, omitting empty values."""
    return "\n".join(f"  {label:<10} {indent_lines(value, ' ' * 13)}" for label, value in pairs if value)


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{max(seconds, 0):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
