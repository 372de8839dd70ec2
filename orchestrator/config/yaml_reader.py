"""Parses YAML 1.1 into a tree with line numbers, within limits on size and depth.

The tree is built from libyaml's events, because PyYAML's composer recurses in C, where depth cannot be
limited.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct, field

from orchestrator.config.problems import ConfigError, ConfigProblem
from orchestrator.config.yaml_tree import RawScalar, SourceLocation, YamlMap, to_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_EXPANDED_SIZE = 4 << 20
"""The maximum number of characters after aliases are expanded."""

_TOO_DEEP_MESSAGE = f"is nested more than {MAX_DEPTH} levels deep"
_NODE_COST = 8
_MAX_NUMBER_LENGTH = 100
_TAG_PREFIX = "tag:yaml.org,2002:"
_MERGE_KEY = object()
_NO_KEY = object()
# Characters that word processors and web pages substitute for ASCII punctuation.
_LOOKALIKES = {
    **dict.fromkeys("\u201c\u201d\u201e\u2018\u2019", "a curly quote"),
    **dict.fromkeys("\u00a0\u202f\u3000", "a no-break or wide space"),
    **dict.fromkeys("\u200b\ufeff", "an invisible character"),
    **dict.fromkeys("\u2013\u2014\u2212", "a typographic dash"),
}

_resolver = yaml.resolver.Resolver()
_constructor = yaml.constructor.SafeConstructor()


class YamlDocument(Struct, frozen=True):
    tree: YamlMap
    warnings: tuple[ConfigProblem, ...]
    anchored_keys: frozenset[str]
    """Top-level keys under which an anchor is defined."""


def read_text(file: Path, name: str) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            return stream.read(MAX_BYTES + 1)
    except UnicodeDecodeError as error:
        raise ConfigError(name, [ConfigProblem("yaml", "is not UTF-8 text", "Save it as UTF-8.")]) from error
    except OSError as error:
        raise ConfigError(name, [ConfigProblem("file", f"cannot be read: {error.strerror}")]) from error


def read_document(text: str, name: str, *, may_be_empty: bool = False) -> YamlDocument:
    """Raise ConfigError unless `text` is a single YAML map. `name` is the file name for error messages."""
    if len(text) > MAX_BYTES:
        raise ConfigError(name, [ConfigProblem("limit", f"is larger than {MAX_BYTES >> 20} MiB", "Split it.")])
    builder = _TreeBuilder(name)
    try:
        tree = builder.build_tree(text)
    except (yaml.YAMLError, UnicodeEncodeError) as error:
        raise ConfigError(name, [_describe_syntax_error(error, text)]) from None
    if tree is None and may_be_empty:
        tree = YamlMap()
    if not isinstance(tree, YamlMap):
        message = "is empty" if tree is None else "is not a YAML map of keys and values"
        raise ConfigError(name, [ConfigProblem("yaml", message)])
    return YamlDocument(tree, tuple(builder.warnings), frozenset(builder.anchored_keys))


def read_value(text: str) -> Any:
    """Parse the value of a `--set` as YAML. A map, or invalid YAML, is returned as text."""
    try:
        value = _TreeBuilder("--set").build_tree(text) if text.strip() and not text.lstrip().startswith("#") else text
    except ConfigError, yaml.YAMLError, UnicodeEncodeError:
        return text
    return text if isinstance(value, YamlMap) else value


def _describe_syntax_error(error: Exception, text: str) -> ConfigProblem:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return ConfigProblem("yaml", "contains control characters", "Save it as plain UTF-8 text.")
    line = error.problem_mark.line + 1
    if "nesting depth" in str(error.problem):
        return ConfigProblem("limit", _TOO_DEEP_MESSAGE, line=line)
    # The parser may report an error one line after its cause.
    for line_number, source in reversed(list(enumerate(text.split("\n")[:line], 1))[-2:]):
        if "\t" in source[: len(source) - len(source.lstrip())]:
            return ConfigProblem(
                "yaml", "is indented with a tab, which YAML forbids", "Indent with spaces.", line_number
            )
        if source.startswith("```"):
            return ConfigProblem("yaml", "has a Markdown code fence", "Remove the lines with ```.", line_number)
        for character in _LOOKALIKES.keys() & source.partition("#")[0]:
            message = f"has {_LOOKALIKES[character]} (U+{ord(character):04X})"
            return ConfigProblem("yaml", message, "Retype it in plain ASCII.", line_number)
    context = error.context_mark
    context_text = f" ({error.context} from line {context.line + 1})" if context else ""
    fix = "Check the indentation, and quote values that contain `: ` or start with @, *, { or [."
    return ConfigProblem("yaml", f"is not valid YAML: {error.problem}{context_text}", fix, line)


@lru_cache(maxsize=4096)
def _resolve_scalar(text: str) -> Any:
    """Return the value of an unquoted scalar. A date stays text."""
    if len(text) > _MAX_NUMBER_LENGTH:
        return text
    tag = _resolver.resolve(yaml.ScalarNode, text, (True, False))
    kind = tag.removeprefix(_TAG_PREFIX)
    if kind == "null":
        return None
    if kind not in ("bool", "int", "float"):
        return text
    try:
        value = _constructor.yaml_constructors[tag](_constructor, yaml.ScalarNode(tag, text))
    except ValueError:
        return text
    return value if to_text(value) == text else RawScalar(value, text)


class _OpenCollection(Struct):
    """A map or list whose end event has not been read yet."""

    value: Any
    anchor: str | None
    size_before: int
    height: int = 1
    key: Any = _NO_KEY
    key_line: int = 0
    merge_sources: list[YamlMap] = field(default_factory=list)


class _TreeBuilder:
    def __init__(self, name: str) -> None:
        self._name = name
        self.warnings: list[ConfigProblem] = []
        self.anchored_keys: set[str] = set()
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._stack = [_OpenCollection([], None, 0)]
        self._size = 0

    def build_tree(self, text: str) -> Any:
        for event in yaml.parse(text, Loader=yaml.CSafeLoader):
            if isinstance(event, yaml.ScalarEvent):
                self._add_scalar(event)
            elif isinstance(event, yaml.CollectionStartEvent):
                value = YamlMap() if isinstance(event, yaml.MappingStartEvent) else []
                self._stack.append(_OpenCollection(value, event.anchor, self._size))
                self._add_size(event, _NODE_COST, 0)
            elif isinstance(event, yaml.CollectionEndEvent):
                self._close_collection(event)
            elif isinstance(event, yaml.AliasEvent):
                self._add_alias(event)
        documents = [value for value in self._stack[0].value if value is not None]
        if len(documents) > 1:
            raise self._make_error(None, "contains several YAML documents", "Keep one, or write them as overrides.")
        return documents[0] if documents else None

    def _make_error(self, line: int | None, message: str, fix: str = "", rule: str = "yaml") -> ConfigError:
        return ConfigError(self._name, [ConfigProblem(rule, message, fix, line)])

    def _add_scalar(self, event: Any) -> None:
        text, parent = event.value, self._stack[-1]
        size = len(text) + _NODE_COST
        self._size += size
        if event.tag and not event.tag.startswith(_TAG_PREFIX):
            raise self._make_error(_get_line(event), f"has the tag {event.tag}", "Quote a value that starts with `!`.")
        if "\0" in text:
            raise self._make_error(
                _get_line(event), "has a NUL character, which cannot be passed to a command", "Remove it."
            )
        if event.style or event.tag == _TAG_PREFIX + "str":
            value = text
        elif lookalike := _LOOKALIKES.get(text[:1]) or _LOOKALIKES.get(text[-1:]):
            raise self._make_error(
                _get_line(event), f"{text[:60]!r} has {lookalike}", "Retype it in plain ASCII, or quote it."
            )
        else:
            value = _resolve_scalar(text)
        if event.anchor:
            self._define_anchor(event.anchor, value, size, 0)
        if parent.key is _NO_KEY and isinstance(parent.value, YamlMap):
            # TRT-LLM has maps whose keys are numbers. Any other key is its text, even `on` or `null`.
            parent.key = _MERGE_KEY if text == "<<" else value if type(value) is int else text
            parent.key_line = _get_line(event)
        else:
            self._add_to_parent(event, value, 0)

    def _add_alias(self, event: Any) -> None:
        if event.anchor not in self._anchors:
            fix = "Define the anchor earlier, or quote a value that starts with `*`."
            raise self._make_error(
                _get_line(event), f"`*{event.anchor}` refers to an anchor that is not defined yet", fix
            )
        value, size, height = self._anchors[event.anchor]
        self._add_size(event, size, height)
        self._add_to_parent(event, value, height)

    def _close_collection(self, event: Any) -> None:
        collection = self._stack.pop()
        value = collection.value
        if collection.merge_sources:
            value = YamlMap()
            for source in (*reversed(collection.merge_sources), collection.value):
                value.update(source)
                value.locations.update(source.locations)
        if collection.anchor:
            self._define_anchor(collection.anchor, value, self._size - collection.size_before, collection.height)
        self._add_to_parent(event, value, collection.height)

    def _define_anchor(self, anchor: str, value: Any, size: int, height: int) -> None:
        self._anchors[anchor] = (value, size, height)
        if len(self._stack) > 1:
            self.anchored_keys.add(self._stack[1].key)

    def _add_size(self, event: Any, size: int, height: int) -> None:
        self._size += size
        if len(self._stack) - 1 + height > MAX_DEPTH:
            raise self._make_error(_get_line(event), _TOO_DEEP_MESSAGE, rule="limit")
        if self._size > MAX_EXPANDED_SIZE:
            message = f"expands, with its aliases, to more than {MAX_EXPANDED_SIZE >> 20} MiB"
            raise self._make_error(_get_line(event), message, rule="limit")

    def _add_to_parent(self, event: Any, value: Any, height: int) -> None:
        parent = self._stack[-1]
        if height >= parent.height:
            parent.height = height + 1
        if not isinstance(parent.value, YamlMap):
            parent.value.append(value)
            return
        key, parent.key = parent.key, _NO_KEY
        if key is _NO_KEY:
            raise self._make_error(
                _get_line(event), "has a key that is not text", "Quote a value that starts with `{`."
            )
        if key is _MERGE_KEY:
            sources = value if isinstance(value, list) else [value]
            if not all(isinstance(source, YamlMap) for source in sources):
                raise self._make_error(parent.key_line, "`<<` takes a map or a list of maps")
            parent.merge_sources += sources
            return
        if key in parent.value:
            message = f"`{key}` is also set on line {parent.value.locations[key].line}; this later value wins"
            self.warnings.append(ConfigProblem("duplicate-key", message, "Keep one.", parent.key_line, fatal=False))
        parent.value.set_item(key, value, SourceLocation(parent.key_line, str(key)))


def _get_line(event: Any) -> int:
    return int(event.start_mark.line) + 1
