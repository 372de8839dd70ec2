"""Output helpers for all commands: JSON lines, warnings and plain tables."""

import sys
from collections.abc import Iterable, Sequence

import click

lazy from orchestrator.model.codec import encode_json

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")


def print_json(value: object) -> None:
    sys.stdout.buffer.write(encode_json(value))
    sys.stdout.buffer.flush()


def print_json_lines(values: Iterable[object]) -> None:
    for value in values:
        print_json(value)


def print_output(records: Iterable[object], text: str, as_json: bool) -> None:
    """Print `records` as JSON lines if `as_json`, and `text` otherwise."""
    if as_json:
        print_json_lines(records)
    else:
        click.echo(text)


def print_stderr(text: str) -> None:
    click.echo(text, err=True)


def print_warnings(messages: Iterable[object]) -> None:
    for message in messages:
        print_stderr(f"warning: {message}")


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return aligned columns, with `-` for None. Cells are never wrapped or truncated, so the text can be piped."""
    cells = [list(header), *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
