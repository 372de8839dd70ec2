import csv
import json
import struct
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.cli.command_group import slurmserve
from orchestrator.model.codec import encode_json
from orchestrator.model.results import PointResult
from orchestrator.report.charts import build_report
from orchestrator.report.measures import PER_GPU
from orchestrator.report.runs import BenchmarkRun
from tests.support.outputs import build_recipe, build_result, write_job_directory, write_srt_slurm_job


def run_report(*arguments):
    return CliRunner().invoke(slurmserve, ["report", *map(str, arguments)], catch_exceptions=False)


def read_report_records(*arguments):
    return [json.loads(line) for line in run_report(*arguments, "--json").stdout.splitlines()]


class ReportPageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += "" if self.cdata_elem else data


@pytest.fixture
def outputs(tmp_path):
    root = tmp_path / "outputs"
    write_srt_slurm_job(root / "1", build_recipe("slow"), [build_result(8, base_ms=9), build_result(64, base_ms=9)])
    write_srt_slurm_job(
        root / "2", build_recipe("fast"), [build_result(8), build_result(64), build_result(512, failed=1)]
    )
    return root


def test_metrics_and_frontier_of_srt_slurm_directories(outputs):
    rows = {(row["name"], row["concurrency"]): row for row in read_report_records(outputs)}
    assert {key for key, row in rows.items() if row["frontier"]} == {("fast", 8), ("fast", 64)}
    assert (rows["fast", 512]["verdict"], rows["fast", 512]["reasons"][:8]) == ("invalid", "1 of 512")
    row = rows["fast", 8]
    assert row["output_per_gpu"] == pytest.approx(build_result(8)["output_throughput"] / 8)
    assert row["output_per_user"] == pytest.approx(1000 / 8.8)
    assert (row["isl"], row["osl"], row["gpus"], row["gpu_type"]) == (1024, 1024, 8, "b200")


def test_a_share_of_failures_can_be_allowed(outputs):
    last = read_report_records(outputs / "2", "--max-failed-share", "0.05")[-1]
    assert (last["verdict"], last["frontier"], last["notes"][:8]) == ("valid", True, "1 of 512")


@pytest.mark.parametrize("part", ["", "logs", "logs/*isl*", "logs/*/*concurrency_8_*"])
def test_any_part_of_a_job_directory_is_a_valid_target(outputs, part):
    target = next((outputs / "2").glob(part)) if part else outputs / "2"
    first = read_report_records(target, target)[0]
    assert (first["isl"], first["concurrency"], first["gpus"]) == (1024, 8, 8)
    assert len(read_report_records(target, target)) == len(read_report_records(target))


def test_stored_verdicts_take_precedence(tmp_path):
    provenance = {"provenance": {"name": "ours"}}
    results = [
        build_result(8, failed=1, verdict="valid", **provenance),
        build_result(16, verdict="invalid", reasons=["a worker left"], **provenance),
        build_result(32, verdict="valid", rehearsal=True, **provenance),
    ]
    rows = read_report_records(write_srt_slurm_job(tmp_path / "1", build_recipe("a"), results))
    assert [(row["name"], row["verdict"], row["rehearsal"], row["frontier"]) for row in rows] == [
        ("ours", "valid", False, True),
        ("ours", "invalid", False, False),
        ("ours", "valid", True, False),
    ]


def test_a_damaged_result_is_listed_as_invalid(outputs, tmp_path):
    next(outputs.glob("1/logs/*/*concurrency_8_*")).write_text('{"completed": 2')
    (outputs / "1/config.yaml").write_text("a: [")
    invocation = run_report(outputs / "1", "-o", tmp_path / "r.html")
    assert "config.yaml cannot be read" in invocation.stderr
    assert "is damaged" in ReportPageParser(tmp_path / "r.html").text


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6), st.sampled_from(["valid", "invalid", "unverified"]))))
def test_the_frontier_is_exactly_the_valid_non_dominated_points(samples):
    points = [
        PointResult(point="p", verdict=verdict, metrics={"median_tpot_ms": ms, "output_throughput": rate, "gpus": 1})
        for ms, rate, verdict in samples
    ]
    valid = {(ms, rate) for ms, rate, verdict in samples if verdict == "valid"}
    best = {one for one in valid if not any(ms <= one[0] and rate >= one[1] for ms, rate in valid - {one})}
    rows = build_report([BenchmarkRun(id="a", name="a", points=tuple(points), facts={})], PER_GPU).rows
    assert [row.on_frontier for row in rows] == [each[2] == "valid" and each[:2] in best for each in samples]


