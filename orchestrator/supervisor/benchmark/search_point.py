"""Implements `policy.search`: chooses each trial's concurrency from the results of the earlier trials."""

import re
from collections.abc import Awaitable, Callable

from orchestrator.loadgen.concurrency_search import ConcurrencySearch, scale_load
from orchestrator.model.load import LoadSpec
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.model.policy import ConcurrencySearchPolicy
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.point_records import build_point_result, record_point_results


def list_upcoming_loads(load: LoadSpec, state: ConcurrencySearch) -> list[LoadSpec]:
    """Return the loads of the next trial and of the two trials that can follow it."""
    states = (state, state.narrow_range(meets_goal=False), state.narrow_range(meets_goal=True))
    return [scale_load(load, each.next_concurrency) for each in states if each.next_concurrency]


async def run_search_point(
    context: BenchmarkContext,
    point: BenchmarkPoint,
    load: LoadSpec,
    goal: ConcurrencySearchPolicy,
    *,
    prepare: Callable[[list[LoadSpec]], None],
    measure: Callable[[BenchmarkPoint, LoadSpec], Awaitable[PointResult]],
) -> None:
    """Run and record each trial, and then record the search's result under the name of `point`."""
    state = ConcurrencySearch.from_goal(goal)
    final_results = {result.point: result for result in context.get_final_results()}
    while concurrency := state.next_concurrency:
        name, scaled = f"{point.name}-c{concurrency}", scale_load(load, concurrency)
        if (result := final_results.get(name)) is None:
            prepare(list_upcoming_loads(load, state))
            file = point.result_file and re.sub(r"(?<=concurrency_)\d+", str(concurrency), point.result_file)
            # Overloading the deployment is the search's purpose, so an invalid trial fails nothing.
            trial = replace(point, name=name, concurrency=concurrency, load=scaled, result_file=file, required=False)
            result = await measure(trial, scaled)
        state = state.record_trial(goal, result.reasons, result.metrics)
        outcome = "meets the goal" if state.best == concurrency else "; ".join(state.ceiling_reasons)
        context.emit_event("search", f"Concurrency {concurrency}: {outcome}")
    best = state.best_concurrency
    metrics = {} if best is None else {"best_concurrency": best}
    record_point_results(
        context, build_point_result(context, point, state.get_outcome(), concurrency=best, metrics=metrics)
    )
