"""Splits a job that measures with synthetic acceptance and then evaluates into two consecutive deployments."""

from orchestrator.model.instruments import InstrumentSpecs
from orchestrator.model.plan import Plan
from orchestrator.model.records import replace


def split_into_stages(plan: Plan) -> tuple[Plan, Plan | None]:
    """Return the plan of the first deployment and, if one is needed, the plan of the one with real acceptance."""
    benchmark = plan.benchmark
    if not benchmark.real_steps:
        return plan, None
    measurement, evaluation = (
        replace(benchmark, real_steps=(), points=tuple(p for p in benchmark.points if p.evaluates == evaluates))
        for evaluates in (False, True)
    )
    return replace(plan, benchmark=measurement), replace(
        plan,
        steps=benchmark.real_steps,
        benchmark=replace(evaluation, instruments=InstrumentSpecs()),
        labels={name: value for name, value in plan.labels.items() if name != "synthetic_acceptance"},
    )
