"""Finds differences between two runs that make their points measurements of different things."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from orchestrator.report.differences import REASONING_KEY, SIMULATION_KEY, find_differences, get_implied_facts
from orchestrator.report.runs import BenchmarkRun

# The seed, the warm-up and the number of requests select another sample of the same workload.
_WORKLOAD_KEY = re.compile(
    r"recipe\.benchmark\.(?:random_range_ratio|use_chat_template|dataset_name|endpoint|slow_down_\w+"
    r"|turns|prefix_tokens|prefixes|turn_tokens|think_time_s|mooncake_workload|aiperf_args\..*"
    r"|num_examples|max_tokens|num_shots|temperature|top_p|top_k|max_context_length|categories)"
    r"|recipe\.policy\.search\.(?:max_p99_\w+|min_tokens_per_user_s)"
    r"|recipe\.post_eval\.args\.(?:limit|num_fewshot|gen_kwargs)"
    rf"|{SIMULATION_KEY}|{REASONING_KEY}"
)
# The keys of `slurmserve bench`, with the recipe's keys for the same settings.
_BENCH_KEYS = {
    "bench.range_ratio": "recipe.benchmark.random_range_ratio",
    "bench.chat_template": "recipe.benchmark.use_chat_template",
    "bench.endpoint": "recipe.benchmark.endpoint",
}
_HUB_CACHE_PATH = re.compile(r"models--[^/]+--([^/]+)/snapshots/")


def find_changed_conditions(a: BenchmarkRun, b: BenchmarkRun) -> list[str]:
    """Describe each difference in model, GPU type or workload. A fact that one run lacks is no difference."""
    return [
        f"{name} is {value_a or 'unset'} in A and {value_b or 'unset'} in B"
        for name, value_a, value_b in (*_iterate_changed_names(a, b), *_iterate_changed_settings(a, b))
    ]


def _iterate_changed_names(a: BenchmarkRun, b: BenchmarkRun) -> Iterator[tuple[str, str, str]]:
    """Only a path's last component counts, since two clusters store the same file in different directories."""
    pairs = {
        "the model": _select_model_names(a, b),
        "the GPU type": (a.gpu_type, b.gpu_type),
        "the data set": (a.dataset_path, b.dataset_path),
    }
    for name, (value_a, value_b) in pairs.items():
        if value_a and value_b and value_a != value_b and _extract_base_name(value_a) != _extract_base_name(value_b):
            yield name, value_a, value_b


def _select_model_names(a: BenchmarkRun, b: BenchmarkRun) -> tuple[str, str]:
    """Return the most exact name that both have, since an alias or a served name can be reused for another model."""
    (source_a, path_a, served_a), (source_b, path_b, served_b) = map(_list_model_names, (a, b))
    if source_a and source_b:
        return source_a, source_b
    if path_a and path_b:
        # One recipe may give an alias for the path that the other spells out.
        pairs = ((source_a, path_b), (path_a, source_b))
        is_resolved = any(all(pair) and len(set(map(_extract_base_name, pair))) == 1 for pair in pairs)
        return ("", "") if is_resolved else (path_a, path_b)
    return served_a, served_b


def _list_model_names(run: BenchmarkRun) -> tuple[str, str, str]:
    """Return the resolved source, the recipe's `model.path` and the served name. An unknown one is empty."""
    facts = run.facts
    recipe_path, model = facts.get("recipe.model.path", ""), facts.get("model", "")
    if "cluster" in facts:
        return model, recipe_path, facts.get("served_model", "")
    # Outside a slurmserve job, `model` is the name in the requests.
    return "", recipe_path, model


def _extract_base_name(path: str) -> str:
    if match := _HUB_CACHE_PATH.search(path):
        return match[1].lower()
    return PurePosixPath(path.removeprefix("hf:")).name.partition("@")[0].lower()


def _iterate_changed_settings(a: BenchmarkRun, b: BenchmarkRun) -> Iterator[tuple[str, str | None, str | None]]:
    for difference in find_differences((a, b)):
        if _WORKLOAD_KEY.fullmatch(difference.key) or difference.key.startswith("bench.agentic."):
            yield difference.key.removeprefix("recipe."), difference.values[0], difference.values[1]
    for bench_key, recipe_key in _BENCH_KEYS.items():
        if bench_key in a.facts or bench_key in b.facts:
            value_a, value_b = (_get_load_setting(run, bench_key, recipe_key) for run in (a, b))
            if value_a and value_b and value_a != value_b:
                yield bench_key.removeprefix("bench."), value_a, value_b


def _get_load_setting(run: BenchmarkRun, bench_key: str, recipe_key: str) -> str | None:
    if run.facts.get("recipe.benchmark.type") == "sa-bench":
        return run.facts.get(recipe_key) or get_implied_facts().get(recipe_key)
    return run.facts.get(bench_key)
