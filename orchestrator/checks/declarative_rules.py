"""Rules defined in YAML: settings known to fail with some engine, model or version. A site can add its own."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from orchestrator.checks.checkpoint import CheckpointInfo
from orchestrator.checks.context import CheckContext, MissingFact
from orchestrator.checks.registry import CheckRule, RuleResults, RuleViolation
from orchestrator.checks.role_settings import RoleSettings
from orchestrator.config.problems import ConfigError, ConfigProblem, make_problem, suggest_choice
from orchestrator.config.yaml_reader import read_document
from orchestrator.config.yaml_tree import KeyPath, YamlMap, get_nested, to_plain, to_text
from orchestrator.engines.arguments import normalize_flag_name, parse_number
from orchestrator.engines.dynamo import DYNAMO_INSPECTION
from orchestrator.host.base import Host
from orchestrator.model.versions import parse_release
lazy from orchestrator.diagnosis.rules import load_rules

_BUILTIN_RULES_FILE = Path(__file__).with_name("builtin_rules.yaml")
_UNKNOWN = object()
_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")

_PARALLEL_SIZES = ("tp", "pp", "dp", "ep")
_FACTS = (
    *_PARALLEL_SIZES,
    *("engine", "role", "nodes", "gpu_type", "model", "quantization", "connector", "chat_template_dot_index"),
    *("frontend", "frontends", "benchmark", "command", "isl"),
)
_FACT_PREFIXES = ("args.", "env.", "frontend.args.", "benchmark.env.", "version.")


class _ConditionOperators(msgspec.Struct, forbid_unknown_fields=True, rename={"unless": "not"}):
    matches: str | None = None
    below: str | None = None
    at_least: str | None = None
    unless: str | list[str | None] | _ConditionOperators | msgspec.UnsetType | None = msgspec.UNSET


_Condition = str | list[str | None] | _ConditionOperators | None


class _DeclarativeRule(msgspec.Struct, forbid_unknown_fields=True):
    severity: Literal["error", "warning"]
    when: dict[str, _Condition]
    message: str
    fix: str
    at: str | None = None
    any: list[dict[str, _Condition]] = []

    def evaluate(self, context: CheckContext) -> RuleResults:
        for role in context.roles:
            common = _match_conditions(self.when, context, role)
            if common is None:
                continue
            options = [_match_conditions(option, context, role) for option in self.any or [{}]]
            missing_facts = min((common + option for option in options if option is not None), key=len, default=None)
            if missing_facts:
                yield MissingFact(f"{missing_facts[0]} is not known yet")
            elif missing_facts is not None:
                keys = _get_fact(self.at or next(iter(self.when), "role"), context, role)[1]
                message, fix = (_expand_placeholders(text, context, role) for text in (self.message, self.fix))
                yield RuleViolation(keys, message, fix, is_error=self.severity == "error")


def _match_conditions(conditions: dict[str, _Condition], context: CheckContext, role: RoleSettings) -> list[str] | None:
    """Return None if a condition is false. Otherwise return the names of the facts that are not known yet."""
    unknown = []
    for name, condition in conditions.items():
        value = _get_fact(name, context, role)[0]
        if value is _UNKNOWN:
            unknown.append(name)
        elif not _is_satisfied(condition, None if value is None else str(to_text(value)), name.startswith("version.")):
            return None
    return unknown


def _is_satisfied(condition: _Condition, text: str | None, is_version: bool) -> bool:
    if isinstance(condition, list):
        return any(_is_satisfied(choice, text, is_version) for choice in condition)
    if not isinstance(condition, _ConditionOperators):
        return (text and text.lower()) == (condition and condition.lower())
    if condition.unless is not msgspec.UNSET and _is_satisfied(condition.unless, text, is_version):
        return False
    if condition.matches and not re.search(condition.matches, text or "", re.IGNORECASE):
        return False
    parse_value: Any = parse_release if is_version else parse_number
    for bound, must_be_below in ((condition.below, True), (condition.at_least, False)):
        if bound is not None:
            value = parse_value(text or "")
            if value is None or (value < parse_value(bound)) != must_be_below:
                return False
    return True


def _expand_placeholders(text: str, context: CheckContext, role: RoleSettings) -> str:
    def format_fact(match: re.Match[str]) -> str:
        return str(_get_fact(match[1], context, role)[0]) if _is_fact(match[1]) else match[0]

    return _PLACEHOLDER.sub(format_fact, text)


def _is_fact(name: str) -> bool:
    return name in _FACTS or name.startswith(_FACT_PREFIXES)


def _get_fact(name: str, context: CheckContext, role: RoleSettings) -> tuple[Any, KeyPath]:
    """Return a fact's value, and the recipe key to which a finding about it points."""
    recipe, plan = context.recipe, context.plan
    role_keys: KeyPath = ("roles", role.name)
    model = context.checkpoint if isinstance(context.checkpoint, CheckpointInfo) else None
    prefix = next((prefix for prefix in _FACT_PREFIXES if name.startswith(prefix)), "")
    key = name.removeprefix(prefix)
    match prefix or name:
        case "args.":
            return role.args.get_value(key), role.locate_arg(key)
        case "env.":
            keys = ("environment", key) if key in recipe.environment else (*role_keys, "env", key)
            return role.env.get(key, context.env.get(key)), keys
        case "frontend.args.":
            recipe_key = next((arg for arg in recipe.frontend.args if normalize_flag_name(arg) == key), key)
            return recipe.frontend.args.get(recipe_key), ("frontend", "args", recipe_key)
        case "benchmark.env.":
            return context.client_env.get(key, _UNKNOWN if context.awaits_workflow_env else None), (
                "benchmark",
                "env",
                key,
            )
        case "version.":
            version = context.get_version(role.steps[0], key)
            is_installed = key == DYNAMO_INSPECTION.package and recipe.dynamo.install
            keys = ("dynamo", "source") if is_installed else ("model", "container")
            return _UNKNOWN if parse_release(version or "") is None else version, keys
        case "model":
            return _join_model_names(context, role), ("model",)
        case "quantization":
            stored = get_nested(model and model.config, "quantization_config", "quant_algo")
            by_name = "nvfp4" if "nvfp4" in _join_model_names(context, role).lower() else None
            return role.args.get_value("quantization") or stored or by_name, role.locate_arg("quantization")
        case "connector":
            argv = role.steps[0].argv
            configs = [argv[i + 1] for i, argument in enumerate(argv[:-1]) if argument == "--kv-transfer-config"]
            return configs[-1] if configs else None, role.locate_arg("kv-transfer-config")
        case "chat_template_dot_index":
            return bool(model.template_has_dot_index) if model else _UNKNOWN, ("model", "path")
        case setting if setting in _PARALLEL_SIZES:
            return role.args.get_size(setting), role.locate_arg(setting)
    simple: dict[str, tuple[Any, KeyPath]] = {
        "engine": (role.engine.name, ("engine",)),
        "role": (role.name, role_keys),
        "nodes": (role.nodes_per_worker, (*role_keys, "gpus")),
        "gpu_type": (context.gpu_type, ("resources", "gpu_type")),
        "frontend": (plan.serving and plan.serving.frontend, ("frontend", "type")),
        "frontends": (len(plan.serving.frontend_urls) if plan.serving else 0, ("frontend",)),
        "benchmark": (plan.benchmark.type, ("benchmark", "type")),
        "command": (recipe.benchmark.command, ("benchmark", "command")),
        "isl": (recipe.benchmark.isl, ("benchmark", "isl")),
    }
    return simple[name]


