"""The log viewer and its search, in Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.service import HTML_INJECTION, SECRET

pytestmark = pytest.mark.lab


def get_log_path(stored, job, step):
    return Path(next(each.log for each in stored.daemon.client.job(job).steps if each.name == step))


def test_search_jumps_to_a_match_and_pages_have_whole_numbered_lines(stored, open_dashboard):
    job = stored.jobs["dense"]
    lines = [f"\x1b[32mline {number}\x1b[0m {'x' * 70}" for number in range(1, 100_001)]
    lines[41_999] = f"planted WARNING {HTML_INJECTION} {SECRET}"
    (log := get_log_path(stored, job, "decode-0")).write_text("\n".join(lines) + "\n")
    page = open_dashboard(stored.daemon, f"#/jobs/{job}", scope="read")
    rows = page.locator(".log div")

    page.get_by_label("Search logs").fill("planted warn")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="decode-0:42000").click()
    expect(page.locator('.log .marked[data-line="42000"]')).to_contain_text(f"{HTML_INJECTION} ***")
    assert page.locator("main img").count() == 0

    page.get_by_role("button", name="Start", exact=True).click()
    expect(rows.first).to_have_attribute("data-line", "1")
    page.get_by_role("button", name="Later").click()
    expect(rows.first).to_have_attribute("data-line", "501")
    expect(rows.first).to_have_text(f"line 501 {'x' * 70}")

    page.get_by_label("Go to line").fill("500000")
    page.keyboard.press("Enter")
    expect(page.get_by_text("There is no line 500,000: the log has 100,000 lines")).to_be_visible()
    expect(rows.last).to_have_attribute("data-line", "100000")
    page.locator(".log").scroll_into_view_if_needed()
    expect(rows.last).to_be_in_viewport()

    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert Path(download.value.path()).read_text() == log.read_text().replace(SECRET, "*" * len(SECRET))

    page.get_by_label("Regex").check()
    page.get_by_label("Search logs").fill("(unclosed")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("The pattern is not valid")


def test_removed_logs_give_a_note(stored, open_dashboard):
    job = stored.new_jobs["dense"]
    for path in stored.daemon.client.gc(older_than_s=0, dry_run=True).paths:
        if job in path:
            Path(path).unlink()
    page = open_dashboard(stored.daemon, f"#/jobs/{job}")

    expect(page.get_by_text("The serving logs of this attempt were removed")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_title("Show the log of etcd").click()
    expect(page.get_by_text("It was removed.")).to_be_visible()
