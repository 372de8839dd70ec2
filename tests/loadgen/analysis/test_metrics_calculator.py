from array import array
from pathlib import Path

import pytest

from orchestrator.loadgen.analysis.metrics_calculator import MetricsCalculator
from orchestrator.loadgen.prompts.prompt_salt import PromptSalt
from orchestrator.loadgen.prompts.request_file import RequestSpec
from orchestrator.loadgen.sending.sender_pool import SentPass
from orchestrator.loadgen.sending.sender_process import SenderReport
from orchestrator.loadgen.sending.spool import RequestRecord
from orchestrator.loadgen.sending.streamed_reply import TokenUsage
from orchestrator.model.load import LoadSpec


def test_metrics_follow_sa_benchs_definitions():
    def build_record(index, started, times, tokens, error=""):
        chunks = (array("d", times).tobytes(), array("I", range(1, len(times) + 1)).tobytes(), b"a" * len(times))
        return RequestRecord(index, started, *chunks, TokenUsage(completion_tokens=tokens), True, error)

    records = [
        build_record(0, 0.0, [1.0, 1.5, 3.0], 5),
        build_record(1, 1.0, [4.0], 1),
        build_record(2, 0.0, [0.1, 0.2], None, "broke"),
    ]
    requests = [RequestSpec(10, 5, 0, 0, 0), RequestSpec(20, 1, 0, 1, 0), RequestSpec(40, 9, 0, 2, 0)]
    reports = (SenderReport(4.0, cpu_s=1.0, lag_p99_s=0.002, late_s=0, peak_sessions=2),)
    sent_pass = SentPass(
        request_file=Path(),
        spools=(),
        started=0,
        started_at=100,
        duration_s=4,
        sender_reports=reports,
        is_stalled=False,
    )
    load, salt = LoadSpec(concurrency=2, requests=3), PromptSalt(bytes(3), per_key=True)
    calculator = MetricsCalculator(load, sent_pass, requests, records, salt=salt, count_tokens=len, read_prompt=None)
    expected = {
        "completed": 2,
        "failed": 1,
        "total_input_tokens": 30,
        "total_output_tokens": 6,
        "request_throughput": 0.5,
        "output_throughput": 1.5,
        "total_token_throughput": 9,
        "mean_ttft_ms": 2000,
        "std_ttft_ms": 1000,
        "p99_ttft_ms": 2980,
        "mean_tpot_ms": 500,
        "median_itl_ms": 1000,
        "p99_itl_ms": 1490,
        "mean_e2el_ms": 3000,
        "peak_output_tokens_per_s": 0.6,
        "benchmark_end_time_unix": 104,
        "client_cpu_share": 0.25,
        "client_lag_p99_ms": 2,
    }
    metrics = calculator.compute_summary(trusts_cached_tokens=True).metrics
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
