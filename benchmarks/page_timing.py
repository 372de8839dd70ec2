"""Times the dashboard's views in Chromium."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Error, Page, sync_playwright

from tests.support.service import DaemonUnderTest

MAX_LOAD_COUNT = 20
TIMEOUT_MS = 60_000
NETWORK_CHANGED = "net::ERR_NETWORK_CHANGED"
# Resolves with the time of the first frame that shows the selector, or with null once a script has failed to load.
WAIT_SCRIPT = """([selector, timeoutMs]) => new Promise((resolve, reject) => {
    const check = () => {
        if (document.querySelector(selector)) requestAnimationFrame(() => resolve(performance.now()));
        else if (window.hasLoadError) resolve(null);
        else if (performance.now() > timeoutMs) reject(new Error(`no ${selector} in: ${document.body.innerText}`));
        else requestAnimationFrame(check);
    };
    check();
})"""


class PageTimer:
    def __init__(self, page: Page, url: str) -> None:
        self._page = page
        self._url = url
        self._failures: list[str] = []
        page.add_init_script("addEventListener('error', () => (window.hasLoadError = true), true)")
        page.on("requestfailed", lambda request: self._failures.append(str(request.failure)))

    def clear_cache(self) -> None:
        self._page.context.new_cdp_session(self._page).send("Network.clearBrowserCache")

    def time_view(self, route: str, selector: str) -> float:
        """Return the milliseconds from asking for the page until a frame with `selector` has been drawn.

        Chromium aborts its requests whenever a network link changes, as when a lab starts. Such a load is repeated.
        """
        for _ in range(MAX_LOAD_COUNT):
            self._page.goto("about:blank")
            self._failures.clear()
            try:
                self._page.goto(f"{self._url}/#{route}", wait_until="commit")
            except Error as error:
                if NETWORK_CHANGED in error.message:
                    continue
                raise
            elapsed_ms = self._page.evaluate(WAIT_SCRIPT, [selector, TIMEOUT_MS])
            if elapsed_ms and NETWORK_CHANGED not in self._failures:
                return float(elapsed_ms)
            print(f"Loading the page again after {set(self._failures)}", file=sys.stderr)
        raise RuntimeError(f"the page failed to load {MAX_LOAD_COUNT} times")


@contextmanager
def open_dashboard(service: DaemonUnderTest) -> Iterator[PageTimer]:
    """Yield a timer for a signed-in tab. The daemon keeps its port over restarts."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        timer = PageTimer(page, service.get_url())
        timer.time_view(f"token={service.create_token()}", "#daemon span")
        yield timer
