"""Every route, command and dashboard view, on one job and then on 10,000 jobs with a 1 GB log.

    python benchmarks/interfaces.py [--jobs 10000] [--log-mb 1000]

The jobs are copies of one that really ran on a lab. Each figure is a median. Commands are timed as whole
processes, and stated as multiples of `python -c "import httpx"`, which runs in turn with them.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

from benchmarks.daemon_scale import clone_job, time_action
from orchestrator.cli.output import format_table
from orchestrator.model.job import JobView
from tests.support.jobs import write_recipe
from tests.support.lab import start_lab
from tests.support.service import DaemonUnderTest

LINE = b"2026-01-01 00:00:00 INFO Decode batch, #running-req: 256, #token: 1048576, token usage: 0.42, ok\n"
STEP = "decode-0"
BASELINE = 'python -c "import httpx"'
SLOW_S = 1.0


def median_ms(action: Callable[[], object], runs: int = 7) -> float:
    first = time_action(action)
    return 1000 * (first if first > SLOW_S else statistics.median(time_action(action) for _ in range(runs)))


def time_routes(service: DaemonUnderTest, job: JobView, sweep: str, last_line: int) -> dict[str, float]:
    values = {"JOB": job.job, "SWEEP": sweep, "POINT": job.points[0].point, "LAST": str(last_line)}
    routes = [
        *("/healthz", "/metrics", "/openapi.json", "/v1/daemon", "/v1/revision", "/v1/nodes", "/v1/images"),
        *("/v1/jobs", "/v1/jobs?state=failed", "/v1/jobs?search=nothing", "/v1/jobs?limit=1000"),
        *("/v1/sweeps", "/v1/sweeps/SWEEP", "/v1/selection?ref=SWEEP", "/v1/jobs/JOB"),
        *(f"/v1/jobs/JOB/{part}" for part in ("events", "why", "plan", "results", "results/POINT", "logs")),
        *(f"/v1/jobs/JOB/logs/{STEP}?{query}" for query in ("offset=-65536", "line=LAST")),
    ]
    times = {}
    with service.connect_socket() as http:
        for route in routes:
            path = route
            for name, value in values.items():
                path = path.replace(name, value)
            times[f"GET {route}"] = median_ms(lambda path=path: http.get(path).raise_for_status())
        for route in ("/v1/jobs/JOB/cancel", "/v1/nodes/clear"):
            post = partial(http.post, route.replace("JOB", job.job), json={"nodes": []})
            times[f"POST {route}"] = median_ms(lambda post=post: post().raise_for_status())
    return times


def time_commands(service: DaemonUnderTest, job: JobView, sweep: str) -> tuple[dict[str, float], dict[str, float]]:
    """Each command's time, and its ratio to the baseline."""
    commands = [
        *("status", "status JOB", "status SWEEP", "status --all", "sweeps", "results JOB", "results SWEEP"),
        *("wait JOB", "why JOB", "cancel JOB", "nodes", "daemon status", "gc --dry-run --older-than 0s"),
        *(f"logs JOB {STEP} -n 100", f"logs JOB {STEP}", "daemon restart"),
    ]
    run = partial(subprocess.run, env=service.env, check=True, stdout=subprocess.DEVNULL)
    baseline = partial(run, [sys.executable, "-c", "import httpx"])
    times, ratios = {BASELINE: median_ms(baseline)}, {}
    for command in commands:
        words = command.replace("JOB", job.job).replace("SWEEP", sweep).split()
        action = partial(run, [Path(sys.executable).with_name("slurmserve"), *words])
        pairs = [(time_action(action), time_action(baseline))]
        pairs += [(time_action(action), time_action(baseline)) for _ in range(4 * (pairs[0][0] < SLOW_S))]
        measured, baseline_result = map(statistics.median, zip(*pairs, strict=True))
        times[command], ratios[command] = 1000 * measured, measured / baseline_result
    return times, ratios


def time_dashboard(service: DaemonUnderTest, browser: Browser, job: JobView) -> dict[str, float]:
    """From asking for the page until its data is drawn."""
    page = browser.new_page()
    url = service.get_url()
    page.goto(f"{url}/#token={service.create_token()}")

    def load(view: str, drawn: str) -> None:
        page.goto("about:blank")
        page.goto(f"{url}/#/{view}")
        page.locator(drawn).first.wait_for()

    def open_log() -> None:
        page.get_by_title(f"Show the log of {STEP}").click()
        page.locator(".log div", has_text="#running-req").first.wait_for()

    views = {"jobs": "tbody tr", "sweeps": "tbody tr", "jobs/JOB": ".log div"}
    times = {
        f"dashboard #/{view}": median_ms(partial(load, view.replace("JOB", job.job), drawn), runs=3)
        for view, drawn in views.items()
    }
    return times | {f"dashboard, opening the log of {STEP}": 1000 * time_action(open_log)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--log-mb", type=int, default=1000)
    options = parser.parse_args()

    with start_lab(2) as lab, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        service = DaemonUnderTest(lab.home, lab.env)
        recipe = write_recipe(lab.home, {"benchmark": {"concurrencies": [1, 2, 4]}})
        job = service.client.job(service.json("submit", recipe, "--cluster", "lab", "--wait")[0]["job"])
        log = Path(next(step.log for step in job.steps if step.name == STEP))
        columns = []
        for copies, lines in ((1, 100), (options.jobs - 1, options.log_mb * 10**6 // len(LINE))):
            service.run("daemon", "stop")
            for directory in Path(job.directory).parent.glob("[a-z]*/"):
                if directory.name != job.job and (directory / "job.json").exists():
                    shutil.rmtree(directory)
            clone_job(Path(job.directory), copies)
            with log.open("wb") as file:
                file.writelines(LINE * min(10_000, lines - at) for at in range(0, lines, 10_000))
            sweep = service.client.sweeps().sweeps[0].sweep
            times, ratios = time_commands(service, job, sweep)
            times |= time_routes(service, job, sweep, lines) | time_dashboard(service, browser, job)
            columns.append(times)

    small, large = columns
    rows = [
        (name, f"{small[name]:.1f}", f"{large[name]:.1f}", f"{large[name] / small[name]:.1f}x", ratio)
        for name in small
        for ratio in [f"{ratios[name]:.2f}x" if name in ratios else None]
    ]
    print(format_table(("", "SMALL MS", "LARGE MS", "LARGE/SMALL", "LARGE/HTTPX"), rows))
    print(f"\n`slurmserve status` takes {ratios['status']:.2f}x {BASELINE} (goal 2x)")


if __name__ == "__main__":
    main()
