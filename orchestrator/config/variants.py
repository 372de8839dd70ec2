"""Expands a recipe file into variants: overrides, zip groups and sweeps, filtered by a selector."""

import itertools
import math
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from orchestrator.config.problems import ConfigError, ConfigProblem, make_problem, suggest_choice
from orchestrator.config.yaml_reader import MAX_EXPANDED_SIZE
from orchestrator.config.yaml_tree import KeyPath, SourceLocation, YamlMap, format_key_path, merge_maps, to_text

MAX_VARIANTS = 10_000

OVERRIDE_PREFIX = "override_"
ZIP_PREFIX = "zip_override_"
INHERITED_KEYS = ("schema", "sweep")
"""Top-level keys next to `base` that every variant inherits."""


def list_override_keys(tree: YamlMap) -> list[str]:
    """Return the sorted keys of the overrides, followed by those of the zip groups."""
    return sorted(key for key in tree if str(key).startswith((OVERRIDE_PREFIX, ZIP_PREFIX)))


def select_variants(tree: YamlMap, selector: str | None, path: str) -> list[tuple[str, int | None]]:
    """Return the top-level key and the zip index of each variant that `selector` matches."""

    def make_error(message: str, fix: str) -> ConfigError:
        return ConfigError(path, [ConfigProblem("selector", message, fix)])

    names = list_override_keys(tree) if "base" in tree else []
    if selector == "base" or (selector is None and "base" not in tree):
        return [("base", None)]
    if selector is None and not names:
        raise make_error("has `base` but no override", f"Add one, or name the base: {path}:base")
    indexed = re.fullmatch(rf"({ZIP_PREFIX}.+)\[(\d{{1,9}})\]", selector or "")
    pattern = indexed[1] if indexed else selector or "*"
    selected = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    if not selected:
        raise make_error(f"has no variant `{selector}`", suggest_choice(pattern, ["base", *names]))
    variants: list[tuple[str, int | None]] = []
    for name in selected:
        size = _get_zip_size(tree, name) if name.startswith(ZIP_PREFIX) else None
        if not indexed:
            variants += [(name, index) for index in range(size)] if size else [(name, None)]
        elif size and int(indexed[2]) >= size:
            raise make_error(f"has no variant `{selector}`", f"`{name}` has indexes 0 to {size - 1}.")
        else:
            variants.append((name, int(indexed[2])))
    return variants


def format_label(name: str, index: int | None) -> str:
    return name if index is None else f"{name}[{index}]"


def resolve_variant(tree: YamlMap, name: str, index: int | None, path: str) -> YamlMap:
    """Return `base` merged with one override. The sweep is not expanded."""
    if "base" not in tree:
        return tree
    for key in ("base", name):
        if not isinstance(tree[key], YamlMap | None):
            raise ConfigError(path, [make_problem(tree, (key,), "variant", f"`{key}` must be a map")])
    base = (tree["base"] or YamlMap()).copy()
    for key in INHERITED_KEYS:
        if key in tree and key not in base:
            base.set_item(key, tree[key], tree.locations[key])
    if name == "base":
        return base
    override = tree[name] or YamlMap()
    if name.startswith(ZIP_PREFIX):
        if index is None:
            raise ConfigError(path, [_describe_zip_problem(tree, name)])
        has_name, suffix = isinstance(override.get("name"), list), f"{name.removeprefix(ZIP_PREFIX)}_{index}"
        override = _slice_zip_group(override, index)
    else:
        has_name, suffix = "name" in override, name.removeprefix(OVERRIDE_PREFIX)
    merged = merge_maps(base, override)
    if not has_name:
        base_name = to_text(base.get("name", "unnamed"))
        merged.set_item("name", f"{base_name}_{suffix}", SourceLocation(tree.locations[name].line, "name"))
    return merged


