"""Plots, goals, exports and comparisons in Chromium, in the dashboard and in the HTML report."""

import csv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from orchestrator.model.canary import CanaryStatus
from orchestrator.model.codec import encode_json
from orchestrator.model.records import replace
from tests.support.service import HTML_INJECTION

pytestmark = pytest.mark.lab

CHART = "Chart.getChart(document.querySelector('canvas'))"


def hover_point(page, name, concurrency):
    """Move the pointer to a point of the first chart, and return the text of its tooltip."""
    page.locator("canvas").first.scroll_into_view_if_needed()
    position = page.evaluate(
        f"""([name, concurrency]) => {{
            const {{ data, scales, canvas }} = {CHART};
            const {{ x, y }} = data.overlay.points.find(
                ({{ point }}) => point.name === name && point.concurrency === concurrency);
            const {{ left, top }} = canvas.getBoundingClientRect();
            return [left + scales.x.getPixelForValue(x), top + scales.y.getPixelForValue(y)];
        }}""",
        [name, concurrency],
    )
    page.mouse.move(*position)
    page.wait_for_function(f"() => {CHART}.tooltip.opacity === 1")
    return "\n".join(page.evaluate(f"[...{CHART}.tooltip.title, ...{CHART}.tooltip.body[0].lines]"))


def click_under_pointer(page):
    page.mouse.down()
    page.mouse.up()


def test_a_sweep_names_the_best_variant_for_a_goal_and_for_other_axes(stored, open_dashboard):
    page = open_dashboard(stored.daemon, f"#/sweeps/{stored.old}", scope="read")
    answer, rows = page.locator(".answer"), page.locator(".results tbody tr")
    expect(answer).to_contain_text("dense at concurrency 64")
    expect(rows).to_have_count(8)
    assert "Tok/s/user: 1,000.0" in hover_point(page, HTML_INJECTION, 512)
    assert page.evaluate(f"{CHART}.scales.x.max") < 400

    page.get_by_label("Goal limit").fill("100")
    page.get_by_role("button", name="Set goal").click()
    expect(answer).to_contain_text("with Tok/s/user >= 100: fast at concurrency 8")
    expect(rows.first).to_contain_text("111.1±1.1")
    page.reload()
    page.get_by_label("Y axis").select_option("p99_ttft_ms")
    expect(answer).to_contain_text("fast at concurrency 1")
    page.get_by_title("Remove this goal").click()
    page.get_by_label("Y axis").select_option("cost_per_million_tokens")
    expect(answer).to_have_text("Best Cost/M tokens: dense at concurrency 64, 0.816.")
    page.get_by_label("Price/GPU-h").fill("4")
    page.keyboard.press("Enter")
    expect(answer).to_contain_text("1.633")

    page.get_by_role("button", name="Conc.").click()
    expect(rows.first).to_contain_text(HTML_INJECTION)
    expect(rows.first).to_contain_text("invalid")
    assert page.locator("main img").count() == 0
    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").click()
    records = list(csv.DictReader(Path(download.value.path()).read_text().splitlines()))
    assert min(float(each["cost_per_million_tokens"]) for each in records if each["verdict"] == "valid") == (
        pytest.approx(1.633, abs=0.001)
    )

    assert "Tok/s/user: 27.0 ±0.3" in hover_point(page, "fast", 64)
    click_under_pointer(page)
    expect(page.locator("h1")).to_have_text("fast")
    expect(page.locator(".results .margin").first).to_contain_text("±")


def test_each_workload_is_listed_by_what_distinguishes_it(stored, open_dashboard):
    page = open_dashboard(stored.daemon, f"#/compare?a={stored.jobs['dense']}&b={stored.jobs['large result']}")
    workloads = page.get_by_label("Model and workload")
    expect(workloads.locator("option").last).to_have_text("sharegpt")
    workloads.select_option(label="sharegpt")
    expect(page.locator(".answer")).to_contain_text("large result at concurrency 1")


def test_two_selected_sweeps_are_compared(stored, open_dashboard):
    page = open_dashboard(stored.daemon, "#/sweeps")
    for sweep in (stored.new, stored.old):
        page.get_by_label(f"Select {sweep}").check()
    page.get_by_role("link", name="Compare").click()

    expect(page.get_by_role("row", name="model.container").locator("td")).to_contain_text(["", "lab", "engine:2"])
    expect(page.get_by_role("row", name="181.8 → 95.2").locator(".loss").nth(1)).to_have_text("-47.6%")
    expect(page.get_by_text("at concurrency 512 is invalid in B")).to_be_visible()
    expect(page.locator(".results tbody tr")).to_have_count(16)


def test_the_html_report_draws_its_charts_offline_and_fits_a_phone(stored, page, tmp_path):
    stored.daemon.run("report", stored.old, "--goal", "output_per_user>=100", "-o", path := tmp_path / "report.html")
    page.goto(path.as_uri())

    expect(page.locator("canvas")).to_have_count(7)
    expect(page.locator(".answer")).to_contain_text("fast at concurrency 8")
    expect(page.locator(".legend")).to_contain_text(HTML_INJECTION)
    assert "Concurrency 64, 4 GPUs, valid" in hover_point(page, "dense", 64)
    click_under_pointer(page)
    expect(page.locator("tr.is-selected")).to_contain_text("dense")

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    verdict = page.locator("tr.point .badge").first.bounding_box()
    assert verdict["x"] + verdict["width"] < 390


@pytest.mark.parametrize(("state", "offers_retry"), [("held", True), ("succeeded", False)])
def test_a_failed_canary_shows_its_findings_and_what_it_saved(stored, open_dashboard, page, state, offers_retry):
    job = stored.daemon.client.job(stored.jobs["fast"])
    canary = CanaryStatus(
        baseline=stored.old,
        max_regression=5,
        points={job.job: ("c1",)},
        other_point_count=22,
        other_gpu_s=7200,
        verdict="failed",
        findings=(HTML_INJECTION,),
    )
    reply = encode_json(replace(job, state=state, canary=canary))
    page.route(f"**/v1/jobs/{job.job}", lambda route: route.fulfill(body=reply))
    note = open_dashboard(stored.daemon, f"#/jobs/{job.job}").get_by_role("alert")

    expect(note).to_contain_text(f"Canary failed: 1 point against {stored.old}")
    expect(note.locator("small")).to_have_text(HTML_INJECTION)
    assert ("the 22 other points took 2.0 GPU-hours" in note.inner_text()) == offers_retry
