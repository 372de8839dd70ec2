"""Rewrites a schema 1 file as schema 2, with the same variants and the same plans."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from orchestrator.config import variants
from orchestrator.config.field_schema import get_field_schemas
from orchestrator.config.problems import ConfigError, ConfigProblem
from orchestrator.config.recipe import Recipe
from orchestrator.config.recipes import RecipeVariant, Rejected, load_text, to_schema_2
from orchestrator.config.validation.schema_validator import SchemaValidator
from orchestrator.config.yaml_reader import read_document
from orchestrator.config.yaml_tree import KeyPath, YamlMap, find_location, to_plain

_ABSENT = object()
_COMMENT = re.compile(r"""(?:(?:[^'"#]|"[^"]*"|'[^']*')*\s)?(#.*)""")


def migrate_recipe(text: str, path: str) -> tuple[str, list[str]]:
    """Return the schema 2 text and the warnings. Raise ConfigError if the recipe is invalid.

    A file that is already in schema 2 is returned unchanged.
    """
    tree = read_document(text, path).tree
    is_family = "base" in tree
    selectors: list[str | None] = [None if variants.list_override_keys(tree) else "base"]
    before = _load_variants(text, path, selectors)
    if all(variant.schema == 2 for variant in before):
        return text, []
    if variants.list_override_keys(tree) and isinstance(
        next(load_text(text, name=path, selector="base")), RecipeVariant
    ):
        before += _load_variants(text, path, ["base"])
        selectors.append("base")

    base, origin = _convert_variant(tree, "base", None, path)
    origins: dict[str, YamlMap] = {"base": origin}
    document: dict[str, Any] = {"base": base} if is_family else base
    for name in (key for key in tree if is_family and key in variants.list_override_keys(tree)):
        converted = [_convert_variant(tree, *chosen, path) for chosen in variants.select_variants(tree, name, path)]
        document[name] = _build_override(name, base, [data for data, _ in converted])
        origins[name] = converted[0][1]
    migrated_text = to_yaml({"schema": 2, **document})

    def find_old_line(keys: KeyPath) -> int | None:
        if is_family and len(keys) == 1:
            return tree.locations[keys[0]].line if keys[0] in tree else None
        source, inner = (origins[str(keys[0])], keys[1:]) if is_family else (origin, keys)
        location, depth = find_location(source, inner)
        return location.line if location and depth == len(inner) else None

    lines = {new: find_old_line(keys) for keys, new in _iterate_key_lines(read_document(migrated_text, path).tree, ())}
    migrated_text = _restore_comments(migrated_text, lines, text)
    after = _load_variants(migrated_text, path, selectors)
    if [(v.variant, v.recipe) for v in before] != [(v.variant, v.recipe) for v in after]:
        fix = "Keep it in schema 1, which slurmserve runs as it is."
        raise ConfigError(path, [ConfigProblem("migrate", "cannot be written in schema 2 with the same meaning", fix)])
    return migrated_text, list(dict.fromkeys(warning for variant in before for warning in variant.warnings))


def _load_variants(text: str, path: str, selectors: Sequence[str | None]) -> list[RecipeVariant]:
    loaded = []
    for selector in selectors:
        for variant in load_text(text, name=path, selector=selector):
            if isinstance(variant, Rejected):
                raise variant.error
            loaded.append(variant)
    return loaded


def _convert_variant(tree: YamlMap, name: str, index: int | None, path: str) -> tuple[dict[str, Any], YamlMap]:
    resolved = variants.resolve_variant(tree, name, index, path)
    converted, _ = to_schema_2(resolved, 1)
    data = SchemaValidator(converted, Recipe, {}).data
    ordered = {key: data[key] for key in get_field_schemas(Recipe) if data.get(key) is not None}
    return ordered | ({"sweep": to_plain(resolved["sweep"])} if resolved.get("sweep") else {}), converted


def _build_override(name: str, base: dict[str, Any], recipes: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the override or zip group that turns `base` into `recipes`."""
    base_name = base.get("name", "unnamed")
    if not name.startswith(variants.ZIP_PREFIX):
        override: dict[str, Any] = _compute_difference(base, recipes[0])
        override.pop("name", None)
        is_automatic = recipes[0]["name"] == f"{base_name}_{name.removeprefix(variants.OVERRIDE_PREFIX)}"
        return override if is_automatic else {"name": recipes[0]["name"], **override}
    override = _build_zip_group(base | {"name": None}, [recipe | {"name": None} for recipe in recipes])
    names = [recipe["name"] for recipe in recipes]
    is_automatic = names == [f"{base_name}_{name.removeprefix(variants.ZIP_PREFIX)}_{i}" for i in range(len(names))]
    # Without another list, the list of names gives the group its length.
    has_axis = any(not _is_identical(recipe | {"name": None}, recipes[0] | {"name": None}) for recipe in recipes)
    return override if is_automatic and has_axis else {"name": names, **override}


def _is_identical(first: Any, second: Any) -> bool:
    """Unlike `==`, distinguish 1 from 1.0 and from true, which produce different flags."""
    return repr(first) == repr(second)


def _compute_difference(base: Any, target: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(target, dict)):
        return None if target is _ABSENT else target
    pairs = {key: (base.get(key, _ABSENT), target.get(key, _ABSENT)) for key in {**target, **base}}
    difference = {
        key: _compute_difference(old, new) for key, (old, new) in pairs.items() if not _is_identical(old, new)
    }
    return {key: value for key, value in difference.items() if value != {} or not isinstance(base.get(key), dict)}


def _build_zip_group(base: Any, targets: list[Any]) -> Any:
    are_maps = all(isinstance(item, dict) for item in targets)
    # Below a map that the base lacks, a null is kept and deletes nothing.
    if are_maps and (isinstance(base, dict) or all(item.keys() == targets[0].keys() for item in targets)):
        old = base if isinstance(base, dict) else {}
        columns = {key: [item.get(key, _ABSENT) for item in targets] for m in (*targets, old) for key in m}
        group = {
            key: _build_zip_group(old.get(key, _ABSENT), column)
            for key, column in columns.items()
            if not all(_is_identical(old.get(key, _ABSENT), item) for item in column)
        }
        return {key: value for key, value in group.items() if value != {} or key not in old}
    column = [_compute_difference(base, item) for item in targets]
    if all(_is_identical(item, column[0]) for item in column):
        return column[:1] if isinstance(column[0], list | dict) else column[0]
    return column


class _RecipeDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _represent_list(dumper: yaml.SafeDumper, items: list[Any]) -> yaml.Node:
    is_short = not any(isinstance(item, dict) for item in items) and len(repr(items)) < 90
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


_RecipeDumper.add_representer(list, _represent_list)
_RecipeDumper.add_representer(str, _represent_text)


def to_yaml(document: dict[str, Any]) -> str:
    """Dump `document` with an empty line before each top-level block."""
    blocks = (
        "\n" * isinstance(value, dict | list)
        + yaml.dump({key: value}, Dumper=_RecipeDumper, sort_keys=False, allow_unicode=True, width=1 << 20)
        for key, value in document.items()
    )
    return "".join(blocks)


def _iterate_key_lines(node: Any, keys: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    if isinstance(node, YamlMap):
        for key, value in node.items():
            yield (*keys, key), node.locations[key].line or 0
            yield from _iterate_key_lines(value, (*keys, key))


def _restore_comments(new_text: str, old_lines: dict[int, int | None], old_text: str) -> str:
    """Put each comment above the key that it preceded or followed on its line, or else above the next kept key."""
    new_lines: dict[int, int] = {}
    for new, line in old_lines.items():
        if line:
            new_lines.setdefault(line, new)
    comments: dict[int, list[str]] = {}
    pending_comments: list[str] = []
    in_header = True
    for line_number, text in enumerate(old_text.splitlines(), 1):
        if in_header and text.strip() and not text.startswith("#"):
            comments[1], pending_comments, in_header = pending_comments, [], False
        if match := "#" in text and _COMMENT.fullmatch(text):
            pending_comments.append(match[1].rstrip())
        if line_number in new_lines:
            comments.setdefault(new_lines[line_number], []).extend(pending_comments)
            pending_comments = []
    result = []
    for line_number, text in enumerate(new_text.splitlines(), 1):
        indent = text[: len(text) - len(text.lstrip())]
        result += [*(indent + comment for comment in comments.get(line_number, ())), text]
    return "\n".join([*result, *pending_comments]) + "\n"
