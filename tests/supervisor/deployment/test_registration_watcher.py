"""SGLang gateways in a real etcd, with model cards as Dynamo's register.py writes them."""

import asyncio
import base64
import json
import socket
import subprocess
from http.server import ThreadingHTTPServer
from threading import Thread

import pytest

from orchestrator.lab import programs
from orchestrator.model.records import replace
from orchestrator.supervisor.deployment.etcd_client import EtcdClient
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool
from orchestrator.supervisor.deployment.metrics_scraper import MetricsScraper
from orchestrator.supervisor.deployment.registration_watcher import RegistrationWatcher, count_expected_instances
from tests.support.light_dynamo import StandInHandler
from tests.support.planning import make_recipe, plan_recipe
from tests.support.wait import wait_until_async

FIRST_IDS = {"prefill-0": "a0", "prefill-1": "b0", "decode-0": "c0"}


class FirstGatewayProcess(StandInHandler):
    def do_GET(self):
        labels = f'dynamo_endpoint="generate",worker_id="{FIRST_IDS[self.path[1:]]}"'
        self.reply(f"dynamo_component_requests_total{{{labels}}} 5\n")


@pytest.fixture
def plan():
    prefill = {"nodes": 1, "workers": 2, "args": {"tokenizer-worker-num": 2}}
    roles = {"prefill": prefill, "decode": {"nodes": 1, "workers": 1}}
    planned = plan_recipe(make_recipe(roles=roles, dynamo={"install": False, "source": None}))
    with ThreadingHTTPServer(("127.0.0.1", 0), FirstGatewayProcess) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        steps = tuple(replace(step, metrics_url=f"{url}/{step.name}") for step in planned.steps)
        yield replace(planned, steps=steps, serving=replace(planned.serving, frontend_urls=()))
        server.shutdown()


@pytest.fixture
async def clients():
    clients = HttpClientPool()
    yield clients
    await clients.close()


@pytest.fixture
def etcd_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        url, peer_url = (f"http://127.0.0.1:{server.getsockname()[1]}" for server in (first, second))
    flags = {"data-dir": tmp_path, "listen-peer-urls": peer_url, "heartbeat-interval": 10, "election-timeout": 100}
    flags |= {"listen-client-urls": url, "advertise-client-urls": url}
    argv = [*programs.require_programs("etcd"), *(f"--{name}={value}" for name, value in flags.items())]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        yield url
        process.kill()


@pytest.fixture
async def registry(plan, clients, etcd_url):
    registry = RegistrationWatcher(EtcdClient(clients, etcd_url, {}), clients, plan)
    watch_task = asyncio.create_task(registry.watch_registrations(lambda *_: None))
    yield registry
    watch_task.cancel()
    await asyncio.wait([watch_task])


@pytest.fixture
def register(clients, etcd_url):
    async def register_instance(instance_id, engine_id=None):
        data = {"dynamo.sglang.gateway_engine": engine_id, "dynamo.sglang.gateway_workers": 2}
        card = {"card_json": {"runtime_config": {"runtime_data": data if engine_id else {}}}}
        for kind, value in (("mdc", card), ("instances", {})):
            pair = {"key": f"v1/{kind}/dynamo/prefill/generate/{instance_id}", "value": json.dumps(value)}
            body = {name: base64.b64encode(text.encode()).decode() for name, text in pair.items()}
            await wait_until_async(lambda body=body: clients.request_json(f"{etcd_url}/v3/kv/put", body=body))

    return register_instance


async def test_each_process_of_a_gateway_counts_once_and_belongs_to_its_worker(plan, registry, register):
    await register("a0", "n01:100")
    await register("a1", "n01:100")
    await wait_until_async(lambda: [worker.name for worker in registry.list_registered_workers()] == ["prefill-0"])
    assert registry.count_instances() == {"prefill": 2}

    await register("b1", "n01:200")
    await register("b0", "n01:200")
    await wait_until_async(lambda: len(registry.owners) == 4)
    assert registry.count_instances()["prefill"] == count_expected_instances(plan)["prefill"] == 4
    assert [registry.owners[id_].index for id_ in ("a0", "a1", "b0", "b1")] == [0, 0, 1, 1]


async def test_one_instance_counts_as_a_whole_worker_when_dynamo_has_no_gateway(plan, registry, register):
    await register("a0")
    await wait_until_async(lambda: [worker.name for worker in registry.list_registered_workers()] == ["prefill-0"])

    await register("b0")
    await wait_until_async(lambda: registry.count_instances()["prefill"] == count_expected_instances(plan)["prefill"])
    assert count_expected_instances(plan, is_minimum=True)["prefill"] == len(registry.instances)


async def test_prefill_requests_are_unknown_when_only_one_gateway_process_has_counters(plan, clients):
    without_gateway = replace(plan, workers=tuple(replace(w, has_gateway=False) for w in plan.workers))

    assert (await MetricsScraper(clients, without_gateway).read_counters()).prefill_requests == 10
    assert (await MetricsScraper(clients, plan).read_counters()).prefill_requests is None
