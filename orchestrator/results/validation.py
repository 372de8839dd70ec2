"""Decides whether a measurement is valid. The same rules apply to the load generator and to external clients."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

# Below these thresholds, client CPU use or lag is a start-up burst or scheduling noise, not a bottleneck.
_MAX_CPU_SHARE = 0.9
_MIN_BUSY_S = 1.0
_MAX_LATE_SHARE = 0.1
_MIN_LATE_S = 0.5
_MIN_CLIENT_DELAY_S = 0.01
MAX_STALE_SHARE = 0.1
# Slots open one after another, so a very fast server has answered some before the last one opens.
_MIN_CONCURRENCY_SHARE = 0.5
# Fewer buffered replies than this are pauses of the server, which its users would see too.
_MAX_HELD_BACK_SHARE = 0.1
_MAX_LATE_START_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class RunEvidence:
    requests: int
    failed: int = 0
    errors: tuple[str, ...] = ()
    """The most common error messages, each with its count."""
    cut_short: int = 0
    too_long: int = 0
    held_back: int = 0
    """The number of replies in which most tokens arrived at once."""
    late_starts: int = 0
    """The number of other replies whose first tokens arrived at once."""
    input_mismatch: str = ""
    """How the server's count of a prompt contradicts the prompt that was sent."""
    concurrency: int | None = None
    """The labelled concurrency of a closed loop. None with a request rate, where concurrency is only a limit."""
    session_count: int | None = None
    """The number of requests that can be in flight together. It defaults to `requests`."""
    peak_concurrency: int | None = None
    output_tokens: float
    duration_s: float = 0.0
    stale_share: float = 0.0
    """Of the prompt tokens that this client sent for the first time, the share that was already cached."""
    client_cpu_share: float = 0.0
    client_late_s: float = 0.0
    mean_ttft_s: float = 0.0
    mean_client_delay_s: float = 0.0
    """How much of `mean_ttft_s` may be due to lags of the client."""


@dataclass(frozen=True)
class ValidationResult:
    reasons: tuple[str, ...] = ()
    """Why the result is invalid. Empty if it is valid."""
    notes: tuple[str, ...] = ()

    def __add__(self, other: ValidationResult) -> ValidationResult:
        return ValidationResult(
            tuple(dict.fromkeys(self.reasons + other.reasons)), tuple(dict.fromkeys(self.notes + other.notes))
        )


def summarize_errors(errors: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{count} x {error}" for error, count in Counter(errors).most_common(2))


def _check_client_load(evidence: RunEvidence) -> str | None:
    duration_s, late_s = evidence.duration_s, evidence.client_late_s
    if evidence.client_cpu_share >= _MAX_CPU_SHARE and duration_s >= _MIN_BUSY_S:
        return f"the client was the bottleneck: a process of it used {evidence.client_cpu_share:.0%} of a core"
    if late_s >= max(_MIN_LATE_S, _MAX_LATE_SHARE * duration_s):
        return f"the client was the bottleneck: its loop ran late for {late_s:.1f} s of {duration_s:.1f} s"
    delay_s, ttft_s = evidence.mean_client_delay_s, evidence.mean_ttft_s
    if delay_s >= max(_MIN_CLIENT_DELAY_S, _MAX_LATE_SHARE * ttft_s) and duration_s >= _MIN_BUSY_S:
        return (
            f"the client was the bottleneck: its lags may account for {1000 * delay_s:.0f} ms of the mean TTFT of "
            f"{1000 * ttft_s:.0f} ms"
        )
    return None


def _check_streaming(evidence: RunEvidence) -> str | None:
    completed, buffered = evidence.requests - evidence.failed, evidence.held_back + evidence.late_starts
    if evidence.held_back > max(1, _MAX_HELD_BACK_SHARE * completed) or (buffered > _MAX_LATE_START_SHARE * completed):
        return (
            f"{buffered} of {completed} replies were not streamed: their tokens were held back or arrived "
            "together; turn off buffering in the proxy or parser, or lower the stream interval"
        )
    return None


def _check_concurrency(evidence: RunEvidence) -> str | None:
    expected, peak = evidence.concurrency, evidence.peak_concurrency
    if not expected:
        return None
    if (available := evidence.session_count or evidence.requests) < expected:
        return f"concurrency {expected} was not reached: the point has only {available} prompts or sessions"
    if peak is not None and peak < _MIN_CONCURRENCY_SHARE * expected and not evidence.failed:
        return f"concurrency {expected} was not reached: at most {peak} requests were in flight"
    return None


def validate_run(evidence: RunEvidence, *, max_failed_share: float) -> ValidationResult:
    faults, total = [], evidence.requests
    if evidence.failed:
        examples = f" ({'; '.join(evidence.errors)})" if evidence.errors else ""
        faults.append(f"{evidence.failed} of {total} requests failed{examples}")
    if evidence.cut_short:
        faults.append(f"{evidence.cut_short} of {total} outputs were cut short")
    if evidence.too_long:
        faults.append(f"{evidence.too_long} of {total} outputs were longer than max_tokens")
    # The epsilon keeps floating-point rounding from rejecting an exact share, such as 29 of 100.
    is_allowed = evidence.failed + evidence.cut_short + evidence.too_long <= max_failed_share * total + 1e-9
    reasons = [] if is_allowed else [*faults]
    if not evidence.output_tokens and not reasons:
        reasons.append("no tokens were generated")
    if evidence.stale_share > MAX_STALE_SHARE:
        reasons.append(
            f"an earlier run's prompts were still in the cache: {evidence.stale_share:.0%} of the new prompt "
            "tokens were cached; flush the cache or use another seed"
        )
    if evidence.input_mismatch:
        reasons.append(
            f"the inputs do not have the stated length: {evidence.input_mismatch}; "
            "check the server's context length and that the tokenizer is the model's"
        )
    checks = (_check_client_load, _check_streaming, _check_concurrency)
    reasons += filter(None, (check(evidence) for check in checks))
    notes = [f"{fault}, within the allowed {max_failed_share:.1%}" for fault in faults] if is_allowed else []
    return ValidationResult(tuple(reasons), tuple(notes))
