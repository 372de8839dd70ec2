"""Sign-in, lists, the stale-page warning, narrow screens and the API page, in Chromium."""

import json
import os
import signal
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.lab import CLI
from tests.support.service import DaemonUnderTest

pytestmark = pytest.mark.lab


def test_sign_in_gives_a_reason_accepts_an_address_and_is_separate_for_each_tab(stored, open_dashboard):
    page = open_dashboard(stored.daemon, "#/nodes", scope=None)
    page.get_by_label("Token").fill("wrong é")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("rejected the token")
    page.get_by_label("Token").fill(f" {stored.daemon.json('ui')[0]['url']} ")
    page.keyboard.press("Enter")
    expect(page.locator("#daemon span")).to_be_visible()

    other_tab = page.context.new_page()
    other_tab.goto(stored.daemon.json("ui", "--read-only")[0]["url"])
    expect(other_tab.locator("#daemon")).to_contain_text("read-only")
    page.reload()
    expect(page.locator("#daemon span")).not_to_contain_text("read-only")

    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_text("This page needs a token")).to_be_visible()
    assert page.evaluate("localStorage.length") == 0


def test_back_returns_to_the_same_page_and_position_and_counts_follow_the_search(stored, open_dashboard, page):
    page.set_viewport_size({"width": 1280, "height": 300})
    open_dashboard(stored.daemon, "#/jobs")
    page.get_by_role("link", name="Older").click()
    link = page.get_by_role("link", name="filler-0", exact=True)
    link.scroll_into_view_if_needed()
    position, address = page.evaluate("scrollY"), page.url
    assert position > 0 and "cursor=" in address
    link.click()
    expect(page.locator("h1")).to_have_text("filler-0")
    expect(page.locator("dl").first).to_contain_text(" UTC")

    page.go_back()
    page.wait_for_function("position => scrollY === position", arg=position)
    expect(link).to_be_in_viewport()

    page.get_by_label("Search jobs").fill("  dense ")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.get_by_role("button", name="succeeded").locator("small")).to_have_text("2")


def test_a_suspended_daemon_gives_a_warning_until_it_resumes(open_dashboard, tmp_path):
    with DaemonUnderTest(tmp_path / "home") as daemon:
        page, pid = open_dashboard(daemon, "#/jobs"), daemon.client.info().pid
        os.kill(pid, signal.SIGSTOP)
        try:
            expect(page.get_by_role("alert")).to_contain_text("slurmserve daemon restart")
        finally:
            os.kill(pid, signal.SIGCONT)
        expect(page.get_by_role("alert")).to_have_count(0)


def test_every_view_fits_a_phone(stored, open_dashboard, page):
    page.set_viewport_size({"width": 360, "height": 800})
    url = open_dashboard(stored.daemon, "").url
    views = {
        "jobs": "tbody .badge",
        "sweeps": "tbody .badge.succeeded",
        f"sweeps/{stored.old}": ".results tbody .badge",
        f"jobs/{stored.jobs['fast']}": "main:has(.log div) .results tbody .badge",
        f"compare?a={stored.old}&b={stored.new}": ".results tbody .badge",
        "api": ".operation summary .quiet",
    }
    for view, selector in views.items():
        page.goto("about:blank")
        page.goto(f"{url}#/{view}")
        box = page.locator(selector).first.bounding_box()
        assert box["x"] + box["width"] <= 360, view
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view


def test_the_api_pages_commands_work(lab_daemon, open_dashboard, tmp_path):
    page = open_dashboard(lab_daemon, "docs")
    page.get_by_text("Check recipes and queue a job").click()
    page.get_by_role("button", name="SubmitRequest").click()
    expect(page.get_by_text("no valid result yet")).to_be_visible()

    def run_shell(command):
        env = lab_daemon.env | {"no_proxy": "*"}
        script = f'curl() {{ command curl -sS --fail-with-body "$@"; }}; {command}'
        process = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert process.returncode == 0, f"{command}\n{process.stdout}{process.stderr}"
        return process.stdout

    create_token, submit = page.locator(".quick-start pre").all_text_contents()
    run_shell(create_token.replace("slurmserve", " ".join(CLI)))
    recipe = lab_daemon.write_recipe({"sbatch_directives": {"begin": "now+1day"}})
    submit = submit.replace("/path/to/recipe.yaml", recipe).replace("CLUSTER", str(lab_daemon.light_cluster))
    lab_daemon.client.cancel([json.loads(run_shell(submit))["jobs"][0]["job"]])

    commands = [text for text in page.locator(".operation pre").all_text_contents() if " -X " not in text]
    assert any("/v1/selection?ref=" in command for command in commands)
    for command in commands:
        if "SWEEP" not in command and "POINT" not in command:
            run_shell(command)


def test_a_view_that_throws_shows_the_error(stored, open_dashboard, page):
    page.add_init_script("addEventListener('error', (event) => event.preventDefault())")
    page.route("**/v1/sweeps?*", lambda route: route.fulfill(json={}))
    expect(open_dashboard(stored.daemon, "#/sweeps").locator("main")).to_contain_text("This view cannot be displayed")
