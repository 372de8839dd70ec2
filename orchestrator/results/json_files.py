"""Reads and writes JSON files. Those of other programs may be gigabytes long or contain `NaN` and `Infinity`."""

import json
import mmap
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.host.files import replace_file

type JsonDocument = dict[str, Any]

_MAX_VALUE_BYTES = 4096
# A longer value is decoded only under these keys. Texts and per-token times make up most of a large result.
_LARGE_KEYS = frozenset(
    {"errors", "input_lens", "output_lens", "reasons", "notes", "provenance", "confidence_95", "result"}
    | {"input_config", "error_summary", "results", "group_subtasks"}
)
_WHITESPACE = re.compile(r"\s*")
_HEAD_BYTES = 1 << 16
_TAIL_BYTES = 256
_MIN_MAPPED_BYTES = 1 << 16
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_decode_top_level = msgspec.json.Decoder(
    dict[str, bool | int | float | str | list[msgspec.Raw] | dict[str, msgspec.Raw] | None]
).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(frozen=True)
class ParsedJsonFile:
    documents: tuple[JsonDocument, ...] = ()
    """The JSON objects at the top level. A client that appends its results writes several."""
    error: str | None = None
    """Why the file, or its part after `documents`, cannot be parsed."""


def parse_file(path: Path | str, *, is_shallow: bool = False) -> ParsedJsonFile:
    """Never raises. Large values that no parser needs may be replaced by None.

    With `is_shallow`, the items of a document's arrays and objects may be left encoded, which takes half the time.
    """
    try:
        content = _load_content(path)
        try:
            if isinstance(content, bytes):
                return ParsedJsonFile(((_decode_top_level if is_shallow else _decode_object)(content),))
            return ParsedJsonFile((_decode_values(_decode_fields(content)),))
        except ValueError, msgspec.DecodeError:
            return _parse_leniently(bytes(content))
    except OSError as error:
        return ParsedJsonFile(error=f"it cannot be opened ({error.strerror})")
    except RecursionError:
        return ParsedJsonFile(error="it is nested too deeply")


def read_json[T](path: Path, value_type: type[T]) -> T | None:
    """Decode `path` as `value_type`, or return None. Only the fields of `value_type` are loaded into memory."""
    try:
        return msgspec.json.decode(_load_content(path), type=value_type)
    except OSError, ValueError, RecursionError, msgspec.DecodeError:
        return None


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, msgspec.json.format(msgspec.json.encode(value)))


def read_head(path: Path) -> bytes:
    """Return the start of a file, or nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def is_truncated(path: Path | str) -> bool:
    """Whether an existing file lacks the closing brace of a JSON object. It reads only the file's end."""
    try:
        with FileIO(path) as file:
            tail = os.pread(file.fileno(), _TAIL_BYTES, max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return not tail.rstrip(b" \t\r\n\0").endswith(b"}")
    except OSError:
        return False


def get_nested(value: Any, *keys: str) -> Any:
    """Return `value[key][key]...`, or None where a key is missing or a value is not an object."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def get_list(document: Any, key: str) -> list[Any]:
    value = get_nested(document, key)
    return value if isinstance(value, list) else []


def _load_content(path: Path | str) -> bytes | mmap.mmap:
    """Map a large file, and read a small one, which is faster."""
    with FileIO(path) as file:
        if (size := os.fstat(file.fileno()).st_size) < _MIN_MAPPED_BYTES:
            return file.read(size)
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def _decode_values(fields: dict[str, msgspec.Raw]) -> JsonDocument:
    """One call decodes all values, which takes half the time of a call for each."""
    values = [raw if len(raw) <= _MAX_VALUE_BYTES or key in _LARGE_KEYS else None for key, raw in fields.items()]
    return dict(zip(fields, msgspec.json.decode(msgspec.json.encode(values)), strict=True))


def _parse_leniently(content: bytes) -> ParsedJsonFile:
    text = content.decode(json.detect_encoding(content), errors="replace")
    if not text or text.isspace():
        return ParsedJsonFile(error="it is empty")
    documents: list[JsonDocument] = []
    try:
        documents.extend(value for value in _iterate_values(text) if isinstance(value, dict))
    except ValueError as error:
        return ParsedJsonFile(tuple(documents), str(error))
    return ParsedJsonFile(tuple(documents))


def _iterate_values(text: str) -> Iterator[Any]:
    decoder, offset = json.JSONDecoder(), 0
    while (whitespace := _WHITESPACE.match(text, offset)) and whitespace.end() < len(text):
        value, offset = decoder.raw_decode(text, whitespace.end())
        yield value
