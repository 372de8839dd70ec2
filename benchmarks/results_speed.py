"""The dashboard's views on 10,000 jobs with 100,000 points, `report` and `compare` on 500 jobs, and a 1 GB search.

    python benchmarks/results_speed.py [--jobs 10000] [--log-mb 1000] [--only views|reports|search]

The jobs are copies of one that really ran on a lab, with ten points each. Two sweeps of 500 jobs and two of 24 have
all their files. The others have no logs or result files. "First" is the first request after the daemon has started.
"Uncached" is a later one with an empty browser cache, as after an upgrade.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

from benchmarks.daemon_scale import read_cpu_seconds, time_action
from benchmarks.interfaces import LINE, STEP
from benchmarks.page_timing import open_dashboard
from orchestrator.cli.output import format_table
from tests.support.jobs import write_recipe
from tests.support.lab import start_lab
from tests.support.service import DaemonUnderTest
from tests.support.stored_sweeps import StoredSweepWriter, build_curve

CONCURRENCIES = [2**exponent for exponent in range(10)]
LARGE_SWEEP_SIZE = 500
SMALL_SWEEP_SIZE = 24
RUN_COUNT = 3
IDLE_CPU_S = 0.015
# The format of Dynamo's frontend. Escape codes are 40% of the bytes.
COLORED_LINE = (
    b"\x1b[2m2026-01-01T00:00:00.184580Z\x1b[0m \x1b[32m INFO\x1b[0m \x1b[2mdynamo_llm::http::service\x1b[0m"
    b"\x1b[2m:\x1b[0m response sent \x1b[3mstatus\x1b[0m\x1b[2m=\x1b[0m200 "
    b"\x1b[3mlatency_ms\x1b[0m\x1b[2m=\x1b[0m1250\n"
)

type TableRow = tuple[str, ...]


class StoredJobs:
    """A daemon that serves the copies."""

    def __init__(self, home: Path, template: Path, job_count: int) -> None:
        self.jobs_directory = home / "jobs"
        writer = StoredSweepWriter(template, self.jobs_directory)

        def write_sweep(name: str, size: int, **options: object) -> tuple[str, dict[str, str]]:
            curves = {
                f"variant-{index}": build_curve(CONCURRENCIES, base_ms=5 + index % 23, slope_ms=0.02 + index % 7 / 50)
                for index in range(size)
            }
            return writer.write_sweep(name, curves, **options)

        for start in range(2 * (LARGE_SWEEP_SIZE + SMALL_SWEEP_SIZE), job_count, 100):
            write_sweep(f"records {start}", min(100, job_count - start), has_files=False)
        new_image = {"recipe": {"model": {"container": "new"}}}
        self.large_a, self.large_a_jobs = write_sweep("large a", LARGE_SWEEP_SIZE)
        self.large_b, self.large_b_jobs = write_sweep("large b", LARGE_SWEEP_SIZE, provenance=new_image)
        self.small_a, jobs = write_sweep("small a", SMALL_SWEEP_SIZE)
        self.small_b, _ = write_sweep("small b", SMALL_SWEEP_SIZE, provenance=new_image)
        self.job = jobs["variant-0"]
        self.service = DaemonUnderTest(home / "daemon")
        (cluster := home / "copies.yaml").write_text(yaml.safe_dump({"jobs_dir": str(self.jobs_directory)}))
        self.service.client.attach(str(cluster), cwd=str(home), env={})

    def restart_daemon(self) -> int:
        """Return the process id of a new daemon, once it has finished indexing and is idle."""
        self.service.run("daemon", "restart")
        pid, previous_s = self.service.client.info().pid, -1.0
        while (cpu_s := read_cpu_seconds(pid)) - previous_s > IDLE_CPU_S:
            previous_s = cpu_s
            time.sleep(0.5)
        return pid

    def link_jobs(self, name: str, jobs: dict[str, str]) -> str:
        """Return a new directory with links to the directories of `jobs`."""
        (directory := self.jobs_directory.with_name(name)).mkdir()
        for job in jobs.values():
            (directory / job).symlink_to(self.jobs_directory / job)
        return str(directory)


def time_views(stored: StoredJobs) -> Iterator[TableRow]:
    """From asking for the page until its data is in the document and a frame has been drawn."""
    service, results = stored.service, ".results tbody tr"
    views = {
        "the job list": ("jobs", "tbody tr"),
        "a search of the jobs": ("jobs?search=variant-499", "tbody tr"),
        "the sweep list": ("sweeps", "tbody tr"),
        "a job": (f"jobs/{stored.job}", f"main:has({results}) .log div"),
        "a sweep of 24 jobs": (f"sweeps/{stored.small_a}", results),
        "a sweep of 500 jobs": (f"sweeps/{stored.large_a}", results),
        "a comparison of 24 jobs": (f"compare?a={stored.small_a}&b={stored.small_b}", results),
        "a comparison of 500 jobs": (f"compare?a={stored.large_a}&b={stored.large_b}", ".below"),
        "the nodes": ("nodes", ".card"),
        "the API": ("api", ".operation"),
    }
    yield "VIEW", "FIRST MS", "LATER MS", "UNCACHED MS", "LATER/NODES"
    times = {}
    with open_dashboard(service) as timer:
        for name, (route, selector) in views.items():
            stored.restart_daemon()
            first_ms, *later_ms = (timer.time_view(f"/{route}", selector) for _ in range(1 + RUN_COUNT))
            timer.clear_cache()
            times[name] = first_ms, statistics.median(later_ms), timer.time_view(f"/{route}", selector)
    for name, view_times in times.items():
        yield name, *(f"{time_ms:.0f}" for time_ms in view_times), f"{view_times[1] / times['the nodes'][1]:.1f}x"


def time_reports(stored: StoredJobs) -> Iterator[TableRow]:
    """The CPU time of the command and of a restarted daemon, beside that of `json.load` on the same result files."""
    service, output = stored.service, stored.jobs_directory.with_name("report")
    directory_a, directory_b = stored.link_jobs("a", stored.large_a_jobs), stored.link_jobs("b", stored.large_b_jobs)

    def measure_cpu_s(action: Callable[[], object]) -> float:
        pid = stored.restart_daemon()
        before = read_cpu_seconds(pid) + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        action()
        return read_cpu_seconds(pid) + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    script = f"import glob, json\nfor path in glob.glob('{directory_a}/*/*/1/logs/sa*/*'): json.load(open(path))"
    baseline_s = measure_cpu_s(partial(subprocess.run, [sys.executable, "-c", script], check=True))
    commands = {
        "report SWEEP -o HTML": ("report", stored.large_a, "-o", f"{output}.html"),
        "report SWEEP -o CSV": ("report", stored.large_a, "-o", f"{output}.csv"),
        "report DIRECTORY -o HTML": ("report", directory_a, "-o", f"{output}.html"),
        "compare SWEEP SWEEP": ("compare", stored.large_a, stored.large_b, "--max-regression", "3"),
        "compare DIRECTORY DIRECTORY": ("compare", directory_a, directory_b, "--max-regression", "3"),
    }
    yield "500 JOBS A SIDE", "CPU S", "CPU/JSON.LOAD"
    for name, arguments in commands.items():
        cpu_s = statistics.median(measure_cpu_s(partial(service.run, *arguments)) for _ in range(RUN_COUNT))
        yield name, f"{cpu_s:.2f}", f"{cpu_s / baseline_s:.1f}x"


def time_search(stored: StoredJobs, log_mb: int, line: bytes) -> Iterator[TableRow]:
    """`logs --grep` for the last line beside `grep -n`, and the slowest `/healthz` during the search."""
    service = stored.service
    log = Path(next(step.log for step in service.client.job(stored.job).steps if step.name == STEP))
    with log.open("wb") as file:
        file.writelines(line * 10_000 for _ in range(log_mb * 100 // len(line)))
        file.write(b"WARN the KV cache is full after 31 s\n")
    title = f"SEARCH OF {log_mb} MB{', COLOURED' if line == COLORED_LINE else ''}"
    yield title, "S", "S/GREP", "DAEMON CPU S", "SLOWEST HEALTHZ MS"
    for pattern in ("WARN", r"(WARN|ERROR).* [0-9]+ s$", "(.*a)+.*full"):
        latencies, is_done, pid = list[float](), threading.Event(), stored.restart_daemon()

        def poll_health(latencies: list[float] = latencies, is_done: threading.Event = is_done) -> None:
            with service.connect_socket() as http:
                while not is_done.is_set():
                    latencies.append(time_action(partial(http.get, "/healthz")))
                    time.sleep(0.02)

        (poller := threading.Thread(target=poll_health)).start()
        cpu_s = read_cpu_seconds(pid)
        search_s = time_action(partial(service.run, "logs", stored.job, "--grep", pattern))
        cpu_s = read_cpu_seconds(pid) - cpu_s
        is_done.set()
        poller.join()
        grep_s = time_action(partial(subprocess.run, ["grep", "-nE", pattern, log], capture_output=True, check=True))
        yield pattern, f"{search_s:.2f}", f"{search_s / grep_s:.1f}x", f"{cpu_s:.2f}", f"{1000 * max(latencies):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--log-mb", type=int, default=1000)
    parser.add_argument("--only", choices=("views", "reports", "search"))
    options = parser.parse_args()

    with start_lab(2) as lab:
        [job] = lab.run_json("submit", write_recipe(lab.home), "--cluster", "lab", "--wait")
        stored = StoredJobs(lab.home / "copies", Path(job["directory"]), options.jobs)
        sections = {
            "views": [time_views],
            "reports": [time_reports],
            "search": [partial(time_search, log_mb=options.log_mb, line=line) for line in (LINE, COLORED_LINE)],
        }
        with stored.service:
            for name in [options.only] if options.only else sections:
                for header, *rows in (time_section(stored) for time_section in sections[name]):
                    print(format_table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
