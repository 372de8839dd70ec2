"""Compile caches through whole jobs in containers."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.images import build_layer, build_plugstack, build_python_layer, build_shell_layer, write_squash_file
from tests.support.jobs import submit_recipe
from tests.support.shared import CHECKOUT

# It compiles a kernel unless the cache has it, crashes on a kernel other than its own, and then serves.
ENGINE = """#!/bin/bash
set -e
echo "world_size=1 rank=0 local_rank=0; the image has $(cat "$VLLM_CACHE_ROOT/baked")"
kernel=$VLLM_CACHE_ROOT/kernel
echo "$VLLM_NIXL_SIDE_CHANNEL_PORT" >>/records/ports
[ -e "$kernel" ] || { echo "$KERNEL" >"$kernel"; echo >>/records/compilations; }
[ "$(cat "$kernel")" = "$KERNEL" ] && [ "$KERNEL" != broken ] || exit 1
echo "init engine (profile, create kv cache, warmup model) took 1 s"
PYTHONPATH=/checkout exec python3 -c 'import sys; sys.argv[0] = "vllm"
from tests.support.stand_in_engine import main; main()' "$@"
"""


@pytest.fixture
def run_job(cache, make_lab, monkeypatch, tmp_path, tokenizer_dir):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{cache.keys['path'][-1]}")
    lab = make_lab(1, plugstack=build_plugstack(cache.cluster.runtime, tmp_path))
    files = {"etc/environment": "PATH=/usr/local/bin:/bin\n", "bin/vllm": ENGINE, "root/.cache/vllm/baked": "kernels"}
    layers = (build_shell_layer(), build_python_layer(Path(sys.executable)), build_layer(files))
    cluster = cache.write_lab_profile(
        lab,
        containers={"engine": str(write_squash_file(tmp_path / "engine.sqsh", *layers))},
        default_mounts={str(CHECKOUT): "/checkout:ro", str(tmp_path): "/records"},
    )

    def run(kernel):
        recipe = {
            "engine": {"type": "vllm", "speedup_ratio": None},
            "model": {"path": str(tokenizer_dir), "container": "engine"},
            "roles": {"prefill": None, "decode": None, "agg": {"nodes": 1, "workers": 1}},
            "frontend": {"type": "vllm"},
            "environment": {"KERNEL": kernel, "RECORDS": "/records", "HOME": "/root"},
            "policy": {"waive": ["missing-package", "model-files", "attention-heads"]},
        }
        job = submit_recipe(lab, tmp_path, recipe, cluster=cluster, env=cache.runtime_env)
        return job, job.wait_for_end(), len((tmp_path / "compilations").read_text())

    return run, lab, cluster


def read_recorded_state(job):
    [result] = job.attempt_directory.rglob("results_*.json")
    [cache] = json.loads(result.read_text())["provenance"]["compile_caches"]
    return cache["state"], cache["new_files"]


def test_a_cache_is_kept_between_jobs_and_a_warm_failure_is_retried_cold_once(run_job, tmp_path):
    run, lab, cluster = run_job

    job, status, compile_count = run("first")
    assert status["state"] == "succeeded", status["cause"]
    assert (read_recorded_state(job), compile_count) == (("cold", 1), 1)
    [worker] = status["bring_up"]["workers"]
    assert {"container", "imports", "registration"} <= worker["phase_s"].keys()
    assert "the image has kernels" in Path(job.get_step("agg-0")["log"]).read_text()
    assert "cold on 1 node" in lab.run_cli("status", job.id).stdout

    job, status, compile_count = run("second")
    assert (status["state"], status["account"]["bring_ups"]) == ("succeeded", 2)
    assert (read_recorded_state(job), compile_count) == (("cold", 1), 2)

    job, status, compile_count = run("broken")
    assert (status["state"], status["account"]["bring_ups"], compile_count) == ("failed", 2, 3)

    job, status, compile_count = run("second")
    assert (read_recorded_state(job), status["account"]["bring_ups"], compile_count) == (("warm", 0), 1, 3)

    first, second, _, third, _, fourth = (tmp_path / "ports").read_text().split()
    assert first == second == third == fourth, "vLLM's cache key includes this port"

    image, listed = lab.run_json("images", "list", "--cluster", cluster)
    assert (listed["state"], listed["digest"]) == ("compile cache", image["digest"])
    assert {each["result"] for each in lab.run_json("images", "prune", "--cluster", cluster)} == {"kept"}
    foreign_file = Path(listed["path"], "notes.txt")
    foreign_file.touch()
    lab.run_cli("images", "prune", "--all", "--cluster", cluster)
    assert list(foreign_file.parent.iterdir()) == [foreign_file]
    assert lab.run_json("images", "list", "--cluster", cluster) == []
