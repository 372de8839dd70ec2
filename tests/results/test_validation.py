import pytest

from orchestrator.results.validation import RunEvidence, validate_run


@pytest.mark.parametrize(
    ("facts", "allowed", "reason"),
    [
        ({}, 0, None),
        ({"failed": 1}, 0, "1 of 100 requests failed"),
        ({"failed": 29}, 0.29, None),
        ({"failed": 3, "cut_short": 3}, 0.05, "cut short"),
        ({"failed": 100, "output_tokens": 0}, 1, "no tokens"),
        ({"too_long": 1}, 0, "longer than max_tokens"),
        ({"held_back": 11}, 0, "11 of 100 replies were not streamed"),
        ({"held_back": 2, "late_starts": 40}, 0, None),
        ({"late_starts": 60}, 0, "not streamed"),
        ({"concurrency": 101}, 0, "only 100 prompts"),
        ({"concurrency": 64, "peak_concurrency": 20}, 0, "at most 20 requests"),
        ({"concurrency": 64, "peak_concurrency": 60}, 0, None),
        ({"stale_share": 0.5}, 0, "still in the cache"),
        ({"client_cpu_share": 0.95}, 0, "95% of a core"),
        ({"client_cpu_share": 0.95, "duration_s": 0.2}, 0, None),
        ({"mean_client_delay_s": 0.12, "mean_ttft_s": 0.22}, 0, "120 ms of the mean TTFT of 220 ms"),
        ({"mean_client_delay_s": 0.12, "mean_ttft_s": 5}, 0, None),
        ({"mean_client_delay_s": 0.002, "mean_ttft_s": 0.005}, 0, None),
        ({"client_late_s": 2}, 0, "ran late"),
        ({"client_late_s": 2, "duration_s": 600}, 0, None),
    ],
)
def test_validation_reasons(facts, allowed, reason):
    evidence = RunEvidence(**{"requests": 100, "output_tokens": 1, "duration_s": 10, **facts})
    reasons = validate_run(evidence, max_failed_share=allowed).reasons
    assert reason in " ".join(reasons) if reason else not reasons
