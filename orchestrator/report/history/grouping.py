"""Divides the runs of one recipe name into series, whose points are measurements of the same thing."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.model.history import EngineKind, SeriesSummary
from orchestrator.model.records import replace
from orchestrator.report.conditions import find_changed_conditions
from orchestrator.report.differences import REASONING_KEY, SIMULATION_KEY, find_differences
from orchestrator.report.runs import BenchmarkRun

_WORKLOAD_KEYS = ("recipe.benchmark.type", "recipe.benchmark.isl", "recipe.benchmark.osl")
_DISTINGUISHING_KEY = re.compile(
    rf"model|bench\..*|recipe\.(?:benchmark\.(?!concurrenc)|policy\.search|post_eval).*|{SIMULATION_KEY}|{REASONING_KEY}"
)
_MAX_DISTINGUISHING_KEYS = 2


def wrap_facts(facts: Mapping[str, str]) -> BenchmarkRun:
    """Return a run without points, for the functions that compare provenance."""
    return BenchmarkRun(id="", name="", points=(), facts=facts)


def describe_workload(facts: Mapping[str, str]) -> str:
    benchmark, isl, osl = (facts.get(key, "") for key in _WORKLOAD_KEYS)
    return f"{benchmark} {isl}/{osl}" if isl and osl else benchmark


def assign_series(conditions: Sequence[tuple[EngineKind, Mapping[str, str]]]) -> list[int]:
    """Return a series number for each pair of engine kind and facts."""
    # Two sources record different facts, so a series keeps one example of each, and a run must agree with all.
    candidates: dict[object, dict[int, dict[object, BenchmarkRun]]] = defaultdict(dict)
    numbers = []
    for index, (engine_kind, facts) in enumerate(conditions):
        run = wrap_facts(facts)
        series = candidates[engine_kind, describe_workload(facts), bool(run.model), bool(run.gpu_type)]
        matching_numbers = (
            number
            for number, examples in series.items()
            if not any(find_changed_conditions(example, run) for example in examples.values())
        )
        numbers.append(number := next(matching_numbers, index))
        known_facts = ("cluster" in facts, "model" in facts, bool(run.dataset_path))
        series.setdefault(number, {}).setdefault(known_facts, run)
    return numbers


def distinguish_summaries(series: Sequence[tuple[SeriesSummary, Mapping[str, str]]]) -> list[SeriesSummary]:
    """Add the settings that differ to the `workload` of series that would look alike. Each is paired with its facts."""
    groups = defaultdict(list)
    for summary, facts in series:
        groups[summary.model, summary.gpu_type, summary.workload, summary.engine_kind].append((summary, facts))
    summaries = []
    for group in groups.values():
        differences = find_differences([wrap_facts(facts) for _, facts in group])
        keys = [each.key for each in differences if _DISTINGUISHING_KEY.fullmatch(each.key)][:_MAX_DISTINGUISHING_KEYS]
        for summary, facts in group:
            settings = [f"{key.rpartition('.')[2]}={facts.get(key, 'unset')}" for key in keys]
            summaries.append(replace(summary, workload=" ".join([summary.workload, *settings]).strip()))
    return summaries
