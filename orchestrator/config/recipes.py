"""Loads recipe files as validated variants."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from orchestrator.config import schema1, variants
from orchestrator.config.edits import RecipeEdits
from orchestrator.config.field_schema import get_field_schemas
from orchestrator.config.problems import ConfigError, ConfigProblem, format_location, make_problem
from orchestrator.config.recipe import ModelConfig, Recipe
from orchestrator.config.validation import unsupported_keys
from orchestrator.config.validation.consistency import CONSISTENCY_RULES
from orchestrator.config.validation.schema_validator import SchemaValidator
from orchestrator.config.validation.unused_keys import drop_unused_keys, find_unused_keys
from orchestrator.config.yaml_reader import YamlDocument, read_document, read_text
from orchestrator.config.yaml_tree import KeyPath, YamlMap, find_location, format_key_path, to_text
from orchestrator.model.errors import SlurmserveError

_RECIPE_SUFFIXES = (".yaml", ".yml")
_PLACEHOLDER_RECIPE = Recipe(name="?", model=ModelConfig(path="?", container="?"))


class RecipeSource(Struct, frozen=True):
    path: str
    """As the caller gave it, or below the directory that the caller gave."""
    selector: str | None
    text: str


class Rejected(Struct, frozen=True):
    """A file or a variant that cannot be loaded."""

    path: str
    variant: str | None
    error: SlurmserveError


class RecipeVariant(Struct, frozen=True, kw_only=True):
    path: str
    """The file's path, as the caller gave it."""
    variant: str
    """The selector that selects only this variant. `base` for a file without variants."""
    recipe: Recipe
    schema: int
    """The file's schema version. `recipe` always has the layout and semantics of schema 2."""
    problems: tuple[ConfigProblem, ...]
    """Warnings only: a variant with an error is `Rejected`."""
    tree: YamlMap

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(problem.describe(self.path) for problem in self.problems)

    def find_line(self, *keys: str | int) -> int | None:
        """Return the line that sets a schema 2 key, or else its nearest ancestor."""
        locations = (find_location(self.tree, keys[:depth])[0] for depth in range(len(keys), 0, -1))
        return next((location.line for location in locations if location and location.line), None)

    def get_location(self, *keys: str | int) -> str:
        return format_location(self.path, self.find_line(*keys))


def load_recipes(
    targets: Sequence[str], *, sets: Sequence[str] = (), unsets: Sequence[str] = (), cwd: Path
) -> Iterator[RecipeVariant | Rejected]:
    """Yield the variants of each file, directory or `FILE:selector` in `targets`.

    An invalid file or variant is yielded as `Rejected`. Raise UsageError if `sets` or `unsets` is malformed.
    """
    edits = RecipeEdits.parse(sets, unsets)
    for source in read_sources(targets, cwd=cwd):
        if isinstance(source, Rejected):
            yield source
        else:
            yield from _load_variants(source.text, source.path, source.selector, edits)


def load_text(
    text: str, *, name: str, selector: str | None = None, sets: Sequence[str] = (), unsets: Sequence[str] = ()
) -> Iterator[RecipeVariant | Rejected]:
    return _load_variants(text, name, selector, RecipeEdits.parse(sets, unsets))


def read_sources(targets: Sequence[str], *, cwd: Path) -> Iterator[RecipeSource | Rejected]:
    """Yield the unparsed text of each file that `targets` names, in order."""
    for target in targets:
        target_path, selector = target, None
        if ":" in target and not os.path.exists(cwd / target):
            target_path, _, selector = target.rpartition(":")
        paths = _list_recipe_files(target_path, cwd) if os.path.isdir(cwd / target_path) else [target_path]
        if not paths:
            yield Rejected(
                target_path, selector, ConfigError(target_path, [ConfigProblem("file", "contains no .yaml file")])
            )
        for path in paths:
            try:
                yield RecipeSource(path, selector, read_text(cwd / path, path))
            except ConfigError as error:
                yield Rejected(path, selector, error)


