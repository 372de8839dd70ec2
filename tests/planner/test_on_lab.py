"""What a plan can hold also runs: real Slurm, SGLang router, nginx and PMIx, with stand-ins for GPU engines."""

import json
import os
import re
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support import stand_in_engine
from tests.support.jobs import (
    LabJob,
    replace_benchmark,
    submit_recipe,
    write_cluster_with_programs,
    write_light_cluster,
)
from tests.support.planning import parse_argv
from tests.support.shared import CHECKOUT, get_shared_path
from tests.support.stand_in_engine import read_records

AGGREGATED_LAYER = {"roles": {"prefill": None, "decode": None}}


@pytest.fixture
def run_stand_ins(tmp_path, tokenizer_dir):
    """Runs a job to success, and returns its status."""
    programs = stand_in_engine.install_programs(tmp_path / "programs")

    def run(lab, engine, *layers):
        common = {"engine": {"type": engine, "speedup_ratio": None}, "model": {"path": str(tokenizer_dir)}}
        # A stand-in is no package, and loads no weights.
        common["policy"] = {"waive": ["missing-package", "model-files", "attention-heads"]}
        cluster = write_cluster_with_programs(lab, tmp_path, programs)
        env = {"RECORDS": str(tmp_path), "PYTHONPATH": str(programs)}
        status = submit_recipe(lab, tmp_path, common, *layers, cluster=cluster, env=env).wait_for_end()
        assert status["state"] == "succeeded", status["cause"]
        assert [point["verdict"] for point in status["points"]] == ["valid"]
        return status

    return run


@pytest.mark.parametrize("rootless", [None, True], ids=["own-ports", "shared-ports"])
def test_sglang_routers_behind_nginx_reach_prefill_and_a_two_node_decode(make_lab, tmp_path, run_stand_ins, rootless):
    lab = make_lab(3, rootless=rootless)
    roles = {
        "prefill": {"workers": 2, "args": {"disaggregation-bootstrap-port": 30001}},
        "decode": {"nodes": 2, "gpus": 16},
    }
    frontend = {"type": "sglang-router", "enable_multiple_frontends": True, "args": {"policy": "round_robin"}}

    status = run_stand_ins(lab, "sglang", {"roles": roles, "frontend": frontend})

    assert [step["name"] for step in status["steps"] if step["role"] in ("frontend", "nginx")] == [
        "frontend-0",
        "frontend-1",
        "nginx",
    ]
    started = [parse_argv(start["argv"]) for start in read_records(tmp_path, "starts")]
    bootstrap_ports = {
        int(actual_flags["disaggregation-bootstrap-port"][0])
        for actual_flags in started
        if "prefill" in actual_flags["disaggregation-mode"]
    }
    requests = [request for request in read_records(tmp_path, "requests") if request["path"] == "/v1/completions"]
    assert {request["role"] for request in requests} == {"prefill", "decode"}
    assert {request["body"]["bootstrap_port"] for request in requests} == bootstrap_ports
    assert len(bootstrap_ports) == 2
    assert (30001 in bootstrap_ports) != lab.is_rootless


def test_trtllm_runs_a_pmix_task_for_each_gpu(lab, tmp_path, run_stand_ins):
    roles = {
        "prefill": {"gpus": 2, "args": {"tensor_parallel_size": 2}},
        "decode": {"nodes": 2, "gpus": 4, "args": {"tensor_parallel_size": 4}},
    }
    layer = {"resources": {"gpus_per_node": 2}, "roles": roles, "frontend": {"type": "trtllm_serve"}}

    status = run_stand_ins(lab, "trtllm", layer)

    nodes = status["attempts"][0]["nodes"]
    tasks = [start for start in read_records(tmp_path, "starts") if start["program"] == "trtllm-llmapi-launch"]
    ranks = sorted((task["env"]["SLURM_NTASKS"], task["env"]["PMIX_RANK"], nodes.index(task["node"])) for task in tasks)
    assert ranks == [("2", "0", 0), ("2", "1", 0), ("4", "0", 1), ("4", "1", 1), ("4", "2", 2), ("4", "3", 2)]
    config = Path(status["attempts"][0]["logs"], "trtllm_config_decode.yaml")
    assert yaml.safe_load(config.read_text())["tensor_parallel_size"] == 4
    assert {request["node"] for request in read_records(tmp_path, "requests")} == set(nodes[:2])


