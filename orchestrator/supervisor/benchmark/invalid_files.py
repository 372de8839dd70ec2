"""Keeps a command's invalid result files from being collected as results."""

import json
from collections.abc import Sequence
from pathlib import Path

from orchestrator.model.plan import BenchmarkPoint
from orchestrator.results.json_files import write_json
from orchestrator.results.parsers.base import ParsedResult
from orchestrator.results.result_file import move_to_invalid
from orchestrator.supervisor.benchmark.context import BenchmarkContext


def set_aside_results(
    context: BenchmarkContext, point: BenchmarkPoint, parsed_results: Sequence[ParsedResult]
) -> dict[str, str]:
    """Move the results' files to `invalid/`. Return new names by old names, relative to the log directory.

    A launcher judges a custom command's files itself. They stay, and are listed in `points/` instead.
    """
    log_directory = context.log_directory
    names = dict.fromkeys(str(file.relative_to(log_directory)) for parsed in parsed_results for file in parsed.files)
    if not (context.plan.benchmark.for_launcher and point.reader in ("custom", "score")):
        return {name: move_to_invalid(log_directory, name) for name in names}
    if names:
        write_json(_get_list_file(context, point), {"invalid_files": list(names)})
    return {}


def set_aside_earlier_results(context: BenchmarkContext, point: BenchmarkPoint) -> None:
    """Before `point` runs again, move the invalid files that its earlier run left in place."""
    list_file = _get_list_file(context, point)
    if list_file.exists():
        for name in json.loads(list_file.read_bytes())["invalid_files"]:
            if (context.log_directory / name).exists():
                move_to_invalid(context.log_directory, name)
        list_file.unlink()


def _get_list_file(context: BenchmarkContext, point: BenchmarkPoint) -> Path:
    return context.log_directory / "points" / f"{point.name}.invalid-files"
