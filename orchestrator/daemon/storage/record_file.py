"""Encodes and decodes `job.json`, and migrates it from format 1, which stored absolute paths."""

import contextlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from orchestrator.daemon.storage.job_record import RECORD_FILE, SPEC_FILE, JobRecord, JobSpec
from orchestrator.engines.simulation import uses_simulated_engine
from orchestrator.host.base import Host
from orchestrator.model.codec import FORMAT, FormatError, decode_json, encode_json
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult, select_measured_metrics
from orchestrator.model.stored_paths import PathConverter, convert_cause, make_absolute, make_relative


def encode_record(record: JobRecord) -> bytes:
    return encode_json(_make_record_relative(record))


async def read_record(host: Host, directory: Path) -> JobRecord:
    """Return the record in the current format, with absolute paths. Raises OSError or FormatError."""
    path = directory / RECORD_FILE
    record = decode_json(await host.read_file(path), JobRecord, where=str(path))
    if record.format == 1:
        record = _make_record_relative(record)
        record = replace(
            record,
            format=FORMAT,
            points=await migrate_points(record.points, 1, host, directory),
            attempts=tuple(replace(attempt, accepts_offers=False) for attempt in record.attempts),
        )
    return _convert_record(record, partial(make_absolute, job_directory=directory), str(directory))


async def migrate_points[T: PointResult](
    points: Iterable[T], stored_format: int, host: Host, directory: Path
) -> tuple[T, ...]:
    """Format 1 had no `mocker` field, and stored 0 for a latency that was not measured."""
    points = tuple(points)
    if stored_format > 1 or not points:
        return points
    is_mocker = False
    with contextlib.suppress(FileNotFoundError, PermissionError, FormatError):
        is_mocker = uses_simulated_engine(decode_json(await host.read_file(directory / SPEC_FILE), JobSpec).plan)
    return tuple(
        replace(point, mocker=is_mocker or point.rehearsal, metrics=select_measured_metrics(point.metrics))
        for point in points
    )


def _make_record_relative(record: JobRecord) -> JobRecord:
    return _convert_record(record, partial(make_relative, job_id=record.job, root=record.path.parent), ".")


def _convert_record(record: JobRecord, convert: PathConverter, directory: str) -> JobRecord:
    return replace(
        record,
        directory=directory,
        attempts=tuple(
            replace(attempt, allocation=convert(attempt.allocation), cause=convert_cause(attempt.cause, convert))
            for attempt in record.attempts
        ),
        points=tuple(replace(point, path=point.path and convert(point.path)) for point in record.points),
        cause=convert_cause(record.cause, convert),
    )
