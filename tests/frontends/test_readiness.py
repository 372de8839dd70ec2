"""The readiness checks of the routers that cannot be installed, against replies written from their source."""

import asyncio
from collections import Counter

import httpx
import pytest

from orchestrator.frontends.base import ProbeContext
from orchestrator.frontends.registry import FRONTENDS
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool


class ScriptedClientPool(HttpClientPool):
    def __init__(self, replies):
        super().__init__()
        self.replies = replies

    async def request(self, url, **options):
        reply = self.replies.get(httpx.URL(url).path)
        if reply is None:
            return httpx.Response(404)
        return httpx.Response(200, text=reply) if isinstance(reply, str) else httpx.Response(200, json=reply)


def build_replies(frontend_type, *, is_decode_healthy):
    health = {"prefill": True, "decode": is_decode_healthy}
    sgl_metrics = "".join(
        f'sgl_router_workers{{mode="{role}"}} 1\nsgl_router_worker_health{{worker_url="{role}"}} {int(value)}\n'
        for role, value in health.items()
    )
    infera_workers = [
        {"disagg_mode": role, "status": "active" if value else "draining"} for role, value in health.items()
    ]
    return {
        "atomesh": {"/workers": {"workers": [{"worker_type": role, "is_healthy": v} for role, v in health.items()]}},
        "sgl-router": {"/readyz": "", "/metrics": sgl_metrics},
        "llm-d": {"/metrics": f'llm_d_epp_ready_endpoints{{name="pool"}} {sum(health.values())}\n'},
        "infera": {"/v1/workers": {"workers": infera_workers}},
    }[frontend_type]


@pytest.mark.parametrize("frontend_type", ["atomesh", "sgl-router", "llm-d", "infera"])
def test_a_router_is_ready_only_when_every_worker_is_healthy(frontend_type):
    def is_ready(replies):
        clients, expected = ScriptedClientPool(replies), Counter(prefill=1, decode=1)
        context = ProbeContext(
            url="http://router",
            metrics_url="http://router/metrics",
            model_name="model",
            expected_instances=expected,
            minimum_instances=expected,
            headers=None,
            fetch_response=clients.request,
            fetch_json=clients.request_json,
        )
        return asyncio.run(FRONTENDS[frontend_type].check_readiness(context)) is None

    assert is_ready(build_replies(frontend_type, is_decode_healthy=True))
    assert not is_ready(build_replies(frontend_type, is_decode_healthy=False))
    assert not is_ready({})
