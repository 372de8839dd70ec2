"""Parses goals such as `p99_ttft_ms<=2000`, and selects the best point that meets them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from orchestrator.model.errors import UsageError
from orchestrator.model.results import PointResult
from orchestrator.report.charts import ReportChart, ReportRow
from orchestrator.report.measures import ReportMeasure, get_measure

_GOAL = re.compile(r"\s*(\w+)\s*(<=|>=)\s*((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*", re.ASCII)
_MAX_NAMED_TIES = 5


@dataclass(frozen=True)
class MeasureGoal:
    measure: ReportMeasure
    is_minimum: bool
    limit: float

    def __str__(self) -> str:
        return f"{self.measure.title} {'>=' if self.is_minimum else '<='} {self.limit:,g}"

    def get_slack(self, point: PointResult) -> float:
        """Return the distance from `limit`, negative if `point` misses it. An unmeasured value gives -inf."""
        value = self.measure.get_value(point)
        return -math.inf if value is None else value - self.limit if self.is_minimum else self.limit - value


@dataclass(frozen=True)
class GoalOutcome:
    best: ReportRow | None
    summary: str
    caveats: Sequence[str] = ()


def parse_goal(text: str) -> MeasureGoal:
    """Raises UsageError."""
    if not (match := _GOAL.fullmatch(text)):
        hint = "Write MEASURE<=NUMBER or MEASURE>=NUMBER, in quotes in a shell: 'p99_ttft_ms<=2000'."
        raise UsageError(f"{text!r} is not a goal", hint=hint)
    return MeasureGoal(get_measure(match[1]), match[2] == ">=", float(match[3]))


def meets_goals(point: PointResult, goals: Sequence[MeasureGoal]) -> bool:
    return point.verdict == "valid" and all(goal.get_slack(point) >= 0 for goal in goals)


def select_best(chart: ReportChart, objective: ReportMeasure, goals: Sequence[MeasureGoal]) -> GoalOutcome:
    """Return the row of `chart` with the best `objective` among the valid rows that meet `goals`."""
    if not chart.is_ranked:
        return GoalOutcome(None, "These points are simulated, so they are not ranked.")
    eligible = [row for row in chart.rows if meets_goals(row.point, goals)]
    if not eligible:
        return GoalOutcome(None, _describe_unmet_goals(chart, goals))
    scores = {row: score for row in eligible if (score := objective.get_score(row.point)) is not None}
    if not scores:
        return GoalOutcome(None, f"No eligible point has a value for {objective.title}.")
    best = max(scores, key=scores.__getitem__)
    condition = f" with {' and '.join(map(str, goals))}" if goals else ""
    load = f"at concurrency {best.point.concurrency}" if best.point.concurrency else f"at {best.point.point}"
    summary = f"Best {objective.title}{condition}: {best.label} {load}, {objective.format_value(best.point)}."
    return GoalOutcome(best, summary, list(_iterate_caveats(best, scores, objective, goals)))


def _describe_unmet_goals(chart: ReportChart, goals: Sequence[MeasureGoal]) -> str:
    valid = [row.point for row in chart.rows if row.point.verdict == "valid"]
    if not valid:
        return "No point is valid."
    for goal in goals:
        closest = max(valid, key=goal.get_slack)
        if goal.get_slack(closest) < 0:
            value = goal.measure.format_value(closest)
            return f"No valid point has {goal}: {f'the closest has {value}' if value else 'it was not measured'}."
    return f"No valid point has {' and '.join(map(str, goals))} together."


def _iterate_caveats(
    best: ReportRow, scores: dict[ReportRow, float], objective: ReportMeasure, goals: Sequence[MeasureGoal]
) -> Iterator[str]:
    for goal in goals:
        if goal.get_slack(best.point) < (goal.measure.get_margin(best.point) or 0):
            yield f"The 95% interval of the best point, {goal.measure.format_value(best.point)}, crosses {goal}."
    best_margin = objective.get_margin(best.point) or 0
    tied = {
        row.label: None
        for row in sorted(scores, key=scores.__getitem__, reverse=True)
        if row.run is not best.run
        and scores[best] - scores[row] <= math.hypot(best_margin, objective.get_margin(row.point) or 0)
    }
    if tied:
        rest = f" and {len(tied) - _MAX_NAMED_TIES} more" if len(tied) > _MAX_NAMED_TIES else ""
        yield f"Within noise of the best: {', '.join(list(tied)[:_MAX_NAMED_TIES])}{rest}."
