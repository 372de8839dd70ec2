"""JSON encoding and decoding of stored files and messages."""

import codecs
from typing import Any

import msgspec

from orchestrator.model.errors import SlurmserveError

FORMAT = 2
"""The version that a stored file carries in its `format` key. Format 1 had absolute paths in job directories."""

SHARED_FORMAT = 1
"""The format version of data that other installations also read: the image cache, daemon locks and API objects.

Increment it only when one of those changes, because an older release rejects a newer file.
"""


class FormatError(SlurmserveError):
    code = "stored_format"


class NewerFormatError(FormatError):
    pass


class _FormatHeader(msgspec.Struct):
    format: int = FORMAT


def encode_json(value: object) -> bytes:
    """Return `value` as one line of JSON, including the newline."""
    return msgspec.json.encode(value) + b"\n"


def to_builtins(value: object) -> Any:
    return msgspec.to_builtins(value)


def decode_json[T](data: bytes, record_type: type[T], *, where: str = "") -> T:
    """Parse a stored object. Raise FormatError, naming `where`, if it is corrupt or has a newer format."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        version = msgspec.json.decode(data, type=_FormatHeader).format
        if version > FORMAT:
            raise NewerFormatError(
                f"has format {version}, and this release reads up to {FORMAT}", where=where, hint="Upgrade slurmserve."
            )
        return msgspec.json.decode(data, type=record_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"is damaged: {error}", where=where) from error


def decode_json_lines[T](data: bytes, record_type: type[T]) -> list[T]:
    """Parse JSON lines, skipping lines that a crash or a full disk left incomplete."""
    values = []
    for line in data.split(b"\n")[:-1]:
        try:
            values.append(msgspec.json.decode(line, type=record_type))
        except msgspec.DecodeError, UnicodeDecodeError:
            continue
    return values
