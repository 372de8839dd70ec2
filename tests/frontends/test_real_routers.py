"""Each router that installs runs on the lab, in front of stand-in or real workers."""

import signal
from pathlib import Path

import pytest

from tests.support import routers
from tests.support.engines import submit_on_engine, wait_for_job
from tests.support.jobs import replace_benchmark, submit_recipe, write_cluster_with_programs
from tests.support.stand_in_engine import read_records

TWO_WORKERS = {"prefill": None, "decode": None, "agg": {"nodes": 1, "workers": 2, "gpus": 1}}
# With the default decider, readiness would wait for the prefill counters, which are constant in the stand-ins.
LLM_D = {
    "type": "llm-d",
    "epp_config": {"plugins": [{"type": "prefix-based-pd-decider"}], "schedulingProfiles": [{"name": "decode"}]},
}
ROUND_ROBIN = {"policy": "round_robin"}


@pytest.fixture
def submit_job(lab, tmp_path, tokenizer_dir):
    def submit(install_programs, engine, frontend, *layers, env=None):
        programs = install_programs(tmp_path / "programs")
        common = {
            "engine": {"type": engine, "speedup_ratio": None} if engine else None,
            "frontend": frontend,
            "model": {"path": str(tokenizer_dir)},
            # A stand-in is no package, and loads no weights.
            "policy": {"waive": ["missing-package", "model-files", "attention-heads"]},
        }
        cluster = write_cluster_with_programs(lab, tmp_path, programs)
        env = {"RECORDS": str(tmp_path), "PYTHONPATH": str(programs)} | (env or {})
        return submit_recipe(lab, tmp_path, common, *layers, cluster=cluster, env=env)

    return submit


def assert_success(job):
    status = job.wait_for_end()
    assert status["state"] == "succeeded", status["cause"]
    assert [point["verdict"] for point in status["points"]] == ["valid"]
    return Path(status["attempts"][0]["logs"])


def list_completions(directory):
    return [request for request in read_records(directory, "requests") if request["path"] == "/v1/completions"]


def test_smg_pairs_sglang_prefill_and_decode(submit_job, tmp_path):
    assert_success(submit_job(routers.install_routers, "sglang", {"type": "smg"}))

    rooms = {role: set() for role in ("prefill", "decode")}
    for request in list_completions(tmp_path):
        rooms[request["role"]].add(request["body"]["bootstrap_room"])
    assert rooms["prefill"] == rooms["decode"] != set()


def test_vllm_router_sends_each_request_to_prefill_and_to_decode(submit_job, tmp_path):
    assert_success(submit_job(routers.install_routers, "vllm", {"type": "vllm-router"}))

    nodes = [request["node"] for request in list_completions(tmp_path)]
    assert len(set(nodes)) == 2
    assert nodes.count(nodes[0]) * 2 == len(nodes)


@routers.requires_opt_in
@pytest.mark.parametrize("frontend_type", ["smg", "vllm-router"])
def test_aggregated_vllm_workers_share_the_load(submit_job, tmp_path, frontend_type):
    frontend = {"type": frontend_type, "args": ROUND_ROBIN}

    assert_success(submit_job(routers.install_routers, "vllm", frontend, {"roles": TWO_WORKERS}))

    assert len(list(tmp_path.glob("*.requests"))) == 2


@routers.requires_opt_in
def test_vllm_router_lists_each_data_parallel_rank(submit_job):
    roles = TWO_WORKERS | {"agg": {"nodes": 1, "workers": 1, "gpus": 4, "args": {"data-parallel-size": 4}}}

    logs = assert_success(submit_job(routers.install_routers, "vllm", {"type": "vllm-router"}, {"roles": roles}))

    assert "@3" in next(logs.glob("*_vllm-router_0.out")).read_text()


@routers.requires_opt_in
def test_moriio_workers_register_with_vllm_router(submit_job, tmp_path):
    job = submit_job(routers.install_moriio, "vllm", {"type": "vllm-router"}, {"engine": {"connector": "moriio"}})

    router_log = next(assert_success(job).glob("*_vllm-router_0.out")).read_text()
    assert "Add Prefill" in router_log
    assert "Add Decode" in router_log


