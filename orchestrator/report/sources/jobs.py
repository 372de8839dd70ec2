"""Loads a slurmserve job, through the daemon or from its directory."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec

from orchestrator.model.attempt import AttemptOutcome
from orchestrator.model.codec import decode_json
from orchestrator.model.frontier import JobFacts
from orchestrator.model.job import JobPoint, JobView
from orchestrator.model.layout import JobDirectory
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult, count_expected_results, merge_results
from orchestrator.report.runs import BenchmarkRun, flatten_provenance
from orchestrator.report.sources.points import invalidate_point, read_point_provenance, reload_point
from orchestrator.results.json_files import is_truncated, read_json
from orchestrator.results.parsers.base import describe_damage


class JobResultSource(Protocol):
    """The methods of the REST client that reports use."""

    def select(self, refs: Sequence[str]) -> list[JobView]: ...
    def read_facts(self, refs: Sequence[str]) -> dict[str, JobFacts]: ...


class _StoredAttempt(msgspec.Struct):
    number: int
    outcome: str | None = None


class _StoredJob(msgspec.Struct):
    """The part of job.json that reports need."""

    name: str
    state: str
    created_at: float
    planned_points: int = 0
    attempts: list[_StoredAttempt] = []
    points: tuple[JobPoint, ...] = ()


class _StoredAttemptStatus(msgspec.Struct):
    points: tuple[JobPoint, ...] = ()
    outcome: AttemptOutcome | None = None


class _StoredAttemptSpec(msgspec.Struct):
    provenance: dict[str, Any] = {}


def load_job(job: JobView, facts: JobFacts, *, verify_files: bool = True) -> BenchmarkRun:
    """Return the points that the daemon recorded, invalidating those whose result files are damaged.

    Without `verify_files` no file is opened, and only `facts.damaged_points` are invalidated.
    """
    is_local = verify_files and job.ssh is None
    points: list[PointResult] = []
    for point in job.points:
        path = point.path if point.verdict == "valid" else None
        if path and is_local and point.point == "custom" and os.path.exists(path):
            points += reload_point(point, Path(path.removesuffix(point.file or "")))
        elif path and (point.point in facts.damaged_points or (is_local and is_truncated(path))):
            points.append(invalidate_point(point, describe_damage(Path(path), "it is not complete JSON")))
        else:
            points.append(point)
    return _create_run(job.job, job, points, facts.facts, job.planned_points)


def load_job_directory(path: Path) -> BenchmarkRun:
    """Raises FormatError or OSError when the job's records cannot be read."""
    directory, record_path = JobDirectory(path), path / "job.json"
    job = decode_json(record_path.read_bytes(), _StoredJob, where=str(record_path))
    if job.attempts and job.attempts[-1].outcome is None:
        _merge_open_attempt(job, directory)
    points: list[PointResult] = []
    provenance: dict[str, Any] = {}
    attempt_numbers = {point.attempt for point in job.points}
    logs_by_attempt = {number: directory.get_attempt(number).logs_directory for number in attempt_numbers}
    for point in job.points:
        if not point.attempt:
            # An inherited point: its file is in the directory of the earlier job.
            points.append(point)
            continue
        logs = logs_by_attempt[point.attempt]
        points += reload_point(point, logs)
        provenance = provenance or read_point_provenance(point, logs)
    if not provenance and job.attempts:
        provenance = read_attempt_provenance(directory.get_attempt(job.attempts[-1].number).path)
    expected_count = count_expected_results(job.planned_points, job.points)
    return _create_run(str(path), job, points, flatten_provenance(provenance), expected_count)


def read_attempt_provenance(attempt_directory: Path) -> dict[str, Any]:
    """Return the provenance in the attempt's order.json, for result files that lack one."""
    spec = read_json(attempt_directory / "order.json", _StoredAttemptSpec)
    return spec.provenance if spec else {}


def _merge_open_attempt(job: _StoredJob, directory: JobDirectory) -> None:
    """Merge the last attempt's status file, which is newer than job.json if the daemon was not running."""
    number = job.attempts[-1].number
    path = directory.get_attempt(number).status_file
    with contextlib.suppress(FileNotFoundError):
        status = decode_json(path.read_bytes(), _StoredAttemptStatus, where=str(path))
        job.points = merge_results(job.points, [replace(point, attempt=number) for point in status.points])
        if status.outcome and status.outcome.state == "succeeded":
            job.state = "succeeded"


def _create_run(
    run_id: str, job: _StoredJob | JobView, points: list[PointResult], facts: dict[str, str], expected_count: int
) -> BenchmarkRun:
    is_complete = job.state == "succeeded"
    progress = f"{len(job.points)} of {expected_count} points"
    return BenchmarkRun(
        id=run_id,
        name=job.name,
        points=tuple(points),
        facts=facts,
        remark="" if is_complete else f"The job's state is {job.state}, with {progress}.",
        is_complete=is_complete,
        created_at=job.created_at,
    )
