import json

import pytest
from click.testing import CliRunner

from orchestrator.cli.command_group import slurmserve
from tests.support.outputs import build_recipe, build_result, write_srt_slurm_job


def run_compare(*arguments):
    return CliRunner().invoke(slurmserve, ["compare", *map(str, arguments)], catch_exceptions=False)


def build_slower_result(concurrency, share, **extra):
    base = build_result(concurrency, **extra)
    return base | {"output_throughput": base["output_throughput"] * (1 - share)}


@pytest.fixture
def old(tmp_path):
    return write_srt_slurm_job(
        tmp_path / "old/1", build_recipe("a"), [build_result(8), build_result(64)], versions={"sglang": "0.5.10"}
    )


def test_compare_lists_changes_and_differing_settings(old, tmp_path):
    config = build_recipe("a", image="engine:2.0", env={"FLAG": "1"})
    new = write_srt_slurm_job(
        tmp_path / "2",
        config,
        [build_result(8), build_slower_result(64, 0.1), build_result(128)],
        versions={"sglang": "0.6"},
    )
    comparison = json.loads(run_compare(old, new, "--json").stdout)
    assert [point["changes"]["output_per_gpu"]["percent"] for point in comparison["points"]] == pytest.approx([0, -10])
    assert comparison["unmatched"] == ["1024/1024 at concurrency 128 is only in B"]
    assert {each["key"]: each["values"] for each in comparison["pairs"][0]["differences"]} == {
        "recipe.environment.FLAG": [None, "1"],
        "recipe.model.container": ["engine:1.0", "engine:2.0"],
        "versions.sglang": ["0.5.10", "0.6"],
    }
    assert (comparison["comparable"], comparison["failures"]) == (True, [])
    invocation = run_compare(old, new)
    assert invocation.exit_code == 0
    assert "-10.0%" in invocation.stdout and "engine:2.0" in invocation.stdout


def test_the_defaults_of_a_block_that_only_one_recipe_names_are_no_differences(old, tmp_path):
    config = build_recipe("a") | {"health_check": {"max_attempts": 7}, "telemetry": {"enabled": False}}
    comparison = json.loads(
        run_compare(old, write_srt_slurm_job(tmp_path / "2", config, [build_result(8)]), "--json").stdout
    )
    assert {each["key"]: each["values"] for each in comparison["pairs"][0]["differences"]} == {
        "recipe.health_check.max_attempts": [None, "7"],
        "recipe.telemetry.enabled": [None, "false"],
    }


@pytest.mark.parametrize(
    ("results", "options", "status"),
    [
        ([build_result(8), build_slower_result(64, 0.05)], [], 0),
        ([build_result(8), build_slower_result(64, 0.06)], [], 1),
        ([build_result(8), build_slower_result(64, -0.5)], [], 0),
        ([build_result(8)], [], 1),
        ([build_result(8), build_result(64, failed=1)], [], 1),
        ([build_result(8), build_result(64, rehearsal=True)], [], 1),
        ([build_result(8), build_result(64, p99_ttft_ms=9000)], [], 0),
        ([build_result(8), build_result(64, p99_ttft_ms=9000)], ["--metric", "p99_ttft_ms"], 1),
        ([build_result(8), build_result(64)], ["--metric", "score"], 1),
    ],
    ids=["at limit", "beyond", "better", "missing", "invalid", "rehearsal", "unchecked", "checked", "no metric"],
)
def test_the_gate_sets_the_exit_status(old, tmp_path, results, options, status):
    invocation = run_compare(
        old, write_srt_slurm_job(tmp_path / "2", build_recipe("a"), results), "--max-regression", 5, *options
    )
    assert invocation.exit_code == status
    assert ("FAILED" if status else "Passed") in invocation.stdout


def test_more_gpus_for_the_same_work_is_a_regression(old, tmp_path):
    new = write_srt_slurm_job(tmp_path / "2", build_recipe("a"), [build_result(8), build_result(64)], gpus=16)
    assert "changed by -50.0%" in run_compare(old, new, "--max-regression", 5).stdout


@pytest.mark.parametrize(("margin", "loss", "status"), [(1, 0.1, 1), (100, 0.1, 0), (1000, 0.12, 1), (1000, 0.6, 1)])
def test_a_small_loss_within_the_confidence_intervals_is_noise(tmp_path, margin, loss, status):
    interval = {"confidence_95": {"output_throughput": margin}}
    old = write_srt_slurm_job(tmp_path / "1", build_recipe("a"), [build_result(8, **interval)])
    new = write_srt_slurm_job(tmp_path / "2", build_recipe("a"), [build_slower_result(8, loss, **interval)])
    invocation = run_compare(old, new, "--max-regression", 5)
    assert invocation.exit_code == status
    assert ("passes as noise" in invocation.stderr) == (status == 0)


@pytest.mark.parametrize(
    ("config", "expected_warning"),
    [
        (build_recipe("a", model="other"), "different models"),
        (build_recipe("a", num_warmup_mult=10), "benchmark.num_warmup_mult"),
        (build_recipe("a", env={"SGLANG_SIMULATE_ACC_LEN": "3"}), "acceptance"),
        (build_recipe("a", isl=8192), "no valid point of A matches"),
    ],
)
def test_it_warns_when_the_two_are_not_comparable(old, tmp_path, config, expected_warning):
    invocation = run_compare(old, write_srt_slurm_job(tmp_path / "2", config, [build_result(8)]), "--json")
    assert expected_warning in invocation.stderr
    assert json.loads(invocation.stdout)["comparable"] is False


def test_the_variants_of_two_sweeps_are_paired_by_name(old, tmp_path):
    write_srt_slurm_job(tmp_path / "old/2", build_recipe("b"), [build_result(8, base_ms=20)])
    write_srt_slurm_job(tmp_path / "new/3", build_recipe("b", image="engine:2.0"), [build_result(8, base_ms=20)])
    write_srt_slurm_job(tmp_path / "new/4", build_recipe("a", image="engine:2.0"), [build_result(8), build_result(64)])
    invocation = run_compare(tmp_path / "old", tmp_path / "new", "--max-regression", 0)
    assert invocation.exit_code == 0
    assert [line.split()[-1] for line in invocation.stdout.splitlines() if "engine:2.0" in line] == ["all"]
