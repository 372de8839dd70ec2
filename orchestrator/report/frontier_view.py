"""Converts a report to the data that the API returns and that the charts in a browser draw."""

from collections.abc import Sequence

from orchestrator.model.frontier import FrontierChart, FrontierPoint, FrontierView, MeasureView
from orchestrator.report.charts import BenchmarkReport, ReportRow
from orchestrator.report.goals import MeasureGoal, meets_goals, select_best
from orchestrator.report.measures import MEASURES, ReportMeasure
from orchestrator.report.runs import get_point_status


def build_frontier_view(report: BenchmarkReport, goals: Sequence[MeasureGoal] = ()) -> FrontierView:
    points = {row: _build_point(row, goals) for row in report.rows}
    keys = {report.x_measure.key, report.y_measure.key}.union(*(point.values for point in points.values()))
    charts = []
    for chart in report.charts:
        outcome = select_best(chart, report.y_measure, goals)
        best = points[outcome.best] if outcome.best else None
        charts.append(
            FrontierChart(
                title=chart.title,
                points=[points.pop(row) for row in chart.rows],
                best=best,
                summary=outcome.summary,
                caveats=[*outcome.caveats, *chart.caveats],
            )
        )
    return FrontierView(
        x=report.x_measure.key,
        y=report.y_measure.key,
        measures=[describe_measure(measure) for key, measure in MEASURES.items() if key in keys],
        charts=charts,
        other_points=list(points.values()),
        incomplete_jobs=[run.id for run in report.runs if not run.is_complete],
    )


def describe_measure(measure: ReportMeasure) -> MeasureView:
    return MeasureView(
        key=measure.key,
        title=measure.title,
        higher_is_better=measure.higher_is_better,
        digits=int(measure.spec[-2]),
        is_share=measure.spec.endswith("%"),
    )


def _build_point(row: ReportRow, goals: Sequence[MeasureGoal]) -> FrontierPoint:
    point = row.point
    values = {key: value for key, measure in MEASURES.items() if (value := measure.get_value(point)) is not None}
    return FrontierPoint(
        job=row.run.id,
        name=row.label,
        point=point.point,
        status=get_point_status(point),
        remarks=(*point.reasons, *point.notes),
        isl=point.isl,
        osl=point.osl,
        concurrency=point.concurrency,
        gpus=int(point.metrics.get("gpus", 0)) or None,
        values=values,
        margins={key: margin for key in values if (margin := MEASURES[key].get_margin(point)) is not None},
        on_frontier=row.on_frontier,
        meets_goal=meets_goals(point, goals),
    )
