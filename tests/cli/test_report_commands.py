"""`report`, `compare` and `why` on real jobs, through the daemon and from their directories."""

import json
import math
import shutil

import pytest

from tests.support.jobs import replace_benchmark, submit_recipe, write_cluster_with_programs
from tests.support.outputs import build_result, write_json
from tests.support.stand_in_gpus import install_nvidia_driver

pytestmark = pytest.mark.lab


def test_a_job_id_and_its_directory_give_the_same_report(lab, tmp_path):
    jobs = [
        submit_recipe(lab, tmp_path, {"engine": {"speedup_ratio": ratio}, "environment": {"MY_TOKEN": "PLANTED99"}})
        for ratio in (10, 5)
    ]
    assert [job.wait_for_end()["state"] for job in jobs] == ["succeeded"] * 2
    fast, slow = jobs

    [by_id], [by_directory] = lab.run_json("report", fast.id), lab.run_json("report", fast.directory)
    assert by_id | {"job": None} == by_directory | {"job": None}
    assert (by_id["verdict"], by_id["frontier"], by_id["gpus"]) == ("valid", True, 8)
    assert by_id["mocker"] and "valid (mocker)" in lab.run_cli("results", fast.id).stdout
    lab.run_cli("report", fast.id, slow.id, "-o", tmp_path / "r.json")
    assert "PLANTED99" not in (tmp_path / "r.json").read_text()
    assert len(json.loads((tmp_path / "r.json").read_text())["runs"]) == 2

    [comparison] = lab.run_json("compare", fast.id, slow.directory)
    assert [each["key"] for each in comparison["pairs"][0]["differences"]] == ["recipe.engine.speedup_ratio"]
    assert comparison["comparable"] and len(comparison["points"]) == 1

    # The teardown kills steps and leaves errors in their logs.
    for target in (fast.id, fast.directory, fast.directory / "attempts/1/logs"):
        assert lab.run_json("why", target)[0]["code"] == "no_failure"

    [result_file] = fast.directory.glob("attempts/1/logs/sa-bench*/*.json")
    result_file.write_bytes(result_file.read_bytes()[:200])
    process = lab.run_cli("report", fast.id, "--json")
    assert json.loads(process.stdout)["verdict"] == "invalid" and f"{result_file.name} is damaged" in process.stderr


def test_a_jobs_energy_and_score_reach_its_report(lab, tmp_path):
    driver_env = install_nvidia_driver(programs := tmp_path / "bin", lab.env)
    scores = json.dumps({"results": {"gsm8k": {"acc,none": 0.75}}, "configs": {}})
    evaluation = ["sh", "-c", f"echo '{scores}' > $SLURMSERVE_LOGS/results.json"]
    job = submit_recipe(
        lab,
        tmp_path,
        {"telemetry": {"enabled": True, "required": True}, "post_eval": {"command": evaluation}},
        cluster=write_cluster_with_programs(lab, tmp_path, programs),
        env=driver_env | {"RUN_EVAL": "true"},
    )
    assert job.wait_for_end()["state"] == "succeeded"

    for target in (job.id, job.directory):
        score, load = lab.run_json("report", target)
        assert (score["point"], score["score"]) == ("lm-eval", 0.75)
        assert load["joules_per_token"] == pytest.approx(1600 / load["output_throughput"], rel=0.02)


def test_a_commands_results_are_points_through_a_retry_and_the_gate(lab, tmp_path):
    """The command copies prepared results, so that each attempt's metrics are known."""
    prepared = tmp_path / "prepared"
    write_json(prepared / "low.json", build_result(1, request_rate=math.inf))
    write_json(prepared / "high.json", build_result(64, failed=63, request_rate=math.inf))
    write_json(prepared / "extra.json", build_result(4))
    benchmark = replace_benchmark({"type": "custom", "command": f"cp {prepared}/*.json $SLURMSERVE_LOGS"})
    job = submit_recipe(lab, tmp_path, benchmark)
    status = job.wait_for_end()
    assert (status["state"], status["planned_points"]) == ("failed", 3)
    assert [(point["point"], point["verdict"]) for point in status["points"]] == [
        ("custom-c1", "valid"),
        ("custom-c4", "valid"),
        ("custom-c64", "invalid"),
    ]

    (prepared / "extra.json").unlink()
    write_json(prepared / "high.json", build_result(64))
    lab.run_cli("retry", job.id)
    status = job.wait_for_end()
    assert (status["state"], status["planned_points"]) == ("succeeded", 2)
    assert [(point["point"], point["attempt"]) for point in status["points"]] == [("custom-c1", 2), ("custom-c64", 2)]

    baseline = shutil.copytree(job.directory, tmp_path / "baseline")
    assert "Passed" in lab.run_cli("compare", baseline, job.id, "--max-regression", "0").stdout
    write_json(baseline / "attempts/2/logs/low.json", build_result(1, base_ms=0.8))
    [comparison] = lab.run_json("compare", baseline, job.id, "--max-regression", "3", check=False)
    assert [failure.partition(":")[0] for failure in comparison["failures"]] == ["at concurrency 1"] * 2

    (job.directory / "attempts/2/logs/low.json").write_text('{"num_prompts": 2')
    for target in (job.id, job.directory):
        assert [row["verdict"] for row in lab.run_json("report", target)] == ["invalid", "valid"]
