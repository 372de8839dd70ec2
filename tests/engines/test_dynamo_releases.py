"""What differs between Dynamo's releases, in plans and against its newest build."""

import pytest

from orchestrator.engines.dynamo import CAPABILITY_CHANGES, get_dynamo_capabilities
from orchestrator.engines.errors import PlanError
from orchestrator.lab.environments import build_dynamo_spec, install_environment
from orchestrator.lab.machine import LabError
from orchestrator.model.records import replace
from tests.support.jobs import submit_recipe, write_cluster_with_programs
from tests.support.planning import DISAGGREGATED_ROLES, index_steps, make_recipe, plan_recipe, preview_recipe

NIGHTLY = "1.9.0.dev20270107"
ADDRESS_VARIABLES = ("DYN_TCP_RPC_HOST", "DYN_EVENT_PLANE_HOST", "DYN_TCP_RESPONSE_STREAM_HOST")
RUNTIME = "nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime"


def pin_dynamo(version):
    return {"source": {"pypi": version}}


@pytest.mark.parametrize("version", ["main", "8a3f9c1", ""])
def test_a_commit_or_a_branch_is_an_unknown_version(version):
    assert get_dynamo_capabilities(version) == get_dynamo_capabilities(None) != get_dynamo_capabilities("8.0")


@pytest.mark.parametrize("version", ["1.8.0", NIGHTLY, "1.10.0", "2.0.0.dev1", "12.3.4"])
def test_a_release_newer_than_the_table_gets_the_newest_behaviour(version):
    newest = list(CAPABILITY_CHANGES)[-1]
    assert get_dynamo_capabilities(version) == get_dynamo_capabilities(newest) != get_dynamo_capabilities("1.5.1")


@pytest.mark.parametrize(
    ("keys", "version"),
    [
        ({"model": {"container": f"{RUNTIME}:1.1.1"}}, "1.1.1"),
        ({"model": {"container": f"{RUNTIME}:1.3.0-dev.1-cuda13"}}, "1.3.0.dev"),
        ({"model": {"container": "/sqsh/ai-dynamo+tensorrtllm-runtime+0.8.1.post3.sqsh"}}, "0.8.1"),
        ({"model": {"container": f"{RUNTIME}:1.1.1"}, "identity": {"frameworks": {"dynamo": "1.6.0"}}}, "1.6.0"),
        ({"model": {"container": f"{RUNTIME}:1.1.1"}, "setup_script": "upgrade.sh"}, None),
        ({"model": {"container": "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc23"}}, None),
    ],
)
def test_the_tag_of_a_runtime_image_gives_the_release(keys, version):
    plan = plan_recipe(make_recipe(engine="trtllm", dynamo={"install": False, "source": None}, **keys))

    worker = index_steps(plan)["agg-0"]
    assert plan.labels.get("dynamo_version") == version
    # A release that lacks the flag would exit at it. An unknown release gets the flag, as in srt-slurm.
    has_flag = version in ("1.6.0", None)
    assert ("--publish-metrics" in worker.argv) == has_flag
    assert ("DYN_TRTLLM_PUBLISH_METRICS" in worker.env) != has_flag


@pytest.mark.parametrize(
    ("settings", "role", "instance_count"),
    [
        (pin_dynamo("1.8.0"), {"args": {"tokenizer-worker-num": 4}}, 4),
        (pin_dynamo("1.6.0.dev20260920"), {"args": {"tokenizer_worker_num": 4}}, 4),
        (pin_dynamo("1.6.0"), {"args": {"gateway-workers": 3}}, 3),
        (pin_dynamo("1.6.0"), {"env": {"DYN_SGL_GATEWAY_WORKERS": "2"}}, 2),
        ({"install": False, "source": None}, {"args": {"tokenizer-worker-num": 4}}, 4),
        (pin_dynamo("1.5.1"), {"args": {"tokenizer-worker-num": 4}}, 1),
        (pin_dynamo("1.8.0"), {}, 1),
    ],
)
def test_an_sglang_gateway_registers_an_instance_for_each_process(settings, role, instance_count):
    [worker] = plan_recipe(make_recipe(dynamo=settings, roles={"agg": {"nodes": 2, "workers": 1, **role}})).workers

    assert (worker.instances, worker.has_gateway) == (instance_count, instance_count > 1)


