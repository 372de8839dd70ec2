"""A YAML document as built-in containers that record the source location of each key."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

KeyPath = tuple[str | int, ...]


class SourceLocation(Struct, frozen=True):
    line: int | None
    """None for a key that comes from the command line or from a default."""
    key: str
    """The key's name in the file. It is kept when a schema 1 key is moved."""


class RawScalar(Struct, frozen=True):
    """A scalar whose source text cannot be recovered from its value, such as `4:00:00`, `0.10` or `off`."""

    value: bool | int | float
    text: str


class YamlMap(dict[Any, Any]):
    """A map with the location of each key. Aliases and variants share instances, so mutate only a copy."""

    __slots__ = ("locations",)

    def __init__(self) -> None:
        self.locations: dict[Any, SourceLocation] = {}

    def copy(self) -> YamlMap:
        duplicate = YamlMap()
        duplicate.update(self)
        duplicate.locations = self.locations.copy()
        return duplicate

    def set_item(self, key: Any, value: Any, location: SourceLocation | None = None) -> None:
        self[key] = value
        self.locations[key] = location or SourceLocation(None, str(key))

    def ensure_child(self, key: str, location: SourceLocation | None = None) -> YamlMap:
        """Replace the map under `key` with a mutable copy, or with a new map if there is none, and return it."""
        old = self.get(key)
        new = old.copy() if isinstance(old, YamlMap) else YamlMap()
        self.set_item(key, new, self.locations[key] if key in self else location)
        return new


def get_nested(tree: Any, *keys: str | int) -> Any:
    """Return the value at the path `keys`, or None."""
    for key in keys:
        if isinstance(tree, dict):
            tree = tree.get(key)
        elif isinstance(tree, list) and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree


def find_location(tree: Any, keys: Sequence[str | int]) -> tuple[SourceLocation | None, int]:
    """Return the location of the deepest existing key of the path `keys`, and the number of keys that exist."""
    location = None
    for depth, key in enumerate(keys):
        if isinstance(tree, YamlMap) and key in tree:
            location = tree.locations[key]
        elif isinstance(tree, list) and isinstance(key, int) and key < len(tree):
            if isinstance(tree[key], YamlMap) and tree[key] and location:
                location = SourceLocation(
                    tree[key].locations[next(iter(tree[key]))].line or location.line, location.key
                )
        else:
            return location, depth
        tree = tree[key]
    return location, len(keys)


def merge_maps(base: YamlMap, override: YamlMap) -> YamlMap:
    """Merge maps recursively, replace lists and scalars, and delete the keys that `override` sets to null."""
    merged = base.copy()
    for key, value in override.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, YamlMap) and isinstance(merged.get(key), YamlMap):
            merged[key] = merge_maps(merged[key], value)
        else:
            merged.set_item(key, value, override.locations[key])
    return merged


def to_plain(value: Any) -> Any:
    """Convert to built-in containers and scalars, with their YAML types."""
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    return value.value if isinstance(value, RawScalar) else value


def to_text(value: Any) -> Any:
    """Return a scalar's source text. Any other value is returned unchanged."""
    if isinstance(value, RawScalar):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def format_key_path(keys: Sequence[str | int]) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
