"""The input and output types of result parsers, and the functions that parsers share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.model.plan import BenchmarkPoint
from orchestrator.model.policy import JobPolicy
from orchestrator.results.json_files import JsonDocument, ParsedJsonFile, parse_file
from orchestrator.results.validation import ValidationResult

_WARM_UP_NAME = re.compile(r"warm[-_]?up", re.IGNORECASE)
# Profiler traces, power windows (which have their result's name), and results that a rerun has replaced.
_EXCLUDED_DIRECTORIES = frozenset({"profiles", "windows", "earlier"})


@dataclass(frozen=True, kw_only=True)
class CommandOutput:
    point: BenchmarkPoint
    policy: JobPolicy
    log_directory: Path
    written_files: tuple[Path, ...]
    """The files under `log_directory` that are new or changed since the command started."""
    _parsed_files: dict[Path, ParsedJsonFile] = field(default_factory=dict, repr=False)

    def parse_file(self, path: Path) -> ParsedJsonFile:
        """Parse each file once, even if several parsers need it."""
        if path not in self._parsed_files:
            self._parsed_files[path] = parse_file(path)
        return self._parsed_files[path]

    def get_relative_parts(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.log_directory.parts) :]

    def list_candidates(self, *suffixes: str) -> list[Path]:
        """Return the written files with one of `suffixes` that can be a current result."""
        return [
            path
            for path in self.written_files
            if path.name.lower().endswith(suffixes)
            and not path.name.startswith(("earlier_", "."))
            and _EXCLUDED_DIRECTORIES.isdisjoint(self.get_relative_parts(path)[:-1])
        ]


@dataclass(frozen=True, kw_only=True)
class ParsedResult:
    """One benchmark result or evaluation score that a command wrote."""

    validation: ValidationResult = field(default_factory=ValidationResult)
    metrics: dict[str, float] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    """The files that were read, the main one first. They move to `invalid/` if the point is invalid."""
    isl: int | None = None
    osl: int | None = None
    concurrency: int | None = None
    model: str | None = None
    """The model's name in the requests."""
    evaluation: str | None = None
    """For a score: the evaluation's name."""
    document: JsonDocument = field(default_factory=dict, repr=False)


def require_results(results: list[ParsedResult], description: str) -> list[ParsedResult]:
    """Return `results`, or one invalid result if there are none, for a client that always writes a result."""
    return results or [ParsedResult(validation=ValidationResult((f"the command wrote no {description}",)))]


def describe_damage(path: Path, error: str) -> str:
    return f"{path.name} is damaged: {error}"


def reject_file(path: Path, error: str, **fields: Any) -> ParsedResult:
    """Return an invalid result for `path`, which cannot be parsed."""
    return ParsedResult(validation=ValidationResult((describe_damage(path, error),)), files=(path,), **fields)


def exclude_warm_ups(output: CommandOutput, results: Sequence[ParsedResult]) -> list[ParsedResult]:
    """Drop valid results from a file or directory named `warmup`, unless there are no others."""

    def is_warm_up(result: ParsedResult) -> bool:
        path = result.files[0]
        names = (*output.get_relative_parts(path)[:-1], path.stem)
        return not result.validation.reasons and any(map(_WARM_UP_NAME.fullmatch, names))

    return [result for result in results if not is_warm_up(result)] or list(results)


def parse_number(label_pattern: str, text: str) -> int | None:
    """Return the number after the last label in `text`, such as 128 for `isl_128`."""
    matches = re.findall(rf"(?<![a-z]){label_pattern}[_=-]?(\d{{1,9}})(?![\dk])", text.lower())
    return int(matches[-1]) or None if matches else None


def parse_path_number(label_pattern: str, output: CommandOutput, path: Path) -> int | None:
    return parse_number(label_pattern, "/".join(output.get_relative_parts(path)))


def to_positive_int(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**53 else None