def test_each_model_and_workload_has_a_frontier_of_its_own(outputs):
    write_srt_slurm_job(outputs / "3", build_recipe("long", isl=8192), [build_result(8, base_ms=50)])
    write_srt_slurm_job(outputs / "4", build_recipe("large", model="large"), [build_result(8, base_ms=50)])
    assert {row["name"] for row in read_report_records(outputs) if row["frontier"]} == {"fast", "long", "large"}


def test_html_is_self_contained_and_keeps_names_as_text(outputs, tmp_path):
    name = '<script>alert(1)</script> $x^$ <a xlink:href="#point-99">'
    config = build_recipe(name, model="<img src=x>", num_warmup_mult=9, env={"HF_TOKEN": "PLANTED99"})
    write_srt_slurm_job(outputs / "3", config, [build_result(8, joules_per_token=1.25)])
    write_srt_slurm_job(
        outputs / "4", build_recipe("other", num_warmup_mult=9, command="x --api-key PLANTED99"), [build_result(8)]
    )
    scored = PointResult(point="gsm8k", verdict="valid", metrics={"score": 0.9312})
    (outputs / "5/logs/points").mkdir(parents=True)
    (outputs / "5/logs/points/gsm8k.json").write_bytes(encode_json({"result": scored, "provenance": {}}))
    files = [tmp_path / f"r.{suffix}" for suffix in ("html", "json", "csv", "png")]
    run_report(outputs, *(argument for path in files for argument in ("-o", path)))

    page = ReportPageParser(files[0])
    assert page.tags.count("script") == 3
    assert not {"img", "link", "a"} & set(page.tags) and not page.links
    for text in (name, "0.9312", "1.250", "1 of 512 requests failed", "not be comparable", "num_warmup_mult"):
        assert text in page.text
    assert not any(b"PLANTED99" in path.read_bytes() for path in files)
    png = files[3].read_bytes()
    width, height = struct.unpack(">II", png[16:24])
    assert png.startswith(b"\x89PNG") and height > width > 1000


@pytest.mark.parametrize("name", ["=cmd|' /C calc'!A0", "+1", "-2+3", "@SUM(A1)", " =1", "\t=1"])
def test_names_stay_text_in_a_spreadsheet(tmp_path, name):
    run_report(write_srt_slurm_job(tmp_path / "1", build_recipe(name), [build_result(8)]), "-o", tmp_path / "r.csv")
    with open(tmp_path / "r.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["name"], row["concurrency"]) == (f"'{name}", "8")


@pytest.mark.parametrize(
    ("arguments", "status", "expected_error"),
    [
        (["outputs"], 2, "-o report.html"),
        (["outputs", "-o", "r.pdf"], 2, "unsupported extension"),
        (["outputs", "-o", "absent/r.csv"], 1, "cannot be written"),
        (["outputs/9", "-o", "r.csv"], 1, "no such directory"),
        (["outputs/1/config.yaml", "-o", "r.csv"], 1, "has no results"),
    ],
)
def test_invalid_arguments_are_reported(outputs, monkeypatch, arguments, status, expected_error):
    monkeypatch.chdir(outputs.parent)
    invocation = run_report(*arguments)
    assert invocation.exit_code == status
    assert expected_error in invocation.stderr


def test_html_lists_dates_and_differences_of_many_runs_and_csv_has_intervals(tmp_path):
    for index in range(13):
        result = build_result(8, date="20260910-120000", confidence_95={"output_throughput": 16.0})
        write_srt_slurm_job(
            tmp_path / f"outputs/{index}", build_recipe(f"r{index}", image=f"engine:{index % 2}"), [result]
        )
    run_report(tmp_path / "outputs", "-o", tmp_path / "r.html", "-o", tmp_path / "r.csv")

    text = ReportPageParser(tmp_path / "r.html").text
    assert "2026-09-10 12:00 UTC" in text and "r1, r3, r5, r7, r9, r11" in text.partition("model.container")[2]
    with open(tmp_path / "r.csv", newline="") as file:
        assert {row["ci95_output_per_gpu"] for row in csv.DictReader(file)} == {"2.0"}


@pytest.mark.parametrize(
    ("changes", "expected_verdict"),
    [
        ({}, "valid"),
        ({"output_throughput": 80.0}, "valid"),
        ({"verdict": "invalid"}, "invalid"),
        ({"completed": None}, "invalid"),
    ],
)
def test_a_job_directorys_result_file_overrides_its_record(tmp_path, changes, expected_verdict):
    [path] = write_job_directory(tmp_path / "job", build_recipe("a"), [build_result(8)]).glob("attempts/1/logs/*/*")
    path.write_text(json.dumps(document := json.loads(path.read_text()) | changes))
    [row] = read_report_records(tmp_path / "job")
    assert (row["verdict"], row["output_throughput"]) == (expected_verdict, document["output_throughput"])
