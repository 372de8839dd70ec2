"""The defaults of each type of service, and a source-built service on real Slurm."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.model.errors import SlurmserveError
from tests.support.jobs import replace_benchmark, submit_recipe
from tests.support.planning import DISAGGREGATED_ROLES, index_steps, make_recipe, plan_recipe, preview_recipe

SOURCE = {"git": "https://git.example/router", "rev": "v1"}


def test_ray_workers_join_the_first_node_of_their_pool():
    service = {"name": "train", "type": "ray", "nodes": 2, "options": {"port": 7000, "num_gpus": 2}, "args": ["-v"]}
    steps = index_steps(preview_recipe(make_recipe(services=[service])))
    head, worker = steps["service-train.0"], steps["service-train.1"]

    assert {"--head", "--port=7000", "--node-ip-address=10.0.0.2", "--num-gpus=2", "--block"} <= set(head.argv)
    assert {"--address=10.0.0.2:7000", "--node-ip-address=10.0.0.3", "-v"} <= set(worker.argv)
    assert head.ready[0].target == "10.0.0.2:8265"
    assert (worker.after, worker.env["CUDA_VISIBLE_DEVICES"]) == ((head.name,), "0,1")
    assert set(steps["agg-0"].after) == {head.name, worker.name}


def test_an_lmcache_server_is_ready_on_each_worker_node_before_the_workers_start():
    service = {"name": "cache", "type": "lmcache-server", "args": ["--l1-size-gb", "8"]}
    steps = index_steps(preview_recipe(make_recipe(roles=DISAGGREGATED_ROLES, services=[service])))

    assert steps["decode-0"].after == ("service-cache.0", "service-cache.1")
    assert " ".join(steps["service-cache.1"].argv) == (
        "lmcache server --host 0.0.0.0 --port 8750 --http-host 0.0.0.0 --http-port 8751 --l1-size-gb 8"
    )
    assert steps["service-cache.1"].ready[0].target == "http://10.0.0.2:8751/healthcheck"


def test_a_mooncake_store_uses_the_image_and_the_address_of_a_master_that_is_declared_after_it():
    services = [
        {"name": "store", "type": "mooncake-store", "env": {"MOONCAKE_MASTER": "elsewhere"}},
        {"name": "master", "type": "mooncake-master", "container": "mooncake:1"},
    ]
    plan = preview_recipe(make_recipe(services=services))
    store, master = index_steps(plan)["service-store"], index_steps(plan)["mooncake"]

    assert store.argv == ("python", "-m", "mooncake.mooncake_store_service")
    assert plan.images[store.container.image].reference == "mooncake:1"
    assert store.env["MOONCAKE_MASTER"] == master.ready[0].target


def test_an_early_service_on_the_host_gets_the_public_address():
    service = {"name": "gateway", "command": ["proxy", "{frontend_ip}:{frontend_port}", "{role}"]}
    service |= {"host_native": True, "start": "infra", "placement": {"node": "prefill"}}
    frontend = {"placement": {"node": "first_decode"}}
    plan = preview_recipe(make_recipe(roles=DISAGGREGATED_ROLES, services=[service], frontend=frontend))
    step = index_steps(plan)["service-gateway"]

    assert (step.argv, step.container) == (("proxy", "10.0.0.2:8000", "prefill"), None)


def test_a_service_for_a_role_that_the_recipe_lacks_is_skipped_with_a_warning():
    service = {"name": "store", "command": ["store"], "placement": {"node": "decode"}, "start": "before_workers"}
    plan = plan_recipe(make_recipe(services=[service]))

    assert "service-store" not in index_steps(plan)
    assert index_steps(plan)["agg-0"].after == ("etcd",)
    assert "service store is not started, as its placement, decode, matches no node" in plan.warnings[0]


def test_a_built_in_probe_takes_the_services_timeout():
    readiness = {"port": 2379, "timeout_seconds": 900}
    services = [{"name": kind, "type": kind, "readiness": readiness} for kind in ("etcd", "mooncake-master")]
    plan = plan_recipe(make_recipe(services=services))

    assert {probe.timeout_s for name in ("etcd", "mooncake") for probe in index_steps(plan)[name].ready} == {900}
    assert plan.warnings == ()


def test_metrics_endpoints_are_on_every_instance_or_only_on_the_first():
    metrics = [{"port": 9100, "name": "node"}, {"port": 9200, "path": "/stats", "name": "head", "nodes": "first"}]
    service = {"name": "pool", "command": ["run"], "nodes": 2, "metrics": metrics}
    steps = index_steps(preview_recipe(make_recipe(services=[service])))

    assert steps["service-pool.0"].named_metrics_urls["head"] == "http://10.0.0.2:9200/stats"
    assert steps["service-pool.1"].named_metrics_urls == {"node": "http://10.0.0.3:9100/metrics"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"host_native": True, "container": "a:1"}, "has no `container`"),
        ({"build_command": ["make"]}, "`build_command` needs `source`"),
        ({"source": SOURCE | {"rev": "main"}}, "'main' changes between jobs"),
        ({"source": SOURCE | {"path": "../up"}}, "leaves its directory"),
        ({"source": SOURCE, "nodes": 2}, "runs once, and its placement gives 2 nodes"),
        ({"readiness": {"file": {"path": "/etc/ready"}}}, "leaves its directory"),
        ({"placement": {"pool": "train"}}, "there is no pool `train`"),
        ({"metrics": [{"port": 1}, {"port": 2}]}, "two endpoints have the same `name`"),
        ({"type": "ray"}, "a ray service has its own command"),
        ({"type": "ray", "command": [], "options": {"num_gpus": 9}}, "asks for 9 GPUs, and a node has 8"),
        ({"type": "ray", "command": [], "options": {"port": "auto"}}, "option port of service one is 'auto'"),
    ],
)
def test_invalid_services_are_rejected_with_their_line(keys, message):
    with pytest.raises(SlurmserveError, match=rf"recipe\.yaml:\d+: .*{message}"):
        plan_recipe(make_recipe(services=[{"name": "one", "command": ["run"]} | keys]))


SERVER_SCRIPT = """
import http.server, pathlib, sys
server = http.server.HTTPServer(("", 0), http.server.SimpleHTTPRequestHandler)
pathlib.Path(sys.argv[1]).write_text(str(server.server_port))
server.serve_forever()
"""
CLIENT_COMMAND = 'curl -sSf --noproxy "*" "http://$SRT_SERVICE_WEB_IPS:$(cat $SLURMSERVE_LOGS/web-0.port)/built.txt"'


def create_repository(directory):
    """The commit with the server is reachable only from a pull request's ref."""

    def run_git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        subprocess.run(["git", "-C", directory, *identity, *arguments], check=True, capture_output=True)

    (directory / "web").mkdir(parents=True)
    run_git("init")
    run_git("commit", "--allow-empty", "--message=First")
    (directory / "web" / "server.py").write_text(SERVER_SCRIPT)
    run_git("add", ".")
    run_git("commit", "--message=Second")
    run_git("update-ref", "refs/pull/7/head", "HEAD")
    run_git("reset", "--hard", "HEAD~")
    return directory.as_uri()


