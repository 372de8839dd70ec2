"""Checks an external client's totals against the load that its result is labelled with."""

from orchestrator.results.validation import ValidationResult

# Clients draw lengths at random below the label, and the widest range gives a mean of half of it.
_MIN_MEAN_LENGTH_SHARE = 0.4
_MAX_MEAN_OUTPUT_SHARE = 1.5
# Tokenizing a short text again can add a few tokens.
_OUTPUT_SLACK_TOKENS = 4
# A TPOT this low after a TTFT this high means that the reply was buffered.
_MIN_STREAMED_TOKENS, _MIN_HELD_BACK_TTFT_MS, _MIN_TPOT_MS = 4, 100, 0.25


def count_held_back_replies(
    *, completed: float, output_tokens: float | None, median_ttft_ms: object, median_tpot_ms: object
) -> int:
    """Return `completed` if the median reply came late and all at once, and else 0."""
    if not (isinstance(median_ttft_ms, int | float) and isinstance(median_tpot_ms, int | float)):
        return 0
    is_long = (output_tokens or 0) > _MIN_STREAMED_TOKENS * completed
    is_burst = median_ttft_ms > _MIN_HELD_BACK_TTFT_MS and median_tpot_ms < _MIN_TPOT_MS
    return int(completed) if is_long and is_burst else 0


def validate_mean_lengths(
    *,
    isl: int | None,
    osl: int | None,
    completed: float,
    input_tokens: float | None,
    output_tokens: float | None,
    min_share: float | None = None,
) -> ValidationResult:
    """`min_share` is the lowest share of a label that the client can draw, where its result states it.

    Longer inputs pass, since prefixes and chat templates add to them.
    """
    reasons = []
    low = _MIN_MEAN_LENGTH_SHARE if min_share is None else 0.9 * min_share
    if completed and isl and input_tokens and (mean := input_tokens / completed) < low * isl:
        reasons.append(f"the inputs averaged {mean:,.0f} tokens, and the label says ISL {isl}")
    if completed and osl and output_tokens:
        mean = output_tokens / completed
        if not low * osl <= mean <= _MAX_MEAN_OUTPUT_SHARE * osl + _OUTPUT_SLACK_TOKENS:
            reasons.append(f"the outputs averaged {mean:,.0f} tokens, and the label says OSL {osl}")
    return ValidationResult(tuple(reasons))
