"""How wrong output from a deployment affects a job, its points and their files."""

import json

import pytest

from tests.support import stand_in_engine
from tests.support.engines import build_args_layer, submit_on_engine, wait_for_job
from tests.support.jobs import replace_benchmark, submit_recipe, write_cluster_with_programs

AGGREGATED = {
    "engine": {"type": "sglang", "speedup_ratio": None},
    "roles": {"prefill": None, "decode": None, "agg": {"nodes": 1, "workers": 1, "gpus": 1}},
    "frontend": {"type": "sglang"},
    # A stand-in is no package, and loads no weights.
    "policy": {"waive": ["missing-package", "model-files", "attention-heads"]},
}


@pytest.fixture
def garbage_file(tmp_path):
    """The stand-in engine returns garbage while this file exists."""
    return tmp_path / "garbage"


@pytest.fixture
def submit_job(lab, tmp_path, tokenizer_dir, garbage_file):
    programs = stand_in_engine.install_programs(tmp_path / "programs")
    cluster = write_cluster_with_programs(lab, tmp_path, programs)
    env = {"RECORDS": str(tmp_path), "PYTHONPATH": str(programs), "STAND_IN_GARBAGE_FILE": str(garbage_file)}
    model = {"model": {"path": str(tokenizer_dir)}}
    return lambda *layers, extra_env=None, **options: submit_recipe(
        lab, tmp_path, AGGREGATED, model, *layers, cluster=cluster, env=env | (extra_env or {}), **options
    )


def get_outcomes(job):
    events = (event["data"] for event in job.read_events() if event["kind"] == "output_check")
    return [(data["stage"], data["outcome"]) for data in events]


def test_garbage_fails_the_job_before_any_point_unless_it_is_waived(submit_job, garbage_file):
    garbage_file.touch()

    status = submit_job().wait_for_end()

    assert (status["state"], status["cause"]["code"], status["points"]) == ("failed", "wrong_output", [])
    assert "was continued with '......'" in status["cause"]["cause"]

    waived = submit_job(arguments=("--waive", "model-output"))
    [point] = waived.wait_for_end()["points"]
    assert point["verdict"] == "valid"
    assert get_outcomes(waived) == [("before", "waived")]
    with open(point["path"]) as file:
        assert json.load(file)["provenance"]["output_check"]["outcome"] == "waived"


def test_a_healthy_deployment_is_checked_before_and_after(submit_job):
    job = submit_job()

    assert job.wait_for_end()["state"] == "succeeded"
    assert get_outcomes(job) == [("before", "passed"), ("after", "passed")]


def test_garbage_after_the_last_point_retracts_all_points(submit_job, garbage_file):
    # The evaluation is the job's last point, and corrupts the deployment.
    corrupt = {"post_eval": {"command": ["touch", str(garbage_file)]}, "benchmark": {"concurrencies": [1, 2]}}
    job = submit_job(corrupt, extra_env={"RUN_EVAL": "true"})

    status = job.wait_for_end()

    assert (status["state"], status["cause"]["code"]) == ("failed", "wrong_output")
    logs = job.attempt_directory / "logs"
    assert not [*logs.glob("sa-bench*/*.json"), *logs.glob("benchmark-rollup.json")]
    for point in status["points"][:2]:
        assert point["verdict"] == "invalid"
        with open(point["path"]) as file:
            assert json.load(file)["verdict"] == "invalid"


def test_a_commands_result_is_retracted_too(submit_job, garbage_file):
    result = json.dumps({"completed": 1, "duration": 1, "total_output_tokens": 9, "output_throughput": 9})
    command = f"echo '{result}' > $SLURMSERVE_LOGS/results.json; touch {garbage_file}"
    job = submit_job(replace_benchmark({"type": "custom", "command": command}))

    [point] = job.wait_for_end()["points"]

    assert point["reasons"] == ["its deployment failed the output check after the last point"]
    logs = job.attempt_directory / "logs"
    assert not (logs / "results.json").exists()
    assert json.loads((logs / "points" / f"{point['point']}.json").read_text())["result"]["verdict"] == "invalid"


def test_real_sglang_with_a_corrupt_kv_transfer_fails(sglang_lab, tmp_path):
    """Decode reads as float16 the bytes that prefill wrote as bfloat16, and nothing else notices."""
    layers = build_args_layer({"dtype": "bfloat16"}), build_args_layer({"dtype": "float16"}, roles=["decode"])
    job = submit_on_engine(sglang_lab, tmp_path, *layers, tiny_model=False, arguments=("--waive", "kv-layout"))

    status = wait_for_job(job)

    assert (status["cause"]["code"], status["points"]) == ("wrong_output", [])
    assert "likely a KV transfer or numerics fault" in status["cause"]["cause"]
