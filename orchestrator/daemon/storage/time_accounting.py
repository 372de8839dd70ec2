"""Attributes a job's waiting time and allocated time to the fields of an `Account`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from orchestrator.daemon.storage.job_record import AttemptRecord, JobRecord
from orchestrator.model.job import Account, State
from orchestrator.model.records import replace

_FIELD_BY_SPAN_KIND = {
    "bring-up": "bring_up_s",
    "warm-up": "warm_up_s",
    "measuring": "measuring_s",
    "serving": "serving_s",
    "teardown": "teardown_s",
}
_FIELD_BY_WAITING_STATE: dict[State, str] = {
    "queued": "queued_s",
    "submitting": "queued_s",
    "pending": "queued_s",
    "preparing": "preparing_s",
}
_SUMMED_FIELDS = [field.name for field in fields(Account) if field.name not in ("measuring_share", "bring_up_steps")]


def accrue_wait_time(record: JobRecord, at: float) -> JobRecord:
    """Return `record` with its time in the current state, up to `at`, added to the matching wait field."""
    changes: dict[str, Any] = {"state_since": at}
    if name := _FIELD_BY_WAITING_STATE.get(record.state):
        changes[name] = getattr(record, name) + max(0.0, at - record.state_since)
    return replace(record, **changes)


def compute_account(record: JobRecord, now: float) -> Account:
    sums: dict[str, Any] = dict.fromkeys(_SUMMED_FIELDS, 0.0)
    sums |= {"queued_s": record.queued_s, "preparing_s": record.preparing_s, "bring_ups": 0}
    if name := _FIELD_BY_WAITING_STATE.get(record.state):
        sums[name] += max(0.0, now - record.state_since)
    steps: Counter[str] = Counter()
    for attempt in record.attempts:
        if attempt.started_at is None or attempt.is_scoring:
            continue
        end = attempt.ended_at or now
        sums["held_s"] += max(0.0, end - attempt.started_at)
        sums["saved_gpu_s"] += attempt.saved_s * record.gpus
        steps.update(attempt.step_ready_s)
        for span in attempt.spans:
            sums[_FIELD_BY_SPAN_KIND[span.kind]] += max(0.0, min(span.end or end, end) - span.start)
        sums["bring_ups"] += _count_bring_ups(attempt)
    sums["other_s"] = max(0.0, sums["held_s"] - sum(sums[part] for part in _FIELD_BY_SPAN_KIND.values()))
    sums["node_s"] = sums["held_s"] * record.nodes
    sums["gpu_s"] = sums["held_s"] * record.gpus
    sums["measuring_gpu_s"] = sums["measuring_s"] * record.gpus
    return _create_account(sums, dict(steps))


def sum_accounts(accounts: Iterable[Account]) -> Account:
    parts = list(accounts)
    steps: Counter[str] = Counter()
    for part in parts:
        steps.update(part.bring_up_steps)
    return _create_account({name: sum(getattr(part, name) for part in parts) for name in _SUMMED_FIELDS}, dict(steps))


def _count_bring_ups(attempt: AttemptRecord) -> int:
    """Skip a first bring-up span that took over a deployment, was cancelled early, or was left to the next job."""
    kinds = [span.kind for span in attempt.spans]
    is_takeover = attempt.reused or (attempt.owner_job and kinds[:3] == ["bring-up", "teardown", "bring-up"])
    was_cancelled_early = attempt.outcome == "cancelled" and kinds[:1] == ["bring-up"] and not attempt.step_ready_s
    was_handed_over = attempt.outcome and kinds == ["bring-up"] and not attempt.was_ready
    return kinds.count("bring-up") - bool(is_takeover or was_cancelled_early or was_handed_over)


def _create_account(sums: dict[str, Any], steps: dict[str, float]) -> Account:
    share = sums["measuring_gpu_s"] / sums["gpu_s"] if sums["gpu_s"] else None
    return Account(**sums, measuring_share=share, bring_up_steps=steps)
