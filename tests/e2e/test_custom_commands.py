"""The commands before and after a custom benchmark, and `submit --wait --output`."""

import json
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.jobs import replace_benchmark, submit_recipe, write_light_cluster, write_recipe
from tests.support.lab import CLI
from tests.support.wait import wait_until

ONE_NODE = {"roles": {"prefill": None, "decode": None, "agg": {"nodes": 1, "workers": 1, "gpus": 4}}}
LM_EVAL_RESULT = {"results": {"gsm8k": {"exact_match,strict-match": 0.75}}, "configs": {}}


@pytest.fixture
def cluster(lab, tmp_path):
    return write_light_cluster(lab, tmp_path)


def build_custom_layers(**keys):
    return ONE_NODE, replace_benchmark({"type": "custom", **keys})


def test_preparation_overlaps_bring_up_and_scoring_holds_no_gpu(lab, tmp_path, cluster):
    scorer = tmp_path / "score.sh"
    scorer.write_text("exit 9")
    # The workers start only once the preparation has, and it ends only once they run.
    worker_gate = f'case "$BASH_EXECUTION_STRING" in *dynamo.mocker*) until [ -e {tmp_path}/begun ]; do sleep 0.1; done; touch {tmp_path}/worker ;; esac'  # fmt: skip  # noqa: E501
    cluster.write_text(f"{cluster.read_text()}default_bash_preamble: {json.dumps(worker_gate)}\n")
    layers = build_custom_layers(
        prepare_command=f"cd {tmp_path}; touch begun; until [ -e worker ]; do sleep 0.1; done; echo prompts >data",
        command=f'cp {tmp_path}/data "$SLURMSERVE_LOGS/answers"',
        score_command=f"bash {scorer}",
    )

    job = submit_recipe(lab, tmp_path, *layers, cluster=cluster)

    failed = job.wait_for_end()
    assert failed["state"] == "failed"
    assert "status 9" in failed["cause"]["cause"]
    result = json.dumps(LM_EVAL_RESULT)
    scorer.write_text(f"cd $SLURMSERVE_LOGS && grep prompts answers && echo '{result}' >results_score.json")
    lab.run_cli("retry", job.id)
    status = job.wait_for_end()
    assert status["state"] == "succeeded", status["cause"]
    assert [(point["point"], point["attempt"]) for point in status["points"]] == [("custom", 1), ("score", 3)]
    assert status["points"][1]["metrics"]["score"] == 0.75
    measuring, *scoring = status["attempts"]
    assert status["account"]["held_s"] == pytest.approx(measuring["ended_at"] - measuring["started_at"])
    requests = [lab.run_command("scontrol", "show", "job", each["slurm_job_id"]).stdout for each in status["attempts"]]
    assert ["TresPerNode=gres" in request for request in requests] == [True, False, False]
    assert scoring[0]["submitted_at"] >= measuring["ended_at"]


def test_a_failed_preparation_ends_the_job_before_the_command(lab, tmp_path, cluster):
    layers = build_custom_layers(prepare_command="exit 4", command=f"touch {tmp_path}/ran")

    status = submit_recipe(lab, tmp_path, *layers, cluster=cluster).wait_for_end()

    assert status["state"] == "failed"
    assert "prepare_command exited with status 4" in status["cause"]["cause"]
    assert not (tmp_path / "ran").exists()


def test_output_has_applys_layout_after_a_retry(make_lab, tmp_path):
    lab = make_lab(2)
    cluster = write_light_cluster(lab, tmp_path)
    # The first attempt's command asks Slurm to treat its node as failed.
    command = f"""
        if mkdir {tmp_path}/once; then
            touch $SLURMSERVE_LOGS/stale.json
            echo first attempt
            scontrol update NodeName=$SLURMD_NODENAME State=DOWN Reason=test
            sleep 600
        fi
        echo second attempt | tee $SLURMSERVE_LOGS/mine.txt
    """
    policy = {"policy": {"max_attempts": 2, "retry_backoff_s": 0}}
    recipe = write_recipe(tmp_path, *build_custom_layers(command=command, stream_output=True), policy)

    process = lab.run_cli("submit", recipe, "--cluster", cluster, "--wait", "--output", tmp_path / "out", check=False)

    assert process.returncode == 0, process.stderr
    [directory] = (tmp_path / "out").iterdir()
    assert {path.name for path in directory.iterdir()} >= {"config.yaml", f"{directory.name}.json", "sbatch_script.sh"}
    assert process.stdout == (directory / f"logs/sweep_{directory.name}.log").read_text()
    assert process.stdout.count("Running in Slurm job") == 2
    assert (directory / "logs/mine.txt").read_text() == "second attempt\n"
    assert not (directory / "logs/stale.json").exists()


