"""Detects deployments whose results or output text are simulated by design."""

import re
import shlex
from collections.abc import Mapping

from orchestrator.engines.registry import ENGINES
from orchestrator.model.plan import Plan

_COMMON_PATTERNS = {
    r"load[-_]format\W+dummy": "the weights are dummy weights",
    r"num_hidden_layers": "the model's layer count is overridden",
}
_DISABLED_VALUES = ("", "0", "false", "no", "off")


def is_simulated_engine(name: str | None) -> bool:
    """`name` may come from another tool's results, and need not be a supported engine."""
    return name in ENGINES and ENGINES[name].is_simulated


def uses_simulated_engine(plan: Plan) -> bool:
    return plan.rehearsal or any(is_simulated_engine(worker.engine) for worker in plan.workers)


def find_simulation_reason(plan: Plan, inherited_env: Mapping[str, str]) -> str | None:
    """Return why the model's output text is meaningless, or None. Workers inherit `inherited_env`."""
    for worker in plan.workers:
        if is_simulated_engine(worker.engine):
            return f"the workers are {worker.engine}s"
    if plan.labels.get("synthetic_acceptance"):
        return "speculative acceptance is synthetic"
    steps = [step for step in plan.steps if step.worker is not None]
    settings = "\n".join([*(shlex.join(step.argv) for step in steps), *plan.files.values()])
    for patterns in (_COMMON_PATTERNS, *(engine.simulation_patterns for engine in ENGINES.values())):
        for pattern, reason in patterns.items():
            if re.search(pattern, settings, re.IGNORECASE):
                return reason
    for engine in ENGINES.values():
        for name, reason in engine.simulation_variables.items():
            values = (step.env.get(name, inherited_env.get(name, "")) for step in steps)
            if any(value.lower() not in _DISABLED_VALUES for value in values):
                return f"{reason} ({name})"
    return None
