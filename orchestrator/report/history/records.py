"""Converts a run to its stored record, and a record to the form that a series is built from."""

import hashlib

import msgspec

from orchestrator.model.history import EngineKind, RecordedPoint, RecordedRun
from orchestrator.model.job import JobPoint
from orchestrator.model.results import PointResult
from orchestrator.report.matching import RunGroup, match_points
from orchestrator.report.measures import MEASURES
from orchestrator.report.runs import BenchmarkRun

IMPORT_PREFIX = "import-"

_IDENTIFYING_METRICS = ("output_throughput", "median_ttft_ms", "median_tpot_ms")


class SeriesPoint(msgspec.Struct, frozen=True, array_like=True, gc=False):
    label: str
    concurrency: int | None
    is_valid: bool
    is_copy: bool
    """Another run may hold the same measurement, since this one was imported or inherited."""
    digest: str
    """Equal for all copies of one measurement."""
    values: dict[str, float]
    """By the key of a measure."""
    margins: dict[str, float]


class SeriesRun(msgspec.Struct, frozen=True, gc=False):
    id: str
    source: str
    measured_at: float
    facts: dict[str, str]
    points: list[SeriesPoint]


def build_record(run: BenchmarkRun, source: str) -> RecordedRun:
    """`run` must be normalized and masked. `measured_at` is 0 if neither it nor a point has a time."""
    points = [
        RecordedPoint(
            label=group.format_label(),
            verdict=point.verdict,
            concurrency=point.concurrency,
            ended_at=point.ended_at,
            is_inherited=isinstance(point, JobPoint) and not point.attempt,
            metrics=point.metrics,
        )
        for group in match_points(RunGroup(name="", a=[run], b=()))
        for point in (measurement.point for measurement in group.a)
    ]
    engine_kind: EngineKind = "rehearsal" if run.has_rehearsal else "mocker" if run.has_mocker else "real"
    return RecordedRun(
        name=run.name,
        source=source,
        measured_at=max((point.ended_at for point in points), default=0) or run.created_at,
        engine_kind=engine_kind,
        facts=dict(run.facts),
        points=points,
    )


def derive_import_id(record: RecordedRun) -> str:
    """The id depends only on the measurements, so a moved or renamed directory keeps it."""
    digests = sorted(_compute_point_digest(record, point) for point in record.points)
    return IMPORT_PREFIX + compute_digest(digests)[:12]


def build_series_points(run_id: str, record: RecordedRun) -> list[SeriesPoint]:
    series_points = []
    for point in record.points:
        result = PointResult(point=point.label, verdict=point.verdict, metrics=point.metrics)
        values = {key: value for key, measure in MEASURES.items() if (value := measure.get_value(result)) is not None}
        series_points.append(
            SeriesPoint(
                label=point.label,
                concurrency=point.concurrency,
                is_valid=point.verdict == "valid",
                is_copy=point.is_inherited or run_id.startswith(IMPORT_PREFIX),
                digest=_compute_point_digest(record, point),
                values=values,
                margins={key: margin for key in values if (margin := MEASURES[key].get_margin(result))},
            )
        )
    return series_points


def compute_digest(value: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(value, order="sorted"), digest_size=8).hexdigest()


def _compute_point_digest(record: RecordedRun, point: RecordedPoint) -> str:
    if "output_throughput" in point.metrics:
        return compute_digest([point.concurrency, *(float(point.metrics.get(key, 0)) for key in _IDENTIFYING_METRICS)])
    # Two evaluations can have the same score.
    return compute_digest(
        [point.label, float(point.ended_at or record.measured_at), float(point.metrics.get("score", 0))]
    )