def test_jobs_on_kept_nodes_get_an_output_directory_each(lab, tmp_path, cluster):
    cluster.write_text(f"{cluster.read_text()}limits: {{max_jobs: 1}}\n")
    recipes = [
        write_recipe(tmp_path, *build_custom_layers(command=f"echo {name} >$SLURMSERVE_LOGS/mine.txt"), {"name": name})
        for name in ("first", "second")
    ]

    jobs = lab.run_json("submit", *recipes, "--cluster", cluster, "--wait", "--output", tmp_path / "out")

    [slurm_job_id] = {job["slurm_job_id"] for job in jobs}
    for job in jobs:
        logs = Path(job["output_dir"], "logs")
        assert (logs / "mine.txt").read_text() == f"{job['name']}\n"
        assert (logs / f"sweep_{slurm_job_id}.log").read_text().count("has ended as succeeded") == 1


def test_a_resumed_output_has_every_result_once_and_the_submitted_recipe(lab, tmp_path, cluster):
    recipe = Path(write_recipe(tmp_path, ONE_NODE, {"benchmark": {"concurrencies": [1, 2]}}))
    options = ("--cluster", cluster, "--wait", "--resume", "--output", tmp_path / "out")
    [first] = lab.run_json("submit", recipe, *options)
    shutil.rmtree(tmp_path / "out")
    Path(first["points"][1]["path"]).unlink()

    [resumed] = lab.run_json("submit", recipe, *options)
    (added_file := Path(resumed["output_dir"], "logs/processed.json")).touch()
    [kept] = lab.run_json("submit", moved_recipe := recipe.rename(tmp_path / "moved.yaml"), *options)

    assert [point["attempt"] for point in resumed["points"]] == [0, 1]
    assert kept["job"] == resumed["job"] and added_file.exists()
    [directory] = (tmp_path / "out").iterdir()
    assert all((directory / "logs" / point["file"]).exists() for point in resumed["points"])
    assert (directory / "config.yaml").read_text() == moved_recipe.read_text()


def test_a_canary_judges_the_score_under_output_and_again_under_resume(lab, tmp_path, cluster):
    score_command = """cd $SLURMSERVE_LOGS; mkdir accuracy; echo '{"score": '$SCORE'}' >accuracy/mine.json"""
    recipe = write_recipe(tmp_path, *build_custom_layers(command="true", score_command=score_command))
    submit = ("submit", recipe, "--cluster", cluster, "--wait", "--output", tmp_path / "out")
    [baseline] = lab.run_json(*submit, env={"SCORE": "0.9"})
    canary = (*submit, "--resume", "--baseline", baseline["job"], "--max-regression")

    processes = [lab.run_cli(*canary, limit, env={"SCORE": "0.6"}, check=False) for limit in ("5", "10", "50")]

    assert [process.returncode for process in processes] == [1, 1, 0], processes[0].stderr
    assert ["Kept " in process.stderr for process in processes] == [False, True, True]
    assert all("changed by -33.3%" in process.stderr for process in processes[:2])


def test_a_signal_to_apply_cancels_a_job_that_has_no_slurm_id(lab, tmp_path, cluster):
    recipe = write_recipe(tmp_path, {"model": {"path": "hf:team/slow"}})
    argv = [*CLI, "apply", "--json", "-f", recipe, "--cluster", cluster, "-o", tmp_path / "out"]

    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(60)
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HUB_OFFLINE": ""}
        with subprocess.Popen(argv, env=lab.env | env, stdout=subprocess.PIPE) as process, silent_hub.accept()[0]:
            process.send_signal(signal.SIGTERM)
            record = json.loads(process.communicate()[0])

    assert (process.returncode, record["code"]) == (1, "submission_failed")
    assert lab.run_json("status", record["job"], check=False)[0]["state"] == "cancelled"


def test_a_signal_cancels_the_job_and_leaves_its_output(lab, tmp_path, cluster):
    recipe = write_recipe(tmp_path, *build_custom_layers(command=f"touch {tmp_path}/ran; sleep 600"))
    argv = [*CLI, "submit", recipe, "--cluster", cluster, "--wait", "--json", "--output", tmp_path / "out"]

    with subprocess.Popen(argv, env=lab.env, stdout=subprocess.PIPE) as process:
        wait_until((tmp_path / "ran").exists)
        process.send_signal(signal.SIGTERM)
        job = json.loads(process.communicate()[0])

    assert (process.returncode, job["state"]) == (128 + signal.SIGTERM, "cancelled")
    assert Path(job["output_dir"], "logs/benchmark.out").exists()
    shutil.rmtree(tmp_path / "out")
    assert Path(job["attempts"][0]["logs"], "benchmark.out").exists()
