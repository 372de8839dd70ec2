"""Finds the differences in the provenance of runs, and those that make the runs incomparable."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from orchestrator.config.field_schema import get_field_defaults, get_field_schemas
from orchestrator.config.fields import ConfigModel
from orchestrator.config.recipe import Recipe
from orchestrator.report.runs import BenchmarkRun, flatten_provenance

SIMULATION_KEY = r".*(?:synthetic_acceptance|SIMULATE_ACC).*"
REASONING_KEY = r"(?i:.*reasoning.effort.*)"
# Engine flags, images and topologies are the usual subject of a comparison. These keys invalidate one instead.
_INCOMPARABLE_KEYS = {
    "they use different models": r"recipe\.model\.path|model_revision",
    "they use different GPUs": r"recipe\.resources\.gpu_type",
    "their speculative acceptance is simulated differently": SIMULATION_KEY,
    "their models reason at different lengths": REASONING_KEY,
    "they allow different shares of failed requests": r"max_failed_share",
    "their benchmarks have different settings": r"recipe\.benchmark\.(?!concurrenc|stream_output|isl$|osl$)"
    r"(?!env\.\w*(?:CONC|RESULT|DIR|NAME))(?!container_image).*",
}
# When their section is omitted, the effective values of these keys differ from their declared defaults.
_KEYS_WITHOUT_IMPLIED_DEFAULT = ("recipe.telemetry.enabled", "recipe.observability.tachometer.enabled")


@dataclass(frozen=True)
class FactDifference:
    key: str
    values: tuple[str | None, ...]
    """One value per run. None if the run's recipe omits the key, or the run did not record the fact."""


def _has_recipe(run: BenchmarkRun) -> bool:
    return any(key.startswith("recipe.") for key in run.facts)


def _collect_defaults(model_type: Any) -> dict[str, Any]:
    """Return the default values of a config model, including those of nested models."""
    return {
        name: _collect_defaults(schema.inner)
        if schema.kind == "block" and issubclass(schema.inner, ConfigModel)
        else get_field_defaults(model_type).get(name)
        for name, schema in get_field_schemas(model_type).items()
    }


@cache
def get_implied_facts() -> dict[str, str]:
    """Return the defaults that apply when a recipe omits a section. A recipe with the section records them."""
    facts = flatten_provenance({"recipe": _collect_defaults(Recipe)})
    return {key: value for key, value in facts.items() if key not in _KEYS_WITHOUT_IMPLIED_DEFAULT}


def find_differences(runs: Sequence[BenchmarkRun]) -> list[FactDifference]:
    """Return the facts that differ. A fact that some runs did not record is ignored, unless it is a recipe key."""
    with_recipe = [_has_recipe(run) for run in runs]
    differences = []
    for key in sorted({key for run in runs[1:] for key, _ in runs[0].facts.items() ^ run.facts.items()}):
        values = tuple(run.facts.get(key) for run in runs)
        in_recipe = key.startswith("recipe.")
        known_values = {
            value for value, has_recipe in zip(values, with_recipe, strict=True) if value or (in_recipe and has_recipe)
        }
        if len(known_values) > 1 and known_values != {None, get_implied_facts().get(key)}:
            differences.append(FactDifference(key, values))
    return differences


def _group_incomparable_keys(differences: Sequence[FactDifference]) -> dict[str, list[str]]:
    """Map each reason why the runs are incomparable to the keys that differ."""
    reasons = {
        reason: [difference.key for difference in differences if re.fullmatch(pattern, difference.key)]
        for reason, pattern in _INCOMPARABLE_KEYS.items()
    }
    return {reason: keys for reason, keys in reasons.items() if keys}


def list_comparability_warnings(runs: Sequence[BenchmarkRun]) -> list[str]:
    """Return one clause for each reason why the runs may be incomparable."""
    warnings = [
        f"{reason} ({', '.join(key.removeprefix('recipe.') for key in keys)})"
        for reason, keys in _group_incomparable_keys(find_differences(runs)).items()
    ]
    if not all(map(_has_recipe, runs)):
        if len({run.model for run in runs}) > 1:
            warnings.append("they name different models")
        warnings.append("a recipe is missing, so their settings cannot be checked")
    return warnings
