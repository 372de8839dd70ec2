"""Runs the output check on an attempt's deployment, records its outcome, and fails the attempt on wrong output."""

import json
import time
from pathlib import Path
from typing import Any, Literal

from orchestrator.engines.simulation import find_simulation_reason
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.records import replace
from orchestrator.supervisor.attempt.attempt_context import AttemptContext
from orchestrator.supervisor.attempt.output_check.copy_client import CopyClient
from orchestrator.supervisor.attempt.output_check.output_sampler import OutputFinding, OutputSampler
from orchestrator.supervisor.common.attempt_error import AttemptError
lazy from orchestrator.supervisor.attempt.output_check.retraction import retract_results

RULE_ID = "model-output"

type OutputCheckStage = Literal["before", "after"]

_STAGE_NAMES = {"before": "before the first point", "after": "after the last point"}
# GPT-2's hidden size. Smaller models may never have learned to copy.
_MIN_COPYING_HIDDEN_SIZE = 768


async def check_output(context: AttemptContext, stage: OutputCheckStage) -> None:
    """If a worker's replies are wrong, retract the attempt's points and raise AttemptError."""
    plan, deployment = context.plan, context.deployment
    if not (plan.serving and deployment.readiness):
        return
    is_waived = RULE_ID in plan.policy.waive
    reason = f"{RULE_ID} is waived" if is_waived else find_simulation_reason(plan, deployment.launcher.env)
    if reason:
        if stage == "before":
            _record_outcome(context, stage, "waived" if is_waived else "skipped", reason)
        return

    client = CopyClient(
        clients=deployment.clients,
        serving=plan.serving,
        headers=deployment.readiness.headers,
        timeout_s=plan.policy.stall_s,
        get_last_compile_time=deployment.health.get_last_compile_time,
    )
    started_at = time.monotonic()
    sampler = OutputSampler(
        plan.workers, client, deployment.metrics.get_request_counts, may_bypass_prefill=plan.serving.conditional_prefill
    )
    finding = await sampler.find_faults(is_tiny_model=_is_tiny_model(context.spec.prepared.model_path))
    if finding.faulty_workers:
        failure = AttemptError(_build_cause(context, stage, finding))
        reason = f"its deployment failed the output check {_STAGE_NAMES[stage]}"
        if points := context.status_writer.status.points:
            context.record_results(*retract_results(context.log_directory, points, reason))
        raise failure
    detail = f"{finding.sample_count - finding.wrong_count} of {finding.sample_count} replies were right"
    if finding.unreached_workers:
        detail += f", but none is known to have come from {', '.join(finding.unreached_workers)}"
    outcome = "incomplete" if finding.unreached_workers else "passed"
    _record_outcome(context, stage, outcome, detail, duration_s=time.monotonic() - started_at)


def _is_tiny_model(model_directory: str) -> bool:
    """Whether the checkpoint's config.json shows a model that may be healthy and still unable to copy."""
    try:
        config = json.loads(Path(model_directory, "config.json").read_bytes())
        return bool(config["hidden_size"] < _MIN_COPYING_HIDDEN_SIZE)
    except OSError, ValueError, LookupError, TypeError:
        return False


def _record_outcome(context: AttemptContext, stage: OutputCheckStage, outcome: str, detail: str, **data: Any) -> None:
    """Emit the outcome. Results are written between the two stages, so their provenance has that of the first."""
    message = f"Output check {_STAGE_NAMES[stage]}: {outcome} ({detail})"
    kind = "warning" if outcome == "incomplete" else "output_check"
    context.emit_event(kind, message, stage=stage, outcome=outcome, **data)
    provenance = context.spec.provenance | {"output_check": {"outcome": outcome, "detail": detail}}
    context.spec = replace(context.spec, provenance=provenance)


def _build_cause(context: AttemptContext, stage: OutputCheckStage, finding: OutputFinding) -> Cause:
    assert finding.example
    prompt, reply = finding.example
    workers = context.plan.workers
    is_disaggregated = any(worker.role == "prefill" for worker in workers)
    fault = "KV transfer or numerics" if is_disaggregated else "numerics"
    settings = "that prefill and decode agree on dtype, KV cache dtype and page size, and " * is_disaggregated
    return Cause(
        code=CauseCode.WRONG_OUTPUT,
        cause=f"The deployment returned garbage {_STAGE_NAMES[stage]}, through "
        f"{', '.join(finding.faulty_workers)}: likely a {fault} fault. The prompt {prompt.completion_text!r} "
        f"was continued with {reply!r}, and not with {prompt.expected_text!r}.",
        advice=f"Check {settings}that the image's kernels support the model's quantization on this GPU. "
        f"If the model is not meant to produce meaningful text, add {RULE_ID} to policy.waive.",
        family="configuration",
        shared="recipe" if stage == "before" and len(finding.faulty_workers) == len(workers) else None,
    )
