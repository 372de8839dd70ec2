"""Builds config models from built-in values, and collects every value that violates its schema.

pydantic could do this, but importing it and building the recipe model takes longer than the rest of `plan`.
"""

import contextlib
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from orchestrator.config.field_schema import FieldSchema, get_field_defaults, get_field_schemas
from orchestrator.config.fields import ConfigModel
from orchestrator.config.yaml_tree import KeyPath

BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
KIND_DESCRIPTIONS = {
    "block": "a map",
    "map": "a map",
    "list": "a list",
    "text": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
_CONSTRAINTS: dict[str, tuple[Callable[[Any, Any], object], str]] = {
    "gt": (operator.gt, "greater than {}"),
    "ge": (operator.ge, "greater than or equal to {}"),
    "lt": (operator.lt, "less than {}"),
    "le": (operator.le, "less than or equal to {}"),
    "min_length": (lambda text, min_length: len(text) >= min_length, "text that is not empty"),
    "pattern": (lambda text, pattern: re.fullmatch(pattern, text), "text that matches '{}'"),
}


class FieldError(Struct, frozen=True):
    """An invalid value. If both `expected` and `validator_message` are empty, a required key is missing."""

    keys: KeyPath
    schema: FieldSchema
    value: Any = None
    expected: str = ""
    validator_message: str = ""
    """The message of the ValueError that the field's validator raised."""


class _TypeMismatchError(Exception):
    """The argument describes the expected value."""


def _parse_number(value: Any, *, is_integer: bool) -> int | float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        if is_integer and not isinstance(value, float):
            return int(re.sub(r"\.0+$", "", value) if isinstance(value, str) else value)
        if not math.isfinite(number := float(value)):
            raise _TypeMismatchError("a finite number")
        return number if not is_integer else int(number) if number.is_integer() else None
    return None


def _parse_scalar(value: Any, schema: FieldSchema) -> Any:
    parsed: Any
    if schema.kind == "text":
        parsed = value if isinstance(value, str) and not schema.choices else None
    elif schema.kind == "boolean":
        parsed = BOOLEAN_WORDS.get(str(value).lower()) if isinstance(value, str | int) else None
    else:
        parsed = _parse_number(value, is_integer=schema.kind == "integer")
    if parsed is None:
        raise _TypeMismatchError("" if schema.kind == "text" and schema.choices else KIND_DESCRIPTIONS[schema.kind])
    for name, (predicate, expected) in _CONSTRAINTS.items() if schema.constraints else ():
        if (bound := getattr(schema.constraints, name)) is not None and not predicate(parsed, bound):
            raise _TypeMismatchError(expected.format(bound))
    return parsed


def _describe_alternatives(expected: str, schema: FieldSchema) -> str:
    *first, last = filter(None, (expected, *map(repr, schema.choices), "a map" * schema.allows_map))
    return f"{', '.join(first)} or {last}" if first else last


class ModelBuilder:
    def __init__(self) -> None:
        self.errors: list[FieldError] = []

    def build_fields(self, data: Mapping[str, Any], block: type[Struct], keys: KeyPath = ()) -> dict[str, Any]:
        """Return the valid fields of `data`, and record an error for each other one. `data` has no unknown keys."""
        schemas, values = get_field_schemas(block), {}
        missing = schemas.keys() - get_field_defaults(block) - data.keys()
        self.errors += [FieldError((*keys, name), schemas[name]) for name in schemas if name in missing]
        for name, value in data.items():
            error_count = len(self.errors)
            built = self._build_field(value, schemas[name], (*keys, name))
            if len(self.errors) == error_count:
                values[name] = built
        return values

    def _build_field(self, value: Any, schema: FieldSchema, keys: KeyPath) -> Any:
        if (
            schema.kind == "any"
            or (value is None and schema.nullable)
            or (isinstance(value, str) and value in schema.choices)
            or (schema.allows_map and isinstance(value, dict))
        ):
            return value
        error_count = len(self.errors)
        try:
            value = schema.before(value) if schema.before else value
            built = self._convert_value(value, schema, keys)
            return schema.after(built) if schema.after and len(self.errors) == error_count else built
        except _TypeMismatchError as error:
            self.errors.append(FieldError(keys, schema, value, expected=_describe_alternatives(error.args[0], schema)))
        except ValueError as error:
            self.errors.append(FieldError(keys, schema, value, validator_message=str(error)))
        return None

    def _convert_value(self, value: Any, schema: FieldSchema, keys: KeyPath) -> Any:
        if schema.kind not in ("block", "map", "list"):
            return _parse_scalar(value, schema)
        if schema.kind == "list" and isinstance(value, list):
            return tuple(self._build_field(item, schema.inner, (*keys, index)) for index, item in enumerate(value))
        if schema.kind == "list" or not isinstance(value, dict):
            raise _TypeMismatchError(KIND_DESCRIPTIONS[schema.kind])
        if schema.kind == "map":
            return {key: self._build_field(item, schema.inner, (*keys, key)) for key, item in value.items()}
        error_count = len(self.errors)
        values = self.build_fields(value, schema.inner, keys)
        if issubclass(schema.inner, ConfigModel) and len(self.errors) == error_count:
            return schema.inner(given=frozenset(values), **values)
        return values