@pytest.mark.parametrize(
    "keys",
    [{"engine": {"type": "vllm", "connector": "kvbm"}}, {"engine": "trtllm", "environment": {"DYN_CONNECTOR": "kvbm"}}],
)
def test_the_kv_block_manager_is_rejected_from_the_release_that_removed_it(keys):
    for settings in (pin_dynamo("1.7.1"), pin_dynamo("1.8.0.dev20261101"), {"install": False, "source": None}):
        assert plan_recipe(make_recipe(dynamo=settings, **keys)).workers
    with pytest.raises(PlanError, match=r"recipe\.yaml:\d+: .*Dynamo 1\.8\.0 has no KV block manager"):
        plan_recipe(make_recipe(dynamo=pin_dynamo("1.8.0"), **keys))


def test_tokenizer_workers_are_one_instance_behind_the_sglang_router():
    roles = {"agg": {"nodes": 1, "workers": 2, "args": {"tokenizer-worker-num": 4}}}
    plan = plan_recipe(make_recipe(dynamo=pin_dynamo("1.8.0"), frontend={"type": "sglang-router"}, roles=roles))

    assert [worker.instances for worker in plan.workers] == [1, 1]


@pytest.mark.parametrize(("version", "variable_count"), [("1.6.1", 3), ("1.4.2", 2)])
def test_dynamo_uses_the_clusters_network_interface(version, variable_count):
    plan = index_steps(
        preview_recipe(make_recipe(roles=DISAGGREGATED_ROLES, dynamo=pin_dynamo(version)), {"network_interface": "ib0"})
    )

    for name, address in (("frontend-0", "10.0.0.1"), ("prefill-0", "10.0.0.1"), ("decode-0", "10.0.0.2")):
        actual = {key: value for key, value in plan[name].env.items() if key in ADDRESS_VARIABLES}
        assert actual == dict.fromkeys(ADDRESS_VARIABLES[:variable_count], address)


def test_the_users_own_dynamo_addresses_win():
    document = make_recipe(dynamo=pin_dynamo("1.6.1"), environment={"DYN_TCP_RPC_HOST": "eth1"})
    env = index_steps(preview_recipe(document, {"network_interface": "ib0"}, env={"DYN_EVENT_PLANE_HOST": "eth2"}))[
        "agg-0"
    ].env

    assert (env["DYN_TCP_RPC_HOST"], env.get("DYN_EVENT_PLANE_HOST")) == ("eth1", None)
    assert index_steps(preview_recipe(make_recipe()))["agg-0"].env.keys().isdisjoint(ADDRESS_VARIABLES)


@pytest.mark.parametrize(
    ("frontend", "is_conditional"),
    [
        ({"args": {"router-conditional-disagg": True}}, True),
        ({"env": {"DYN_ROUTER_CONDITIONAL_DISAGG": "True"}}, True),
        ({"env": {"DYN_ROUTER_CONDITIONAL_DISAGG": "0"}}, False),
        ({"args": {"router-conditional-disagg": False}}, False),
    ],
)
def test_conditional_disaggregation_is_recognised(frontend, is_conditional):
    assert (
        plan_recipe(make_recipe(roles=DISAGGREGATED_ROLES, frontend=frontend)).serving.conditional_prefill
        == is_conditional
    )


def test_a_point_that_skips_prefill_on_purpose_is_valid_and_says_so(lab, tmp_path):
    # The router skips prefill whenever it is busy with another request.
    config = {"policy": "prefill_load", "prefill_busy_threshold": 0}
    args = {"router-mode": "kv", "router-conditional-disagg": True, "router-conditional-disagg-config": config}
    load = {"engine": {"speedup_ratio": 1}, "benchmark": {"isl": 4000, "osl": 4, "concurrencies": [16]}}

    status = submit_recipe(lab, tmp_path, load, {"frontend": {"args": args}}).wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    [point] = status["points"]
    assert point["verdict"] == "valid"
    assert "conditional disaggregation sent" in " ".join(point["notes"])


@pytest.fixture
def nightly_dynamo():
    spec = build_dynamo_spec(NIGHTLY)
    try:
        # Its lower bound on certifi may be newer than the index's newest release.
        return install_environment(replace(spec, overrides=(*spec.overrides, "certifi")))
    except LabError as error:
        pytest.skip(f"the package index no longer has Dynamo {NIGHTLY}: {error.what}")


def test_a_disaggregated_job_runs_on_a_nightly(lab, tmp_path, nightly_dynamo):
    cluster = write_cluster_with_programs(lab, tmp_path, nightly_dynamo, dynamo_version=NIGHTLY)
    roles = {"roles": {"prefill": {"workers": 2}, "decode": {"workers": 2}}}

    status = submit_recipe(lab, tmp_path, roles, cluster=cluster).wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    [point] = status["points"]
    assert point["verdict"] == "valid"
    assert "counter" not in " ".join(point["notes"])
