"""Synthetic speculative acceptance, which fixes the acceptance rate and so invalidates the output text.

The settings of every engine are detected in every role, whichever engine the role runs.
"""

from collections.abc import Mapping
from typing import Any

from orchestrator.config.recipe import Recipe
from orchestrator.engines.registry import ENGINES
from orchestrator.planner.inputs import PlanInputs


def find_synthetic_settings(recipe: Recipe, inherited_env: Mapping[str, str]) -> dict[str, str]:
    """Return every synthetic acceptance setting that a worker would get, by name."""
    settings: dict[str, str] = {}
    for role in recipe.roles.get_present().values():
        settings |= _select_variables({**inherited_env, **role.env, **recipe.environment})
        settings |= _split_args(role.args)[1]
    return settings


def remove_synthetic_acceptance(recipe: Recipe) -> Recipe:
    roles = {
        name: role.with_changes(args=dict(_split_args(role.args)[0]), env=_remove_variables(role.env))
        for name, role in recipe.roles.get_present().items()
    }
    return recipe.with_changes(
        roles=recipe.roles.with_changes(**roles), environment=_remove_variables(recipe.environment)
    )


def list_variables_to_unset(inputs: PlanInputs) -> list[str]:
    """Return the inherited variables that must not reach a worker whose answers are scored."""
    if not inputs.is_evaluation:
        return []
    return sorted(filter(str.isidentifier, _select_variables(inputs.inherited_env)))


def _select_variables(env: Mapping[str, str]) -> dict[str, str]:
    prefixes = tuple(prefix for engine in ENGINES.values() for prefix in engine.synthetic_acceptance_prefixes)
    return {name: value for name, value in env.items() if name.startswith(prefixes)}


def _remove_variables(env: Mapping[str, str]) -> dict[str, str]:
    synthetic_env = _select_variables(env)
    return {name: value for name, value in env.items() if name not in synthetic_env}


def _split_args(args: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, str]]:
    settings: dict[str, str] = {}
    for engine in ENGINES.values():
        args, engine_settings = engine.split_synthetic_acceptance(args)
        settings |= engine_settings
    return args, settings
