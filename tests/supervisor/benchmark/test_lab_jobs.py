"""Workloads and verdicts in real jobs, against the real Dynamo frontend and its mockers."""

import json
import shlex
import sys

import pytest

from tests.support.jobs import replace_benchmark, submit_recipe, write_cluster_with_programs
from tests.support.lab import install_dynamo

pytestmark = pytest.mark.lab

# A decode mocker reports no cached tokens.
AGGREGATED = {"roles": {"prefill": None, "decode": None, "agg": {"nodes": 1, "workers": 1, "gpus": 4}}}


@pytest.fixture
def cluster(lab, tmp_path):
    """Older mockers do not say what they had cached."""
    return write_cluster_with_programs(lab, tmp_path, install_dynamo())


def test_a_search_over_agentic_sessions_reports_the_hit_rate(lab, tmp_path, cluster):
    shape = {"isl": 512, "osl": 8, "turns": 3, "prefix_tokens": 512, "turn_tokens": 64, "think_time_s": 0.01}
    policy = {"policy": {"search": {"max_p99_ttft_ms": 60000, "max_concurrency": 4}}}
    job = submit_recipe(
        lab, tmp_path, replace_benchmark({"type": "agentic", **shape}), policy, AGGREGATED, cluster=cluster
    )

    status = job.wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    *trials, answer = job.read_report()["points"]
    assert [(each["concurrency"], each["metrics"]["completed"]) for each in trials] == [(2, 12), (4, 24)]
    assert all(0.4 < each["metrics"]["cached_share"] < 0.9 for each in trials)
    assert answer["metrics"]["best_concurrency"] == 4
    provenance = json.loads((job.attempt_directory / "logs" / trials[-1]["file"]).read_text())["provenance"]
    assert provenance["recipe"]["benchmark"]["turns"] == 3
    assert provenance["nodes"] == status["attempts"][0]["nodes"]


def test_a_second_run_of_a_command_does_not_find_its_prompts_cached(lab, tmp_path, cluster):
    bench = (
        f"{shlex.quote(sys.executable)} -m orchestrator bench $SLURMSERVE_URL --model $SLURMSERVE_MODEL_NAME "
        "--tokenizer $SLURMSERVE_MODEL --isl 1024 --osl 4 --concurrency 2 --requests 6 --output $SLURMSERVE_LOGS"
    )
    # With a home of its own, each run learns of the other only from the server.
    runs = [f"SLURMSERVE_HOME={tmp_path / name} {bench}/{name}" for name in ("first", "second")]
    job = submit_recipe(
        lab, tmp_path, replace_benchmark({"type": "custom", "command": " && ".join(runs)}), AGGREGATED, cluster=cluster
    )

    status = job.wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    first, second = (
        json.loads(path.read_text()) for path in sorted(job.attempt_directory.rglob("results_concurrency_2.json"))
    )
    assert (first["varied_prompts"], second["varied_prompts"]) == (0, 6)
    assert max(first["cached_share"], second["cached_share"]) < 0.05
