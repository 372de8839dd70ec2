"""Plans with Dynamo's sidecars, and the shell commands with which a sidecar waits for its engine."""

import socket
import subprocess

import pytest
import yaml

from orchestrator.config import roles as roles_config
from orchestrator.engines.errors import PlanError
from tests.support.planning import (
    DISAGGREGATED_ROLES,
    index_steps,
    make_agg_roles,
    make_recipe,
    parse_argv,
    preview_recipe,
)

SIDECAR_DYNAMO = {"source": {"pypi": "1.8.0"}, "sidecar": True}


def plan_with_sidecars(engine, roles, dynamo=None, **keys):
    return preview_recipe(make_recipe(engine=engine, roles=roles, dynamo=SIDECAR_DYNAMO | (dynamo or {}), **keys))


@pytest.mark.parametrize(("engine", "port_flag"), [("sglang", "grpc-port"), ("vllm", "grpc-port"), ("trtllm", "port")])
def test_a_sidecar_connects_to_its_engine_and_belongs_to_its_worker(engine, port_flag):
    plan = plan_with_sidecars(engine, DISAGGREGATED_ROLES, {"sidecar_args": ["--grpc-connections", "4"]})

    server, sidecar = (index_steps(plan)[name] for name in plan.workers[0].steps)
    assert sidecar.argv[:3] == ("python3", "-m", f"dynamo.{engine}.sidecar")
    assert sidecar.argv[-2:] == ("--grpc-connections", "4")
    assert parse_argv(sidecar.argv)["grpc-endpoint"] == [f"127.0.0.1:{parse_argv(server.argv)[port_flag][0]}"]
    assert (sidecar.nodes, sidecar.gpus, plan.workers[0].instances) == (server.nodes, (), 1)
    assert sidecar.env["ETCD_ENDPOINTS"] == plan.serving.etcd_url
    assert "DYN_SYSTEM_PORT" not in server.env
    assert None not in (server.metrics_url, sidecar.metrics_url)
    assert plan.workers[0].flush_urls is None


@pytest.mark.parametrize(
    ("engine", "args", "nodes"),
    [
        ("sglang", {"tp-size": 32}, [0]),
        ("sglang", {"tp-size": 32, "attn-dp-size": 2}, [0, 2]),
        ("sglang", {"tp-size": 32, "dp-size": 32, "enable-dp-attention": True}, [0, 1, 2, 3]),
        ("sglang", {"tp-size": 16, "pp-size": 2, "attn-dp-size": 16}, [0, 1]),
        ("vllm", {"tensor-parallel-size": 32}, [0]),
        ("vllm", {"data-parallel-size": 8, "tensor-parallel-size": 4}, [0, 1, 2, 3]),
    ],
)
def test_each_node_with_a_listener_has_a_sidecar_that_registers(engine, args, nodes):
    plan = plan_with_sidecars(engine, make_agg_roles(nodes=4, args=args))

    assert [step.nodes[0] for step in plan.steps if step.name.endswith("-sidecar")] == nodes
    assert plan.workers[0].instances == len(nodes)


@pytest.mark.parametrize(("version", "rust_server"), [("1.6.1", None), ("1.8.0.dev20261202", "1")])
def test_sglang_runs_the_server_that_this_dynamos_sidecar_calls(version, rust_server):
    server = index_steps(plan_with_sidecars("sglang", DISAGGREGATED_ROLES, {"source": {"pypi": version}}))["prefill-0"]

    assert server.env.get("SGLANG_RUST_SERVER") == rust_server
    assert ("--disaggregation-bootstrap-port" in server.argv) == (rust_server is None)
    assert "--incremental-streaming-output" in server.argv


def test_trtllm_workers_publish_kv_events_on_ports_of_their_own():
    plan = plan_with_sidecars("trtllm", make_agg_roles(workers=2, kv_events={"topic": "kv"}))

    configs = [yaml.safe_load(plan.files[f"trtllm_config_agg_w{index}.yaml"])["kv_cache_config"] for index in (0, 1)]
    assert len({config["kv_events_config"]["endpoint"] for config in configs}) == 2
    assert (configs[0]["kv_events_config"]["topic"], configs[0]["enable_block_reuse"]) == ("kv", True)


