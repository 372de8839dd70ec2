import json

import pytest
from click.testing import CliRunner

from orchestrator.cli.command_group import slurmserve
from tests.support.outputs import build_recipe, build_result, write_json, write_srt_slurm_job


def run_cli(*arguments):
    return CliRunner().invoke(slurmserve, list(map(str, arguments)), catch_exceptions=False)


def read_report_rows(directory):
    return [json.loads(line) for line in run_cli("report", directory, "--json").stdout.splitlines()]


def write_power(job, *, last_second=30, covered=True, new_columns=""):
    """Two GPUs of the job draw 100 W and 300 W, and a third GPU is not part of the job."""
    power, [path] = job / "logs/power", job.glob("logs/sa-bench*/*.json")
    window = {"benchmark_start_time_unix": 1010.5, "benchmark_end_time_unix": 1020.5, "concurrency": 8}
    window |= {"benchmark_type": "sa-bench", "result_path": str(path.relative_to(job / "logs"))}
    write_json(power / "windows/w.json", window)
    audits = [{"window_file": "windows/w.json", "power_coverage_valid": covered}]
    devices = [{"hostname": "n1", "gpu_index": gpu} for gpu in (0, 1)]
    write_json(power / "manifest.json", {"expected_devices": devices, "window_validations": audits})
    samples = [
        f"1,{1000 + second},{second},n1,{gpu},GPU-{gpu},{100 + 200 * gpu}{',7' * new_columns.count(',')}\n"
        for second in range(last_second)
        for gpu in range(3)
    ]
    header = f"schema_version,timestamp_unix,scrape_seq,hostname,gpu_index,gpu_uuid,power_w{new_columns}\n"
    (power / "samples.csv").write_text("".join([header, *samples, "1,10"]))


@pytest.mark.parametrize("new_columns", ["", ",gpu_util_pct,sm_active,temperature_c"])
def test_energy_is_integrated_from_srt_slurms_samples(tmp_path, new_columns):
    write_power(write_srt_slurm_job(tmp_path / "1", build_recipe("a"), [build_result(8)]), new_columns=new_columns)
    [row] = read_report_rows(tmp_path)
    assert row["joules_per_token"] == pytest.approx(400 * 10 / (20 * 1024))
    run_cli("report", tmp_path, "-o", tmp_path / "r.html")
    assert "J/token" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("fault", [{"last_second": 15}, {"last_second": 0}, {"covered": False}])
def test_samples_with_gaps_give_no_energy(tmp_path, fault):
    write_power(write_srt_slurm_job(tmp_path / "1", build_recipe("a"), [build_result(8)]), **fault)
    [row] = read_report_rows(tmp_path)
    assert (row["joules_per_token"], row["verdict"]) == (None, "valid")
    assert "have gaps" in row["notes"]


def test_scores_match_across_runs_whatever_their_files_are_called(tmp_path):
    for name, score in ("a", 0.9), ("b", 0.6):
        logs = write_srt_slurm_job(tmp_path / name, build_recipe(name, type="gpqa"), []) / "logs"
        write_json(logs / f"accuracy/gpqa_model-{name}.json", {"score": 0.5})
        tasks = {"gsm8k": {"exact_match,strict-match": score}, "<b>": {"acc,none": 0.95}}
        write_json(logs / f"eval_results/results_{name}_conc64.json", {"results": tasks, "configs": {}})

    assert {row["point"]: row["score"] for row in read_report_rows(tmp_path / "a")} == {"gpqa": 0.5, "lm-eval": 0.9}
    invocation = run_cli("compare", tmp_path / "a", tmp_path / "b", "--max-regression", 5, "--json")
    assert (invocation.exit_code, json.loads(invocation.stdout)["failures"]) == (
        1,
        ["lm-eval: Score changed by -33.3%"],
    )
    run_cli("report", tmp_path / "a", "-o", tmp_path / "r.html")
    assert "&lt;b&gt; 0.9500" in (tmp_path / "r.html").read_text()


def test_a_loss_in_any_task_fails_the_gate(tmp_path):
    for name, score in ("a", 0.9), ("b", 0.7):
        tasks = {"gsm8k": {"acc,none": score}, "gpqa": {"acc,none": 0.4}}
        write_json(tmp_path / name / "results_1.json", {"results": tasks, "configs": {}})
    invocation = run_cli("compare", tmp_path / "a", tmp_path / "b", "--max-regression", 5, "--json")
    assert json.loads(invocation.stdout)["failures"] == ["lm-eval: Score of gsm8k changed by -22.2%"]
