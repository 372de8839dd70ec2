"""How `report` loads job directories, other tools' files and mockers."""

import csv
import json
import shutil

import pytest

from tests.report.test_report import ReportPageParser, read_report_records, run_report
from tests.support.outputs import (
    build_aiperf_summary,
    build_recipe,
    build_result,
    write_job_directory,
    write_json,
    write_srt_slurm_job,
)


def test_a_resumed_job_has_its_inherited_points(tmp_path):
    job = write_job_directory(tmp_path / "j", build_recipe("a"), [build_result(8), build_result(64)], inherited_count=1)
    assert [(row["concurrency"], row["frontier"]) for row in read_report_records(job)] == [(8, True), (64, True)]


def test_points_that_no_daemon_has_seen_are_read_from_the_attempts_report(tmp_path):
    job = write_job_directory(tmp_path / "j", build_recipe("a"), [build_result(8), build_result(64)])
    record = json.loads((job / "job.json").read_text())
    write_json(job / "attempts/1/report.json", {"points": record["points"], "outcome": {"state": "succeeded"}})
    write_json(job / "job.json", record | {"points": [], "state": "running", "attempts": [{"number": 1}]})
    invocation = run_report(job, "--json")
    assert (len(invocation.stdout.splitlines()), invocation.stderr) == (2, "")


@pytest.mark.parametrize("kept_bytes", [0, 40, -1, None])
def test_a_truncated_or_missing_result_is_invalid_and_named(tmp_path, kept_bytes):
    job = write_job_directory(tmp_path / "j", build_recipe("a"), [build_result(8), build_result(64)])
    [path] = job.rglob("*concurrency_8_*")
    path.unlink() if kept_bytes is None else path.write_bytes(path.read_bytes()[:kept_bytes])
    assert [row["verdict"] for row in read_report_records(job)] == ["invalid", "valid"]
    assert f"{path.name} is damaged" in run_report(job, "--json").stderr


def test_a_job_with_a_damaged_record_still_shows_its_results(tmp_path):
    job = write_job_directory(tmp_path / "j", build_recipe("a"), [build_result(8)])
    (job / "job.json").write_text('{"name": "a",}')
    assert [(row["name"], row["concurrency"]) for row in read_report_records(job)] == [("a", 8)]
    assert "job.json" in run_report(job, "--json").stderr


def test_a_merged_point_of_the_first_release_gives_each_result(tmp_path):
    job = write_job_directory(tmp_path / "j", build_recipe("a", type="custom", command="x"), [])
    for concurrency in 1, 64:
        write_json(job / f"attempts/1/logs/{concurrency}.json", build_result(concurrency))
    merged = {"point": "custom", "verdict": "valid", "concurrency": 64, "file": "64.json", "attempt": 1}
    merged |= {"metrics": {"gpus": 8}, "notes": ["the metrics are those of the fastest of 2 results"]}
    record = json.loads((job / "job.json").read_text())
    write_json(job / "job.json", record | {"points": [merged]})
    assert [(row["point"], row["gpus"]) for row in read_report_records(job)] == [("custom-c1", 8), ("custom-c64", 8)]
    write_json(job / "job.json", record | {"points": [merged | {"attempt": 0}]})
    assert [row["verdict"] for row in read_report_records(job)] == ["unverified"]


def test_each_model_in_a_directory_is_a_run(tmp_path):
    for name, tpot in ("small", 5), ("large", 50):
        write_json(tmp_path / f"{name}_gpus_8.json", build_result(8, base_ms=tpot, model_id=f"org/{name}"))
    assert {(row["point"], row["model"], row["frontier"]) for row in read_report_records(tmp_path)} == {
        ("small_gpus_8.json", "org/small", True),
        ("large_gpus_8.json", "org/large", True),
    }


def test_an_aiperf_sweep_is_read_without_its_phases_and_aggregates(tmp_path):
    for index, concurrency in enumerate((2, 32)):
        write_json(tmp_path / f"{index}/profile_export_aiperf.json", build_aiperf_summary(concurrency))
        write_json(tmp_path / f"{index}/phases/warmup/profile_export_aiperf.json", build_aiperf_summary(1))
        write_json(tmp_path / f"aggregate/{index}/profile_export_aiperf_aggregate.json", {"metrics": {}})
    for directory in tmp_path, tmp_path / "0", tmp_path / "1":
        write_json(directory / "logs/aiperf.log", "")
    assert [(row["name"], row["isl"], row["concurrency"]) for row in read_report_records(tmp_path)] == [
        (tmp_path.name, 1024, 2),
        (tmp_path.name, 1024, 32),
    ]


def test_linked_jobs_uploaded_logs_and_loose_files_are_all_found(tmp_path):
    root = tmp_path / "top"
    write_json(root / "loose.json", build_result(4))
    (root / "link").symlink_to(write_srt_slurm_job(tmp_path / "1", build_recipe("linked"), [build_result(8)]))
    (root / "loop").symlink_to(root)
    uploaded = shutil.move(
        write_srt_slurm_job(tmp_path / "2", build_recipe("uploaded"), [build_result(16)]) / "logs", root / "2"
    )
    shutil.copy(tmp_path / "2/config.yaml", uploaded)
    (uploaded / "sbatch_script.sh").touch()
    assert {row["name"]: row["concurrency"] for row in read_report_records(root)} == {
        "top": 4,
        "linked": 8,
        "uploaded": 16,
    }


def test_a_result_that_was_set_aside_stays_invalid(tmp_path):
    write_json(tmp_path / "logs/invalid/invalid_mine.json", build_result(8))
    assert [row["verdict"] for row in read_report_records(tmp_path)] == ["invalid"]


def test_mockers_are_marked_and_never_share_the_frontier_column_with_an_engine(tmp_path):
    root = tmp_path / "outputs"
    write_srt_slurm_job(root / "1", build_recipe("real"), [build_result(8, base_ms=50)])
    write_srt_slurm_job(root / "2", build_recipe("theirs") | {"backend": {"type": "mocker"}}, [build_result(8)])
    write_job_directory(root / "3", build_recipe("ours") | {"engine": {"type": "mocker"}}, [build_result(8, base_ms=1)])
    assert [(row["name"], row["mocker"], row["frontier"]) for row in read_report_records(root)] == [
        ("real", False, True),
        ("theirs", True, False),
        ("ours", True, False),
    ]
    [result_file] = (root / "2").rglob("results_*")
    assert [(row["mocker"], row["frontier"]) for row in read_report_records(result_file)] == [(True, True)]
    run_report(root, "-o", tmp_path / "r.html", "-o", tmp_path / "r.csv")
    assert "OSL 1,024 · mocker" in ReportPageParser(tmp_path / "r.html").text
    with open(tmp_path / "r.csv", newline="") as file:
        assert [row["mocker"] for row in csv.DictReader(file)] == ["false", "true", "true"]


def test_a_latency_of_zero_is_null(tmp_path):
    [row] = read_report_records(
        write_job_directory(tmp_path / "j", build_recipe("a"), [build_result(8, median_tpot_ms=0.0)])
    )
    assert (row["p50_tpot_ms"], row["p99_tpot_ms"], row["output_per_user"]) == (None, None, None)


def test_a_report_never_replaces_its_own_input(tmp_path):
    path = write_json(tmp_path / "a.json", build_result(8))
    assert run_report(path, "-o", path).exit_code == 2
    assert json.loads(path.read_text()) == build_result(8)
