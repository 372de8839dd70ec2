"""The history's views on 10,000 runs with 100,000 points, beside the dashboard's view of the nodes.

    python benchmarks/history_speed.py [--runs 10000]

One recipe has a tenth of the runs, and the others have 30 each. The records are written directly, as the daemon writes
them, with the facts of a full recipe. "First" is the first request after the daemon has started.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.daemon_scale import read_cpu_seconds
from benchmarks.page_timing import open_dashboard
from orchestrator.cli.output import format_table
from orchestrator.model.codec import FORMAT, encode_json
from orchestrator.model.history import RecordedPoint, RecordedRun
from orchestrator.report.differences import get_implied_facts
from orchestrator.report.runs import flatten_provenance
from tests.support.outputs import build_recipe
from tests.support.service import DaemonUnderTest
from tests.support.stored_sweeps import build_curve

CONCURRENCIES = [2**exponent for exponent in range(10)]
RUNS_PER_RECIPE = 30
REPEAT_COUNT = 3


def write_records(directory: Path, run_count: int) -> None:
    """Every tenth run has a new image, and every second image is slower."""
    directory.mkdir(parents=True)
    generator, start = random.Random(0), time.time() - 3600 * run_count
    for index in range(run_count):
        name = "long" if index < run_count // 10 else f"recipe-{index // RUNS_PER_RECIPE}"
        recipe = build_recipe(name, image=f"engine:0.{index // 10}")
        points = [
            RecordedPoint(
                label=f"1024/1024 at concurrency {concurrency}",
                verdict="valid",
                concurrency=concurrency,
                metrics=build_curve([concurrency], base_ms=(8 + index // 10 % 2) * generator.gauss(1, 0.01))[0],
            )
            for concurrency in CONCURRENCIES
        ]
        facts = get_implied_facts() | flatten_provenance({"recipe": recipe})
        run = RecordedRun(
            name=name, source="", measured_at=start + 3600 * index, engine_kind="real", facts=facts, points=points
        )
        (directory / f"import-{index:012}.json").write_bytes(encode_json({"format": FORMAT, "run": run}))


def time_views(service: DaemonUnderTest, run_count: int) -> list[tuple[str, ...]]:
    """From asking for the page until its data is in the document and a frame has been drawn."""
    views = {
        "the nodes": ("nodes", ".card"),
        "the recipe list": ("history", "tbody tr"),
        "a search of the recipes": ("history?search=long", "tbody tr"),
        f"a recipe of {RUNS_PER_RECIPE} runs": (f"history/import-{run_count // 2:012}", ".runs tbody tr"),
        f"a recipe of {run_count // 10} runs": (f"history/import-{0:012}", ".runs tbody tr"),
    }
    rows, baseline_ms = list[tuple[str, ...]](), 0.0
    with open_dashboard(service) as timer:

        def time_view(route: str, selector: str) -> tuple[float, float]:
            cpu_s = read_cpu_seconds(pid := service.client.info().pid)
            return timer.time_view(f"/{route}", selector), 1000 * (read_cpu_seconds(pid) - cpu_s)

        for name, view in views.items():
            service.run("daemon", "restart")
            service.get_url()
            first = time_view(*view)
            later = [
                statistics.median(each) for each in zip(*(time_view(*view) for _ in range(REPEAT_COUNT)), strict=True)
            ]
            baseline_ms = baseline_ms or later[0]
            rows.append((name, *(f"{value:.0f}" for value in (*first, *later)), f"{later[0] / baseline_ms:.1f}x"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    run_count = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name, DaemonUnderTest((root := Path(name)) / "home") as service:
        write_records(root / "jobs/.history", run_count)
        (root / "cluster.yaml").write_text(f"jobs_dir: {root}/jobs\n")
        service.client.attach(str(root / "cluster.yaml"), cwd=name, env={})
        cpu_s = read_cpu_seconds(pid := service.client.info().pid)
        service.run("history", "--limit", "1")
        print(f"Rebuilding the index took {read_cpu_seconds(pid) - cpu_s:.1f} CPU-seconds of the daemon.\n", flush=True)
        header = ("VIEW", "FIRST MS", "FIRST DAEMON CPU MS", "LATER MS", "LATER DAEMON CPU MS", "LATER/NODES")
        print(format_table(header, time_views(service, run_count)))


if __name__ == "__main__":
    main()
