"""Renders a report as one self-contained HTML file. Only its charts need JavaScript."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import jinja2
import msgspec

from orchestrator import __version__
from orchestrator.report.charts import BenchmarkReport, ReportChart
from orchestrator.report.differences import FactDifference, find_differences
from orchestrator.report.frontier_view import build_frontier_view
from orchestrator.report.goals import MeasureGoal
from orchestrator.report.measures import CACHED, COST, ENERGY, LATENCIES, OUTPUT, PER_USER, SCORE, ReportMeasure
from orchestrator.report.runs import BenchmarkRun, get_point_status
from orchestrator.web.assets import format_script_source, read_asset


def render_html(report: BenchmarkReport, goals: Sequence[MeasureGoal] = ()) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    view = build_frontier_view(report, goals)
    charted = {row for chart in report.charts for row in chart.rows}
    library, script = read_asset("vendor/chart.umd.min.js"), read_asset("lib/plot.js") + read_asset("report.js")
    data = {"view": view, "goals": [{"key": goal.measure.key, "limit": goal.limit} for goal in goals]}
    page = environment.get_template("page.html").render(
        report=report,
        charts=[
            (chart, chart_view, _select_columns(report, chart))
            for chart, chart_view in zip(report.charts, view.charts, strict=True)
        ],
        others=[row for row in report.rows if row not in charted or SCORE.get_value(row.point) is not None],
        counts=Counter(get_point_status(row.point) for row in report.rows),
        differences=[(each.key, _group_labels(report, each)) for each in find_differences(report.runs)],
        get_point_status=get_point_status,
        format_run_date=_format_run_date,
        score=SCORE,
        version=__version__,
        written=_format_time(datetime.now().timestamp()),
        style=read_asset("style.css"),
        library=library,
        script=script,
        script_sources=" ".join(map(format_script_source, (library, script))),
        # Without `<`, no name can end the script element.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )
    return page.encode()


def _select_columns(report: BenchmarkReport, chart: ReportChart) -> list[ReportMeasure]:
    latencies = (*LATENCIES["ttft"], LATENCIES["tpot"][2], LATENCIES["itl"][2], LATENCIES["e2el"][2])
    measures = dict.fromkeys((report.y_measure, report.x_measure, PER_USER, OUTPUT, *latencies, CACHED, ENERGY, COST))
    return [measure for measure in measures if any(measure.get_value(row.point) is not None for row in chart.rows)]


def _group_labels(report: BenchmarkReport, difference: FactDifference) -> dict[str | None, list[str]]:
    """Map each value of a setting to the labels of the runs that have it."""
    labels = defaultdict(list)
    for run, value in zip(report.runs, difference.values, strict=True):
        labels[value].append(report.labels[run])
    return labels


def _format_run_date(run: BenchmarkRun) -> str:
    """Return the end of the run's last point, or else its creation time. Empty if no file records either."""
    return _format_time(max((point.ended_at for point in run.points), default=0) or run.created_at)


def _format_time(unix_time: float) -> str:
    try:
        return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%d %H:%M UTC") if unix_time else ""
    except ValueError, OverflowError, OSError:
        return ""
