"""Derives the pending points and the failure cause of an attempt from its results."""

import time
from collections.abc import Sequence

from orchestrator.engines.simulation import uses_simulated_engine
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.plan import BenchmarkPoint, Plan
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.supervisor.common.status_writer import StatusWriter


def build_interrupted_result(plan: Plan, name: str, cause: Cause) -> PointResult:
    result = PointResult(
        point=name,
        verdict="invalid",
        reasons=(f"it was cut short: {cause.cause}",),
        ended_at=time.time(),
        rehearsal=plan.rehearsal,
        mocker=uses_simulated_engine(plan),
    )
    for point in plan.benchmark.points:
        if point.name == name:
            return replace(result, isl=point.isl, osl=point.osl, concurrency=point.concurrency, required=point.required)
    return result


def list_pending_points(plan: Plan, final_results: Sequence[PointResult]) -> list[BenchmarkPoint]:
    final_names = {result.planned_name for result in final_results}
    return [point for point in plan.benchmark.points if point.name not in final_names]


def has_only_optional_points_pending(plan: Plan, final_results: Sequence[PointResult]) -> bool:
    """Return whether all required points are done and the plan has an evaluation whose failure only warns."""
    has_optional = any(not point.required for point in plan.benchmark.points)
    return has_optional and not any(point.required for point in list_pending_points(plan, final_results))


def find_invalid_point_cause(status_writer: StatusWriter) -> Cause | None:
    invalid = [point for point in status_writer.status.points if point.verdict == "invalid" and point.required]
    if not invalid:
        return None
    others = f" So are {len(invalid) - 1} more." if len(invalid) > 1 else ""
    command = next((step for step in status_writer.steps.values() if step.role == "client" and step.status), None)
    log = "eval.out" if invalid[0].point == "lm-eval" else "benchmark.out"
    cause = Cause(
        code=CauseCode.INVALID_POINT,
        cause=f"Point {invalid[0].point} is invalid: {'; '.join(invalid[0].reasons).rstrip('.')}.{others}",
        advice=f"Read {log} and the frontend's log.",
        time=invalid[0].ended_at,
    )
    if command is None:
        return cause
    return replace(cause, step=command.name, role=command.role, node=command.nodes[0], file=command.log)
