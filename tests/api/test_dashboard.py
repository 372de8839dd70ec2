"""The dashboard in Chromium, on jobs that run on a lab."""

from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect

from orchestrator.images.records import ImageRecord
from orchestrator.images.store import IMAGE_FILE, RECORD_FILE, CacheStore, build_entry_key
from tests.support.daemon_harness import create_script_recipe, create_sweep
from tests.support.outputs import build_result, write_json
from tests.support.service import HTML_INJECTION, SECRET
from tests.support.wait import wait_until

pytestmark = pytest.mark.lab


@pytest.fixture
def visit(open_dashboard, lab_daemon):
    return lambda view, **options: open_dashboard(lab_daemon, view, **options)


def submit_document(lab_daemon, tmp_path, document, **options):
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(document))
    return lab_daemon.json("submit", path, "--cluster", lab_daemon.light_cluster, **options)


def add_cached_image(lab_daemon, name):
    store = CacheStore(Path(yaml.safe_load(lab_daemon.lab.cluster_file.read_text())["images_dir"]))
    digest = f"sha256:{'ab' * 32}"
    entry = store.make_directory(store.get_entry_directory(build_entry_key("aarch64", digest)))
    (entry / IMAGE_FILE).write_bytes(bytes(4096))
    written = int((entry / IMAGE_FILE).stat().st_mtime)
    store.write_json(
        entry / RECORD_FILE,
        ImageRecord(name=name, digest=digest, architecture="aarch64", size=4096, modified_at=written),
    )


def test_ui_prints_an_address_that_works_and_leaves_no_token_in_it(lab_daemon, visit):
    page = visit("", scope=None)
    expect(page.get_by_text("This page needs a token")).to_be_visible()

    [ui] = lab_daemon.json("ui")
    page.goto(ui["url"])

    expect(page.get_by_role("row").first).to_be_visible()
    assert ui["token"] not in page.url
    assert ui["ssh"].startswith(f"ssh -N -L {lab_daemon.get_url().rpartition(':')[2]}:127.0.0.1:")
    page.get_by_label("Search jobs").fill("onerror")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("td.name")).to_have_text(HTML_INJECTION)
    page.get_by_role("button", name="succeeded").click()
    expect(page.get_by_text("No job matches.")).to_be_visible()


def test_a_job_shows_its_topology_bring_up_and_results(lab_daemon, visit):
    page = visit(f"#/jobs/{lab_daemon.succeeded_job.job}")

    expect(page.locator(".node")).to_have_count(2)
    expect(page.locator(".gpus i.prefill")).to_have_count(4)
    expect(page.locator(".timeline").first).to_contain_text("decode-0")
    expect(page.locator(".phases .split")).to_have_count(2)
    assert page.locator(".track i.decode").bounding_box()["width"] > 50
    expect(page.locator(".results .badge")).to_have_text(["mocker", "mocker"])
    expect(page.get_by_role("img", name="Output tok/s/GPU against Tok/s/user")).to_be_visible()
    page.get_by_title("Show the log of etcd").click()
    expect(page.locator(".log")).to_contain_text("etcdserver")


def test_the_root_cause_links_to_its_line_and_markup_stays_text(lab_daemon, visit):
    cause = lab_daemon.failed_job.cause
    page = visit(f"#/jobs/{lab_daemon.failed_job.job}")

    page.get_by_role("button", name=f"{Path(cause.file).name}:{cause.line}").click()

    marked = page.locator(".log .marked")
    expect(marked).to_contain_text(f"RuntimeError: {HTML_INJECTION}")
    expect(marked).to_be_in_viewport()
    expect(page.locator("h1")).to_have_text(HTML_INJECTION)
    assert page.locator("main img").count() == 0
    page.get_by_role("button", name="Start", exact=True).click()
    expect(page.locator(".log")).to_contain_text("HF_TOKEN=***")
    assert SECRET not in page.content()
    assert page.locator(".log div").count() < cause.line / 2


def test_logs_are_live_and_cancel_and_retry_work(lab_daemon, visit):
    recipe, gate = lab_daemon.write_gated_recipe()
    [job] = lab_daemon.submit_jobs(recipe)
    page = visit(f"#/jobs/{job}")
    state = page.locator(".title .badge")
    expect(page.locator(".doing")).to_contain_text("measuring")
    wait_until(lambda: lab_daemon.client.search_logs(job, "before").matches)

    page.get_by_role("button", name="Cancel").click()
    expect(state).to_have_text("cancelled")
    expect(page.locator(".results h2")).to_contain_text("0 of 1 point done")
    assert lab_daemon.client.job(job).account.measuring_s > 0
    page.get_by_role("button", name="Retry").dblclick()
    expect(page.locator(".position")).to_contain_text("attempt 2")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_label("Log", exact=True).select_option("benchmark.out")
    expect(page.locator(".log")).to_have_text("before")
    gate.touch()

    expect(page.locator(".log div")).to_have_text(["before", "after"])
    expect(state).to_have_text("succeeded")


