"""Finds a variant that differs in a setting on which all other variants of its curve agree.

Variants form one curve if they share a directory, model, GPU type, engines, frontend and workload.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from msgspec import Struct

from orchestrator.config.recipes import RecipeVariant
from orchestrator.config.yaml_tree import KeyPath, format_key_path
from orchestrator.engines.arguments import EngineArgs, normalize_flag_name
from orchestrator.engines.registry import ENGINES
from orchestrator.model.finding import Finding
from orchestrator.model.secret_names import is_secret_name

OUTLIER_RULE = "odd-sibling"

_MIN_CURVE_SIZE = 3
_BENCHMARK_KEYS = (
    "num_warmup_mult",
    "num_prompts_mult",
    "random_range_ratio",
    "use_chat_template",
    "custom_tokenizer",
    "command",
)
_COMPARED_FLAGS = (
    "moe-runner-backend",
    "kv-cache-dtype",
    "quantization",
    "moe-backend",
    "default-chat-template-kwargs",
)
# For each kind of parallelism: the settings or flags that enable it.
_PARALLELISM_SETTINGS = (
    ("dp", "dp_attention"),
    ("ep", "enable-expert-parallel"),
    ("speculative-num-steps", "speculative-num-draft-tokens"),
)
# With more differences in its roles, a variant is a different kind of deployment, not a mistake.
_MAX_ROLE_DIFFERENCES = 3


class VariantSummary(Struct, frozen=True):
    """Only the compared settings of a variant, so that a large directory of recipes needs little memory."""

    path: str
    variant: str
    curve_key: tuple[Any, ...]
    settings: dict[KeyPath, tuple[Any, int | None]]
    """The value and line of each setting."""
    block_lines: dict[KeyPath, int | None]
    """The line of each block, for a finding about a setting that the block lacks."""
    parallelism: dict[str, tuple[bool, ...]]
    """For each role, whether it uses data parallelism, expert parallelism and speculative decoding."""
    waived: bool


def summarize_variant(variant: RecipeVariant, waived: Iterable[str] = ()) -> VariantSummary:
    recipe, benchmark = variant.recipe, variant.recipe.benchmark
    roles = recipe.roles.get_present()
    source = recipe.dynamo.source
    values: dict[KeyPath, Any] = {
        ("model", "container"): recipe.model.container,
        ("dynamo", "source"): source and (source.pypi or source.wheel or source.rev),
        ("setup_script",): recipe.setup_script,
        **{("benchmark", key): getattr(benchmark, key) for key in _BENCHMARK_KEYS},
    }
    blocks: dict[KeyPath, dict[str, Any]] = {
        ("environment",): recipe.environment,
        ("frontend", "env"): recipe.frontend.env,
        ("benchmark", "env"): benchmark.env,
    }
    for name, role in roles.items():
        blocks["roles", name, "env"] = role.env
        blocks["roles", name, "args"] = {
            normalize_flag_name(k): str(v) for k, v in role.args.items() if normalize_flag_name(k) in _COMPARED_FLAGS
        }
    values |= {(*block, key): value for block, items in blocks.items() for key, value in items.items()}
    engines = tuple((name, recipe.get_engine(role).type) for name, role in roles.items())
    workload = (recipe.frontend.type, benchmark.type, benchmark.isl, benchmark.osl)
    return VariantSummary(
        variant.path,
        variant.variant,
        (str(PurePath(variant.path).parent), recipe.model.path, recipe.resources.gpu_type, engines, workload),
        {keys: (value, variant.find_line(*keys)) for keys, value in values.items()},
        {block: variant.find_line(*block) for block in blocks},
        {
            name: _classify_parallelism(ENGINES[recipe.get_engine(role).type].parse_args(role.args))
            for name, role in roles.items()
        },
        OUTLIER_RULE in waived,
    )


def _classify_parallelism(args: EngineArgs) -> tuple[bool, ...]:
    return tuple(
        any(args.get_value(setting) is True or args.get_size(setting) > 1 for setting in settings)
        for settings in _PARALLELISM_SETTINGS
    )


def find_outliers(summaries: Iterable[VariantSummary]) -> Iterator[Finding]:
    curves: dict[tuple[Any, ...], list[VariantSummary]] = {}
    for summary in summaries:
        curves.setdefault(summary.curve_key, []).append(summary)
    for curve in curves.values():
        if len(curve) >= _MIN_CURVE_SIZE:
            yield from _find_curve_outliers(curve)


def _find_curve_outliers(curve: list[VariantSummary]) -> Iterator[Finding]:
    differences_by_index: dict[int, list[tuple[KeyPath, Any]]] = {}
    for keys in dict.fromkeys(keys for summary in curve for keys in summary.settings):
        values = [summary.settings.get(keys, (None, None))[0] for summary in curve]
        (majority_value, count), *others = Counter(values).most_common()
        if count == len(curve) - 1:
            differences_by_index.setdefault(values.index(others[0][0]), []).append((keys, majority_value))
    for index, differences in differences_by_index.items():
        summary = curve[index]
        role_keys = [keys for keys, _ in differences if keys[0] == "roles"]
        for keys, majority_value in differences:
            # A role with a unique kind of parallelism needs its own settings.
            same_parallelism_count = (
                sum(other.parallelism.get(str(keys[1])) == summary.parallelism.get(str(keys[1])) for other in curve)
                if keys in role_keys
                else 0
            )
            if keys in role_keys and (len(role_keys) > _MAX_ROLE_DIFFERENCES or same_parallelism_count == 1):
                continue
            value, line = summary.settings.get(keys, (None, summary.block_lines.get(keys[:-1])))
            yield Finding(
                recipe=summary.path,
                variant=summary.variant,
                line=line,
                rule=OUTLIER_RULE,
                severity="warning",
                message=f"`{format_key_path(keys)}` is {_format_value(keys, value)} here, and "
                f"{_format_value(keys, majority_value)} in the {len(curve) - 1} other variants of this curve",
                fix="Use the same value, or the variants' results are not comparable.",
                waived=summary.waived,
            )


def _format_value(keys: KeyPath, value: Any) -> str:
    return "unset" if value is None else "a secret" if is_secret_name(str(keys[-1])) else f"`{str(value)[:80]}`"
