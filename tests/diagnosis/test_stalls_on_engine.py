"""The stall watchdog on real SGLang workers, with the default policy."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.engines import load_lab_recipe, submit_on_engine, wait_for_job
from tests.support.wait import wait_until

pytestmark = [
    pytest.mark.opt_in,
    pytest.mark.skipif(not os.environ.get("SLURMSERVE_TEST_STALLS"), reason="set SLURMSERVE_TEST_STALLS=1"),
]
DELAY_S = 58
"""Longer than the watchdog needs to report a rank that spins."""
# SGLang uses NCCL whenever the library loads.
ENVIRONMENT = {"SGLANG_NCCL_SO_PATH": "/dev/null", "PYTHONPATH": str(Path(__file__).parent)}


def build_role(directory, *, workers, gpus):
    """Return a role whose forward pass runs the faults that `start_fault` puts into `directory`."""
    hook = {"target_modules": ["model.layers.0"], "hook_factory": "forward_pass_faults:build_hook"}
    args = load_lab_recipe("sglang")["roles"]["prefill"]["args"] | {
        "tensor-parallel-size": gpus,
        "forward-hooks": json.dumps([hook | {"config": {"directory": str(directory)}}]),
    }
    return {"nodes": 1, "workers": workers, "gpus": gpus, "args": args}


def start_fault(directory, name, duration_s):
    (directory / "next").write_text(str(duration_s))
    (directory / "next").rename(directory / name)


@pytest.mark.timeout(1200)
def test_a_spinning_rank_ends_the_point_early_but_a_long_prefill_and_a_compile_do_not(sglang_lab, tmp_path):
    layer = {
        "roles": {"prefill": None, "decode": None, "agg": build_role(tmp_path, workers=1, gpus=2)},
        # SGLang requires a set of CPUs for each rank.
        "environment": ENVIRONMENT | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"},
        "benchmark": {"isl": 200, "osl": 8, "concurrencies": [1, 8], "num_prompts_mult": 12},
        "policy": {"restarts_in_allocation": 0},
    }
    start_fault(tmp_path, "prefill", DELAY_S)
    job = submit_on_engine(sglang_lab, tmp_path, layer)
    (tmp_path / "events.jsonl").symlink_to(job.directory / "attempts/1/events.jsonl")

    def wait_for_file(name):
        wait_until(lambda: (tmp_path / name).exists() or job.get_status()["cause"], timeout_s=600, interval_s=1)
        assert not job.get_status()["cause"]

    wait_for_file("prefill.ended")
    # That prefill is now part of the first point's pace, so the other faults go into the second point.
    wait_until(
        lambda: (current := job.read_report()["current"]) and current["point"] == "c8" and current["done"],
        timeout_s=300,
    )
    start_fault(tmp_path, "compile", DELAY_S)
    wait_for_file("compile.ended")
    start_fault(tmp_path, "spin", 1e6)

    cause = wait_for_job(job)["cause"]
    assert (cause["code"], cause["step"]) == ("stalled", "agg-0")
    assert int(re.search(r"Point c8 stalled: .* no progress for (\d+) s", cause["cause"])[1]) < DELAY_S


@pytest.mark.timeout(1200)
def test_a_spinning_worker_ends_the_point_while_another_worker_serves(sglang_lab, tmp_path):
    layer = {
        "roles": {"prefill": None, "decode": None, "agg": build_role(tmp_path, workers=2, gpus=1)},
        "environment": ENVIRONMENT,
        # Requests arrive at a fixed rate, so the healthy worker keeps receiving its share for over three minutes.
        "benchmark": {"isl": 200, "osl": 8, "concurrencies": [200], "req_rate": 1, "num_prompts_mult": 1},
        "policy": {"restarts_in_allocation": 0},
    }
    job = submit_on_engine(sglang_lab, tmp_path, layer, {"benchmark": {"num_warmup_mult": 0}})
    (tmp_path / "events.jsonl").symlink_to(job.directory / "attempts/1/events.jsonl")
    wait_until(lambda: (current := job.read_report().get("current")) and current["done"], timeout_s=600, interval_s=1)
    start_fault(tmp_path, "spin", 1e6)

    cause = wait_for_job(job)["cause"]
    assert (cause["code"], cause["role"]) == ("stalled", "agg")
    assert int(re.search(r"one worker's requests made no progress for (\d+) s", cause["cause"])[1]) < DELAY_S
