"""Loads result files that no job.json lists: srt-slurm's outputs, `bench` outputs, other clients' files."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.model.policy import JobPolicy
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.report.runs import BenchmarkRun, flatten_provenance
from orchestrator.report.sources.directories import (
    ResultDirectory,
    SrtSlurmRecord,
    find_enclosing_job,
    read_srt_slurm_record,
)
from orchestrator.report.sources.jobs import read_attempt_provenance
from orchestrator.report.sources.points import (
    VerdictFile,
    create_command_output,
    create_point,
    get_provenance,
    invalidate_point,
    reload_point,
)
from orchestrator.results.energy.recorded_energy import add_energy_metrics, read_joules_by_result
from orchestrator.results.json_files import read_json
from orchestrator.results.parsers import custom
from orchestrator.results.parsers.base import parse_number
from orchestrator.results.result_file import get_invalid_name

# The other fields of a `bench` load either identify a point or do not affect the measurement.
_BENCH_SETTINGS = ("workload", "endpoint", "range_ratio", "chat_template", "dataset_path", "agentic")


@dataclass(frozen=True)
class _ResultOrigin:
    """The producer of a result. Results with equal origins form one run."""

    job: tuple[str, str] | None = None
    """The id and name of a slurmserve job."""
    model: str | None = None
    directory: Path | None = None
    """The directory of results without a job, if it distinguishes them from others."""
    bench_settings: str = ""


@dataclass
class _OriginResults:
    points: list[PointResult] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)


def load_result_directory(directory: ResultDirectory, policy: JobPolicy) -> list[BenchmarkRun]:
    """Return a run for each job, `bench` output or model that has results in it. Always at least one."""
    job_path = find_enclosing_job(directory.path)
    record = read_srt_slurm_record(job_path)
    by_origin: dict[_ResultOrigin, _OriginResults] = {}
    entries = list(_iterate_points(directory, record, policy))
    has_variants = not directory.is_job and _repeats_load_in_subdirectories(entries)
    for origin, point, provenance in entries:
        if has_variants and not (origin.job or origin.directory):
            origin = replace(origin, directory=directory.path / _get_subdirectory(point))
        results = by_origin.setdefault(origin, _OriginResults())
        results.points.append(point)
        results.provenance |= provenance
    _merge_anonymous_results(by_origin)
    has_several_models = len({origin.model for origin in by_origin} - {None}) > 1
    inherited = record.provenance | read_attempt_provenance(job_path)
    runs = []
    for origin, results in (by_origin or {_ResultOrigin(): _OriginResults()}).items():
        path = origin.directory or directory.path
        name = record.name if path == directory.path else str(path.relative_to(directory.path))
        if has_several_models and origin.model:
            # A directory's own name differs between two sides, so it is kept only if it names a variant.
            is_variant = bool(record.provenance["recipe"]) or path != directory.path
            name = f"{name} ({origin.model})" if is_variant else origin.model
        provenance = inherited | results.provenance
        points = _drop_replaced_points(results.points)
        runs.append(
            BenchmarkRun(
                id=str(path),
                name=str(provenance.get("name", name)),
                points=points,
                facts=flatten_provenance(provenance),
                remark=" ".join(filter(None, (record.remark, *directory.errors))),
                is_complete=not directory.errors,
                created_at=record.created_at or max((point.ended_at for point in points), default=0),
            )
        )
    return runs


def _iterate_points(
    directory: ResultDirectory, record: SrtSlurmRecord, policy: JobPolicy
) -> Iterator[tuple[_ResultOrigin, PointResult, dict[str, Any]]]:
    base = directory.path if directory.path.is_dir() else directory.path.parent
    # Result files take their labels from their path, including the name of `base`.
    absolute_base = Path(os.path.abspath(base))
    files = [absolute_base.joinpath(*path.parts[len(base.parts) :]) for path in directory.files]
    logs = absolute_base / "logs" if (absolute_base / "logs").is_dir() else absolute_base
    claimed_files: set[Path] = set()
    for path in (path for path in files if path.parent.name == "points"):
        if verdict := read_json(path, VerdictFile):
            verdict_logs = path.parent.parent
            for point in reload_point(verdict.result, verdict_logs):
                claimed_files.add(verdict_logs / (point.file or ""))
                yield _identify_job(verdict.provenance), point, verdict.provenance
    parsed_results = custom.parse_results(create_command_output(absolute_base.parent, files, policy))
    parsed_results = [parsed for parsed in parsed_results if claimed_files.isdisjoint(parsed.files)]
    joules = read_joules_by_result(logs) if parsed_results else {}
    accuracy_count = sum(parsed.evaluation not in (None, "lm-eval") for parsed in parsed_results)
    for parsed in parsed_results:
        path, provenance = parsed.files[0], get_provenance(parsed.document)
        file = str(path.relative_to(logs if path.is_relative_to(logs) else absolute_base))
        # A score is named as in a slurmserve job, since its file name contains a date or a model name.
        is_only_accuracy = accuracy_count == 1 and parsed.evaluation not in (None, "lm-eval")
        name = (is_only_accuracy and record.benchmark) or parsed.evaluation or provenance.get("point") or file
        point = _add_gpu_count(create_point(str(name), parsed, file), record)
        if point.verdict == "valid" and path.parent.name == "invalid" and path.name.startswith("invalid_"):
            point = invalidate_point(point, "its job moved it to invalid/")
        if path in joules and not provenance:
            point = add_energy_metrics(point, joules[path])
        model = {"model": parsed.model} if parsed.model else {}
        if "url" in provenance and not record.provenance["recipe"]:
            load = provenance.get("load") or {}
            settings = {key: load.get(key) for key in _BENCH_SETTINGS}
            parts = [part for part in path.relative_to(absolute_base).parts[:-1] if part != "invalid"]
            output = directory.path.joinpath(*parts)
            origin = _ResultOrigin(model=parsed.model, directory=output, bench_settings=repr(settings))
            yield origin, point, provenance | model | {"bench": settings}
        elif provenance and "url" not in provenance:
            yield _identify_job(provenance), point, provenance
        else:
            yield _ResultOrigin(model=parsed.model), point, model


def _get_subdirectory(point: PointResult) -> str:
    subdirectory, separator, _ = (point.file or "").partition(os.sep)
    return subdirectory if separator and subdirectory != "invalid" else ""


def _repeats_load_in_subdirectories(entries: list[tuple[_ResultOrigin, PointResult, dict[str, Any]]]) -> bool:
    """Return whether two subdirectories have the same load, which makes them variants rather than points."""
    subdirectories = defaultdict(set)
    for origin, point, _ in entries:
        if not (origin.job or origin.directory) and point.concurrency:
            load = (origin, point.isl, point.osl, point.concurrency, point.metrics.get("request_rate"))
            subdirectories[load].add(_get_subdirectory(point))
    return any(len(names) > 1 for names in subdirectories.values())


def _identify_job(provenance: dict[str, Any]) -> _ResultOrigin:
    return _ResultOrigin(job=(str(provenance.get("job")), str(provenance.get("name"))))


def _add_gpu_count(point: PointResult, record: SrtSlurmRecord) -> PointResult:
    """Add the number of GPUs, which other clients' results have only in their names or their job's record."""
    if "gpus" in point.metrics or "score" in point.metrics:
        return point
    count = parse_number("gpus", point.file or "") or record.gpus
    return replace(point, metrics=point.metrics | {"gpus": count}) if count else point


def _merge_anonymous_results(by_origin: dict[_ResultOrigin, _OriginResults]) -> None:
    """Add results without a model (scores, damaged files) to the directory's run, if it has exactly one."""
    if len(by_origin) == 2 and (anonymous := by_origin.pop(_ResultOrigin(), None)):
        next(iter(by_origin.values())).points += anonymous.points


def _drop_replaced_points(points: list[PointResult]) -> tuple[PointResult, ...]:
    """Drop the results in `invalid/` that a later valid run in the same directory has replaced."""
    rerun_at = {get_invalid_name(point.file): point.ended_at for point in points if point.file and not point.reasons}
    return tuple(point for point in points if not 0 < point.ended_at < rerun_at.get(point.file or "", 0))