@pytest.mark.parametrize("rev", ["refs/pull/7/head", "refs/pull/8/head"], ids=["present", "missing"])
def test_a_service_is_cloned_built_and_awaited_through_its_file(lab, tmp_path, rev):
    service = {
        "name": "web",
        "nodes": 1,
        "host_native": True,
        "source": {"git": create_repository(tmp_path / "origin"), "rev": rev, "path": "web"},
        "build_command": ["sh", "-c", "echo built on $LABEL > built.txt"],
        "env": {"LABEL": "node {index}"},
        "command": [sys.executable, "server.py", "../../../../web-{index}.port"],
        "readiness": {"file": {"path": "web-{index}.port"}},
    }
    benchmark = {"type": "custom", "command": f"{CLIENT_COMMAND} > $SLURMSERVE_LOGS/answer.txt"}
    layer = {"roles": None, "engine": None, "frontend": {"type": "none"}, "services": [service]}

    status = submit_recipe(lab, tmp_path, layer, replace_benchmark(benchmark)).wait_for_end()

    if rev == "refs/pull/7/head":
        assert status["state"] == "succeeded", status["cause"]
        assert Path(status["attempts"][0]["logs"], "answer.txt").read_text() == "built on node 0\n"
    else:
        assert status["state"] == "failed"
        assert "service-web-clone" in json.dumps(status["cause"])
