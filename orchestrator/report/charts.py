"""Groups points into charts, one for each model and workload, and finds each chart's Pareto frontier."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.model.results import PointResult
from orchestrator.report.differences import SIMULATION_KEY, list_comparability_warnings
from orchestrator.report.measures import OUTPUT, PER_USER, ReportMeasure
from orchestrator.report.runs import BenchmarkRun


@dataclass(eq=False)
class ReportRow:
    run: BenchmarkRun
    label: str
    """The run's name, made unique."""
    point: PointResult
    on_frontier: bool = False


@dataclass(frozen=True)
class ReportChart:
    title: str
    rows: list[ReportRow]
    frontier: list[ReportRow]
    """From the worst value on the x axis to the best."""
    caveats: list[str]
    is_ranked: bool
    """False for simulated points that must not be taken for a real engine's: they have no frontier."""


@dataclass(frozen=True)
class BenchmarkReport:
    runs: Sequence[BenchmarkRun]
    labels: dict[BenchmarkRun, str]
    x_measure: ReportMeasure
    y_measure: ReportMeasure
    rows: list[ReportRow]
    charts: list[ReportChart]


def find_pareto_frontier(
    rows: Sequence[ReportRow], x_measure: ReportMeasure, y_measure: ReportMeasure
) -> list[ReportRow]:
    """Return the valid points that no other point dominates. Identical points are all kept."""
    candidates = [
        (x, y, row)
        for row in rows
        if row.point.verdict == "valid"
        and (x := x_measure.get_score(row.point)) is not None
        and (y := y_measure.get_score(row.point)) is not None
    ]
    frontier: list[tuple[float, float, ReportRow]] = []
    for x, y, row in sorted(candidates, key=lambda each: each[:2], reverse=True):
        if not frontier or y > frontier[-1][1] or (x, y) == frontier[-1][:2]:
            frontier.append((x, y, row))
    return [row for _, _, row in reversed(frontier)]


def _build_chart_title(row: ReportRow) -> str:
    point, facts = row.point, row.run.facts
    workload = facts.get("recipe.benchmark.type", "sa-bench").replace("sa-bench", "")
    dataset = facts.get("recipe.benchmark.dataset_name") or facts.get("bench.workload", "")
    dataset = dataset.replace("random", "")
    lengths = f"ISL {point.isl:,} / OSL {point.osl:,}" if point.isl and point.osl else ""
    # Mockers get separate charts, since their metrics would distort the axis scale.
    simulation = "rehearsal" if point.rehearsal else "mocker" if point.mocker else ""
    parts = (row.run.model, workload, dataset, row.run.dataset_path.rstrip("/").rpartition("/")[2], lengths, simulation)
    return " · ".join(filter(None, parts)) or "Results"


def _list_caveats(rows: Sequence[ReportRow]) -> list[str]:
    runs = list(dict.fromkeys(row.run for row in rows))
    # Comparing GPU types is a normal use of one chart.
    caveats = (
        [reason for reason in list_comparability_warnings(runs) if "different GPUs" not in reason]
        if len(runs) > 1
        else []
    )
    caveats = [f"These runs may not be comparable: {reason}." for reason in caveats]
    if any(re.fullmatch(SIMULATION_KEY, key) for key in set[str]().union(*(run.facts for run in runs))):
        caveats.append("Speculative acceptance is simulated, not measured, in at least one of these runs.")
    return caveats


def build_report(
    runs: Sequence[BenchmarkRun], y_measure: ReportMeasure, x_measure: ReportMeasure = PER_USER
) -> BenchmarkReport:
    names = Counter(run.name for run in runs)
    labels = {run: run.name if names[run.name] == 1 else f"{run.name} ({run.id})" for run in runs}
    rows = [
        ReportRow(run, labels[run], point)
        for run in runs
        for point in sorted(run.points, key=lambda each: each.concurrency or 0)
    ]
    groups: dict[str, list[ReportRow]] = {}
    for row in rows:
        if OUTPUT.get_value(row.point) is not None or row.point.concurrency:
            groups.setdefault(_build_chart_title(row), []).append(row)
    # `frontier` is one column of the exports, so mockers have one only in a report without real engines.
    has_real_engine = any(not row.point.mocker for group in groups.values() for row in group)
    charts = []
    for title, group in groups.items():
        first = group[0].point
        is_ranked = not (first.rehearsal or (first.mocker and has_real_engine))
        frontier = find_pareto_frontier(group, x_measure, y_measure) if is_ranked else []
        charts.append(ReportChart(title, group, frontier, _list_caveats(group), is_ranked))
    for chart in charts:
        for row in chart.frontier:
            row.on_frontier = True
    return BenchmarkReport(runs, labels, x_measure, y_measure, rows, charts)
