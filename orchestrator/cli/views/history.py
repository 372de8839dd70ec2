"""Formats the list of series, and one series with its shifts."""

from collections.abc import Iterator, Sequence

from orchestrator.cli.views.text import format_count, format_styled_table, format_timestamp, sanitize_text
from orchestrator.model.frontier import MeasureView
from orchestrator.model.history import HistoryChange, HistoryShift, HistoryTrend, SeriesSummary, SeriesView

_MAX_LISTED_CHANGES = 8
_MAX_CHANGES_IN_CELL = 2
_MAX_LISTED_POINTS = 3
_MAX_VALUE_LENGTH_IN_CELL = 32
_SHIFT_REMARKS = {"step": "and stayed there", "unconfirmed": "in the latest run; rerun to confirm"}


def format_series_list(summaries: Sequence[SeriesSummary], total: int | None) -> str:
    """`total` is the number of recipes, if only some are listed."""
    if not summaries:
        return (
            "The history is empty. Jobs are added when they end, and `slurmserve history import` adds directories.\n"
            "`--cluster` reads the history in a jobs directory that this daemon has not served yet."
        )
    rows = [
        (
            summary.name,
            _describe_conditions(summary) or None,
            summary.run_count,
            summary.latest_run,
            format_timestamp(summary.measured_at),
            _summarize_shift(summary),
        )
        for summary in summaries
    ]
    table = format_styled_table(("RECIPE", "CONDITIONS", "RUNS", "LATEST RUN", "MEASURED", "LATEST SHIFT"), rows)
    return f"{table}\nThere are {format_count(total, 'recipe')}. --limit lists more." if total else table


def format_series(view: SeriesView, run_limit: int) -> str:
    """Return a table of the latest `run_limit` runs, followed by the shifts of all runs in `view`."""
    summary = view.summary
    marked = {
        (shift.run, point.point): "?" if shift.kind == "outlier" else "*"
        for shift in view.shifts
        if shift.measure == view.measure
        for point in shift.points
    }
    rows = [
        (
            run.run,
            format_timestamp(run.measured_at),
            *(
                _format_cell(view.measure, trend, index, marked.get((run.run, trend.point), ""))
                for trend in view.trends
            ),
            _summarize_changes(run.changes, run.excluded_point_count),
        )
        for index, run in enumerate(view.runs)
    ]
    heading = ", ".join(filter(None, (_describe_conditions(summary), format_count(summary.run_count, "run"))))
    lines = [
        sanitize_text(f"{summary.name}: {heading}"),
        f"{view.measure.title} (* a shift, ? an outlier)" if marked else view.measure.title,
        "",
        format_styled_table(("RUN", "MEASURED", *_list_column_titles(view.trends), "CHANGES"), rows[-run_limit:]),
        "",
    ]
    shifts = [shift for shift in view.shifts if shift.kind != "outlier"]
    lines += (sanitize_text(line) for shift in shifts for line in _describe_shift(shift))
    unjudged_count = sum(trend.noise_percent is None for trend in view.trends)
    requirement = f"a point needs {view.required_run_count} valid runs"
    if not summary.has_enough_runs:
        lines.append(f"There are too few runs to tell a change from noise: {requirement}.")
    elif not shifts:
        lines.append("No lasting shift beyond the noise.")
    if summary.has_enough_runs and unjudged_count:
        lines.append(f"Not judged: {format_count(unjudged_count, 'point')}, as {requirement}.")
    return "\n".join(lines)


def _describe_conditions(summary: SeriesSummary) -> str:
    engine_kind = "" if summary.engine_kind == "real" else summary.engine_kind
    return ", ".join(filter(None, (summary.model, summary.gpu_type, summary.workload, engine_kind)))


def _summarize_shift(summary: SeriesSummary) -> str:
    if not (shift := summary.latest_shift):
        return "none" if summary.has_enough_runs else "too few runs"
    suffix = " (unconfirmed)" if shift.kind == "unconfirmed" else ""
    return f"{shift.measure.title} {shift.points[0].percent:+.1f}% at {shift.run}{suffix}"


def _list_column_titles(trends: Sequence[HistoryTrend]) -> list[str]:
    """Use the concurrency alone if it distinguishes the points."""
    titles = [f"C={trend.concurrency}" if trend.concurrency else trend.point for trend in trends]
    return list(map(sanitize_text, titles if len(set(titles)) == len(titles) else [trend.point for trend in trends]))


def _format_value(measure: MeasureView, value: float) -> str:
    return format(value, f",.{measure.digits}{'%' if measure.is_share else 'f'}")


def _format_cell(measure: MeasureView, trend: HistoryTrend, index: int, mark: str) -> str | None:
    if (value := trend.values[index]) is None:
        return None
    margin = trend.margins[index]
    return _format_value(measure, value) + (f" ±{_format_value(measure, margin)}" if margin else "") + mark


def _summarize_changes(changes: Sequence[HistoryChange], excluded_point_count: int) -> str:
    def shorten_value(value: str) -> str:
        return value if len(value) <= _MAX_VALUE_LENGTH_IN_CELL else f"…{value[1 - _MAX_VALUE_LENGTH_IN_CELL :]}"

    parts = [
        f"{change.key.rpartition('.')[2]}={shorten_value(change.after or 'unset')}"
        for change in changes[:_MAX_CHANGES_IN_CELL]
    ]
    if len(changes) > len(parts):
        parts.append(f"{len(changes) - len(parts)} more")
    if excluded_point_count:
        parts.append(f"{format_count(excluded_point_count, 'point')} not valid")
    return ", ".join(parts)


def _describe_shift(shift: HistoryShift) -> Iterator[str]:
    direction = "worsened" if shift.is_regression else "improved"
    yield f"{shift.measure.title} {direction} at {shift.run} {_SHIFT_REMARKS[shift.kind]}:"
    for point in shift.points[:_MAX_LISTED_POINTS]:
        values = f"{_format_value(shift.measure, point.before)} -> {_format_value(shift.measure, point.after)}"
        yield f"  {point.percent:+.1f}% for {point.point} ({values}, noise {point.noise_percent:.1f}%)"
    if len(shift.points) > _MAX_LISTED_POINTS:
        yield f"  and {format_count(len(shift.points) - _MAX_LISTED_POINTS, 'more point')}"
    for change in shift.changes[:_MAX_LISTED_CHANGES]:
        yield f"  {change.kind} {change.key}: {change.before or 'unset'} -> {change.after or 'unset'}"
    if len(shift.changes) > _MAX_LISTED_CHANGES:
        yield f"  and {format_count(len(shift.changes) - _MAX_LISTED_CHANGES, 'more change')}, which --json lists"
    if not shift.changes:
        yield f"  No recorded image, version or setting differs from {shift.previous_run}."
