"""Brings the runs of every source to one form."""

from collections.abc import Callable

from orchestrator.model.records import replace
from orchestrator.model.results import PointResult, drop_unmeasured_latencies
from orchestrator.report.measures import PRICE_KEY
from orchestrator.report.runs import BenchmarkRun, uses_mocker
from orchestrator.report.sources.points import separate_results


def normalize_run(run: BenchmarkRun, *, price: float | None = None) -> BenchmarkRun:
    """Convert the points of srt-slurm and of earlier releases, and give each the price per GPU-hour.

    `price` overrides the one that the run recorded.
    """
    is_mocker = uses_mocker(run.facts)
    price = price or _parse_price(run.facts.get(PRICE_KEY, ""))
    points = [
        _normalize_point(point, price, is_mocker) for recorded in run.points for point in separate_results(recorded)
    ]
    return replace(run, points=tuple(points))


def mask_run(run: BenchmarkRun, mask_text: Callable[[str], str]) -> BenchmarkRun:
    """Apply `mask_text` to the facts, and to the reasons and notes of the points."""
    points = [
        replace(point, reasons=tuple(map(mask_text, point.reasons)), notes=tuple(map(mask_text, point.notes)))
        if point.reasons or point.notes
        else point
        for point in run.points
    ]
    return replace(run, points=tuple(points), facts={key: mask_text(value) for key, value in run.facts.items()})


def _normalize_point(point: PointResult, price: float | None, is_mocker: bool) -> PointResult:
    metrics = drop_unmeasured_latencies(point.metrics | {PRICE_KEY: price} if price else point.metrics)
    mocker = point.mocker or point.rehearsal or is_mocker
    return (
        point if metrics is point.metrics and mocker == point.mocker else replace(point, metrics=metrics, mocker=mocker)
    )


def _parse_price(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
