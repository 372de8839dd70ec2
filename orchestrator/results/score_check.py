"""Validates an evaluation's score against `policy.min_score` and the plan."""

from collections.abc import Mapping

from orchestrator.model.plan import BenchmarkPoint, Plan
from orchestrator.results.validation import ValidationResult


def validate_score(plan: Plan, point: BenchmarkPoint, metrics: Mapping[str, float]) -> ValidationResult:
    score, min_score = metrics.get("score"), plan.policy.min_score
    if score is None:
        is_missed = (point.evaluates or point.reader == "score") and min_score is not None
        return ValidationResult(("it gave no score to compare with policy.min_score",) if is_missed else ())
    if plan.labels.get("synthetic_acceptance"):
        return ValidationResult(("it scored a deployment with synthetic acceptance; submit with EVAL_ONLY=true",))
    if min_score is not None and score < min_score:
        return ValidationResult((f"the score, {score:.4g}, is below policy.min_score, {min_score:g}",))
    return ValidationResult()
