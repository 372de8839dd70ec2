"""Parses lm-eval's results*.json. The overall score is the lowest task score."""

import math
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from orchestrator.results.json_files import JsonDocument, get_list, read_head
from orchestrator.results.parsers.base import CommandOutput, ParsedResult, describe_damage, require_results
from orchestrator.results.validation import ValidationResult

# A task has many metrics, named `metric,filter`. Its score is the first that matches one of these prefixes.
_SCORE_PREFIXES = (
    "exact_match,strict-match",
    "exact_match,",
    "acc_norm,",
    "acc,",
    "pass@1,",
    "prompt_level_strict_acc,",
)
_FILE_START = re.compile(rb'\s*\{\s*"results"\s*:\s*\{')


def parse_results(output: CommandOutput) -> list[ParsedResult]:
    return require_results(find_results(output, owns_all_files=True), "lm-eval results")


def find_results(output: CommandOutput, *, owns_all_files: bool = False) -> list[ParsedResult]:
    """Return all of lm-eval's files as one result, or none.

    With `owns_all_files`, only lm-eval ran, so any damaged `results*.json` is its own.
    """
    scores: dict[str, float] = {}
    files: list[Path] = []
    validation = ValidationResult()
    for path in (path for path in output.list_candidates(".json") if path.name.startswith("results")):
        parsed = output.parse_file(path)
        summary = parsed.documents[0] if parsed.documents else {}
        if parsed.error and (owns_all_files or _FILE_START.match(read_head(path))):
            validation += ValidationResult((describe_damage(path, parsed.error),))
        elif isinstance(summary.get("results"), dict) and "configs" in summary:
            validation += _add_scores(scores, summary, path)
        else:
            continue
        samples = (each for each in output.written_files if each.parent == path.parent)
        files += [path, *(each for each in samples if each.name.startswith("sample"))]
    if not files:
        return []
    metrics = scores | ({"score": min(scores.values())} if scores else {})
    return [
        ParsedResult(validation=validation, metrics=metrics, files=tuple(dict.fromkeys(files)), evaluation="lm-eval")
    ]


def _add_scores(scores: dict[str, float], summary: JsonDocument, path: Path) -> ValidationResult:
    """A task that an earlier file has scored too gets a numbered key, so that no score hides another."""
    task_scores = dict(_iterate_task_scores(summary))
    for task, score in task_scores.items():
        if not math.isfinite(score):
            return ValidationResult((describe_damage(path, f"the score of {task} is {score}"),))
        keys = (f"score_{task}" + f"#{index}" * (index > 1) for index in count(1))
        scores[next(key for key in keys if key not in scores)] = score
    return ValidationResult(notes=() if task_scores else (f"{path.name} has no figure that is known as a score",))


def _iterate_task_scores(summary: JsonDocument) -> Iterator[tuple[str, float]]:
    """A group's score stands for those of its subtasks."""
    scores = {task: _select_score(task_metrics) for task, task_metrics in summary["results"].items()}
    scored = {task: score for task, score in scores.items() if score is not None}
    subtasks = {str(task) for group in scored for task in get_list(summary.get("group_subtasks"), group)}
    return ((task, score) for task, score in scored.items() if task not in subtasks)


def _select_score(task_metrics: Any) -> float | None:
    items = task_metrics.items() if isinstance(task_metrics, dict) else ()
    values = {name: value for name, value in items if type(value) in (int, float)}
    return next((values[name] for start in _SCORE_PREFIXES for name in values if name.startswith(start)), None)
