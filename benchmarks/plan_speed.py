"""Times `slurmserve plan`, as a whole process, beside srt-slurm's `srtctl dry-run`.

    python benchmarks/plan_speed.py --srtctl PATH --cluster srtslurm.yaml --recipe RECIPE --corpus DIRECTORY

RECIPE is one schema 1 recipe that both tools accept, and DIRECTORY holds many. Without --srtctl, the baseline is
a Python that only starts.

    python benchmarks/plan_speed.py --points DIRECTORY

measures the planner's CPU time in one process, beside the time that PyYAML's C loader needs to read the same files.
DIRECTORY has a `recipes/NAME/` of recipes for each `clusters/NAME.yaml`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.recipes import Rejected, load_recipes
from orchestrator.planner.planning import build_plans
from orchestrator.planner.request import PlanRequest

RUNS = 5


@dataclass(frozen=True)
class TimedRun:
    seconds: float
    megabytes: float
    lines: int


def run_once(argv: list[str | Path], env: dict[str, str], *, may_refuse: bool) -> TimedRun:
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        child = subprocess.Popen(argv, env=env, stdout=output, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        if child.returncode not in (0, int(may_refuse)):
            sys.exit(f"{argv} exited with {child.returncode}:\n{output.read()[-2000:].decode()}")
        return TimedRun(seconds, usage.ru_maxrss / 1024, sum(1 for _ in output))


def plan_points(directory: Path) -> list[bool]:
    """Load and plan every recipe, and return whether each has a plan."""
    env, outcomes = dict(os.environ), []
    request = PlanRequest(env=env, cwd=str(directory))
    for cluster_file in sorted(directory.glob("clusters/*.yaml")):
        cluster = load_cluster(str(cluster_file), cwd=directory, env=env)
        variants = load_recipes([f"recipes/{cluster_file.stem}"], cwd=directory)
        outcomes += [not isinstance(result, Rejected) for result in build_plans(variants, cluster, request)]
    return outcomes


def measure_points(directory: Path) -> None:
    planning_times, parsing_times = [], []
    for _ in range(RUNS):
        started = time.process_time()
        outcomes = plan_points(directory)
        planned = time.process_time()
        for file in directory.rglob("*.yaml"):
            yaml.load(file.read_text(), yaml.CSafeLoader)
        planning_times.append(planned - started)
        parsing_times.append(time.process_time() - planned)
    if not outcomes:
        sys.exit(f"{directory} has no clusters/NAME.yaml")
    planning_s, parsing_s = statistics.median(planning_times), statistics.median(parsing_times)
    print(f"{sum(outcomes)} of {len(outcomes)} variants planned; medians of {RUNS} runs")
    print(f"load and plan {planning_s:.2f} CPU-s, {planning_s / parsing_s:.2f}x PyYAML's {parsing_s:.2f} CPU-s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--srtctl", type=Path)
    for name in ("--cluster", "--recipe", "--corpus", "--points"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    if arguments.points:
        measure_points(arguments.points.resolve())
        return
    if not (arguments.cluster and arguments.recipe and arguments.corpus):
        parser.error("give --points, or all of --cluster, --recipe and --corpus")
    env = os.environ | {"SRTSLURM_CONFIG": str(arguments.cluster), "SLURMSERVE_CLUSTER": str(arguments.cluster)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    plan = [Path(sys.executable).with_name("slurmserve"), "plan"]
    peer = "srtctl dry-run" if arguments.srtctl else "python -c pass"
    cases = {
        peer: [arguments.srtctl, "dry-run", "-f", arguments.recipe] if arguments.srtctl else [sys.executable, "-c", ""],
        "plan RECIPE": [*plan, arguments.recipe],
        "plan RECIPE --json": [*plan, arguments.recipe, "--json"],
        "plan DIRECTORY": [*plan, arguments.corpus],
        "plan DIRECTORY --json": [*plan, arguments.corpus, "--json"],
    }
    # In turns, so that a busy moment costs all of them alike. The first turn warms the caches.
    turns = [
        {name: run_once(argv, env, may_refuse="DIRECTORY" in name) for name, argv in cases.items()}
        for _ in range(RUNS + 1)
    ][1:]
    medians = {name: statistics.median(turn[name].seconds for turn in turns) for name in cases}
    print(f"{turns[0]['plan DIRECTORY --json'].lines} variants in the directory; medians of {RUNS} runs")
    for name, seconds in medians.items():
        megabytes = max(turn[name].megabytes for turn in turns)
        print(f"{name:<20} {seconds:6.3f} s  {seconds / medians[peer]:6.2f}x {peer}  {megabytes:4.0f} MB")


if __name__ == "__main__":
    main()
