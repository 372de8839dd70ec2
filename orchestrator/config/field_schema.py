"""Derives the schema of each field of a config model from its type annotation."""

from collections.abc import Callable, Collection
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import NODEFAULT, Meta, Struct

from orchestrator.config.fields import AfterValidator, BeforeValidator, OneOf, PartialModel
from orchestrator.model.records import replace

FieldKind = Literal["block", "list", "map", "text", "integer", "number", "boolean", "any"]

_SCALAR_KINDS: dict[Any, FieldKind] = {str: "text", int: "integer", float: "number", bool: "boolean", Any: "any"}
_INTERNAL_FIELDS = ("given", "warnings")


class FieldSchema(Struct, frozen=True):
    kind: FieldKind
    inner: Any = None
    """The model class of a block, or the schema of the items of a list or map."""
    choices: Collection[str] = ()
    """For text, the only allowed values. For other kinds, strings that are also allowed."""
    nullable: bool = False
    allows_map: bool = False
    """A free-form map is also allowed."""
    constraints: Meta | None = None
    before: Callable[[Any], Any] | None = None
    after: Callable[[Any], Any] | None = None


def _apply_metadata(schema: FieldSchema, metadata: Any) -> FieldSchema:
    match metadata:
        case PartialModel(model):
            return FieldSchema("block", model)
        case OneOf(choices):
            return replace(schema, choices=choices)
        case BeforeValidator(apply):
            return replace(schema, before=apply)
        case AfterValidator(apply):
            return replace(schema, after=apply)
    return replace(schema, constraints=metadata)


@cache
def _parse_annotation(annotation: Any) -> FieldSchema:
    if annotation in _SCALAR_KINDS:
        return FieldSchema(_SCALAR_KINDS[annotation])
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        schema = _parse_annotation(args[0])
        for metadata in args[1:]:
            schema = _apply_metadata(schema, metadata)
        return schema
    if origin in (Union, UnionType):
        first, *others = schemas = [_parse_annotation(arg) for arg in args if arg is not NoneType]
        return replace(
            first,
            choices=tuple(choice for schema in schemas for choice in schema.choices),
            nullable=NoneType in args,
            allows_map=any(schema.kind == "map" for schema in others),
        )
    if origin is Literal:
        return FieldSchema("text", choices=args)
    if origin in (tuple, dict):
        return (
            FieldSchema("list", _parse_annotation(args[0]))
            if origin is tuple
            else FieldSchema("map", _parse_annotation(args[1]))
        )
    return FieldSchema("block", annotation)


@cache
def get_field_schemas(block: type[Struct]) -> dict[str, FieldSchema]:
    """Return the schema of each key that a file may set in `block`."""
    return {
        name: _parse_annotation(kind) for name, kind in block.__annotations__.items() if name not in _INTERNAL_FIELDS
    }


@cache
def get_field_defaults(block: type[Struct]) -> dict[str, Any]:
    """Return the default of each optional key. The default of a map or a nested model is given as None."""
    # `structs.fields` would resolve every annotation again, which takes a millisecond per model.
    defaults = zip(block.__struct_fields__[::-1], block.__struct_defaults__[::-1], strict=False)
    return {
        name: value if isinstance(value, str | int | float | tuple) else None
        for name, value in defaults
        if value is not NODEFAULT
    }


def differs_from_default(block: Struct, key: str) -> bool:
    return getattr(block, key) not in (None, {}, (), get_field_defaults(type(block)).get(key))
