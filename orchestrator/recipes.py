"""The public API for programs that generate recipes. It takes and returns the plain dicts of a YAML loader.

Nothing here needs a daemon, Slurm or a file. See docs/python-api.md.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from orchestrator.config import variants
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.edits import RecipeEdits
from orchestrator.config.problems import ConfigError
from orchestrator.config.recipes import RecipeVariant, Rejected, load_text
from orchestrator.config.validation import unsupported_keys
from orchestrator.config.validation.schema_validator import SchemaValidator
from orchestrator.config.yaml_tree import KeyPath, YamlMap, format_key_path, get_nested, to_plain
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.plan import WORKER_ROLES, Plan
from orchestrator.planner.containers import resolve_image_reference, resolve_model_source
from orchestrator.planner.planning import build_plan
from orchestrator.planner.request import PlanRequest

__all__ = [
    "Override",
    "RecipeError",
    "ResolvedRecipe",
    "Variant",
    "WorkerStep",
    "apply_overrides_to_recipe",
    "generate_override_configs",
    "parse_overrides",
    "resolve_recipe",
]


class RecipeError(ValueError):
    """A recipe, cluster, selector or override is invalid. The message names the key and the remedy."""


class Variant(NamedTuple):
    selector: str
    """Selects only this variant, as in `FILE:SELECTOR`."""
    recipe: dict[str, Any]


@dataclass(frozen=True)
class Override:
    """One `--set` or `--unset`."""

    path: KeyPath
    value: Any = None
    unset: bool = False

    def render(self) -> str:
        """Return the option and its key, for a message. The value is omitted, as it may be a secret."""
        return f"--{'unset' if self.unset else 'set'} {format_key_path(self.path)}"


class WorkerStep(NamedTuple):
    """The part of one worker `srun` that runs on one node."""

    role: str
    node: int
    """An index into the allocation."""
    gpus: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ResolvedRecipe:
    recipe: dict[str, Any]
    """In schema 2, with the cluster's defaults, and with the model's and image's aliases resolved."""
    node_count: int
    worker_steps: tuple[WorkerStep, ...]
    warnings: tuple[str, ...]


def generate_override_configs(document: Mapping[str, Any], selector: str | None = None) -> list[Variant]:
    """Return the variants that `selector` matches, each merged with `base`, unvalidated. A `sweep` is not expanded."""
    tree = _to_tree(document)
    with _raise_recipe_error():
        return [
            Variant(variants.format_label(name, index), to_plain(variants.resolve_variant(tree, name, index, "recipe")))
            for name, index in variants.select_variants(tree, selector, "recipe")
        ]


def parse_overrides(sets: Iterable[str] | None = None, unsets: Iterable[str] | None = None) -> list[Override]:
    """Parse the values of `--set KEY=VALUE` and `--unset KEY`. The sets come first, as on the command line."""
    with _raise_recipe_error():
        edits = RecipeEdits.parse(list(sets or ()), list(unsets or ()))
    return [
        *(Override(path, to_plain(value)) for path, value in edits.sets),
        *(Override(path, unset=True) for path in edits.unsets),
    ]


def apply_overrides_to_recipe(document: MutableMapping[str, Any], overrides: Iterable[Override]) -> None:
    """Change `document` in place. If it has variants, each of them gets the change. On an error it is unchanged."""
    tree = _to_tree(document)
    with _raise_recipe_error():
        for override in overrides:
            if "base" not in tree:
                tree = _apply_override(tree, override.path, override)
                continue
            # A variant may be the only one that has the list which an index refers to.
            indexed = [key for key in variants.list_override_keys(tree) if _get_list(tree[key], override.path)]
            if _get_list(tree["base"], override.path) or not indexed:
                tree = _apply_override(tree, ("base", *override.path), override)
            for key in indexed if _has_index(override.path) else variants.list_override_keys(tree):
                tree = _apply_to_variant(tree, key, override)
    document.clear()
    document.update(to_plain(tree))


