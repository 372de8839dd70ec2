"""Withdraws points that were recorded as valid, once their deployment turns out to be faulty."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.host.files import replace_file
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.results.result_file import move_to_invalid


def retract_results(log_directory: Path, results: Sequence[PointResult], reason: str) -> list[PointResult]:
    """Return `results` as invalid for `reason`, having moved their files to where no script collects them."""
    _move_if_present(log_directory, "benchmark-rollup.json")
    return [_retract_result(log_directory, result, reason) for result in results]


def _retract_result(log_directory: Path, result: PointResult, reason: str) -> PointResult:
    if result.verdict == "invalid":
        return result
    file = _move_if_present(log_directory, result.file) if result.file else None
    retracted = replace(result, verdict="invalid", reasons=(reason,), file=file)
    # The load generator's result file contains its verdict. A command's result file stays unchanged, and its
    # verdict is in a separate file.
    verdict_file = log_directory / "points" / f"{result.point}.json"
    if verdict_file.exists():
        _update_keys(verdict_file, {"result": retracted})
    elif file:
        _update_keys(log_directory / file, {"verdict": retracted.verdict, "reasons": retracted.reasons})
    return retracted


def _move_if_present(log_directory: Path, name: str) -> str | None:
    """Return the file's new name, or None if it does not exist."""
    return move_to_invalid(log_directory, name) if (log_directory / name).exists() else None


def _update_keys(path: Path, changes: Mapping[str, Any]) -> None:
    document = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
    replace_file(path, msgspec.json.encode({**document, **changes}) + b"\n")