def test_trtllm_workers_that_share_a_node_get_their_own_gpus_on_each(lab, tmp_path, run_stand_ins):
    roles = {
        "prefill": {"nodes": 2, "gpus": 1, "args": {"tensor_parallel_size": 1}},
        "decode": {"nodes": "colocate", "gpus": 3, "args": {"tensor_parallel_size": 3}},
    }
    layer = {"resources": {"gpus_per_node": 2}, "roles": roles, "frontend": {"type": "trtllm_serve"}}

    status = run_stand_ins(lab, "trtllm", layer)

    nodes = status["attempts"][0]["nodes"]
    tasks = [start for start in read_records(tmp_path, "starts") if start["env"].get("SLURM_NTASKS") == "3"]
    ranks = {
        (task["env"]["PMIX_RANK"], nodes.index(task["node"]), task["env"]["CUDA_VISIBLE_DEVICES"]) for task in tasks
    }
    assert ranks == {("0", 1, "0,1"), ("1", 1, "0,1"), ("2", 0, "1")}


def test_vllm_alone_spans_nodes_with_mooncake_and_a_staged_model(lab, tmp_path, run_stand_ins):
    layer = {
        "roles": {"agg": {"nodes": 2, "workers": 1, "args": {"tensor-parallel-size": 16}}},
        "frontend": {"type": "vllm"},
        "model": {"stage_dir": str(tmp_path / "local")},
        "services": [{"name": "master", "type": "mooncake-master", "options": {"store_config": {"protocol": "tcp"}}}],
    }

    run_stand_ins(lab, "vllm", AGGREGATED_LAYER, layer)

    starts = read_records(tmp_path, "starts")
    [master] = [parse_argv(start["argv"]) for start in starts if start["program"] == "mooncake_master"]
    ranks = [start for start in starts if start["program"] == "vllm"]
    assert sorted("--headless" in rank["argv"] for rank in ranks) == [False, True]
    for rank in ranks:
        assert Path(rank["argv"][1], "tokenizer.json").is_relative_to(tmp_path / "local")
        assert Path(rank["argv"][1], "tokenizer.json").exists()
        config = json.loads(Path(rank["env"]["MOONCAKE_CONFIG_PATH"]).read_text())
        assert config == {"protocol": "tcp", "master_server_address": rank["env"]["MOONCAKE_MASTER"]}
        assert rank["env"]["MOONCAKE_MASTER"].endswith(f":{master['port'][0]}")


def test_sglang_alone_takes_the_public_port(lab, tmp_path, run_stand_ins):
    layer = {"roles": {"agg": {"nodes": 1, "workers": 1, "gpus": 1}}, "frontend": {"type": "sglang"}}

    status = run_stand_ins(lab, "sglang", AGGREGATED_LAYER, layer)

    assert [step["name"] for step in status["steps"]] == ["agg-0", "client"]
    [start] = read_records(tmp_path, "starts")
    assert start["env"]["CUDA_VISIBLE_DEVICES"] == "0"
    assert lab.is_rootless or parse_argv(start["argv"])["port"] == ["8000"]


def test_nginx_keeps_a_session_on_one_frontend(lab, tmp_path):
    frontend = {"enable_multiple_frontends": True, "nginx_session_affinity": True}
    layer = {"roles": {"decode": {"nodes": 2, "workers": 2, "gpus": 8}}, "frontend": frontend}
    job = submit_recipe(lab, tmp_path, layer, replace_benchmark({"type": "manual"}))
    try:
        url = job.wait_for_report(lambda report: report.get("endpoint"))["endpoint"]
        frontends = re.findall(r"server (\S+:\d+)", (job.attempt_directory / "logs/nginx.conf").read_text())
        client = httpx.Client(timeout=60, trust_env=False)
        body = {"model": "SmolLM2-135M-Instruct", "prompt": "hello", "max_tokens": 1}

        def count_output_tokens():
            pages = (client.get(f"http://{address}/metrics").text for address in frontends)
            return [
                sum(map(int, re.findall(r"^dynamo_frontend_output_tokens_total\S* (\d+)", page, re.M)))
                for page in pages
            ]

        def count_used_frontends(*sessions):
            before = count_output_tokens()
            for session in sessions:
                headers = {"X-Dynamo-Session-ID": session} if session else {}
                client.post(f"{url}/v1/completions", json=body, headers=headers).raise_for_status()
            return sum(after > earlier for after, earlier in zip(count_output_tokens(), before, strict=True))

        assert count_used_frontends(*["one-session"] * 12) == 1
        assert count_used_frontends(*[None] * 30) == 2
        assert count_used_frontends(*(f"session-{number}" for number in range(30))) == 2
        # A body this large goes through nginx's temporary files.
        large = json.dumps(body).encode() + b" " * 3_000_000
        headers = {"Content-Type": "application/json"}
        assert client.post(f"{url}/v1/completions", content=large, headers=headers).status_code == 200
    finally:
        lab.run_cli("cancel", job.id)
        job.wait_for_end()


