"""Reads the JSON lines of data sets and traces, accepting the column names of many tools."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec

from orchestrator.loadgen.prompts.errors import WorkloadError

# sa-bench reads the first of these that is not 0, and no other.
_SA_BENCH_OUTPUT_COLUMNS = ("expectedoutputlen", "maxtokens")
_OUTPUT_COLUMN = re.compile(
    r"(num|n|max|expected|target|desired|requested)*(new|out|output|completion|gen|generated|generation|decode|response)"
    r"(seq|sequence)?(len|length|tokens|toks|tokens?(count|len|length))|osl|maxtoken|npredict"
    r"|(num|n|max)?tokens(out|togenerate|tosample)|numpredict|maxoutput"
)
_decode_row = msgspec.json.Decoder(dict[str, Any]).decode


def read_rows(path: str, *, hint: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's location, as `path:line`, and its normalized columns."""
    where = path
    try:
        with open(path, encoding="utf-8-sig") as file:
            for line_number, line in enumerate(file, 1):
                where = f"{path}:{line_number}"
                if line.strip():
                    yield where, normalize_columns(_decode_row(line))
    except UnicodeDecodeError as error:
        raise WorkloadError("is not UTF-8 text", where=path, hint="Save it as UTF-8.") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise WorkloadError(str(error), where=where, hint=hint) from error


def normalize_columns(row: dict[str, Any]) -> dict[str, Any]:
    """Drop empty values, lowercase the names and remove their separators."""
    return {_normalize_name(name): value for name, value in row.items() if value not in (None, "")}


def convert_row[T](fields: dict[str, Any], row_type: type[T], *, where: str, hint: str) -> T:
    """Accepts `12.0` and `"12"` for an integer."""
    try:
        return msgspec.convert(fields, row_type, strict=False)
    except msgspec.ValidationError as error:
        raise WorkloadError(str(error), where=where, hint=hint) from error


def get_output_length(columns: dict[str, Any], *, where: str) -> object:
    """Return the value of the output length column, or None. Raise WorkloadError if several such columns differ."""
    for name in _SA_BENCH_OUTPUT_COLUMNS:
        if columns.get(name):
            return columns[name]
    found = {name: value for name, value in columns.items() if _OUTPUT_COLUMN.fullmatch(name)}
    # A list under such a name holds token ids.
    lengths = {name: value for name, value in found.items() if not isinstance(value, list)}
    if len({str(value).removesuffix(".0") for value in lengths.values()}) > 1:
        values = ", ".join(f"{name}={value}" for name, value in lengths.items())
        raise WorkloadError(f"has several output lengths: {values}", where=where, hint='Keep one, or add "max_tokens".')
    return next(iter(lengths.values()), None)


@cache
def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
