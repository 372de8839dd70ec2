"""Real SGLang prefill and decode workers on the CPU, with a Mooncake KV transfer between them."""

import os
import signal
from pathlib import Path

import pytest

from tests.engines.recording import assert_recording_matches, get_worker_url
from tests.support.engines import (
    build_args_layer,
    generate_tiny_model,
    submit_on_engine,
    wait_for_endpoint,
    wait_for_job,
)
from tests.support.jobs import LabJob, replace_benchmark
from tests.support.lab import use_engine_exclusively
from tests.support.recorded_replies import MODEL_NAME
from tests.support.shared import CHECKOUT


def find_scheduler_pid(job, step_name):
    """Search the step's node, since setproctitle overwrites the environment that identifies a step."""
    command_lines = job.lab.list_job_processes()
    node_pids = job.lab.list_node_processes(job.get_step(step_name)["nodes"][0])
    [pid] = [pid for pid in node_pids if command_lines.get(pid, "").startswith("sglang::scheduler")]
    return pid


@pytest.mark.timeout(1800)
def test_the_shipped_recipe_succeeds_once_a_running_rootless_lab_has_the_engine(make_lab):
    lab = make_lab(2, rootless=True)
    submit = ["submit", CHECKOUT / "topologies/lab-sglang.yaml", "--cluster", "lab"]
    submit += ["--set", f"model.path={generate_tiny_model()}", "--set", "policy.waive=[model-output]"]

    refused = lab.run_cli(*submit, check=False)
    assert refused.returncode != 0
    assert "slurmserve lab up --engine sglang" in refused.stdout + refused.stderr

    with use_engine_exclusively(lab):
        assert lab.run_json("lab", "up", "--engine", "sglang", timeout=1200)[0]["engine"] == "sglang"
        assert lab.run_json("lab", "up")[0]["engine"] == "sglang"
        [reply] = lab.run_json(*submit, timeout=600)
        status = wait_for_job(LabJob(lab, reply["job"]))

    assert status["state"] == "succeeded", status["cause"]
    assert len(status["attempts"]) == 1
    points = [(point["verdict"], point["metrics"]["completed"]) for point in status["points"]]
    assert points == [("valid", 2), ("valid", 8)]


@pytest.mark.parametrize(
    ("frontend", "worker_program", "role"),
    [
        ("dynamo", "dynamo.sglang", "decode"),
        pytest.param("sglang-router", "sglang.launch_server", "prefill", marks=pytest.mark.slow),
    ],
)
def test_a_deployment_serves_as_recorded_until_a_scheduler_is_killed(
    sglang_lab, tmp_path, frontend, worker_program, role
):
    """One test for three behaviours, since each bring-up takes up to two minutes."""
    job = submit_on_engine(
        sglang_lab,
        tmp_path,
        replace_benchmark({"type": "manual"}),
        build_args_layer({"served-model-name": MODEL_NAME}),
        {"frontend": {"type": frontend}, "policy": {"restarts_in_allocation": 0}},
    )
    url = wait_for_endpoint(job)

    options = ["--model", MODEL_NAME, "--tokenizer", generate_tiny_model(), "--isl", 64, "--osl", 16]
    # It exits with 1 unless the point is valid.
    [result] = sglang_lab.run_json("bench", url, *options, "--concurrency", 2, "--requests", 4, cwd=tmp_path)
    assert result["completed"] == 4

    if frontend == "dynamo":
        assert_recording_matches("dynamo.frontend", url)
    assert_recording_matches(worker_program, get_worker_url(job, "prefill-0"))

    os.kill(find_scheduler_pid(job, f"{role}-0"), signal.SIGKILL)

    status = wait_for_job(job)
    cause = status["cause"]
    assert (status["state"], cause["step"], cause["role"]) == ("failed", f"{role}-0", role)
    assert cause["rule"] == "killed"
    assert "scheduler_0" in cause["text"]


@pytest.mark.slow
def test_a_benchmark_through_dynamos_sidecars_is_valid(sglang_lab, tmp_path):
    status = wait_for_job(submit_on_engine(sglang_lab, tmp_path, {"dynamo": {"sidecar": True}}))

    assert status["state"] == "succeeded", status["cause"]
    assert [(point["verdict"], point["metrics"]["completed"]) for point in status["points"]] == [
        ("valid", 2),
        ("valid", 8),
    ]


def test_an_unknown_flag_is_refused_at_submit_and_named_when_the_check_is_waived(sglang_lab, tmp_path):
    layer = build_args_layer({"no-such-flag": 1}, roles=["decode"])
    with pytest.raises(AssertionError, match="unknown-flag"):
        submit_on_engine(sglang_lab, tmp_path, layer)

    job = submit_on_engine(sglang_lab, tmp_path, layer, {"policy": {"waive": ["unknown-flag"], "max_attempts": 3}})
    status = wait_for_job(job)

    cause = status["cause"]
    assert (cause["step"], cause["family"], len(status["attempts"])) == ("decode-0", "configuration", 1)
    assert "unrecognized arguments: --no-such-flag" in cause["text"]
    assert cause["text"].strip() in Path(cause["file"]).read_text().splitlines()[cause["line"] - 1]