def test_a_heterogeneous_job_with_dedicated_infra_services_and_host_setup(lab, tmp_path):
    lab.require_namespaces()
    layer = {
        "resources": {"het_jobs": True},
        "host_setup": {
            "commands": ['echo "$SLURMD_NODENAME" >> set-up'],
            "teardown": ["false", 'echo "$SLURMD_NODENAME" >> torn-down'],
            "nodes": "workers",
        },
        "services": [
            {"name": "etcd", "type": "etcd", "placement": {"node": "dedicated"}},
            {
                "name": "files",
                "command": [sys.executable, "-m", "http.server", "9911", "--bind", "{node_ip}"],
                "placement": {"node": "decode"},
                "start": "before_workers",
                "readiness": {"http": {"port": 9911, "path": "/set-up"}},
            },
            {"name": "unimportant", "command": ["false"]},
        ],
    }
    command = 'echo "$SRT_SERVICE_FILES_NODES $SRT_WORKER_NODES $SRT_SERVICE_ETCD_NODES" > seen'
    job = submit_recipe(
        lab,
        tmp_path,
        layer,
        replace_benchmark({"type": "custom", "command": command}),
        cluster=write_light_cluster(lab, tmp_path),
        cwd=tmp_path,
    )

    status = job.wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    infra, prefill, decode = status["attempts"][0]["nodes"]
    assert (tmp_path / "seen").read_text() == f"{decode} {prefill},{decode} {infra}\n"
    for name in ("set-up", "torn-down"):
        assert sorted((tmp_path / name).read_text().split()) == sorted([prefill, decode])
    scontrol_output = lab.run_command("scontrol", "show", "job", status["slurm_job_id"]).stdout
    assert re.findall(r"HetJobOffset=(\d)", scontrol_output) == ["0", "1"]


@pytest.mark.parametrize(("status", "state"), [(0, "succeeded"), (3, "failed")])
def test_a_job_of_services_ends_with_its_terminal_one(lab, tmp_path, status, state):
    service = {"name": "task", "command": ["sh", "-c", f"exit {status}"], "nodes": 2, "terminal": True}
    layer = {"roles": None, "engine": None, "frontend": {"type": "none"}, "services": [service]}

    final_status = submit_recipe(lab, tmp_path, layer, replace_benchmark({"type": "manual"})).wait_for_end()

    assert final_status["state"] == state
    assert len(final_status["attempts"][0]["nodes"]) == 2


def run_rehearsal(lab, target):
    [reply] = lab.run_json("submit", target, "--cluster", "lab", "--rehearse")
    status = LabJob(lab, reply["job"]).wait_for_end()
    assert status["state"] == "succeeded", status["cause"]
    assert status["rehearsal"]
    assert [(point["verdict"], point["rehearsal"]) for point in status["points"]] == [("valid", True)]
    return status


def test_a_recipe_for_another_site_rehearses_in_its_own_topology(lab, tmp_path):
    recipe = {
        "name": "elsewhere",
        "model": {"path": "deepseek-r1", "container": "vendor/sglang:1.0", "precision": "fp8"},
        "slurm": {"partition": "gb300", "account": "theirs"},
        "srun_options": {"container-remap-root": ""},
        "setup_script": "patch.sh",
        "resources": {
            "gpu_type": "gb300",
            "prefill_nodes": 1,
            "prefill_workers": 1,
            "decode_nodes": 2,
            "decode_workers": 1,
        },
        "infra": {"etcd_nats_dedicated_node": True},
        "frontend": {"type": "sglang", "args": {"policy": "cache_aware"}},
        "backend": {"decode_environment": {"LD_PRELOAD": "/opt/theirs.so"}},
        "benchmark": {"type": "custom", "command": "false"},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    status = run_rehearsal(lab, tmp_path / "recipe.yaml")

    nodes = status["attempts"][0]["nodes"]
    assert {step["name"]: nodes.index(step["nodes"][0]) for step in status["steps"]} == {
        "etcd": 0,
        "prefill-0": 1,
        "decode-0": 2,
        "decode-0-r1": 3,
        "nginx": 1,
        "frontend-0": 2,
        "frontend-1": 3,
        "client": 1,
    }
    assert not list(Path(status["attempts"][0]["logs"]).glob("*isl*osl*"))


@pytest.mark.opt_in
@pytest.mark.skipif(not os.environ.get("SLURMSERVE_TEST_FAMILIES"), reason="set SLURMSERVE_TEST_FAMILIES=1")
@pytest.mark.parametrize("source", ["shipped", "public"])
@pytest.mark.parametrize("family", ["glm5.2-gb300", "dsv4-gb300", "glm5-b200", "dsv4-b300", "dsv4-h100"])
def test_each_familys_largest_rehearses(make_lab, family, source):
    directory = (
        CHECKOUT / f"topologies/{family}.yaml" if source == "shipped" else get_shared_path("recipes/families", family)
    )
    lab = make_lab(17)
    largest = max(lab.run_json("plan", directory, "--cluster", "lab"), key=lambda plan: plan["nodes"])

    status = run_rehearsal(lab, largest["recipe"] + (f":{largest['variant']}" if source == "shipped" else ""))

    assert len(status["attempts"][0]["nodes"]) == largest["nodes"]