def _iterate_zip_axes(node: Any, keys: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    if isinstance(node, list):
        yield keys, len(node)
    elif isinstance(node, YamlMap):
        for key, value in node.items():
            yield from _iterate_zip_axes(value, (*keys, key))


def _get_zip_size(tree: YamlMap, name: str) -> int | None:
    """Return the number of variants in a zip group, or None if its lists differ in length."""
    lengths = {length for _, length in _iterate_zip_axes(tree[name], ())}
    max_length = max(lengths, default=0)
    return max_length if max_length and lengths <= {1, max_length} else None


def _describe_zip_problem(tree: YamlMap, name: str) -> ConfigProblem:
    axes = dict(_iterate_zip_axes(tree[name], ()))
    if not axes:
        fix = f"Give a key a list of values, or rename it `{name.removeprefix('zip_')}`."
        return make_problem(tree, (name,), "variant", f"`{name}` has no list to zip", fix)
    longest_axis = max(axes, key=axes.__getitem__)
    mismatched_axis = next(keys for keys, length in axes.items() if not length or length not in (1, axes[longest_axis]))
    message = f"`{format_key_path(mismatched_axis)}` has {axes[mismatched_axis]} values"
    message += f", and `{format_key_path(longest_axis)}` has {axes[longest_axis]}" if axes[mismatched_axis] else ""
    fix = "The lists of a zip group must have equal lengths, or one element. Write a list value as [[1, 2]]."
    return make_problem(tree, (name, *mismatched_axis), "variant", message, fix)


def _slice_zip_group(node: YamlMap, index: int) -> YamlMap:
    sliced = node.copy()
    for key, value in node.items():
        if isinstance(value, list):
            sliced[key] = value[index if len(value) > 1 else 0]
        elif isinstance(value, YamlMap):
            sliced[key] = _slice_zip_group(value, index)
    return sliced


def _get_sweep_axes(tree: YamlMap, path: str) -> dict[str, list[Any]]:
    sweep = tree.get("sweep")
    if sweep is not None and (not isinstance(sweep, YamlMap) or [] in sweep.values()):
        message = "`sweep` must map each parameter to a non-empty list"
        raise ConfigError(path, [make_problem(tree, ("sweep",), "variant", message)])
    return {str(name): v if isinstance(v, list) else [v] for name, v in (sweep or {}).items()}


def count_sweep_points(tree: YamlMap, path: str) -> int:
    return math.prod(map(len, _get_sweep_axes(tree, path).values()))


def expand_sweep(tree: YamlMap, path: str) -> Iterator[tuple[YamlMap, list[ConfigProblem]]]:
    """Yield each point of the Cartesian product with its warnings. The last parameter varies fastest."""
    axes = _get_sweep_axes(tree, path)
    template = tree.copy()
    del template["sweep"]
    used: set[str] = set()
    for values in itertools.product(*axes.values()):
        expander = _SweepExpander(dict(zip(axes, values, strict=True)), used, path)
        point: YamlMap = expander.expand_node(template)
        warnings = []
        for name in (name for name in axes if name not in used):
            message = f"no value contains `{{{name}}}`, so the sweep repeats one run"
            fix = "Check its spelling. To repeat each point, use `policy.repeats`."
            warnings.append(make_problem(tree, ("sweep", name), "no-effect", message, fix, fatal=False))
        if "name" in point:
            suffix = "_".join(name + text for name, text in expander.texts.items())
            point["name"] = f"{to_text(point['name'])}_{suffix}"
        yield point, warnings


class _SweepExpander:
    def __init__(self, values: dict[str, Any], used: set[str], path: str) -> None:
        self._values, self._used, self._path = values, used, path
        self.texts = {name: _format_value(value) for name, value in values.items()}
        self._pattern = re.compile(r"\{(" + "|".join(map(re.escape, values)) + r")\}")
        self._added_size = 0

    def expand_node(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.expand_node(item) for item in node]
        if isinstance(node, YamlMap):
            # YAML reads an unquoted placeholder as a map of one key with no value.
            if list(node.values()) == [None] and next(iter(node)) in self._values:
                return self._values[self._record_use(next(iter(node)))]
            expanded = node.copy()
            expanded.update({key: self.expand_node(value) for key, value in node.items()})
            return expanded
        if not isinstance(node, str):
            return node
        if full_match := self._pattern.fullmatch(node):
            return self._values[self._record_use(full_match[1])]
        return self._pattern.sub(lambda match: self.texts[self._record_use(match[1])], node)

    def _record_use(self, name: str) -> str:
        self._used.add(name)
        self._added_size += len(self.texts[name])
        if self._added_size > MAX_EXPANDED_SIZE:
            message = f"expands, with its sweep's values, to more than {MAX_EXPANDED_SIZE >> 20} MiB"
            raise ConfigError(self._path, [ConfigProblem("limit", message)])
        return name


def _format_value(value: Any) -> str:
    return ",".join(map(_format_value, value)) if isinstance(value, list) else str(to_text(value))
