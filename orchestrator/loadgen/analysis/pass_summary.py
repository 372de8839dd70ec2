"""The load generator's metrics and validity evidence for one measured pass."""

from dataclasses import dataclass

from orchestrator.results.validation import RunEvidence, ValidationResult, validate_run


@dataclass(frozen=True, kw_only=True)
class PassSummary:
    metrics: dict[str, int | float]
    evidence: RunEvidence
    own_share: float
    """The largest fraction of the prompt tokens that this generator's own traffic can have cached."""
    notes: tuple[str, ...] = ()
    fast_request: tuple[int, float] | None = None
    """The index and TTFT in seconds of an unsalted prompt that was answered quickly for its length."""
    discarded_count: int = 0
    """The requests that completed before the pass was restarted. The server's counters include them."""

    def validate_pass(self, max_failed_share: float) -> ValidationResult:
        return validate_run(self.evidence, max_failed_share=max_failed_share) + ValidationResult(notes=self.notes)
