"""Plans for ATOM, TokenSpeed and TileRT, which have no CPU build."""

import json

import pytest

from orchestrator.engines.errors import PlanError
from orchestrator.engines.simulation import find_simulation_reason
from tests.support.planning import (
    DISAGGREGATED_ROLES,
    index_steps,
    make_agg_roles,
    make_recipe,
    parse_argv,
    plan_recipe,
    preview_recipe,
)

ATOM = {"engine": "atom", "frontend": {"type": "atomesh"}}
TOKENSPEED = {"engine": "tokenspeed", "frontend": {"type": "smg"}}
TILERT_ROUTER = {"frontend": {"type": "tilert-router"}, "benchmark": {"endpoint": "chat"}}


def make_tilert_roles(settings=None, **decode_keys):
    config = {"kv_connector": "TileRTConnector", "kv_role": "kv_producer"}
    return {
        "prefill": {"nodes": 1, "workers": 1, "engine": "vllm", "args": {"kv-transfer-config": json.dumps(config)}},
        "decode": {"nodes": 1, "workers": 1, "engine": {"type": "tilert", **(settings or {})}, **decode_keys},
    }


def test_atom_gets_the_remaining_gpus_as_tp_and_keeps_each_flags_spelling():
    roles = make_agg_roles(args={"pipeline-parallel-size": 2, "kv_cache_dtype": "fp8", "grpc-mode": True})

    step = index_steps(preview_recipe(make_recipe(**ATOM, roles=roles)))["agg-0"]

    flags = parse_argv(step.argv)
    assert step.argv[step.argv.index("-tp") + 1] == "4"
    assert flags["kv_cache_dtype"] == ["fp8"]
    assert "grpc-mode" not in flags
    assert step.ready[0].target.endswith(f":{flags['grpc-port'][0]}")
    assert step.metrics_url.endswith(f":{flags['server-port'][0]}/metrics")


def test_atom_wraps_mooncake_and_the_roles_connectors():
    prefill = {"nodes": 1, "workers": 1, "args": {"extra-kv-connectors": [{"kv_connector": "lmcache_mp"}]}}

    steps = index_steps(preview_recipe(make_recipe(**ATOM, roles=DISAGGREGATED_ROLES | {"prefill": prefill})))

    configs = [json.loads(parse_argv(steps[name].argv)["kv-transfer-config"][0]) for name in ("prefill-0", "decode-0")]
    mooncake, lmcache = configs[0]["connectors"]
    assert (mooncake["kv_role"], configs[1]["kv_role"]) == ("kv_producer", "kv_consumer")
    assert isinstance(mooncake["handshake_port"], int)
    assert lmcache["kv_connector_extra_config"] == {"lmcache.mp.port": 8750}


def test_each_tokenspeed_node_connects_to_the_router_and_exports_metrics():
    args = {"enable-metrics": True, "shared-l2-config": '{"owner_address": "tcp://{head_ip}:47100"}'}

    steps = index_steps(preview_recipe(make_recipe(**TOKENSPEED, roles=make_agg_roles(nodes=2, args=args))))

    for step in (steps["agg-0"], steps["agg-0-r1"]):
        flags = parse_argv(step.argv)
        assert f"tcp://10.0.0.1:{flags['data-parallel-rpc-port'][0]}" in steps["frontend-0"].argv
        assert step.metrics_url == f"http://{flags['host'][0]}:{flags['metrics-port'][0]}/metrics"
        assert json.loads(flags["shared-l2-config"][0]) == {"owner_address": "tcp://10.0.0.1:47100"}
        assert not step.ready


@pytest.mark.parametrize(
    "keys",
    [
        ATOM | {"roles": make_agg_roles(args={"spec-decode-acceptance-length": 3})},
        TOKENSPEED | {"roles": make_agg_roles(args={"synthetic_acceptance_length": 3})},
        TILERT_ROUTER | {"roles": make_tilert_roles(env={"TILERT_SIMULATE_ACC_LEN": "3"})},
    ],
)
def test_synthetic_acceptance_is_detected(keys):
    assert "synthetic" in find_simulation_reason(preview_recipe(make_recipe(**keys)), {})


def test_under_dynamo_prefill_is_pointed_at_tilerts_control_port():
    settings = {"multi_node_launch": "node-env", "dynamo": {"front_procs": 16, "registration_env": {"NAME": "a"}}}

    plan = preview_recipe(make_recipe(roles=make_tilert_roles(settings, nodes=2)))

    prefill, leader, follower = (index_steps(plan)[name] for name in ("prefill-0", "decode-0", "decode-0-r1"))
    assert prefill.argv[2] == "tilert.pd_vllm.dynamo_prefill"
    assert json.loads(parse_argv(prefill.argv)["kv-transfer-config"][0])["kv_connector_extra_config"] == {
        "tilert_host": "10.0.0.2",
        "tilert_ctrl_port": int(parse_argv(leader.argv)["ctrl-port"][0]),
        "tilert_dynamo": True,
    }
    assert (follower.env["TILERT_PD_RDZV"], follower.env["NAME"]) == (leader.env["TILERT_PD_RDZV"], "a")
    assert plan.workers[1].instances == 16


def test_torchrun_starts_a_tilert_rank_for_each_gpu():
    roles = make_tilert_roles({"multi_node_launch": "torchrun"}, nodes=2)

    argv = index_steps(preview_recipe(make_recipe(**TILERT_ROUTER, roles=roles)))["decode-0-r1"].argv

    assert argv[:7] == ("torchrun", "--nnodes", "2", "--nproc-per-node", "8", "--node-rank", "1")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (ATOM | {"roles": make_agg_roles(nodes=2)}, "must fit on one node"),
        (ATOM | {"roles": make_agg_roles(args={"tensor_parallel_size": 8})}, "follows from the topology"),
        (ATOM | {"roles": make_agg_roles(args={"pipeline-parallel-size": 3})}, "no whole tensor-parallel size"),
        (TOKENSPEED | {"roles": make_agg_roles(args={"metrics-port": 9000})}, "follows from the topology"),
        ({"engine": "tilert"}, "TileRT only decodes"),
        (TILERT_ROUTER | {"roles": make_tilert_roles(nodes=2)}, "spans 2 nodes"),
        ({"roles": make_tilert_roles()}, "which requires it"),
        ({"roles": make_tilert_roles({"dynamo": {"front_procs": 1}}, workers=2)}, "the recipe has several"),
    ],
)
def test_a_worker_that_cannot_run_is_rejected_with_its_line(keys, message):
    with pytest.raises(PlanError, match=rf"recipe\.yaml:\d+: .*{message}"):
        preview_recipe(make_recipe(**keys))


def test_tokenspeed_keeps_its_environment_when_it_sets_its_title():
    assert "export SPT_NOENV=1" in index_steps(preview_recipe(make_recipe(**TOKENSPEED)))["agg-0"].preamble


@pytest.mark.parametrize(("backend", "expected_method"), [("flashinfer", ["block"]), ("greedy", None)])
def test_an_evaluation_of_tokenspeed_gets_a_real_verify_method(backend, expected_method):
    args = {
        "sampling-backend": backend,
        "synthetic-acceptance-length": 3,
        "speculative_rejection_sample_method": "synthetic",
    }

    plan = plan_recipe(make_recipe(**TOKENSPEED, roles=make_agg_roles(args=args)), env={"EVAL_ONLY": "true"})

    flags = parse_argv(index_steps(plan)["agg-0"].argv)
    assert "synthetic-acceptance-length" not in flags
    assert flags.get("speculative-rejection-sample-method") == expected_method
