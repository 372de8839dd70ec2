"""Masks secrets by structure. In the encoded form of a value, a secret could match a key or a number."""

import re
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin, get_type_hints
lazy import json

import msgspec

from orchestrator.model.codec import to_builtins
from orchestrator.model.secrets import MASK, SecretRedactor

_FIELD_NAME = re.compile(r"[a-z]+(?:_[a-z0-9]+)*")
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*[\[{]")
_JSON_TOKEN = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"|[^"]++|"')
_JSON_SYNTAX = re.compile(rb"(?:true|false|null|NaN|Infinity|[\s\[\]{}:,\d.eE+-]++)*+")
_INTEGER_VALUE = re.compile(rb"(\s*:\s*)(\d+)(?![\d.eE])")


def mask_to_builtins(value: object, redactor: SecretRedactor) -> Any:
    """Return `value` as JSON-compatible builtins, with the secrets in its strings masked."""
    return _mask_value(value, redactor, "")


def mask_record[T](value: T, redactor: SecretRedactor) -> T:
    """Return a copy of the record `value` with its secrets masked."""
    return msgspec.convert(mask_to_builtins(value, redactor), type(value))


def _mask_value(value: Any, redactor: SecretRedactor, name: str) -> Any:
    """`name` is the key or the flag that `value` belongs to."""
    if redactor.is_secret_field(name, value):
        return MASK
    if isinstance(value, str):
        return redactor(value)
    if isinstance(value, Mapping):
        return {_mask_key(key, redactor): _mask_value(item, redactor, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [
            _mask_value(item, redactor, flag if isinstance(flag, str) and flag[:2] == "--" else name)
            for flag, item in pairwise(("", *value))
        ]
    encoded = to_builtins(value)
    if isinstance(encoded, dict):
        identifier_fields = _get_identifier_fields(value.__class__)
        return {
            key: item if key in identifier_fields else _mask_value(getattr(value, key, item), redactor, "")
            for key, item in encoded.items()
        }
    return encoded


@cache
def _get_identifier_fields(record_type: type) -> frozenset[str]:
    """Return the fields that hold a literal or a point's name. Masking those would corrupt the record."""
    return frozenset(
        name
        for name, hint in get_type_hints(record_type).items()
        if name == "point" or any(get_origin(member) is Literal for member in (hint, *get_args(hint)))
    )


def _mask_key(key: object, redactor: SecretRedactor) -> object:
    return redactor(key) if isinstance(key, str) and not _FIELD_NAME.fullmatch(key) else key


def encode_secrets(redactor: SecretRedactor) -> list[bytes]:
    """Return the secrets of `redactor` as bytes, excluding generated credentials, for a fast search in JSON."""
    return [secret.encode() for secret in {*redactor.values, *redactor.secrets}]


def mask_json_bytes(data: bytes, redactor: SecretRedactor) -> bytes:
    """Mask JSON or JSON lines with asterisks, keeping its length, its syntax, its field names and its numbers.

    `data` may be truncated or hold `Infinity`. Any other content is masked as text.
    """
    if not _JSON_START.match(data) or not any(secret in data for secret in encode_secrets(redactor)):
        return redactor.mask_bytes(data)
    output, name = bytearray(), ""
    for match in _JSON_TOKEN.finditer(data):
        token = match[0]
        if (text := _decode_string(token)) is None:
            output += _mask_syntax_token(token, redactor, name)
            continue
        is_key = data[match.end() : match.end() + 64].lstrip().startswith(b":")
        if is_key and _FIELD_NAME.fullmatch(text):
            output += token
        else:
            output += _mask_string_token(token, text, redactor, "" if is_key else name)
        name = text if is_key or text[:2] == "--" else ""
    return bytes(output)


def _decode_string(token: bytes) -> str | None:
    try:
        return str(json.loads(token.decode())) if token[:1] == b'"' else None
    except ValueError:
        return None


def _mask_string_token(token: bytes, text: str, redactor: SecretRedactor, name: str) -> bytes:
    original = text.encode(errors="surrogatepass")
    masked = b"*" * len(original) if redactor.is_secret_field(name, text) else redactor.mask_bytes(original)
    if masked == original:
        return token
    encoded = json.dumps(masked.decode(errors="surrogatepass"), ensure_ascii=False)
    return encoded.encode(errors="backslashreplace").ljust(len(token))


def _mask_syntax_token(token: bytes, redactor: SecretRedactor, name: str) -> bytes:
    if not _JSON_SYNTAX.fullmatch(token):
        return redactor.mask_bytes(token)
    number = _INTEGER_VALUE.match(token)
    if number and len(number[2]) > 1 and redactor.is_secret_field(name, number[2].decode()):
        return b'%s"%s"%s' % (number[1], b"*" * (len(number[2]) - 2), token[number.end() :])
    return token
