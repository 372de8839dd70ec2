"""The file formats of a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

lazy from orchestrator.report.charts import BenchmarkReport
lazy from orchestrator.report.export import render_csv, render_json
lazy from orchestrator.report.goals import MeasureGoal
lazy from orchestrator.report.page import render_html
lazy from orchestrator.report.plots import render_png


@dataclass(frozen=True)
class ReportFormat:
    media_type: str
    render_report: Callable[[BenchmarkReport, Sequence[MeasureGoal]], bytes]


# The lambdas keep the imports lazy: only HTML needs Jinja, and only PNG needs matplotlib.
REPORT_FORMATS = {
    "html": ReportFormat("text/html", lambda report, goals: render_html(report, goals)),
    "png": ReportFormat("image/png", lambda report, _: render_png(report)),
    "csv": ReportFormat("text/csv", lambda report, _: render_csv(report)),
    "json": ReportFormat("application/json", lambda report, _: render_json(report)),
}
