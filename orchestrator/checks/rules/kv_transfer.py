"""Settings on which prefill and decode must agree, because one reads the KV cache that the other wrote."""

import json
from contextlib import suppress
from typing import Any

from orchestrator.checks.checkpoint import CheckpointInfo
from orchestrator.checks.context import CheckContext, MissingFact
from orchestrator.checks.registry import RuleResults, RuleViolation, make_error, make_warning, rule
from orchestrator.checks.role_settings import RoleSettings
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.arguments import parse_flags

_CORRUPTION_EFFECT = "transferred KV blocks are misread, which can corrupt the output silently"
_EFFECTS = {
    "page_size": "health checks pass, and the first request hangs or fails with a page size mismatch",
    "transfer": "no KV cache can be transferred",
    "dtype": _CORRUPTION_EFFECT,
    "kv_dtype": _CORRUPTION_EFFECT,
    "state_dtype": _CORRUPTION_EFFECT,
    "mamba-cache-dtype": _CORRUPTION_EFFECT,
    "qsa-indexer-dtype": _CORRUPTION_EFFECT,
    "speculative-draft-kv-cache-dtype": _CORRUPTION_EFFECT,
    "quantization-param-path": _CORRUPTION_EFFECT,
    "calculate-kv-scales": _CORRUPTION_EFFECT,
}
_FIXED_DEFAULTS = {"quantization-param-path": "unset", "calculate-kv-scales": "false"}
_DTYPE_ALIASES = {"fp8": "fp8_e4m3", "bf16": "bfloat16", "fp16": "float16", "half": "float16", "float": "float32"}
_FIX = "Give both roles the same value."


@rule("kv-layout")
def check_kv_layout(context: CheckContext) -> RuleResults:
    roles = context.real_engine_roles
    if len(roles) != 2 or roles[0].engine != roles[1].engine:
        return
    prefill, decode = roles
    for setting, effect in _EFFECTS.items():
        explicit_values = [_get_explicit_value(role, setting) for role in roles]
        if explicit_values[0] == explicit_values[1]:
            continue
        default = _resolve_default(context, decode if explicit_values[0] else prefill, setting)
        first, second = (value or default for value in explicit_values)
        if first == second:
            continue
        keys = _locate_setting(decode if explicit_values[1] else prefill, setting)
        descriptions = [
            value or (f"the default ({default})" if default else "the default") for value in explicit_values
        ]
        name = setting if keys[-1] == "extra_args" else keys[-1]
        values = f"`{name}` is {descriptions[0]} on prefill and {descriptions[1]} on decode"
        if first and second:
            yield make_error(keys, f"{values}: {effect}", _FIX)
        else:
            is_error = setting == "dtype" and _is_unlikely_default(context, first or second)
            yield RuleViolation(keys, f"{values}. Unless those are equal, {effect}", _FIX, is_error=is_error)
    yield from _compare_position_encodings(context, prefill, decode)


@rule("kv-transceiver")
def check_kv_transceiver(context: CheckContext) -> RuleResults:
    for role in context.real_engine_roles:
        if role.engine.name != "trtllm" or role.name == "agg" or context.plan.rehearsal:
            continue
        if not role.args.get_value("transfer") and "cache_transceiver_config" not in " ".join(role.config.extra_args):
            yield make_warning(
                role.locate_arg("transfer"),
                f"{role.name} has no `cache_transceiver_config.backend`, without which TRT-LLM transfers no KV cache: "
                "the workers look healthy, and requests hang or fail",
                "Set it on both roles, to DEFAULT, NIXL or UCX.",
            )


def _find_extra_arg(role: RoleSettings, setting: str) -> str | None:
    flags = parse_flags(role.config.extra_args)
    return next((flags[name] for name in role.args.list_flags(setting) if name in flags), None)


def _locate_setting(role: RoleSettings, setting: str) -> KeyPath:
    if _find_extra_arg(role, setting):
        return "roles", role.name, "extra_args"
    return role.locate_arg(setting)


def _get_explicit_value(role: RoleSettings, setting: str) -> str | None:
    """Return the normalized value, or None if the engine chooses it."""
    text = str(_find_extra_arg(role, setting) or role.args.get_value(setting) or "auto").lower()
    return None if text in ("none", "auto", "default") else _DTYPE_ALIASES.get(text, text)


def _resolve_default(context: CheckContext, role: RoleSettings, setting: str) -> str | None:
    """Return the engine's value for an absent or `auto` setting, or None if it is not known."""
    if setting in role.engine.default_settings:
        return role.engine.default_settings[setting]
    checkpoint = context.checkpoint
    if setting in _FIXED_DEFAULTS or isinstance(checkpoint, MissingFact):
        return _FIXED_DEFAULTS.get(setting)
    if setting == "dtype":
        dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        # Each engine narrows a float32 checkpoint by rules of its own.
        return dtype if dtype in ("bfloat16", "float16") else None
    if setting == "kv_dtype" and _has_plain_kv_cache(checkpoint):
        return _get_explicit_value(role, "dtype") or _resolve_default(context, role, "dtype")
    if setting == "state_dtype" and (variable := role.engine.state_dtype_variable):
        return role.env.get(variable) or context.env.get(variable) or checkpoint.config.get("mamba_ssm_dtype")
    return None


def _has_plain_kv_cache(checkpoint: CheckpointInfo) -> bool:
    """Engines may choose an FP8 cache by themselves for a quantized checkpoint, or for latent attention."""
    keys = ("quantization_config", "kv_lora_rank", "index_topk")
    return not checkpoint.may_be_quantized and not any(checkpoint.config.get(key) for key in keys)


def _is_unlikely_default(context: CheckContext, dtype: str | None) -> bool:
    """Guess when the checkpoint cannot be read: nearly all are bfloat16, unless `model.precision` differs."""
    precision = str(context.recipe.model.precision).lower()
    return isinstance(context.checkpoint, MissingFact) and dtype not in (
        "bfloat16",
        _DTYPE_ALIASES.get(precision, precision),
    )


def _compare_position_encodings(context: CheckContext, prefill: RoleSettings, decode: RoleSettings) -> RuleResults:
    """Cached keys are stored with their rotary embedding applied."""
    config = {} if isinstance(context.checkpoint, MissingFact) else context.checkpoint.config
    first, second = (_get_rope_overrides(role) for role in (prefill, decode))
    for key in sorted(first.keys() | second.keys()):
        if first.get(key, config.get(key)) == second.get(key, config.get(key)):
            continue
        is_certain = bool(config) or (key in first and key in second)
        yield RuleViolation(
            _locate_setting(decode if key in second else prefill, "overrides"),
            f"prefill and decode override the model's `{key}` differently: {_CORRUPTION_EFFECT}",
            "Give both roles the same override.",
            is_error=is_certain,
        )


def _get_rope_overrides(role: RoleSettings) -> dict[str, Any]:
    overrides = _find_extra_arg(role, "overrides") or role.args.get_value("overrides")
    with suppress(ValueError):
        overrides = json.loads(overrides) if isinstance(overrides, str) else overrides
    if not isinstance(overrides, dict):
        return {}
    if isinstance(overrides.get("text_config"), dict):
        overrides = overrides | overrides["text_config"]
    return {key: value for key, value in overrides.items() if str(key).startswith("rope_")}
