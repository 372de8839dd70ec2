"""The supervisor's requests to real servers, where they differ from the lab's mockers."""

import contextlib
import json
import threading
from http.server import ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from orchestrator.model.plan import ServingPlan, Step
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool
from orchestrator.supervisor.deployment.metrics_scraper import MetricsScraper
from orchestrator.supervisor.deployment.readiness_checker import ReadinessChecker, ReadinessError
from tests.support.light_dynamo import StandInHandler

PAGES = {
    "/busy": 'sglang:num_running_reqs{model_name="m"} 3\nsglang:num_used_tokens{model_name="m"} 70\n',
    "/idle": 'sglang:num_running_reqs{model_name="m"} 0\n',
    "/health": "",
    "/prometheus/metrics": (
        'trtllm_request_success_total{engine_type="pytorch",finished_reason="length",model_name="m"} 4.0\n'
        'trtllm_request_success_total{engine_type="pytorch",finished_reason="stop",model_name="m"} 2.0\n'
    ),
    "/new/metrics": 'dynamo_frontend_active_requests{model="m"} 7\n',
    "/old/metrics": 'dynamo_frontend_inflight_requests{model="m"} 7\n',
}


class EngineHandler(StandInHandler):
    def do_GET(self):
        if self.path in PAGES:
            self.reply(PAGES[self.path])
        elif self.headers["Authorization"] == "Bearer key":
            self.reply(json.dumps({"data": [{"id": "m"}], "choices": [{"finish_reason": "length"}]}))
        else:
            self.send_error(401)

    def do_POST(self):
        self.body()
        self.do_GET()


@pytest.fixture
async def server_access():
    clients = HttpClientPool()
    with ThreadingHTTPServer(("127.0.0.1", 0), EngineHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield clients, f"http://127.0.0.1:{server.server_port}"
        await clients.close()
        server.shutdown()


async def test_a_worker_without_metrics_hides_neither_progress_nor_busy_steps(server_access):
    clients, url = server_access
    steps = [
        Step(name=name, role="agg", worker=0, nodes=(0,), argv=(), log="", metrics_url=f"{url}/{name}")
        for name in ("idle", "busy", "no-metrics")
    ]
    metrics = MetricsScraper(clients, SimpleNamespace(steps=steps, workers=(), serving=None))

    assert (await metrics.read_work_total(), await metrics.list_busy_steps()) == (70, ["busy"])


@pytest.mark.parametrize(("env", "is_ready"), [({"OPENAI_API_KEY": "key"}, True), ({}, False)])
async def test_readiness_requests_use_the_benchmarks_api_key(server_access, env, is_ready):
    clients, url = server_access
    serving = ServingPlan(frontend="vllm", url=url, frontend_urls=(url,), node=0, model_name="m", deadline_s=60)
    plan = SimpleNamespace(benchmark=SimpleNamespace(params={"env": env}), workers=(), steps=())
    readiness = ReadinessChecker(clients, None, plan, serving, {})

    for check in (readiness.check_workers, readiness.check_completion):
        with contextlib.nullcontext() if is_ready else pytest.raises(ReadinessError):
            await check()


async def test_trtllm_serves_requests_are_counted(server_access):
    clients, url = server_access
    metrics_url = f"{url}/prometheus/metrics"
    step = Step(name="agg-0", role="agg", worker=0, nodes=(0,), argv=(), log="", metrics_url=metrics_url)
    metrics = MetricsScraper(clients, SimpleNamespace(steps=[step], workers=(), serving=None))

    assert ((await metrics.read_counters()).requests, await metrics.get_request_counts()) == (6, {"agg-0": 6})


@pytest.mark.parametrize("release", ["old", "new"])
async def test_dynamos_requests_in_flight_are_read_under_either_name(server_access, release):
    clients, url = server_access
    serving = SimpleNamespace(frontend="dynamo", frontend_urls=(f"{url}/{release}",))

    assert (
        await MetricsScraper(clients, SimpleNamespace(steps=(), workers=(), serving=serving)).read_frontend_activity()
    )[0] == 7