def _join_model_names(context: CheckContext, role: RoleSettings) -> str:
    recipe, model = context.recipe, context.plan.model
    names = (
        recipe.model.path,
        model and model.source,
        recipe.identity and recipe.identity.model and recipe.identity.model.repo,
        role.args.get_value("served-model-name"),
        isinstance(context.checkpoint, CheckpointInfo) and context.checkpoint.config.get("model_type"),
    )
    return " ".join(map(str, filter(None, names)))


def _stringify_scalars(node: Any) -> Any:
    """Convert scalars to their source text, so that `1.10` stays a version and `true` matches "True"."""
    if isinstance(node, dict):
        return {str(key): _stringify_scalars(value) for key, value in node.items()}
    return [_stringify_scalars(item) for item in node] if isinstance(node, list) else to_plain(to_text(node))


def _validate_conditions(conditions: dict[str, _Condition]) -> list[tuple[str, str, str]]:
    errors = []
    for name, condition in conditions.items():
        if not _is_fact(name):
            errors.append((name, f"`{name}` is not a known fact", suggest_choice(name, [*_FACTS, *_FACT_PREFIXES])))
        while isinstance(condition, _ConditionOperators):
            try:
                re.compile(condition.matches or "")
            except re.error as error:
                errors.append((name, f"`{condition.matches}` is not a regular expression: {error}", ""))
            for bound in filter(None, (condition.below, condition.at_least)):
                if (parse_release if name.startswith("version.") else parse_number)(bound) is None:
                    errors.append((name, f"`{bound}` is not a number or a version", ""))
            condition = None if condition.unless is msgspec.UNSET else condition.unless
    return errors


@lru_cache(maxsize=64)
def _parse_rule_file(text: str, path: str) -> dict[str, CheckRule]:
    tree: YamlMap = read_document(text, path, may_be_empty=True).tree
    rules: dict[str, CheckRule] = {}
    problems: list[ConfigProblem] = []
    for name, entry in tree.items():
        try:
            rule = msgspec.convert(_stringify_scalars(entry), _DeclarativeRule)
        except msgspec.ValidationError as error:
            problems.append(make_problem(tree, (name,), "rule-file", f"rule `{name}`: {error}"))
            continue
        location_condition: dict[str, _Condition] = {rule.at: None} if rule.at else {}
        for conditions in (rule.when, *rule.any, location_condition):
            for fact, message, fix in _validate_conditions(conditions):
                problems.append(make_problem(tree, (name, "when", fact), "rule-file", message, fix))
        rules[str(name)] = rule.evaluate
    if problems:
        raise ConfigError(path, problems)
    return rules


async def load_declarative_rules(host: Host, rule_dirs: Sequence[str]) -> dict[str, CheckRule]:
    """Load the built-in rules, then `checks/*.yaml` in each of `rule_dirs`. A later rule replaces one of the
    same id."""
    rules = dict(_parse_rule_file(_BUILTIN_RULES_FILE.read_text(), str(_BUILTIN_RULES_FILE)))
    for directory in (Path(directory, "checks") for directory in rule_dirs):
        for entry in await host.list_dir(directory) if await host.stat_path(directory) else []:
            if entry.name.endswith((".yaml", ".yml")):
                text = (await host.read_file(directory / entry.name)).decode("utf-8-sig", errors="replace")
                rules |= _parse_rule_file(text, str(directory / entry.name))
    if rule_dirs:
        # An invalid diagnosis rule would otherwise fail only after the nodes are allocated.
        load_rules(rule_dirs)
    return rules