@routers.requires_opt_in
def test_moriio_workers_that_never_register_are_not_ready(submit_job):
    layer = {"engine": {"connector": "moriio"}, "health_check": {"max_attempts": 2, "interval_seconds": 10}}

    status = submit_job(routers.install_routers, "vllm", {"type": "vllm-router"}, layer).wait_for_end()

    assert (status["cause"]["code"], status["cause"]["step"]) == ("not_ready", "frontend-0")


@routers.requires_opt_in
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_envoy_sends_each_request_through_the_sidecar_to_both_roles(submit_job, tmp_path, engine):
    logs = assert_success(submit_job(routers.install_llm_d, engine, LLM_D))

    assert len({request["node"] for request in list_completions(tmp_path)}) == 2
    assert list(logs.glob("service_llm-d-sidecar_*.out"))


@routers.requires_opt_in
def test_llm_d_reaches_each_data_parallel_rank_of_sglang(submit_job):
    roles = TWO_WORKERS | {"agg": {"nodes": 1, "workers": 1, "gpus": 2, "args": {"dp-size": 2}}}

    logs = assert_success(submit_job(routers.install_llm_d, "sglang", {"type": "llm-d"}, {"roles": roles}))

    assert "agg-0-0-dp1" in (logs / "llm-d-endpoints.yaml").read_text()


@routers.requires_opt_in
def test_tilert_router_passes_the_readiness_and_output_checks(submit_job, tokenizer_dir):
    frontend = {"type": "tilert-router", "args": {"parser": "none", "model-path": str(tokenizer_dir)}}
    roles = {"prefill": {"engine": "vllm"}, "decode": {"engine": "tilert"}}
    layers = {"roles": roles}, replace_benchmark({"type": "manual"})
    job = submit_job(routers.install_tilert, None, frontend, *layers, env={"STAND_IN_TOKENIZER": str(tokenizer_dir)})

    job.wait_for_report(lambda report: report.get("endpoint"))
    assert any("Output check before the first point: passed" in event["message"] for event in job.read_events())
    job.send_signal("frontend-0", signal.SIGKILL)

    assert job.wait_for_end()["cause"]["step"] == "frontend-0"


@routers.requires_opt_in
@pytest.mark.parametrize(
    ("install_programs", "frontend", "step", "signal_number"),
    [
        (routers.install_routers, {"type": "smg"}, "frontend-0", signal.SIGKILL),
        (routers.install_routers, {"type": "vllm-router"}, "frontend-0", signal.SIGSTOP),
        (routers.install_llm_d, LLM_D, "envoy", signal.SIGKILL),
    ],
    ids=["smg", "vllm-router", "envoy"],
)
def test_a_router_that_dies_or_freezes_fails_the_job(submit_job, install_programs, frontend, step, signal_number):
    engine = "sglang" if frontend["type"] == "smg" else "vllm"
    job = submit_job(install_programs, engine, frontend, replace_benchmark({"type": "manual"}))

    job.wait_for_report(lambda report: report.get("endpoint"))
    job.send_signal(step, signal_number)

    status = job.wait_for_end()
    assert (status["state"], status["cause"]["step"]) == ("failed", step)


def run_on_engine(lab, directory, frontend_type):
    cluster = write_cluster_with_programs(lab, directory, routers.link_routers(directory / "programs"))
    layer = {"frontend": {"type": frontend_type}, "benchmark": {"concurrencies": [2]}}
    status = wait_for_job(submit_on_engine(lab, directory, layer, cluster=cluster))
    assert status["state"] == "succeeded", status["cause"]
    return [point["verdict"] for point in status["points"]]


@routers.requires_opt_in
def test_smg_serves_real_sglang_prefill_and_decode(sglang_lab, tmp_path):
    assert run_on_engine(sglang_lab, tmp_path, "smg") == ["valid"]


@routers.requires_opt_in
def test_vllm_router_serves_real_vllm(vllm_lab, tmp_path):
    assert run_on_engine(vllm_lab, tmp_path, "vllm-router") == ["valid"]
