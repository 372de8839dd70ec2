"""Decides whether a failed job is retried, and which other jobs would fail in the same way. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.daemon.storage.job_record import AttemptRecord, JobRecord
from orchestrator.model.backoff import Backoff
from orchestrator.model.cause import PORT_HELD_BY_JOB, Cause
from orchestrator.model.cause_codes import CauseCode, get_cause_properties

type FailureScope = Literal["image", "model", "deployment", "recipe"]

_MAX_RETRY_DELAY_S = 3600.0
# The first retry can use another node at once. Later ones wait for the job that holds the port to end.
_PORT_CONFLICT_BACKOFF = Backoff(0, 10, 30, 70, 150, 310, 600)


@dataclass(frozen=True, kw_only=True)
class RetryDecision:
    should_retry: bool
    reason: str
    delay_s: float = 0.0
    excluded_nodes: tuple[str, ...] = ()
    """Nodes that this job's further attempts must not use."""
    clears_quarantine: bool = False
    """The failure recurred on other nodes, so the nodes that this job quarantined are not faulty."""


def decide_retry(record: JobRecord) -> RetryDecision:
    """The latest attempt of `record` must have failed."""
    *earlier, last = [
        attempt
        for attempt in record.attempts
        if attempt.outcome == "failed" and attempt.number >= record.first_counted_attempt
    ]
    cause = last.cause
    assert cause is not None
    if not record.is_managed:
        return RetryDecision(should_retry=False, reason="not retried: a job from `apply` is one Slurm job")
    if cause.code == CauseCode.TIME_LIMIT and last.owner_job is not None:
        reason = "the shared allocation ran out of time; the rest gets a new one"
        return RetryDecision(should_retry=True, reason=reason)
    if cause.retry == "no":
        reason = "not retried: nothing shows that another attempt would help"
        return RetryDecision(should_retry=False, reason=reason)
    counted = [attempt for attempt in earlier if not (attempt.cause and attempt.cause.rule == PORT_HELD_BY_JOB)]
    if cause.rule == PORT_HELD_BY_JOB:
        reason = f"queued again, and not counted: {cause.cause}"
        delay_s = _PORT_CONFLICT_BACKOFF.get_delay_s(len(earlier) - len(counted))
        return RetryDecision(should_retry=True, reason=reason, delay_s=delay_s)
    if any(_has_recurred_on_other_nodes(attempt, last) for attempt in counted):
        reason = "not retried: the same error came on different nodes, which points at the recipe"
        return RetryDecision(should_retry=False, reason=reason, clears_quarantine=True)
    used_count = len(counted) + 1
    if used_count >= record.max_attempts:
        reason = f"not retried: it has used {used_count} of {record.max_attempts} attempts"
        return RetryDecision(should_retry=False, reason=reason)
    delay_s = Backoff(record.retry_backoff_s, factor=2, max_s=_MAX_RETRY_DELAY_S).get_delay_s(used_count - 1)
    excluded_nodes = _get_suspect_nodes(cause) if cause.retry == "other-nodes" else ()
    exclusion = f", without {', '.join(excluded_nodes)}" if excluded_nodes else ""
    retry_budget = f"retry {used_count} of {record.max_attempts - 1}"
    reason = f"attempt {last.number + 1} follows after {delay_s:g} s ({retry_budget}){exclusion}"
    return RetryDecision(
        should_retry=True, reason=f"{reason}: {cause.cause}", delay_s=delay_s, excluded_nodes=excluded_nodes
    )


def find_shared_failure_scope(
    failed: JobRecord, waiting: JobRecord, earlier_failures: Sequence[JobRecord]
) -> FailureScope | None:
    """Return the scope in which `waiting`, a job of the same sweep, would repeat the failure, or None."""
    cause = failed.cause
    if cause is None or cause.retry != "no" or not get_cause_properties(cause.code).may_be_shared:
        return None
    if cause.shared == "image" and waiting.digests.image == failed.digests.image:
        return "image"
    if cause.shared == "model" and waiting.digests.model == failed.digests.model:
        return "model"
    # The client generates its prompts during bring-up, and an error there is specific to this variant.
    if cause.role == "client":
        return None
    in_bring_up = _has_failed_in_bring_up(failed)
    if (in_bring_up or cause.shared == "recipe") and waiting.digests.deployment == failed.digests.deployment:
        return "deployment"
    # One variant's failure may come from its overrides. If two deployments have it, it comes from the base.
    is_repeated = any(
        other.recipe == failed.recipe
        and other.digests.deployment != failed.digests.deployment
        and other.cause is not None
        and _compute_signature(other.cause) == _compute_signature(cause)
        for other in earlier_failures
    )
    return "recipe" if in_bring_up and is_repeated and waiting.recipe == failed.recipe else None


def _compute_signature(cause: Cause) -> tuple[str, str]:
    """Return a key that is equal for failures that differ only in nodes, times, ranks, addresses and sizes."""
    text = cause.text or cause.cause
    for node in filter(None, (cause.node, *cause.suspect_nodes)):
        text = text.replace(node, "")
    return ("rule", cause.rule) if cause.rule else (cause.code, re.sub(r"0x[0-9a-f]+|\d+", "", text))


def _has_failed_in_bring_up(record: JobRecord) -> bool:
    last = record.attempts[-1] if record.attempts else None
    return last is not None and last.started_at is not None and not last.was_ready


def _get_suspect_nodes(cause: Cause) -> tuple[str, ...]:
    return cause.suspect_nodes or ((cause.node,) if cause.node else ())


def _has_recurred_on_other_nodes(earlier: AttemptRecord, later: AttemptRecord) -> bool:
    if earlier.cause is None or later.cause is None or get_cause_properties(later.cause.code).is_random:
        return False
    if _compute_signature(earlier.cause) != _compute_signature(later.cause):
        return False
    earlier_nodes = set(_get_suspect_nodes(earlier.cause) or earlier.nodes)
    return earlier_nodes.isdisjoint(_get_suspect_nodes(later.cause) or later.nodes)
