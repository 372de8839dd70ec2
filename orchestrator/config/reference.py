"""Generates the JSON Schema and docs/reference.md from the config models and their docstrings.

`python -m orchestrator.config.reference` prints the page.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.field_schema import FieldSchema, get_field_defaults, get_field_schemas
from orchestrator.config.fields import ConfigModel
from orchestrator.config.recipe import Recipe
from orchestrator.config.validation import unsupported_keys
from orchestrator.config.validation.consistency import BENCHMARK_KEYS
from orchestrator.config.variants import OVERRIDE_PREFIX, ZIP_PREFIX
from orchestrator.model.policy import ConcurrencySearchPolicy, JobPolicy

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_SCALAR_TYPES = ["string", "number", "boolean", "null"]
_KIND_LABELS = {"boolean": "bool", "integer": "number"}
_JSON_TYPES = {"text": ["string", "number", "boolean"], "integer": "integer", "number": "number", "boolean": "boolean"}
_CONSTRAINT_KEYWORDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "min_length": "minLength",
    "pattern": "pattern",
}
_POLICY_SCHEMA_NAMES: dict[type, str] = {JobPolicy: "Policy", ConcurrencySearchPolicy: "Search"}


def _get_schema_name(model: type) -> str:
    """Return the name of `model` in the published JSON Schema."""
    return _POLICY_SCHEMA_NAMES.get(model) or model.__name__.removesuffix("Config")


@cache
def _read_field_docstrings(block: type) -> dict[str, str]:
    definition = ast.parse(inspect.getsource(block)).body[0]
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _collect_models(block: Any, path: str, seen: dict[Any, str]) -> dict[Any, str]:
    """Add `block` and every model nested in it to `seen`, each with the first key path that leads to it."""
    if block not in seen:
        seen[block] = path
        for name, schema in get_field_schemas(block).items():
            inner = schema.inner if schema.kind == "list" else schema
            if inner.kind == "block":
                _collect_models(inner.inner, f"{path}.{name}".lstrip(".") + "[]" * (inner is not schema), seen)
    return seen


def build_json_schema(model: type[ConfigModel]) -> dict[str, Any]:
    """Return the JSON Schema of a schema 2 recipe file with its variants, or of a cluster file."""
    definitions = {_get_schema_name(block): _build_definition(block) for block in _collect_models(model, "", {})}
    root_definition = definitions[_get_schema_name(model)]
    root: dict[str, Any] = {"$ref": f"#/$defs/{_get_schema_name(model)}"}
    if model is Recipe:
        inherited = {"schema": {"const": 2}, "sweep": {"type": "object", "additionalProperties": {"type": "array"}}}
        root_definition["properties"] |= inherited
        root_definition["patternProperties"] = {"^x-": {}}
        # `base` may omit required keys that its overrides supply.
        base = {key: value for key, value in root_definition.items() if key != "required"}
        family = {
            "properties": {"base": base, **inherited},
            "patternProperties": {f"^({OVERRIDE_PREFIX}|{ZIP_PREFIX})": {"type": ["object", "null"]}, "^x-": {}},
            "additionalProperties": False,
        }
        root = {"if": {"required": ["base"]}, "then": family, "else": root}
    return {"$schema": _DIALECT, "title": f"slurmserve {_get_schema_name(model).lower()}", **root, "$defs": definitions}


def _build_definition(block: Any) -> dict[str, Any]:
    defaults = get_field_defaults(block)
    keys = {
        name: {"description": _read_field_docstrings(block)[name]}
        | ({} if defaults.get(name) is None else {"default": defaults[name]})
        | {"anyOf": [*_iterate_alternatives(schema), *([{"type": "null"}] if name in defaults else [])]}
        for name, schema in get_field_schemas(block).items()
    }
    definition = {"type": "object", "properties": keys, "additionalProperties": False}
    required = [name for name in keys if name not in defaults]
    return definition | {key: value for key, value in (("description", block.__doc__), ("required", required)) if value}


def _iterate_alternatives(schema: FieldSchema) -> Iterator[dict[str, Any]]:
    """Yield each JSON form that the loader accepts, including shorthands such as `4x8` and `engine: vllm`."""
    if schema.choices:
        yield {"enum": list(schema.choices)}
    if schema.allows_map:
        yield {"type": "object"}
    if schema.kind == "block":
        yield {"$ref": f"#/$defs/{_get_schema_name(schema.inner)}"}
        if schema.before:
            yield from _iterate_alternatives(next(iter(get_field_schemas(schema.inner).values())))
    elif schema.kind == "list":
        yield {"type": "array", "items": {"anyOf": list(_iterate_alternatives(schema.inner))}}
        if schema.before:
            yield from (
                _iterate_alternatives(schema.inner)
                if schema.inner.kind == "block"
                else [{"type": ["string", "number", "boolean"]}]
            )
    elif schema.kind == "map":
        yield {"type": "object"} | (
            {"additionalProperties": {"type": _SCALAR_TYPES}} if schema.inner.kind == "text" else {}
        )
    elif schema.kind != "text" or not schema.choices:
        bounds = {keyword: getattr(schema.constraints, name, None) for name, keyword in _CONSTRAINT_KEYWORDS.items()}
        yield {"type": _JSON_TYPES[schema.kind]} | {
            keyword: bound for keyword, bound in bounds.items() if bound is not None
        }


def _format_default(block: Any, name: str) -> str:
    if name not in get_field_defaults(block):
        return "required"
    value = get_field_defaults(block)[name]
    return "" if value in (None, "", ()) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _format_type(schema: FieldSchema, blocks: dict[Any, str]) -> str:
    if schema.kind == "block":
        return f"[map](#{blocks[schema.inner].replace('.', '').replace('[]', '')})"
    if schema.kind == "list":
        return f"list of {_format_type(schema.inner, blocks)}"
    choices = [f"`{choice}`" for choice in schema.choices]
    return ", ".join(
        choices if schema.kind == "text" and choices else [_KIND_LABELS.get(schema.kind, schema.kind), *choices]
    )


def _render_tables(model: type[ConfigModel], blocks: dict[Any, str]) -> Iterator[str]:
    earlier = set(blocks)
    for block, path in list(_collect_models(model, "", blocks).items()):
        if block in earlier:
            continue
        yield (f"### {path.replace('roles.prefill', 'roles.ROLE')}\n" if path else f"## {_get_schema_name(model)}\n")
        if block.__doc__:
            yield f"{block.__doc__}\n"
        yield "| Key | Type | Default | Meaning |\n| --- | --- | --- | --- |"
        for name, schema in get_field_schemas(block).items():
            kind = _format_type(schema, blocks).replace("#rolesprefill", "#rolesrole")
            yield f"| `{name}` | {kind} | {_format_default(block, name)} | {_read_field_docstrings(block)[name]} |"
        yield ""


def render_reference_page() -> str:
    blocks: dict[Any, str] = {}
    common = frozenset.intersection(*BENCHMARK_KEYS.values())
    lines = [
        "# Recipe and cluster reference\n",
        "This page lists every key of a schema 2 recipe and of a cluster file.",
        "[recipes.md](recipes.md) explains how to write them.",
        "The page is generated: `python -m orchestrator.config.reference > docs/reference.md`.\n",
        *_render_tables(Recipe, blocks),
        *_render_tables(ClusterConfig, blocks),
        "## Benchmark keys by type\n",
        f"Every type accepts {_format_code_list(common)}.\n",
        "| Type | Additional keys |\n| --- | --- |",
        *(f"| `{kind}` | {_format_code_list(keys - common)} |" for kind, keys in BENCHMARK_KEYS.items()),
        "\n## Keys that slurmserve does not act on\n",
        "srt-slurm documents these keys, but slurmserve does not implement them. A recipe is refused if the",
        "key would change what runs or what is measured. Otherwise the key is ignored with a warning.",
        "If no values are listed, every value is affected except null, false and empty ones.\n",
        "| Key | Values | Result | Advice |\n| --- | --- | --- | --- |",
    ]
    for entries, prefix in ((unsupported_keys.RECIPE_KEYS, ""), (unsupported_keys.CLUSTER_KEYS, "cluster's ")):
        for entry in (
            entry for entry in entries if not entry.path.startswith("roles.*.engine") and entry.path != "engine"
        ):
            result = "refused" if entry.action == "refuse" else "warning"
            lines.append(f"| {prefix}`{entry.path}` | {_format_code_list(entry.values)} | {result} | {entry.advice} |")
    return "\n".join(lines) + "\n"


def _format_code_list(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


if __name__ == "__main__":
    print(render_reference_page(), end="")