def resolve_recipe(recipe: Mapping[str, Any], cluster: Mapping[str, Any] | None = None) -> ResolvedRecipe:
    """Validate and plan one variant. `cluster` has any of the keys of `srtslurm.yaml`.

    The line numbers of a RecipeError are those of `yaml.safe_dump(recipe, sort_keys=False)`.
    """
    request = PlanRequest(env={}, cwd="/")
    with _raise_recipe_error():
        cluster_config = _validate_cluster(cluster or {})
        loaded = list(load_text(yaml.safe_dump(to_plain(_to_tree(recipe)), sort_keys=False), name="recipe"))
        if len(loaded) > 1:
            raise RecipeError(f"recipe has {len(loaded)} variants; pass one of `generate_override_configs`")
        if isinstance(variant := loaded[0], Rejected):
            raise variant.error
        plan = build_plan(variant, cluster_config, request)
    return ResolvedRecipe(
        recipe=_add_cluster_defaults(variant, cluster_config, request, plan),
        node_count=plan.nodes,
        worker_steps=tuple(
            WorkerStep(step.role, node, gpus)
            for step in plan.steps
            if step.role in WORKER_ROLES and step.gpus
            for node, gpus in zip(step.nodes, step.uneven_gpus or [step.gpus] * len(step.nodes), strict=True)
        ),
        warnings=plan.warnings,
    )


@contextmanager
def _raise_recipe_error() -> Iterator[None]:
    try:
        yield
    except (SlurmserveError, LookupError, yaml.YAMLError) as error:
        raise RecipeError(str(error)) from error


def _to_tree(value: Any) -> Any:
    if isinstance(value, Mapping):
        tree = YamlMap()
        for key, item in value.items():
            tree.set_item(key, _to_tree(item))
        return tree
    return [_to_tree(item) for item in value] if isinstance(value, list | tuple) else value


def _has_index(path: KeyPath) -> bool:
    return any(isinstance(key, int) for key in path)


def _get_list_depth(path: KeyPath) -> int:
    return next((depth for depth, key in enumerate(path) if isinstance(key, int)), len(path))


def _get_list(section: Any, path: KeyPath) -> Any:
    """Return the list in `section` that the first index of `path` refers to, or None."""
    return get_nested(section, *path[: _get_list_depth(path)]) if _has_index(path) else None


def _apply_override(tree: YamlMap, path: KeyPath, override: Override) -> YamlMap:
    sets, unsets = ((), (path,)) if override.unset else (((path, _to_tree(override.value)),), ())
    return RecipeEdits(sets, unsets).apply(tree)


def _apply_to_variant(tree: YamlMap, key: str, override: Override) -> YamlMap:
    path = override.path
    if not key.startswith(variants.ZIP_PREFIX):
        return _apply_override(tree, (key, *path), override)
    # In a zip group, the outermost list has one item for each variant, or one for all of them.
    depth = next((depth for depth in range(1, len(path)) if isinstance(get_nested(tree[key], *path[:depth]), list)), 0)
    if not depth:
        return _apply_override(tree, (key, *path), Override(path, [override.value], override.unset))
    for index in range(len(get_nested(tree[key], *path[:depth]))):
        tree = _apply_override(tree, (key, *path[:depth], index, *path[depth:]), override)
    return tree


def _validate_cluster(cluster: Mapping[str, Any]) -> ClusterConfig:
    tree, problems = unsupported_keys.check_unsupported_keys(_to_tree(cluster), unsupported_keys.CLUSTER_KEYS)
    validator = SchemaValidator(tree, ClusterConfig, {})
    config = validator.validate()
    errors = [problem for problem in (*problems, *validator.problems) if problem.fatal]
    if config is None or errors:
        raise ConfigError("cluster", errors)
    # A setup script's directory does not affect placement, so a partial cluster need not name it.
    return config.with_changes(configs_dir=config.configs_dir or f"{config.srtctl_root or ''}/configs")


def _add_cluster_defaults(
    variant: RecipeVariant, cluster: ClusterConfig, request: PlanRequest, plan: Plan
) -> dict[str, Any]:
    recipe, directives = variant.recipe, plan.sbatch[0]
    resolved: dict[str, Any] = {"schema": 2} | recipe.data(only_given=True)
    slurm_keys = {"account": "account", "partition": "partition", "time_limit": "time"}
    sections: dict[str, Mapping[str, Any]] = {
        "model": {
            "path": resolve_model_source(recipe, cluster, request),
            "container": resolve_image_reference(recipe.model.container, cluster, request),
        },
        "resources": {"gpus_per_node": plan.gpus_per_node, "gpu_type": plan.gpu_type},
        "slurm": {key: directives.get(directive) for key, directive in slurm_keys.items()},
        "sbatch_directives": cluster.default_sbatch_directives | recipe.sbatch_directives,
    }
    for name, values in sections.items():
        is_kept = name == "sbatch_directives"
        resolved[name] = resolved.get(name, {}) | {key: value for key, value in values.items() if value or is_kept}
    for name, default in (("health_check", cluster.default_health_check), ("host_setup", cluster.default_host_setup)):
        if default and name not in resolved:
            resolved[name] = default.data(only_given=True)
    return resolved