def test_sweeps_nodes_and_images_with_a_read_only_token(lab_daemon, visit):
    sweep = lab_daemon.client.job(lab_daemon.submit_pending_jobs(count=2)[0]).sweep
    lab_daemon.client.quarantine(["n05", "n06"], reason=HTML_INJECTION, cluster="lab", env=lab_daemon.env)
    page = visit("#/sweeps", scope="read")

    page.get_by_role("link", name=sweep).click()
    expect(page.locator("h1")).to_be_visible()
    expect(page.locator(".jobs tbody tr")).to_have_count(2)
    assert page.get_by_role("button", name="Cancel", exact=True).count() == 0
    page.get_by_role("link", name="Images").click()
    expect(page.get_by_text("No image is cached").first).to_be_visible()
    add_cached_image(lab_daemon, HTML_INJECTION)
    page.reload()
    expect(page.locator("tbody tr").first.locator("td")).to_contain_text(
        [HTML_INJECTION, "ready", "aarch64", "sha256:ab"]
    )

    visit("#/nodes")
    expect(page.locator("tbody")).to_contain_text(HTML_INJECTION)
    # The second click of a slow double click arrives after the next row has moved under the pointer.
    page.get_by_role("button", name="Clear").first.click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("button", name="Clear").dispatch_event("click", {"detail": 2})
    page.reload()
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_text("No node is quarantined.")).to_be_visible()
    visit(f"#/sweeps/{sweep}").get_by_role("button", name="Cancel", exact=True).click()
    expect(page.locator(".title .badge")).to_have_text("cancelled")


def test_the_cause_of_an_earlier_attempt_is_labelled_and_its_link_stays_there(lab_daemon, visit, tmp_path):
    marker, gate = tmp_path / "marker", tmp_path / "gate"
    failure = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    script = (
        f"if [ -e {marker} ]; then echo second; until [ -e {gate} ]; do date; sleep 0.1; done; "
        f"else touch {marker}; seq 40; echo '{failure}'; exit 1; fi"
    )
    [job] = submit_document(lab_daemon, tmp_path, create_script_recipe(script))
    try:
        page = visit(f"#/jobs/{job['job']}")
        expect(page.locator(".log")).to_contain_text("second")
        expect(page.locator(".cause h2")).to_have_text("Earlier failure, in attempt 1")

        page.get_by_label("Go to line").fill("500000")
        page.keyboard.press("Enter")
        expect(page.get_by_text("There is no line 500,000")).to_be_visible()
        page.locator(".log").scroll_into_view_if_needed()
        later_line = page.locator(f'.log [data-line="{page.locator(".log div").count() + 25}"]')
        expect(later_line).to_be_in_viewport()

        page.locator(".cause button").click()
        expect(page.locator(".log .marked")).to_have_text(failure)
        gate.touch()
        expect(page.locator(".title .badge")).to_have_text("succeeded")
        expect(page.locator(".log .marked")).to_have_text(failure)

        page.get_by_role("button", name="logs", exact=True).last.click()
        expect(page.locator(".log")).to_contain_text("second")
        page.get_by_role("button", name="logs", exact=True).first.click()
        expect(page.locator(".log .marked")).to_have_text(failure)
    finally:
        gate.touch()
        lab_daemon.client.clear_nodes(cluster="lab", env=lab_daemon.env)


def test_a_sweep_shows_its_refused_variant_and_fills_in_live(lab_daemon, visit, tmp_path):
    gate, result = tmp_path / "gate", write_json(tmp_path / "result.json", build_result(4))
    command = f"until [ -e {gate} ]; do sleep 0.05; done; cp {result} $SLURMSERVE_LOGS"
    base = yaml.safe_load(Path(lab_daemon.write_command_recipe(command)).read_text())
    document = create_sweep(base, fits={}, oversized={"roles": {"decode": {"workers": 9}}})
    job = submit_document(lab_daemon, tmp_path, document, status=1)[0]
    page = visit(f"#/sweeps/{job['sweep']}")
    expect(page.locator(".cause")).to_contain_text("override_oversized")
    expect(page.get_by_text("No point has finished yet.")).to_be_visible()

    gate.touch()

    expect(page.locator(".answer")).to_contain_text("under-test_fits at concurrency 4")
    expect(page.locator(".title .badge")).to_have_text(["succeeded", "1 refused"])
    assert "1 succeeded, 1 refused" in lab_daemon.run("sweeps").stdout
