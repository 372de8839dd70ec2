"""Validates a point by the servers' counters and by the supervisor's health monitoring."""

import asyncio
from dataclasses import astuple, fields

from orchestrator.frontends.registry import FRONTENDS
from orchestrator.loadgen.analysis.pass_summary import PassSummary
from orchestrator.model.backoff import Backoff
from orchestrator.model.records import replace
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.deployment.metrics_scraper import ServerCounters

# An engine updates its request counter shortly after it sends the last token.
_COUNTER_BACKOFF = Backoff(0.02, 0.1, 0.3, 1)


async def read_counter_deltas(
    context: BenchmarkContext, before: ServerCounters, started_at: float
) -> tuple[ServerCounters, ValidationResult]:
    """Return the counters' increase since `before`, and the workers' disturbances since `started_at`."""
    after, disturbances = await asyncio.gather(context.read_counters(), context.verify_deployment(since=started_at))
    deltas = _subtract_counters(before, after)
    for delay_s in () if _has_conditional_prefill(context) else _COUNTER_BACKOFF:
        completed = (deltas.requests or 0) - (deltas.failed or 0)
        if deltas.prefill_requests is None or deltas.prefill_requests >= completed:
            break
        await asyncio.sleep(delay_s)
        deltas = _subtract_counters(before, await context.read_counters())
    return deltas, ValidationResult(disturbances)


def _has_conditional_prefill(context: BenchmarkContext) -> bool:
    return context.plan.serving is not None and context.plan.serving.conditional_prefill


def _subtract_counters(before: ServerCounters, after: ServerCounters) -> ServerCounters:
    deltas = {
        # A counter that decreased belongs to a process that restarted.
        field.name: None if old is None or new is None or new < old else new - old
        for field, old, new in zip(fields(ServerCounters), astuple(before), astuple(after), strict=True)
    }
    return ServerCounters(**deltas)


def validate_prefill(context: BenchmarkContext, deltas: ServerCounters, completed: float) -> ValidationResult:
    """Check that all `completed` requests went through prefill. Older Dynamo falls back to decode workers alone."""
    serving = context.plan.serving
    if not any(worker.role == "prefill" for worker in context.plan.workers):
        return ValidationResult()
    # Such a router's requests are counted on the workers, and ATOM's counters lag by seconds.
    if serving and not FRONTENDS[serving.frontend].can_skip_prefill:
        return ValidationResult()
    if deltas.prefill_requests is None:
        note = "the prefill workers export no counter of all their requests, so a bypass would not show"
        return ValidationResult(notes=(note,))
    if deltas.prefill_requests >= completed:
        return ValidationResult()
    ratio = f"{deltas.prefill_requests:.0f} of {completed:.0f}"
    if _has_conditional_prefill(context):
        return ValidationResult(notes=(f"conditional disaggregation sent {ratio} requests through prefill",))
    return ValidationResult((f"prefill was bypassed: its workers saw {ratio} requests",))


def compute_cache_metrics(deltas: ServerCounters) -> dict[str, float]:
    """Return `cached_share` from the engines' counters. By default, SGLang and vLLM omit it from replies."""
    if not deltas.prompt_tokens or deltas.cached_tokens is None:
        return {}
    return {"cached_share": deltas.cached_tokens / deltas.prompt_tokens}


def add_cache_metrics(context: BenchmarkContext, deltas: ServerCounters, summary: PassSummary) -> PassSummary:
    """Return `summary` with `cached_share` from the counters if the replies did not report it."""
    cache_metrics = compute_cache_metrics(deltas)
    if summary.metrics.get("cached_share") or not cache_metrics:
        return summary
    # The counters do not identify the prompts that were hit, so only a reused deployment can have stale hits.
    stale_share = cache_metrics["cached_share"] - summary.own_share if context.is_reused else 0.0
    evidence = replace(summary.evidence, stale_share=stale_share)
    return replace(summary, metrics=summary.metrics | cache_metrics, evidence=evidence)
