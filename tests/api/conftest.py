import contextlib
import shutil
from types import SimpleNamespace

import pytest
import yaml
from playwright.sync_api import Error, expect, sync_playwright

from tests.support.service import HTML_INJECTION, DaemonUnderTest
from tests.support.stored_sweeps import StoredSweepWriter, build_curve

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def proxy_request(route):
    """Fetch outside Chromium, which aborts its requests whenever another lab adds or removes a network link."""
    with contextlib.suppress(Error):
        route.fulfill(response=route.fetch(max_retries=2))


@pytest.fixture
def page(browser):
    """A script error, a CSP violation, an alert or a request to another host fails the test."""
    context, errors = browser.new_context(), []
    context.route("http://127.0.0.1:*/**", proxy_request)
    page = context.new_page()
    local_prefixes = ("http://127.0.0.1:", "blob:", "file:")
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(local_prefixes) or errors.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else errors.append(dialog))
    yield page
    context.unroute_all(behavior="ignoreErrors")
    context.close()
    assert errors == []


@pytest.fixture
def open_dashboard(page):
    """`open_dashboard(daemon, view)` signs in with a new token of `scope`, and opens `view`."""

    def open_view(daemon, view, scope="full"):
        url = daemon.get_url()
        if scope:
            page.goto(f"{url}/#token={daemon.create_token(scope)}")
            expect(page.locator("#daemon")).to_contain_text("read-only" if scope == "read" else "v")
        page.goto(f"{url}/{view}")
        return page

    return open_view


@pytest.fixture(scope="session")
def stored(lab_daemon, tmp_path_factory):
    """A daemon with finished sweeps. `new` repeats `old` with another image, and its variant `fast` is slower."""
    home = tmp_path_factory.mktemp("stored")
    writer = StoredSweepWriter(lab_daemon.succeeded_job.directory, home / "jobs")
    writer.write_sweep("fillers", {f"filler-{index}": build_curve([1]) for index in range(60)}, has_files=False)
    curves = {
        "fast": build_curve([1, 8, 64], base_ms=5, slope_ms=0.5, margin_share=0.01),
        "dense": build_curve([1, 8, 64], base_ms=20, slope_ms=0.05, gpus=4),
        HTML_INJECTION: build_curve([8], base_ms=30) + build_curve([512], base_ms=1, slope_ms=0, failed=1),
    }
    old, jobs = writer.write_sweep("old", curves, provenance={"price_per_gpu_hour": 2.0})
    slower = curves | {"fast": build_curve([1, 8, 64], base_ms=10, slope_ms=0.5, margin_share=0.01)}
    new, new_jobs = writer.write_sweep("new", slower, provenance={"recipe": {"model": {"container": "engine:2"}}})
    other_workload = {"recipe": {"benchmark": {"dataset_name": "sharegpt"}}}
    _, other_jobs = writer.write_sweep("other", {"large result": build_curve([1])}, provenance=other_workload)
    (cluster := home / "cluster.yaml").write_text(yaml.safe_dump({"jobs_dir": str(home / "jobs")}))
    with DaemonUnderTest(home / "daemon") as daemon:
        daemon.client.attach(str(cluster), cwd=str(home), env={})
        yield SimpleNamespace(daemon=daemon, old=old, new=new, jobs=jobs | other_jobs, new_jobs=new_jobs)
