"""The stall watchdog's choice of timeout, on a simulated clock. `test_stalls_on_engine.py` uses a real engine."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from orchestrator.model.attempt import PointProgress
from orchestrator.model.load import LoadSpec
from orchestrator.model.plan import BenchmarkPlan, BenchmarkPoint
from orchestrator.model.policy import JobPolicy
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.deployment import stall_watchdog

LOAD = LoadSpec(concurrency=4, requests=40, isl=1000, osl=100)
STALLED_AT = 100


async def measure_detection_s(
    monkeypatch, *, load=LOAD, tokens=lambda now: now, has_chunk_metrics=False, argv=(), allocated_until=0, stall_s=300
):
    """Return how long after `STALLED_AT` the stall is reported. `tokens` is the count of tokens at a time."""
    now = 0

    async def advance_clock(duration_s):
        nonlocal now
        now += duration_s

    def get_token_count():
        return tokens(min(now, STALLED_AT))

    monkeypatch.setattr(stall_watchdog, "asyncio", SimpleNamespace(sleep=advance_clock, gather=gather))
    monkeypatch.setattr(stall_watchdog, "get_loop_time", lambda: now)
    plan = SimpleNamespace(
        policy=JobPolicy(stall_s=stall_s),
        benchmark=BenchmarkPlan(type="test", node=0, points=(BenchmarkPoint(name="c4", load=load),)),
        steps=[SimpleNamespace(name="agg-0", role="agg", argv=argv)],
        workers=(),
    )
    deployment = SimpleNamespace(
        steps=SimpleNamespace(restarting_workers=()),
        health=SimpleNamespace(
            get_last_compile_time=lambda: 0, get_last_memory_activity_time=lambda: min(now, allocated_until)
        ),
        metrics=SimpleNamespace(
            read_frontend_activity=AsyncMock(return_value=(4, None)),
            read_work_total=AsyncMock(side_effect=get_token_count),
            list_busy_steps=AsyncMock(return_value=["agg-0", "agg-1"]),
            has_worker_series=AsyncMock(return_value=has_chunk_metrics),
        ),
    )

    def get_traffic():
        return PointProgress(point="c4", stage="measuring"), *((4, 4 + get_token_count()) if load else (0, 0))

    with pytest.raises(AttemptError, match="stalled"):
        await stall_watchdog.StallWatchdog(plan, deployment, get_traffic).watch_points()
    return now - STALLED_AT


async def gather(*awaitables):
    return [await awaitable for awaitable in awaitables]


@pytest.mark.parametrize(
    ("options", "expected_s"),
    [
        pytest.param({}, 40, id="steady-pace"),
        pytest.param({"load": None, "has_chunk_metrics": True}, 40, id="command-with-chunked-prefill"),
        pytest.param({"allocated_until": STALLED_AT + 90}, 130, id="after-a-compile"),
        pytest.param({"tokens": lambda now: max(now - 70, 0), "allocated_until": 70}, 45, id="compile-sets-no-pace"),
        pytest.param({"tokens": lambda now: now // 50}, 185, id="slow-pace"),
        pytest.param({"stall_s": 900}, 120, id="raised-stall_s"),
        pytest.param({"tokens": lambda now: 0}, 205, id="first-prefill"),
        pytest.param({"load": None}, 300, id="command-without-chunk-metrics"),
        pytest.param(
            {"load": None, "has_chunk_metrics": True, "argv": ("--chunked-prefill-size", "-1")}, 300, id="unchunked"
        ),
    ],
)
async def test_the_timeout_follows_the_evidence(monkeypatch, options, expected_s):
    assert await measure_detection_s(monkeypatch, **options) == expected_s