def test_a_batch_of_trtllm_workers_waits_for_the_sidecars_of_the_batch_before():
    plan = plan_with_sidecars({"type": "trtllm", "sequential_node_start": 1}, make_agg_roles(workers=2))

    steps = index_steps(plan)
    assert "agg-0-sidecar" in steps["agg-1"].after
    assert steps["agg-0-sidecar"].ready


def test_the_default_applies_unless_the_recipe_opts_out(monkeypatch):
    monkeypatch.setattr(roles_config, "DEFAULT_SIDECAR_ENGINES", ("vllm",))

    def has_sidecar(engine, **role_keys):
        recipe = make_recipe(engine=engine, roles=make_agg_roles(**role_keys), dynamo={"source": {"pypi": "1.8.0"}})
        return "agg-0-sidecar" in index_steps(preview_recipe(recipe))

    assert (has_sidecar("vllm"), has_sidecar("vllm", sidecar=False), has_sidecar("sglang")) == (True, False, False)


@pytest.mark.parametrize(
    ("engine", "role_keys", "keys", "message"),
    [
        ("sglang", {}, {"frontend": {"type": "sglang-router"}}, "the frontend is sglang-router"),
        ("sglang", {"sidecar": False}, {}, "has `sidecar: false`"),
        ("sglang", {}, {"dynamo": {"source": {"pypi": "1.4.2"}}}, "1.4.2 has no sidecars"),
        ("tokenspeed", {}, {}, "no sidecar for tokenspeed"),
        ({"type": "vllm", "dp_launch_mode": "per_gpu"}, {}, {}, "one vLLM process for each node"),
        ("vllm", {"nodes": 4, "args": {"data-parallel-size": 2, "tensor-parallel-size": 16}}, {}, "one replica"),
        ("vllm", {"nodes": 2, "args": {"api-server-count": 2}}, {}, "api-server-count does not work"),
        ("trtllm", {"env": {"DYN_TRTLLM_PUBLISH_KV_EVENTS": "true"}}, {}, "a sidecar ignores"),
        ("trtllm", {"kv_events": True, "args": {"kv_cache_config": {"enable_block_reuse": False}}}, {}, "needs"),
    ],
)
def test_a_sidecar_that_cannot_work_is_rejected_with_its_line(engine, role_keys, keys, message):
    with pytest.raises(PlanError, match=rf"recipe\.yaml:\d+: .*{message}"):
        plan_with_sidecars(engine, make_agg_roles(**role_keys), **keys)


def test_a_sidecar_starts_only_once_its_engine_listens():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        dynamo = {"sidecar_port": listener.getsockname()[1], "sidecar_startup_timeout": 1}
        preamble = index_steps(plan_with_sidecars("vllm", make_agg_roles(), dynamo))["agg-0-sidecar"].preamble
        command = ["bash", "-c", "\n".join(preamble)]

        timed_out = subprocess.run(command, capture_output=True, text=True, timeout=60)
        listener.listen()

        assert subprocess.run(command, timeout=60).returncode == 0
    assert timed_out.returncode == 1
    assert "within sidecar_startup_timeout" in timed_out.stderr


def test_each_node_of_an_sglang_worker_gets_the_kv_event_flag():
    plan = plan_with_sidecars("sglang", make_agg_roles(nodes=2, args={"tp-size": 16}, kv_events=True))

    assert "kv-events-config" in parse_argv(index_steps(plan)["agg-0-r1"].argv)


def test_clients_use_the_name_that_a_trtllm_sidecar_registers_by_default():
    plan = plan_with_sidecars("trtllm", make_agg_roles())

    argv = index_steps(plan)["agg-0"].argv
    assert plan.serving.model_name == argv[argv.index("tensorrt_llm.commands.serve") + 1]
