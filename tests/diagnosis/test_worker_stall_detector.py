"""One worker stalls or waits while another serves, on a simulated clock."""

from types import SimpleNamespace

import pytest

from orchestrator.model.plan import Step, WorkerPlan
from orchestrator.supervisor.deployment import worker_stall_detector
from orchestrator.supervisor.deployment.metrics_scraper import MetricsScraper

PAUSED_AT = 100
SGLANG_PAGE = "sglang:num_running_reqs 3\nsglang:realtime_tokens_total {tokens}\n"
HEARTBEAT = "sglang:scheduler_process_cpu_seconds_total"
VLLM_PAGE = "vllm:kv_cache_usage_perc 0.5\nvllm:generation_tokens_total {tokens}\nvllm:num_requests_running "


async def measure_detection_s(monkeypatch, page, *, role="agg", argv=(), tokens=lambda now: now, allocated_until=0):
    """Return how long after `PAUSED_AT` worker 0 is reported, or None. Worker 1 keeps logging its batches."""
    now = 0
    monkeypatch.setattr(worker_stall_detector, "get_loop_time", lambda: now)

    async def request_page(url):
        assert url == "/0", "a worker that logs its progress must not be scraped"
        return SimpleNamespace(is_success=True, text=page.format(tokens=tokens(min(now, PAUSED_AT)), now=now))

    steps = [
        Step(name=f"{role}-{index}", role=role, worker=index, nodes=(0,), argv=argv, log="", metrics_url=f"/{index}")
        for index in range(2)
    ]
    workers = [WorkerPlan(role=role, index=step.worker, engine="sglang", steps=(step.name,), gpus=1) for step in steps]
    plan = SimpleNamespace(steps=steps, workers=workers, serving=None)
    deployment = SimpleNamespace(
        metrics=MetricsScraper(SimpleNamespace(request=request_page), plan),
        health=SimpleNamespace(
            get_last_batch_time=lambda names: now if names == [steps[1].name] else 0,
            get_last_compile_time=lambda: 0,
            get_last_memory_activity_time=lambda names: min(now, allocated_until),
        ),
    )
    detector = worker_stall_detector.WorkerStallDetector(plan, deployment)
    for now in range(0, 1000, 5):
        if stalled := await detector.find_stalled_worker(40):
            assert stalled[0] == steps[0].name
            return now - PAUSED_AT
    return None


@pytest.mark.parametrize(
    ("page", "options", "expected_s"),
    [
        pytest.param(SGLANG_PAGE, {}, 40, id="sglang"),
        pytest.param(VLLM_PAGE + "3", {"role": "decode"}, 40, id="vllm"),
        pytest.param(SGLANG_PAGE + HEARTBEAT + " 7", {"role": "decode"}, 40, id="heartbeat-stops"),
        pytest.param(SGLANG_PAGE, {"allocated_until": PAUSED_AT + 90}, 130, id="after-a-compile"),
        pytest.param(SGLANG_PAGE, {"tokens": lambda now: now // 30}, 70, id="slow-pace"),
        pytest.param(SGLANG_PAGE + HEARTBEAT + " {now}", {"role": "decode"}, None, id="waits-for-prefill"),
        pytest.param(SGLANG_PAGE, {"role": "decode"}, None, id="no-heartbeat"),
        pytest.param(
            SGLANG_PAGE + HEARTBEAT + " 7", {"role": "prefill", "argv": ("--pp-size", "4")}, None, id="pipeline"
        ),
        pytest.param(
            VLLM_PAGE + '0\ndynamo_component_inflight_requests{{dynamo_endpoint="generate"}} 3',
            {"role": "decode"},
            None,
            id="vllm-waits-for-prefill",
        ),
        pytest.param(SGLANG_PAGE.replace("reqs 3", "reqs 0"), {}, None, id="idle"),
        pytest.param("sglang:num_running_reqs 3\nsglang:num_used_tokens {tokens}", {}, None, id="coarse-counters"),
        pytest.param("", {}, None, id="no-metrics"),
    ],
)
async def test_only_a_worker_that_must_progress_is_reported(monkeypatch, page, options, expected_s):
    assert await measure_detection_s(monkeypatch, page, **options) == expected_s
