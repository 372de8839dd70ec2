"""Applies the options `--set KEY=VALUE` and `--unset KEY` to a recipe."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from orchestrator.config.yaml_reader import MAX_DEPTH, read_value
from orchestrator.config.yaml_tree import KeyPath, YamlMap, format_key_path, get_nested
from orchestrator.model.errors import UsageError

_NAME_PATTERN = r"""(?:"[^"]*"|'[^']*'|[^.\[\]="']+)"""
_INDEX_PATTERN = r"\[\d{1,9}\]"
_PATH_PATTERN = rf"{_NAME_PATTERN}(?:\.{_NAME_PATTERN}|{_INDEX_PATTERN}){{0,{MAX_DEPTH}}}"
_REMOVE = object()
_SHORT_FORMS = {"engine": "type", "restart": "policy"}


class RecipeEdits(Struct, frozen=True):
    sets: tuple[tuple[KeyPath, Any], ...]
    unsets: tuple[KeyPath, ...]

    @classmethod
    def parse(cls, sets: Sequence[str], unsets: Sequence[str]) -> RecipeEdits:
        pairs = []
        for text in sets:
            match = re.fullmatch(rf"({_PATH_PATTERN})=(.*)", text, re.DOTALL)
            if not match:
                # The value may be a secret.
                key = re.split(r"[=:\s]", text)[0]
                message = f"--set {key!r} is not KEY=VALUE"
                raise UsageError(message, hint="For example: --set benchmark.isl=1024")
            pairs.append((_parse_key_path(match[1]), read_value(match[2])))
        for text in unsets:
            if not re.fullmatch(_PATH_PATTERN, text):
                raise UsageError(f"--unset {text!r} is not a key", hint="For example: --unset slurm.account")
        return cls(tuple(pairs), tuple(map(_parse_key_path, unsets)))

    def apply(self, tree: YamlMap) -> YamlMap:
        """Apply all sets, then all unsets. Raise LookupError if a set's path has a scalar or a missing index."""
        for keys, value in self.sets:
            tree = _edit_node(tree, keys, 0, value)
        return _remove_paths(tree, self.unsets)

    def reapply_unsets(self, tree: YamlMap) -> YamlMap:
        """Apply the unsets again, except those with a list index, which would remove a second item."""
        return _remove_paths(tree, [keys for keys in self.unsets if all(isinstance(key, str) for key in keys)])


def _remove_paths(tree: YamlMap, paths: Sequence[KeyPath]) -> YamlMap:
    for keys in paths:
        parent, last = get_nested(tree, *keys[:-1]), keys[-1]
        if (isinstance(parent, YamlMap) and last in parent) or get_nested(parent, last) is not None:
            tree = _edit_node(tree, keys, 0, _REMOVE)
    return tree


def _parse_key_path(path: str) -> KeyPath:
    parts = re.findall(rf"{_INDEX_PATTERN}|{_NAME_PATTERN}", path)
    return tuple(int(p[1:-1]) if p[0] == "[" else p[1:-1] if p[0] in "\"'" else p.strip() for p in parts)


def _edit_node(node: Any, keys: KeyPath, depth: int, value: Any) -> Any:
    if depth == len(keys):
        return value
    key = keys[depth]
    if isinstance(key, int):
        if not isinstance(node, list) or key >= len(node):
            raise LookupError(f"--set {format_key_path(keys)}: `{format_key_path(keys[:depth])}` has no item {key}")
        item = _edit_node(node[key], keys, depth + 1, value)
        return [*node[:key], *([] if item is _REMOVE else [item]), *node[key + 1 :]]
    edited = node.copy() if isinstance(node, YamlMap) else YamlMap()
    if isinstance(node, str) and keys[depth - 1] in _SHORT_FORMS:
        edited.set_item(_SHORT_FORMS[str(keys[depth - 1])], node)
    elif node is not None and not isinstance(node, YamlMap):
        raise LookupError(f"--set {format_key_path(keys)}: `{format_key_path(keys[:depth])}` is not a map")
    item = _edit_node(edited.get(key), keys, depth + 1, value)
    if item is _REMOVE:
        del edited[key]
    else:
        edited.set_item(key, item, edited.locations[key] if key in edited and depth + 1 < len(keys) else None)
    return edited
