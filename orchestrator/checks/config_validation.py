"""Validates an engine's configuration file against a description of the pydantic classes that will load it.

The description comes from source code, so anything that it does not settle passes.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any
lazy import ast

from msgspec import Struct

from orchestrator.config.problems import find_closest_match, suggest_choice
from orchestrator.config.yaml_tree import KeyPath, format_key_path
from orchestrator.model.secret_names import is_secret_name
lazy from orchestrator.model.secrets import MASK

_FIELDLESS_BASES = ("BaseModel", "ABC", "object")
_BOOLEAN_WORDS = ("true", "false", "t", "f", "yes", "no", "y", "n", "on", "off", "0", "1", "0.0", "1.0")
_SCALAR_TYPES = {
    **dict.fromkeys(("int", "PositiveInt", "NonNegativeInt"), "a whole number"),
    **dict.fromkeys(("float", "PositiveFloat", "NonNegativeFloat"), "a number"),
    "bool": "true or false",
}


class ClassDefinition(Struct):
    bases: list[str]
    fields: dict[str, str]
    """The source text of each annotation."""
    converted_fields: list[str]
    """The fields that a validator sees before their type is checked."""
    converts_input: bool
    """A validator sees all keys before their types are checked."""
    extra: str
    """The value of pydantic's `extra` setting, if the class sets it."""


class ConfigModelInspection(Struct):
    classes: dict[str, ClassDefinition] = {}
    type_aliases: dict[str, str] = {}
    mentioned_keys: frozenset[str] = frozenset()
    """Every identifier that the code which reads the file has as a string."""
    consumed_keys: frozenset[str] = frozenset()
    """Those that the code removes from a map, or declares as a field's alias."""
    error: str = ""


class ConfigKeyError(Struct, frozen=True):
    keys: KeyPath
    is_unknown_key: bool
    message: str
    fix: str
    is_certain: bool
    """False if the engine's own code may convert the key or the value first."""


class _AcceptedTypes(Struct):
    """The members of a union."""

    scalars: list[str] = []
    choices: list[Any] = []
    classes: list[str] = []
    is_open: bool = False
    """A member is not understood, so any value may be valid."""


def validate_config(
    model: ConfigModelInspection, root_class: str, config: Mapping[str, Any]
) -> Iterator[ConfigKeyError]:
    return _validate_block(model, [root_class], config, ())


def _list_ancestors(model: ConfigModelInspection, name: str) -> list[str]:
    """Return `name` and its base classes, the nearest first."""
    bases = model.classes[name].bases if name in model.classes else []
    return [name, *(ancestor for base in bases if base != name for ancestor in _list_ancestors(model, base))]


def _forbids_unknown_keys(model: ConfigModelInspection, name: str) -> bool:
    ancestors = [ancestor for ancestor in _list_ancestors(model, name) if ancestor not in _FIELDLESS_BASES]
    if not model.classes.keys() >= set(ancestors):
        return False
    return next(filter(None, (model.classes[ancestor].extra for ancestor in ancestors)), "") == "forbid"


def _validate_block(
    model: ConfigModelInspection, class_names: list[str], block: Mapping[str, Any], parent_keys: KeyPath
) -> Iterator[ConfigKeyError]:
    """A key is valid if one of `class_names` accepts it."""
    names = dict.fromkeys(ancestor for name in class_names for ancestor in _list_ancestors(model, name))
    definitions = [model.classes[name] for name in names if name in model.classes]
    is_strict = all(_forbids_unknown_keys(model, name) for name in class_names)
    for key, value in block.items():
        keys = (*parent_keys, key)
        annotations = [definition.fields[key] for definition in definitions if key in definition.fields]
        if not annotations:
            if is_strict and key not in model.consumed_keys:
                yield from _describe_unknown_key(model, keys, definitions)
            continue
        accepted = _AcceptedTypes()
        for annotation in annotations:
            _collect_types(model, ast.parse(annotation, mode="eval").body, accepted)
        if accepted.is_open or value is None:
            continue
        is_converted = any(key in definition.converted_fields for definition in definitions)
        if isinstance(value, Mapping) and accepted.classes:
            for error in _validate_block(model, accepted.classes, value, keys):
                if not is_converted or error.keys[-1] not in model.mentioned_keys:
                    yield error
        elif not is_converted and not _is_accepted(value, accepted):
            is_certain = not any(definition.converts_input for definition in definitions)
            yield _describe_invalid_value(keys, value, accepted, is_certain=is_certain)


