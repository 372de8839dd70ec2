"""Builds the view of one series: its runs with their changes, the trend of each point, and the shifts."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from orchestrator.model.history import (
    DEFAULT_RUN_LIMIT,
    ChangeKind,
    EngineKind,
    HistoryChange,
    HistoryRun,
    HistoryShift,
    HistoryTrend,
    PointShift,
    SeriesSummary,
    SeriesView,
    ShiftKind,
)
from orchestrator.model.records import replace
from orchestrator.report.differences import find_differences
from orchestrator.report.frontier_view import describe_measure
from orchestrator.report.history.grouping import describe_workload, wrap_facts
from orchestrator.report.history.records import IMPORT_PREFIX, SeriesPoint, SeriesRun
from orchestrator.report.history.shift_detection import MIN_BASELINE_COUNT, ShiftAnalysis, detect_shifts
from orchestrator.report.measures import LATENCIES, MEASURES, OUTPUT, PER_GPU, PER_USER, SCORE, ReportMeasure

# The first match decides. Other keys, such as the list of points or a cache's state, differ between equal runs.
_CHANGE_PATTERNS: dict[ChangeKind, re.Pattern[str]] = {
    "image": re.compile(r"images\..*|recipe\..*\.container(?:_image)?"),
    "version": re.compile(r"versions\..*|model_revision|slurmserve"),
    "flag": re.compile(r"recipe\.(?!benchmark\.)(?:.*\.)?(?:args|extra_args|env|environment)(?:\..*)?"),
    "setting": re.compile(r"cluster|bench\..*|recipe\.(?!benchmark\.(?:concurrenc|env\.\w*(?:CONC|RESULT))).*"),
}


@dataclass(frozen=True, kw_only=True)
class RunSeries:
    name: str
    engine_kind: EngineKind
    runs: Sequence[SeriesRun]
    """Oldest first. Several may hold copies of one measurement."""


@dataclass(frozen=True)
class _PointAnalysis:
    points: dict[int, SeriesPoint]
    """The valid results that have the measure, by the index of their run."""
    analysis: ShiftAnalysis


def build_series_view(
    series: RunSeries,
    measure: ReportMeasure | None = None,
    existing_jobs: Collection[str] = (),
    run_limit: int = DEFAULT_RUN_LIMIT,
) -> SeriesView:
    """Return the view of the latest `run_limit` distinct runs.

    `measure` selects the trends. By default it is the first main measure that the points have.
    """
    distinct_runs = _drop_copies(series.runs)
    runs = distinct_runs[-run_limit:]
    keys = set[str]().union(*(point.values for run in runs for point in run.points if point.is_valid))
    throughput = PER_GPU if PER_GPU.key in keys else OUTPUT
    main_measures = [each for each in (throughput, PER_USER, LATENCIES["ttft"][0], SCORE) if each.key in keys]
    measure = measure or next(iter(main_measures), PER_GPU)
    analyses = {each: _analyze_measure(runs, each) for each in (*main_measures, measure)}
    shifts = [shift for each, by_label in analyses.items() for shift in _group_shifts(runs, each, by_label)]
    shifts.sort(key=lambda shift: -shift.measured_at)
    latest = wrap_facts(runs[-1].facts)
    summary = SeriesSummary(
        name=series.name,
        latest_run=runs[-1].id,
        measured_at=runs[-1].measured_at,
        run_count=len(distinct_runs),
        model=latest.model,
        gpu_type=latest.gpu_type,
        workload=describe_workload(latest.facts),
        engine_kind=series.engine_kind,
        has_enough_runs=any(
            each.analysis.noise is not None for by_label in analyses.values() for each in by_label.values()
        ),
        latest_shift=next((shift for shift in shifts if shift.kind != "outlier"), None),
    )
    return SeriesView(
        summary=summary,
        measure=describe_measure(measure),
        measures=[describe_measure(each) for key, each in MEASURES.items() if key in keys],
        runs=[
            HistoryRun(
                run=run.id,
                measured_at=run.measured_at,
                source=run.source,
                has_job=run.id in existing_jobs,
                excluded_point_count=sum(not point.is_valid for point in run.points),
                changes=_list_changes(runs[index - 1], run) if index else [],
            )
            for index, run in enumerate(runs)
        ],
        trends=[_build_trend(label, each, measure, len(runs)) for label, each in analyses[measure].items()],
        shifts=shifts,
        required_run_count=MIN_BASELINE_COUNT + 1,
    )


def _drop_copies(runs: Sequence[SeriesRun]) -> list[SeriesRun]:
    """Keep each measurement once: in the job that made it, whose verdict is final, or else in the fullest run."""
    digests = {point.digest for run in runs for point in run.points if not point.is_copy}
    kept_points = {}
    for run in sorted(runs, key=lambda run: (run.id.startswith(IMPORT_PREFIX), -len(run.points))):
        kept_points[run.id] = [point for point in run.points if not (point.is_copy and point.digest in digests)]
        digests.update(point.digest for point in run.points)
    return [replace(run, points=kept_points[run.id]) for run in runs if kept_points[run.id]]


def _analyze_measure(runs: Sequence[SeriesRun], measure: ReportMeasure) -> dict[str, _PointAnalysis]:
    """Return the analysis of each point by its label, in the order of concurrency."""
    by_label: dict[tuple[int, str], dict[int, SeriesPoint]] = defaultdict(dict)
    for index, run in enumerate(runs):
        for point in run.points:
            if point.is_valid and measure.key in point.values:
                by_label[point.concurrency or 0, point.label][index] = point
    analyses = {}
    for (_, label), points in sorted(by_label.items()):
        values = [point.values[measure.key] for point in points.values()]
        margins = [point.margins.get(measure.key, 0.0) for point in points.values()]
        analyses[label] = _PointAnalysis(points, detect_shifts(values, margins, point_count=len(by_label)))
    return analyses


def _build_trend(label: str, analyzed: _PointAnalysis, measure: ReportMeasure, run_count: int) -> HistoryTrend:
    points, noise = list(map(analyzed.points.get, range(run_count))), analyzed.analysis.noise
    return HistoryTrend(
        point=label,
        concurrency=next(iter(analyzed.points.values())).concurrency,
        values=[point.values[measure.key] if point else None for point in points],
        margins=[point.margins.get(measure.key) if point else None for point in points],
        noise_percent=None if noise is None else 100 * noise,
    )


def _group_shifts(
    runs: Sequence[SeriesRun], measure: ReportMeasure, analyses: dict[str, _PointAnalysis]
) -> list[HistoryShift]:
    """Return one shift for all points that moved in the same way between the same two runs."""
    groups: dict[tuple[int, int, ShiftKind, bool], list[PointShift]] = defaultdict(list)
    for label, analyzed in analyses.items():
        run_indexes = list(analyzed.points)
        for shift in analyzed.analysis.shifts:
            is_regression = (shift.after < shift.before) == measure.higher_is_better
            groups[run_indexes[shift.index], run_indexes[shift.previous_index], shift.kind, is_regression].append(
                PointShift(
                    point=label,
                    before=shift.before,
                    after=shift.after,
                    percent=100 * shift.relative_change,
                    noise_percent=100 * shift.noise,
                )
            )
    return [
        HistoryShift(
            run=runs[index].id,
            previous_run=runs[previous_index].id,
            measured_at=runs[index].measured_at,
            kind=kind,
            measure=describe_measure(measure),
            is_regression=is_regression,
            points=sorted(points, key=lambda point: -abs(point.percent)),
            changes=_list_changes(runs[previous_index], runs[index]),
        )
        for (index, previous_index, kind, is_regression), points in groups.items()
    ]


def _list_changes(before: SeriesRun, after: SeriesRun) -> list[HistoryChange]:
    if before.facts == after.facts:
        return []
    changes = []
    for difference in find_differences([wrap_facts(before.facts), wrap_facts(after.facts)]):
        if kind := next((kind for kind, keys in _CHANGE_PATTERNS.items() if keys.fullmatch(difference.key)), None):
            key, (old_value, new_value) = difference.key.removeprefix("recipe."), difference.values
            changes.append(HistoryChange(kind=kind, key=key, before=old_value, after=new_value))
    return sorted(changes, key=lambda change: list(_CHANGE_PATTERNS).index(change.kind))
