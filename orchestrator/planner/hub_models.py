"""Hub repositories and revisions in engine arguments.

Each is downloaded before the job starts, and the engine is given its snapshot's path. An engine ignores
a revision flag beside a path, so the revision has to be applied to the download.
"""

import json
import re
from typing import Any

from msgspec import Struct

from orchestrator.config.recipe import Recipe
from orchestrator.config.roles import RoleConfig
from orchestrator.engines.arguments import parse_flags
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.errors import PlanError
from orchestrator.engines.registry import get_role_engines
from orchestrator.engines.specs import HubArgument
from orchestrator.model import placeholders
from orchestrator.model.plan import ModelSpec
from orchestrator.planner.containers import HUB_PREFIX, SNAPSHOT_PATH

_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_REVISION_FLAGS = ("revision", "hf-revision")


_TOKENIZER = HubArgument(("tokenizer", "tokenizer-path"), "tokenizer-revision", needs_weights=False)


class HubModels(Struct, frozen=True):
    recipe: Recipe
    """With a placeholder in place of each repository's id."""
    revision: str | None
    """Of the main model."""
    extra_models: tuple[ModelSpec, ...]


def resolve_hub_models(recipe: Recipe, model_source: str) -> HubModels:
    """Raise PlanError for revisions of the main model that one snapshot cannot satisfy."""
    engines = get_role_engines(recipe)
    roles = {name: role for name, role in recipe.roles.get_present().items() if not engines[name].is_simulated}
    is_on_hub = model_source.startswith(HUB_PREFIX)
    revision = _choose_main_revision(recipe, model_source, _find_flag_revision(roles) if is_on_hub else None)
    models: list[ModelSpec] = []
    changed_roles = {}
    for name, role in roles.items():
        args = dict(role.args)
        tokenizer_revision = _get_text(args, _TOKENIZER.revision_name)
        if is_on_hub and tokenizer_revision not in (None, revision) and not _find_key(args, *_TOKENIZER.names):
            args["tokenizer"] = model_source.removeprefix(HUB_PREFIX)
        args = _replace_ids(args, (_TOKENIZER, *engines[name].draft_model_flags), models)
        if key := _find_key(args, "speculative-config"):
            args[key] = _replace_in_speculative_config(args[key], engines[name], models)
        if args != role.args:
            changed_roles[name] = role.with_changes(args=args)
    if changed_roles:
        recipe = recipe.with_changes(roles=recipe.roles.with_changes(**changed_roles))
    return HubModels(recipe, revision, tuple(models))


def _choose_main_revision(recipe: Recipe, model_source: str, flag_revision: str | None) -> str | None:
    """`hf_snapshot_path` and the engines' flags select what is loaded. Without them, `identity` does."""
    repository = model_source.removeprefix(HUB_PREFIX) if model_source.startswith(HUB_PREFIX) else None
    if path := recipe.model.hf_snapshot_path:
        suffix = f"/models--{(repository or 'OWNER/NAME').replace('/', '--')}"
        snapshot = SNAPSHOT_PATH.fullmatch(path)
        if not (snapshot and snapshot["repository"].endswith(suffix) and _COMMIT.fullmatch(snapshot["revision"])):
            raise PlanError(
                f"{path} is not a snapshot of {model_source}",
                at=("model", "hf_snapshot_path"),
                hint=f"Set `model.path` to hf:OWNER/NAME, and write /CACHE{suffix}/snapshots/COMMIT.",
            )
        return snapshot["revision"]
    identity = recipe.identity and recipe.identity.model
    if flag_revision or not (repository and identity and _COMMIT.fullmatch(identity.revision or "")):
        return flag_revision
    return identity.revision if (identity.repo or repository).lower() == repository.lower() else None


def _find_flag_revision(roles: dict[str, RoleConfig]) -> str | None:
    revision = None
    for name, role in roles.items():
        args = {**role.args, **parse_flags(role.extra_args)}
        # vLLM takes a model's own code from `code-revision`, and a snapshot has the code of one commit.
        for flag in (*_REVISION_FLAGS, "code-revision"):
            value = _get_text(args, flag)
            if value and revision not in (None, value):
                raise PlanError(
                    f"{flag} is {value}, but the model is pinned to revision {revision} elsewhere",
                    at=("roles", name, "args", _find_key(args, flag) or flag),
                    hint="Give every role the same revision.",
                )
            if value and flag in _REVISION_FLAGS:
                revision = value
            elif value and not revision:
                raise PlanError(
                    f"{flag} is {value}, but the model's revision is not pinned",
                    at=("roles", name, "args", _find_key(args, flag) or flag),
                    hint=f"Add `revision: {value}`.",
                )
    return revision


def _replace_in_speculative_config(config: object, engine: EnginePlugin, models: list[ModelSpec]) -> object:
    try:
        parsed = json.loads(config) if isinstance(config, str) else config
    except ValueError:
        return config  # the engine reports it
    if not isinstance(parsed, dict):
        return config
    replaced = _replace_ids(parsed, engine.draft_model_config_keys, models)
    if replaced == parsed:
        return config
    return json.dumps(replaced, separators=(",", ":")) if isinstance(config, str) else replaced


def _replace_ids(args: dict[str, Any], arguments: tuple[HubArgument, ...], models: list[ModelSpec]) -> dict[str, Any]:
    """Return `args` with placeholders for repository ids. Each new repository is appended to `models`."""
    replaced = dict(args)
    for argument in arguments:
        key = _find_key(args, *argument.names)
        if key and isinstance(args[key], str) and _REPOSITORY_ID.fullmatch(args[key]):
            revision = _get_text(args, argument.revision_name)
            model = ModelSpec(source=HUB_PREFIX + args[key], revision=revision, weights=argument.needs_weights)
            if model not in models:
                models.append(model)
            replaced[key] = placeholders.format_extra_model(models.index(model))
    return replaced


def _find_key(args: dict[str, Any], *names: str) -> str | None:
    return next((key for key, value in args.items() if value and str(key).replace("_", "-") in names), None)


def _get_text(args: dict[str, Any], name: str) -> str | None:
    key = _find_key(args, name)
    return str(args[key]) if key else None