def _list_recipe_files(directory: str, cwd: Path) -> list[str]:
    paths = []
    for parent, subdirectories, files in os.walk(cwd / directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        paths += [
            str(Path(directory, Path(parent, name).relative_to(cwd / directory)))
            for name in files
            if name.lower().endswith(_RECIPE_SUFFIXES) and not name.startswith(".") and name != "srtslurm.yaml"
        ]
    return sorted(paths)


def _load_variants(
    text: str, path: str, selector: str | None, edits: RecipeEdits
) -> Iterator[RecipeVariant | Rejected]:
    sweep_match = re.fullmatch(r"(?:(.+)\.)?(sweep\[\d+\])", selector or "")
    try:
        document = read_document(text, path)
        tree, problems = _check_top_level_keys(document)
        selected = variants.select_variants(tree, (sweep_match[1] if sweep_match else selector) or None, path)
        _check_variant_count(tree, selected, path, edits)
    except ConfigError as error:
        yield Rejected(path, selector, error)
        return
    has_match = False
    for name, index in selected:
        label = variants.format_label(name, index)
        try:
            for suffix, recipe, schema, warnings in _expand_sweep(tree, name, index, path, edits):
                full_label = label if not suffix else f"{label}.{suffix}" if "base" in tree else suffix
                if sweep_match is None or suffix == sweep_match[2]:
                    has_match = True
                    yield _validate_variant(recipe, schema, path, full_label, [*problems, *warnings], edits)
        except ConfigError as error:
            has_match = True
            yield Rejected(path, label, error)
    if not has_match:
        yield Rejected(path, selector, ConfigError(path, [ConfigProblem("selector", f"has no variant `{selector}`")]))


def _check_top_level_keys(document: YamlDocument) -> tuple[YamlMap, list[ConfigProblem]]:
    """Remove the keys that only define anchors, and report unknown keys next to `base`."""
    tree, problems = document.tree.copy(), list(document.warnings)
    recipe_keys = {*get_field_schemas(Recipe), *schema1.SCHEMA_1_KEYS[()]}
    family_keys = {"base", *variants.INHERITED_KEYS, *variants.list_override_keys(tree)}
    for key in [key for key in tree if key not in family_keys]:
        if key in document.anchored_keys and key not in recipe_keys:
            if not str(key).startswith(("x-", "_", ".")):
                message = f"`{key}` is not a recipe key, and only its anchors are used"
                fix = f"If that is intended, name it `x-{key}`."
                problems.append(make_problem(tree, (key,), "no-effect", message, fix, fatal=False))
            del tree[key]
        elif "base" in tree:
            fix = "Move it under `base`." if key in recipe_keys else "Name it `override_<x>` or `zip_override_<x>`."
            problems.append(make_problem(tree, (key,), "unknown-key", f"unknown key `{key}` beside `base`", fix))
    return tree, problems


def _resolve_and_edit(
    tree: YamlMap, name: str, index: int | None, path: str, edits: RecipeEdits
) -> tuple[YamlMap, YamlMap]:
    unedited = variants.resolve_variant(tree, name, index, path)
    try:
        return unedited, edits.apply(unedited)
    except LookupError as error:
        raise ConfigError(path, [ConfigProblem("bad-value", str(error))]) from None


def _check_variant_count(tree: YamlMap, selected: list[tuple[str, int | None]], path: str, edits: RecipeEdits) -> None:
    """Raise ConfigError if the selection has too many variants, before any is validated."""
    total = len(selected)
    for name, index in selected:
        if total > variants.MAX_VARIANTS:
            break
        try:
            total += variants.count_sweep_points(_resolve_and_edit(tree, name, index, path, edits)[1], path) - 1
        except ConfigError:
            continue  # The error is reported when this variant is loaded.
    if total > variants.MAX_VARIANTS:
        message = f"has more than {variants.MAX_VARIANTS:,} variants"
        raise ConfigError(path, [ConfigProblem("limit", message, "Split it, or select some.")])


def _expand_sweep(
    tree: YamlMap, name: str, index: int | None, path: str, edits: RecipeEdits
) -> Iterator[tuple[str, YamlMap, int, list[ConfigProblem]]]:
    unedited, recipe = _resolve_and_edit(tree, name, index, path, edits)
    schema = _detect_schema_version(recipe if "schema" in recipe else unedited, path)
    if not recipe.get("sweep"):
        yield "", recipe, schema, []
        return
    for number, (point, warnings) in enumerate(variants.expand_sweep(recipe, path)):
        yield f"sweep[{number}]", point, schema, warnings


def _detect_schema_version(tree: YamlMap, path: str) -> int:
    """A file without `schema` is schema 1, unless it has `roles`, which exists only in schema 2."""
    version = to_text(tree.get("schema", 2 if "roles" in tree else 1))
    if version not in ("1", "2", "1.0", "2.0"):
        raise ConfigError(path, [make_problem(tree, ("schema",), "bad-value", "`schema` must be 1 or 2")])
    return int(version[0])


def to_schema_2(tree: YamlMap, schema: int, edits: RecipeEdits | None = None) -> tuple[YamlMap, list[ConfigProblem]]:
    """Return one variant in schema 2 layout, without the keys that have no effect on it, and its problems."""
    tree = tree.copy()
    for key in variants.INHERITED_KEYS:
        tree.pop(key, None)
    tree, problems = schema1.upgrade_recipe(tree, schema, edits)
    tree, unsupported_problems = unsupported_keys.check_unsupported_keys(tree, unsupported_keys.RECIPE_KEYS)
    return tree, [*problems, *unsupported_problems, *drop_unused_keys(tree, schema)]


def _validate_variant(
    source_tree: YamlMap, schema: int, path: str, label: str, inherited: Iterable[ConfigProblem], edits: RecipeEdits
) -> RecipeVariant | Rejected:
    tree, problems = to_schema_2(source_tree, schema, edits)
    old_keys: dict[KeyPath, tuple[str, ...]] = schema1.SCHEMA_1_KEYS if schema == 1 else {(): variants.INHERITED_KEYS}
    validator = SchemaValidator(tree, Recipe, old_keys)
    recipe = validator.validate()
    problems += [*inherited, *validator.problems]
    # Consistency rules still run on the blocks that are valid.
    partial = recipe or _PLACEHOLDER_RECIPE.with_changes(**validator.valid_fields)
    for rule, required_keys in CONSISTENCY_RULES.items():
        if not required_keys & validator.invalid_keys:
            problems += [
                make_problem(tree, violation.keys, violation.rule, violation.message, violation.fix)
                for violation in rule(partial)
            ]
    errors = [problem for problem in problems if problem.fatal]
    if recipe is None or errors:
        return Rejected(path, label, ConfigError(path, errors))
    for keys, reason in dict.fromkeys(find_unused_keys(recipe)):
        message = f"`{format_key_path(keys)}` has no effect, as {reason}"
        problems.append(make_problem(tree, keys, "no-effect", message, "Remove it.", fatal=False))
    if (observability := recipe.observability) and observability.enabled and not observability.nsys:
        message = "`observability.enabled` starts no Nsight capture, unlike in srt-slurm"
        fix = "Use `profiling` for one, or set `observability.nsys.enabled: false`."
        problems.append(make_problem(tree, ("observability", "enabled"), "no-effect", message, fix, fatal=False))
    return RecipeVariant(path=path, variant=label, recipe=recipe, schema=schema, problems=tuple(problems), tree=tree)
