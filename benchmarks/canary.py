"""What a canary saves on a planted regression, and how often it raises a false alarm.

    python benchmarks/canary.py [--reruns 10] [--max-regression 5]

The sweep has 4 variants of 6 concurrencies each, on Dynamo's mocker. The regression lowers the mocker's speed by 15%.
The lab has one node: jobs that compete for the CPU would make the baseline slower and more expensive.
An unchanged rerun is cancelled once its canary has passed. Run it on a quiet machine.
"""

import argparse
import sys
from pathlib import Path

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.support.daemon_harness import create_serving_recipe, create_sweep
from tests.support.lab import get_tokenizer_directory, start_lab

SPEEDUP_RATIO = 0.25
REGRESSION = 0.15


def write_sweep(path: Path, speedup_ratio: float) -> Path:
    base = create_serving_recipe(get_tokenizer_directory(), isl=256, osl=64, concurrencies=[1, 2, 4, 8, 16, 32])
    base["engine"]["speedup_ratio"] = speedup_ratio
    base["benchmark"]["num_warmup_mult"] = 0
    variants = {f"b{size}": {"name": f"b{size}", "engine": {"max_num_seqs": size}} for size in (32, 64, 128, 256)}
    path.write_text(yaml.safe_dump(create_sweep(base, **variants), sort_keys=False))
    return path


def run_sweep(lab, recipe: Path, *options: str) -> tuple[int, list[dict]]:
    """Return the exit status of `submit`, and the jobs once they have stopped."""
    result = lab.run_cli("submit", recipe, "--cluster", "lab", *options, check=False, timeout=900)
    sweep = lab.run_json("sweeps")[0]["sweep"]
    if "--wait" not in options:
        lab.run_cli("cancel", sweep, check=False)
    jobs = lab.run_json("wait", sweep, check=False)
    lab.wait_until_idle()
    return result.returncode, jobs


def format_changes(baseline: list[dict], jobs: list[dict]) -> str:
    """Return the change in throughput at each valid point of `jobs`."""
    old, new = (
        {
            f"{job['name']} {point['point']}": point["metrics"]["output_throughput"]
            for job in sweep
            for point in job["points"]
            if point["verdict"] == "valid"
        }
        for sweep in (baseline, jobs)
    )
    return ", ".join(f"{label} {value / old[label] - 1:+.1%}" for label, value in new.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reruns", type=int, default=10)
    parser.add_argument("--max-regression", default="5")
    options = parser.parse_args()
    with start_lab(1) as lab:
        recipe = write_sweep(lab.home / "sweep.yaml", SPEEDUP_RATIO)
        status, baseline = run_sweep(lab, recipe, "--wait")
        assert status == 0 and sum(len(job["points"]) for job in baseline) == 24
        canary_options = ("--baseline", baseline[0]["sweep"], "--max-regression", options.max_regression)

        slower = write_sweep(lab.home / "slower.yaml", SPEEDUP_RATIO * (1 - REGRESSION))
        status, jobs = run_sweep(lab, slower, "--wait", *canary_options)
        used_s, full_s = (sum(job["account"]["node_s"] for job in sweep) for sweep in (jobs, baseline))
        print(f"Planted regression: exit status {status}, {'; '.join(jobs[0]['canary']['findings'])}")
        print(f"  {used_s:.1f} of {full_s:.1f} node-seconds = {used_s / full_s:.2f} (goal 0.2)", flush=True)

        alarm_count = 0
        for _ in range(options.reruns):
            status, jobs = run_sweep(lab, recipe, *canary_options)
            canary = jobs[0]["canary"]
            assert status == (canary["verdict"] != "passed"), f"submit exited with {status}, and the canary is {canary}"
            alarm_count += status
            print(f"Rerun {canary['verdict']}: {format_changes(baseline, jobs)}", *canary["findings"], flush=True)
        print(f"Unchanged reruns: {alarm_count} alarms in {options.reruns} (goal 0)")


if __name__ == "__main__":
    main()