def _collect_types(model: ConfigModelInspection, node: ast.expr, accepted: _AcceptedTypes) -> None:
    members: list[ast.expr] = []
    match node:
        case ast.Constant(value=None):
            pass
        case ast.BinOp(left, ast.BitOr(), right):
            members = [left, right]
        case ast.Subscript(ast.Name("Optional" | "Union" | "Annotated" | "Literal" as form), inner):
            members = list(inner.elts) if isinstance(inner, ast.Tuple) else [inner]
            if form == "Literal":
                accepted.choices += [member.value for member in members if isinstance(member, ast.Constant)]
                members = [member for member in members if not isinstance(member, ast.Constant)]
            elif form == "Annotated":
                accepted.is_open |= "Validator" in ast.unparse(inner)
                members = members[:1]
        case ast.Name(name) if name in _SCALAR_TYPES:
            accepted.scalars.append(_SCALAR_TYPES[name])
        case ast.Name(name) if name in model.type_aliases:
            members = [ast.parse(model.type_aliases[name], mode="eval").body]
        case ast.Name(name) if "BaseModel" in _list_ancestors(model, name):
            accepted.classes += [other for other in model.classes if name in _list_ancestors(model, other)]
        case _:
            accepted.is_open = True
    for member in members:
        _collect_types(model, member, accepted)


def _is_accepted(value: Any, accepted: _AcceptedTypes) -> bool:
    """As in pydantic's lax mode, a number or a boolean may be given as text."""
    text = str(int(value) if isinstance(value, bool) else value).strip()
    matches = {
        "true or false": text.lower() in _BOOLEAN_WORDS,
        "a whole number": re.fullmatch(r"[-+]?[\d_]+(\.0*)?(e\+\d+)?", text),
        "a number": re.fullmatch(r"[-+]?([\d_]*\.?\d+\.?(e[-+]?\d+)?|inf|nan)", text, re.IGNORECASE),
    }
    return value in accepted.choices or any(matches[kind] for kind in accepted.scalars)


def _describe_unknown_key(
    model: ConfigModelInspection, keys: KeyPath, definitions: list[ClassDefinition]
) -> Iterator[ConfigKeyError]:
    key = str(keys[-1])
    is_mentioned = key in model.mentioned_keys
    owners = [name for name, definition in model.classes.items() if key in definition.fields]
    if is_mentioned and not owners:
        return
    parents = [
        field
        for definition in model.classes.values()
        for field, annotation in definition.fields.items()
        if set(owners).intersection(re.findall(r"\w+", annotation)) and not field.startswith("_")
    ]
    match = find_closest_match(key, (field for definition in definitions for field in definition.fields), cutoff=0.8)
    fix = f"Did you mean `{match}`?" if match else "Remove it, or use an image that has it."
    fix = f"Check its indentation: `{parents[0]}` has such a key." if parents else fix
    yield ConfigKeyError(keys, True, f"has no key `{format_key_path(keys)}`", fix, is_certain=not is_mentioned)


def _describe_invalid_value(keys: KeyPath, value: Any, accepted: _AcceptedTypes, *, is_certain: bool) -> ConfigKeyError:
    text = "a map" if isinstance(value, Mapping) else "a list" if isinstance(value, list) else f"`{str(value)[:60]}`"
    text = MASK if is_secret_name(str(keys[-1])) else text
    if accepted.choices and not accepted.scalars:
        message = f"has no choice {text} for `{format_key_path(keys)}`"
        fix = suggest_choice(str(value), list(dict.fromkeys(map(str, accepted.choices))))
    else:
        kinds = dict.fromkeys([*accepted.scalars, *map(repr, accepted.choices), *["a map"] * bool(accepted.classes)])
        message, fix = f"needs {' or '.join(kinds)} for `{format_key_path(keys)}`, not {text}", "Correct the value."
    return ConfigKeyError(keys, False, message, fix, is_certain)
