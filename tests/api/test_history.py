"""The result history through the CLI, the API and the dashboard."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from playwright.sync_api import expect

from tests.support.outputs import build_recipe, build_result, write_job_directory, write_srt_slurm_job
from tests.support.released import extract_release
from tests.support.service import HTML_INJECTION, DaemonUnderTest
from tests.support.wait import wait_until

SECRET = "planted-secret-value-42"
NEW_IMAGE = f"engine:2.0{HTML_INJECTION}"


def write_run(directory, day, *, name="glm", base_ms=8.0, version="1.0", failed=0, **recipe):
    generator = random.Random(f"{directory.name} {day}")
    results = [
        build_result(each, base_ms=base_ms * generator.gauss(1, 0.01), failed=failed, date=f"202609{day:02}-120000")
        for each in (8, 64)
    ]
    config = build_recipe(name, **{"env": {"HF_TOKEN": SECRET}} | recipe)
    return write_srt_slurm_job(directory / str(day), config, results, versions={"sglang": version})


class HistorySite(DaemonUnderTest):
    def __init__(self, directory):
        super().__init__(directory / "home")
        self.records = directory / "jobs/.history"
        self.cluster = directory / "history-cluster.yaml"
        self.cluster.write_text(f"jobs_dir: {directory}/jobs\n")

    def import_runs(self, *arguments):
        [counts] = self.json("history", "import", *arguments, "--cluster", self.cluster)
        return counts

    def read_page(self, search=""):
        return wait_until(lambda: (page := self.client.list_history(search=search)).is_complete and page)

    def read_series(self, name):
        [summary] = self.read_page(name).series
        return self.client.get_series(summary.latest_run)


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """`glm` has an outlier on day 8, a new flag on day 10, failed requests on day 11 and a slower image from day 13."""
    directory = tmp_path_factory.mktemp("history")
    outputs = directory / "outputs"
    for day in range(1, 19):
        options = {"base_ms": 10.0, "image": NEW_IMAGE, "version": "2.0"} if day >= 13 else {}
        options |= {"env": {"HF_TOKEN": SECRET, "FAST": "1"}} if day >= 10 else {}
        write_run(outputs / "glm", day, **options | {8: {"base_ms": 12.0}, 11: {"failed": 5}}.get(day, {}))
    for day in (1, 2):
        write_run(outputs / "short", day, name=HTML_INJECTION, base_ms=8.0 * day)
    with HistorySite(directory) as site:
        assert site.import_runs(outputs) == {"added": 20, "updated": 0, "unchanged": 0}
        yield SimpleNamespace(site=site, outputs=outputs, view=site.read_series("glm"))


def test_the_run_of_a_step_is_named_with_what_changed(imported):
    view = imported.view
    run_ids, shift = [run.run for run in view.runs], view.summary.latest_shift
    assert (shift.run, shift.previous_run, shift.kind, shift.is_regression) == (run_ids[12], run_ids[11], "step", True)
    assert [(change.kind, change.before, change.after) for change in shift.changes] == [
        ("image", "engine:1.0", NEW_IMAGE),
        ("version", "1.0", "2.0"),
    ]
    assert {(each.run, each.kind) for each in view.shifts} == {(run_ids[12], "step"), (run_ids[7], "outlier")}
    assert [change.kind for change in view.runs[9].changes] == ["flag"]
    assert view.runs[10].excluded_point_count == 2 and [trend.values[10] for trend in view.trends] == [None, None]

    text = imported.site.run("history", "glm").stdout
    assert f"Output tok/s/GPU worsened at {run_ids[12]} and stayed there" in text
    assert "version versions.sglang: 1.0 -> 2.0" in text
    assert "too few runs to tell a change from noise" in imported.site.run("history", HTML_INJECTION).stdout


def test_secrets_are_not_stored(imported):
    run = {"name": "posted", "source": "", "measured_at": 1, "engine_kind": "real", "points": []}
    body = {"runs": [run | {"facts": {"recipe.environment.HF_TOKEN": SECRET}}], "cluster": str(imported.site.cluster)}
    with imported.site.connect_socket() as http:
        assert http.post("/v1/history", json=body).json()["added"] == 1
    texts = [path.read_text() for path in imported.site.records.iterdir()]
    assert all("HF_TOKEN" in text and SECRET not in text for text in texts) and len(texts) >= 20


def test_a_repeated_moved_or_grown_import_counts_once(imported, tmp_path):
    site = imported.site
    assert site.import_runs(imported.outputs / "glm") == {"added": 0, "updated": 0, "unchanged": 18}
    run = write_run(tmp_path / "first", 1, name="growing")
    partial = Path(shutil.copytree(run, tmp_path / "partial"))
    next(partial.rglob("results_concurrency_64_*")).unlink()
    site.import_runs(partial, run)
    assert site.import_runs(shutil.copytree(run, tmp_path / "moved"))["added"] == 0
    assert [len(trend.values) for trend in site.read_series("growing").trends] == [1, 1]


def test_a_copy_outside_the_run_limit_is_not_counted(imported, tmp_path):
    for day in (1, 2, 3):
        run = write_run(tmp_path / "whole", day, name="copied")
        partial = Path(shutil.copytree(run, tmp_path / f"partial/{day}"))
        next(partial.rglob("results_concurrency_64_*")).unlink()
    assert imported.site.import_runs(tmp_path)["added"] == 6
    latest_run = imported.site.read_series("copied").summary.latest_run
    for limit in (1, 2, 3):
        view = imported.site.client.get_series(latest_run, limit=limit)
        assert (view.summary.run_count, [len(trend.values) for trend in view.trends]) == (3, [limit, limit])


def test_inherited_points_count_once(imported, tmp_path):
    results = [build_result(concurrency, base_ms=7.7) for concurrency in (8, 64)]
    write_job_directory(tmp_path / "first", build_recipe("resumed"), results[:1], state="failed")
    write_job_directory(tmp_path / "second", build_recipe("resumed"), results, inherited_count=1, created_at=5.0)
    imported.site.import_runs(tmp_path)
    trends = imported.site.read_series("resumed").trends
    assert [sum(value is not None for value in trend.values) for trend in trends] == [1, 1]


def test_other_models_workloads_and_mockers_are_separate_series(imported, tmp_path):
    for day, recipe in enumerate(({}, {}, {"model": "other"}, {"isl": 2048}, {"random_range_ratio": 0.5}), 1):
        write_run(tmp_path, day, name="mixed", **recipe)
    for day, old, new in ((6, "b200", "h100"), (7, "name:", "backend: {type: mocker}\nname:")):
        path = write_run(tmp_path, day, name="mixed") / "config.yaml"
        path.write_text(path.read_text().replace(old, new))
    imported.site.import_runs(tmp_path)
    summaries = imported.site.json("history", "mixed")
    assert [summary["run_count"] for summary in summaries] == [1, 1, 1, 1, 1, 2]
    assert summaries[0]["engine_kind"] == "mocker"
    assert summaries[2]["workload"] == "sa-bench 1024/1024 random_range_ratio=0.5"


def test_a_job_continues_the_series_of_its_recipe_under_srt_slurm(imported, lab_daemon, tmp_path):
    job = lab_daemon.succeeded_job
    recipe, point = yaml.safe_load(Path(job.recipe).read_text()), job.points[0]
    recipe["resources"] = {"gpu_type": "fake"}
    result = build_result(point.concurrency, date="20260901-120000", total_output_tokens=20 * point.osl)
    earlier = write_srt_slurm_job(tmp_path / "1", recipe, [result | {"output_lens": [point.osl] * 20}])
    imported.site.import_runs(earlier, job.directory, "--name", "continued")
    view = imported.site.read_series("continued")
    assert len(view.runs) == 2 and None not in view.trends[0].values


def test_bad_requests_are_refused(imported, tmp_path):
    site = imported.site
    assert "the history has no run 'nothing'" in site.run("history", "nothing", status=1).stderr
    assert "there is no measure 'speed'" in site.run("history", "glm", "--metric", "speed", status=2).stderr
    undated = write_srt_slurm_job(tmp_path / "1", build_recipe("undated"), [build_result(8)])
    assert "has no dated results" in site.run("history", "import", undated, status=1).stderr


def test_damaged_and_newer_records_are_reported_and_kept(tmp_path):
    for day in (1, 2, 3):
        write_run(tmp_path / "outputs", day)
    with HistorySite(tmp_path) as site:
        site.import_runs(tmp_path / "outputs")
        damaged, newer, _ = sorted(site.records.iterdir())
        original = damaged.read_text()
        contents = {damaged: original[:100], newer: json.dumps({"format": 99})}
        for path, content in contents.items():
            path.write_text(content)
        site.run("daemon", "restart")
        page = site.read_page()
        assert page.series[0].run_count == 1
        assert {file.path for file in page.damaged_files} == set(map(str, contents))
        assert set(page.damaged_files) <= set(site.client.info().damaged_files)
        result = site.run("history", "import", tmp_path / "outputs", "--cluster", site.cluster, status=1)
        assert str(site.records) in result.stderr
        assert {path: path.read_text() for path in contents} == contents
        damaged.write_text(original)
        wait_until(lambda: site.read_page().series[0].run_count == 2)


def test_released_jobs_are_added_and_outlive_their_directories_and_the_index(tmp_path):
    extract_release(tmp_path)
    with HistorySite(tmp_path) as site:
        expected = {job.job for job in site.client.jobs().jobs if job.points}
        site.client.gc(older_than_s=0, results=True)
        assert not site.client.jobs().jobs
        assert {path.stem for path in site.records.iterdir()} == expected and expected
        series = site.read_page().series
        site.run("daemon", "stop")
        (tmp_path / "home/history.sqlite").write_text("not a database")
        assert site.read_page().series == series and sum(each.run_count for each in series) == len(expected)

    (cluster := tmp_path / "same.yaml").write_text(f"jobs_dir: {site.records.parent}")
    with DaemonUnderTest(tmp_path / "new home") as daemon:
        assert series[0].latest_run in daemon.run("history", env={"SLURMSERVE_CLUSTER": str(cluster)}).stdout


def test_gc_keeps_a_job_whose_record_is_damaged(tmp_path):
    job = extract_release(tmp_path)["jobs"]["succeeded"]
    with HistorySite(tmp_path) as site:
        site.read_page()
        (record := site.records / f"{job}.json").write_text(record.read_text()[:50])
        for is_dry_run in (True, False):
            assert job not in site.client.gc(older_than_s=0, results=True, dry_run=is_dry_run).jobs
        assert [file.path for file in site.read_page().damaged_files] == [str(record)]


def test_a_retraction_replaces_the_record_and_overrides_an_import(tmp_path):
    job = extract_release(tmp_path)["jobs"]["succeeded"]
    directory = tmp_path / "jobs" / job
    with HistorySite(tmp_path) as site:
        site.import_runs(directory)
        site.read_page()
        run_count = len((view := site.client.get_series(job)).runs)
        assert not any(run.run.startswith("import-") for run in view.runs) and view.trends
        site.run("daemon", "stop")
        record = json.loads((directory / "job.json").read_text())
        points = [point | {"verdict": "invalid", "reasons": ["retracted"]} for point in record["points"]]
        (directory / "job.json").write_text(json.dumps(record | {"points": points}))
        for path in tmp_path.glob("home/index.sqlite*"):
            path.unlink()
        site.client.gc(older_than_s=0, results=True)
        site.read_page()
        runs = site.client.get_series(job).runs
        assert len(runs) == run_count
        assert [run.excluded_point_count for run in runs if run.run == job] == [len(points)]


def test_a_job_is_recorded_when_it_ends(lab_daemon):
    job = lab_daemon.succeeded_job
    wait_until(Path(job.directory).with_name(".history").joinpath(f"{job.job}.json").exists)
    view = lab_daemon.client.get_series(job.job)
    assert view.summary.engine_kind == "mocker" and len(view.trends) == len(job.points)
    assert [run.has_job for run in view.runs if run.run == job.job] == [True]


def test_the_dashboard_shows_the_shift_and_keeps_names_as_text(imported, open_dashboard):
    page = open_dashboard(imported.site, "#/history", scope="read")
    expect(page.get_by_role("row").filter(has_text=HTML_INJECTION)).to_contain_text("too few runs")
    page.get_by_role("link", name="glm", exact=True).click()
    expect(page.locator(".note.answer")).to_contain_text(f"at {imported.view.runs[12].run} and stayed there")
    expect(page.locator(".note.answer")).to_contain_text(NEW_IMAGE)
    expect(page.locator(".shifts tbody tr")).to_contain_text(["lasting", "outlier"])
    expect(page.locator(".runs tbody tr")).to_have_count(18)

    page.get_by_label("Measure", exact=True).select_option("p50_tpot_ms")
    page.get_by_label("Relative to the first runs").uncheck()
    expect(page.locator(".runs h2")).to_contain_text("TPOT p50 ms")
    expect(page.get_by_label("Relative to the first runs")).not_to_be_checked()
    plotted = page.locator("canvas").evaluate("canvas => Chart.getChart(canvas).data.datasets[0].data.map(({y}) => y)")
    trend = imported.site.client.get_series(imported.view.runs[0].run, measure="p50_tpot_ms").trends[0]
    assert plotted == [value for value in trend.values if value is not None]
