"""Goals, prices and log searches through the CLI and the API."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.service import SECRET, DaemonUnderTest
from tests.support.stored_sweeps import StoredSweepWriter, build_curve

pytestmark = pytest.mark.lab


def test_results_and_the_api_name_the_same_best_point(stored):
    goals = ("output_per_user>=40", "p99_ttft_ms<=600")
    [record] = stored.daemon.json("results", stored.old, "--goal", goals[0], "--goal", goals[1])
    [chart] = stored.daemon.client.get_frontier([stored.old], goals=goals).charts

    assert (record["best"]["name"], record["best"]["concurrency"]) == ("fast", 8)
    assert (chart.summary, chart.best.job) == (record["summary"], stored.jobs["fast"])
    unmet = stored.daemon.run("results", stored.old, "--goal", "output_per_user>=500", status=1)
    assert "the closest has 181.8 ±1.8" in unmet.stdout
    assert "in quotes in a shell" in stored.daemon.run("results", stored.old, "--goal", "output", status=2).stderr
    assert "181.8 ±1.8" in stored.daemon.run("results", stored.jobs["fast"]).stdout


def test_the_best_point_is_never_a_damaged_result_or_a_mockers(lab_daemon, tmp_path, open_dashboard):
    writer = StoredSweepWriter(lab_daemon.succeeded_job.directory, tmp_path / "jobs")
    mocker = {"recipe": {"engine": {"type": "mocker"}}}
    writer.write_sweep("mixed", {"simulated": build_curve([64], base_ms=1)}, provenance=mocker)
    sweep, jobs = writer.write_sweep("mixed", {"cut": build_curve([1, 64]), "whole": build_curve([1, 32])})
    [path] = (tmp_path / "jobs" / jobs["cut"]).rglob("results_concurrency_64_*")
    path.write_bytes(path.read_bytes()[:100])
    canary = {"baseline": "old", "max_regression": 3, "points": {}, "other_point_count": 4, "other_gpu_s": 0}
    record = tmp_path / "jobs" / jobs["whole"] / "job.json"
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"canary": canary | {"verdict": "failed", "findings": []}})
    )
    (cluster := tmp_path / "cluster.yaml").write_text(f"jobs_dir: {tmp_path}/jobs")
    with DaemonUnderTest(tmp_path / "daemon") as daemon:
        daemon.client.attach(str(cluster), cwd=str(tmp_path), env={})
        simulated, real = daemon.json("results", sweep, "--best", "output_per_gpu")
        assert (simulated["best"], real["best"]["name"]) == (None, "whole")
        page = open_dashboard(daemon, f"#/sweeps/{sweep}")
        expect(page.locator(".answer")).to_have_text(real["summary"])
        # No job is held, so the note must not offer a retry.
        expect(page.locator("b:text('Canary failed')").locator("..")).to_have_text(re.compile(r"limit of 3%\.\s*$"))


def test_a_value_of_zero_can_be_on_the_frontier(stored):
    with stored.daemon.connect_socket() as http:
        best = http.get("/v1/frontier", params={"ref": stored.old, "x": "cached_share"}).json()["charts"][0]["best"]
    assert (best["values"]["cached_share"], best["on_frontier"]) == (0, True)


def test_a_comparison_of_one_measure_has_the_same_points(stored):
    with stored.daemon.connect_socket() as http:
        full, reduced = (
            http.get("/v1/comparison", params={"a": stored.old, "b": stored.new, "measure": keys}).json()["points"]
            for keys in ([], ["p99_ttft_ms"])
        )
    keys = ("output_per_gpu", "output_per_user", "cached_share", "p99_ttft_ms")
    assert reduced == [point | {"changes": {key: point["changes"][key] for key in keys}} for point in full] != []


def test_the_cost_needs_a_recorded_or_a_given_price(stored):
    arguments = ("--best", "cost_per_million_tokens")
    [recorded] = stored.daemon.json("results", stored.old, *arguments)
    values = recorded["best"]["values"]
    assert values["cost_per_million_tokens"] == pytest.approx(2.0 * 4 / (3600 * values["output_throughput"]) * 1e6)

    assert "No eligible point has a value" in stored.daemon.run("results", stored.new, *arguments, status=1).stdout
    [given] = stored.daemon.json("results", stored.new, *arguments, "--price", "2")
    assert given["best"]["values"] == values


def test_an_export_is_the_file_that_report_writes(stored, tmp_path):
    stored.daemon.run("report", stored.old, "-o", path := tmp_path / "points.csv")
    with stored.daemon.connect_socket() as http:
        assert http.get("/v1/report", params={"ref": stored.old}).content == path.read_bytes()


def test_the_provenance_of_a_large_result_is_read_from_its_end(stored):
    job = stored.daemon.client.job(stored.jobs["large result"])
    path = Path(job.points[0].path)
    # A reader of the whole file would fail at the padding.
    path.write_bytes(b'{"ttfts": [' + b"?" * 2**20 + b"]," + path.read_bytes()[1:])
    facts = stored.daemon.client.read_facts([job.job])[job.job]
    assert (facts.facts["recipe.engine.type"], facts.damaged_points) == ("sglang", ())


def test_logs_grep_prints_numbered_masked_lines(lab_daemon):
    job = lab_daemon.failed_job
    output = lab_daemon.run("logs", job.job, "decode", "--grep", "^runtimeerror: .* refused", "-i").stdout
    assert output.startswith(f"decode-0:{job.cause.line}: RuntimeError") and SECRET not in output
    assert len(lab_daemon.json("logs", job.job, "decode-0", "--grep", r"^1\d{4}$")) == 10_000
    assert lab_daemon.run("logs", job.job, "--grep", "no such text", status=1).stdout == ""
    assert "has no log 'absent'" in lab_daemon.run("logs", job.job, "absent", "--grep", "x", status=1).stderr


def test_every_field_and_parameter_has_a_description(stored):
    with stored.daemon.connect_socket() as http:
        document = http.get("/openapi.json").json()
    described = {
        f"{name}.{field}": schema
        for name, owner in document["components"]["schemas"].items()
        for field, schema in owner.get("properties", {}).items()
    } | {
        f"{path} {parameter['name']}": parameter
        for path, operations in document["paths"].items()
        for operation in operations.values()
        for parameter in operation.get("parameters", ())
    }
    # Give the field a docstring, or add it to orchestrator/api/field_descriptions.yaml.
    assert [name for name, item in described.items() if not item.get("description")] == []
