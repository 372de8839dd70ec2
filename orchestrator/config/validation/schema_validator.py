"""Validates a YAML tree against a config model, and reports errors with the file's own key names and lines."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.config.field_schema import FieldSchema, get_field_schemas
from orchestrator.config.fields import ConfigModel
from orchestrator.config.problems import ConfigProblem, find_closest_match, make_problem, suggest_choice
from orchestrator.config.validation.model_builder import KIND_DESCRIPTIONS, FieldError, ModelBuilder
from orchestrator.config.yaml_tree import KeyPath, RawScalar, YamlMap, find_location, format_key_path, to_plain, to_text
from orchestrator.model.secret_names import is_secret_name

_MAX_SUGGESTIONS = 50
_NUMERIC_KINDS = ("integer", "number")


def _iterate_key_paths(block: Any, keys: KeyPath = ()) -> Iterator[KeyPath]:
    for name, schema in get_field_schemas(block).items():
        yield (*keys, name)
        if schema.kind == "block":
            yield from _iterate_key_paths(schema.inner, (*keys, name))


class SchemaValidator[M: ConfigModel]:
    """Validates one tree. `data` is the tree as built-in values, without its unknown keys.

    `other_keys` lists, by block, the keys outside the model that an error may suggest.
    """

    def __init__(self, tree: YamlMap, model: type[M], other_keys: Mapping[KeyPath, tuple[str, ...]]) -> None:
        self.problems: list[ConfigProblem] = []
        self.valid_fields: dict[str, Any] = {}
        """The valid top-level keys, with their values."""
        self.invalid_keys: set[str] = set()
        """The top-level keys that contain an invalid value."""
        self._tree, self._model, self._other_keys = tree, model, other_keys
        self.data: dict[str, Any] = self._coerce_block(tree, model, ())

    def validate(self) -> M | None:
        """Return the model, or None after adding the errors to `problems`."""
        builder = ModelBuilder()
        self.valid_fields = builder.build_fields(self.data, self._model)
        if not builder.errors:
            return self._model(given=frozenset(self.valid_fields), **self.valid_fields)
        errors_by_key: dict[KeyPath, FieldError] = {}
        for error in builder.errors:
            # A shorthand such as `4x8` has no nested keys to point to.
            depth = (
                max(find_location(self._tree, error.keys)[1], 1) if error.expected or error.validator_message else None
            )
            errors_by_key.setdefault(error.keys[:depth], error)
        self.invalid_keys = {str(keys[0]) for keys in errors_by_key}
        self.problems += [self._describe_field_error(keys, error) for keys, error in errors_by_key.items()]
        return None

    def _coerce_value(self, value: Any, schema: FieldSchema, keys: KeyPath) -> Any:
        kind = schema.kind
        if kind == "block" and isinstance(value, YamlMap):
            return self._coerce_block(value, schema.inner, keys)
        if kind == "map" and isinstance(value, YamlMap):
            empty = "" if schema.inner.kind == "text" else None
            return {
                str(key): empty if item is None else self._coerce_value(item, schema.inner, keys)
                for key, item in value.items()
            }
        if kind == "list" and isinstance(value, list):
            return [self._coerce_value(item, schema.inner, (*keys, index)) for index, item in enumerate(value)]
        if kind == "list" and schema.before and schema.inner.kind == "block":
            return self._coerce_value(value, schema.inner, keys)
        if schema.choices and isinstance(value, str) and value.lower() in schema.choices:
            return value.lower()
        if kind in _NUMERIC_KINDS and isinstance(to_plain(value), float) and ":" not in to_text(value):
            return to_plain(value)
        # Parse from the source text, so that `yes` is not a number and `010` is decimal.
        if kind == "text" or (kind in (*_NUMERIC_KINDS, "list") and isinstance(value, bool | RawScalar)):
            return to_plain(to_text(value))
        return to_plain(value)

    def _coerce_block(self, node: YamlMap, block: Any, keys: KeyPath) -> dict[str, Any]:
        schemas = get_field_schemas(block)
        data: dict[str, Any] = {}
        for key, value in node.items():
            if key not in schemas:
                self.problems.append(self._describe_unknown_key(key, keys, schemas))
            elif value == "" and schemas[key].nullable:
                data[key] = None  # A template yields an empty string for an unset variable.
            elif value is not None or schemas[key].nullable:
                data[key] = self._coerce_value(value, schemas[key], (*keys, key))
        return data

    def _describe_unknown_key(self, key: Any, keys: KeyPath, schemas: dict[str, FieldSchema]) -> ConfigProblem:
        parent, _ = find_location(self._tree, keys)
        parent_text = f" under `{parent.key}`" if parent else ""
        fix = ""
        if len(self.problems) < _MAX_SUGGESTIONS:
            known_keys = [*self._other_keys.get(keys, ()), *schemas]
            valid_paths = [format_key_path(path) for path in _iterate_key_paths(self._model) if path[-1] == key]
            valid_paths += [format_key_path((*path, key)) for path, names in self._other_keys.items() if key in names]
            if valid_paths and not find_closest_match(str(key), known_keys, cutoff=0.85):
                fix = f"Check its indentation: it belongs at `{min(valid_paths, key=len)}`."
            else:
                fix = suggest_choice(str(key), known_keys)
        return make_problem(self._tree, (*keys, key), "unknown-key", f"unknown key `{key}`{parent_text}", fix)

    def _describe_field_error(self, keys: KeyPath, error: FieldError) -> ConfigProblem:
        if not error.expected and not error.validator_message:
            return make_problem(self._tree, keys, "missing-key", f"`{format_key_path(keys)}` is missing", "Add it.")
        location, _ = find_location(self._tree, keys)
        name = (
            location.key
            if location and location.key != keys[-1] and isinstance(keys[-1], str)
            else format_key_path(keys)
        )
        if error.validator_message:
            return make_problem(self._tree, keys, "bad-value", f"`{name}`: {error.validator_message}")
        value, schema, fix = error.value, error.schema, ""
        if isinstance(value, str) and value.startswith(("@dram.", "@fabric.")):
            fix = "This is a fragment: its launcher fills such values in."
        elif isinstance(value, str) and (match := schema.choices and find_closest_match(value, schema.choices)):
            fix = f"Did you mean `{match}`?"
        elif error.expected == KIND_DESCRIPTIONS["text"] and isinstance(value, dict | list):
            fix = "Put it in quotes."
        message = f"`{name}` must be {error.expected}, not {_format_value(name, value, schema)}"
        return make_problem(self._tree, keys, "bad-value", message, fix)


def _format_value(name: str, value: Any, schema: FieldSchema) -> str:
    """Format a value for an error. Collections, and text given for one, may hold secrets: only their type is
    shown."""
    if isinstance(value, str) and schema.kind in ("block", "map", "list"):
        return "text"
    if isinstance(value, dict | list):
        return "a map" if isinstance(value, dict) else "a list"
    return "this" if is_secret_name(name.rpartition(".")[2]) else json.dumps(value, ensure_ascii=False)[:80]
