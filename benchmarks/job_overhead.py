"""The time for which a job holds its nodes, beside a floor and beside srt-slurm.

    python benchmarks/job_overhead.py [--runs 3] [--reuse] [--srtctl PATH --srtctl-path DIRECTORY]

The floor is a plain batch script that starts the plan's own processes at once, and polls every 50 ms until
all workers are listed and a completion comes back. Overhead is the time held beyond the floor's and the
traffic's. Each figure is a median. With --reuse: 12 jobs over 3 deployments whose workers load for 30 s.
srt-slurm runs those once, which takes 9 minutes.
"""

import argparse
import shlex
import shutil
import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.support import srt_slurm
from benchmarks.support.timing import AllocationClock, write_common_recipe
from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.recipes import load_recipes
from orchestrator.model.placeholders import PlaceholderValues
from orchestrator.planner.binding import bind_placeholders
from orchestrator.planner.planning import build_plan
from orchestrator.planner.request import PlanRequest
from tests.support.jobs import LabJob
from tests.support.lab import get_tokenizer_directory, start_lab


def measure_floor(lab, recipe: Path, run: int) -> float:
    directory = lab.home / f"floor-{recipe.stem}-{run}"
    directory.mkdir()
    [variant] = load_recipes([str(recipe)], cwd=directory)
    cluster = load_cluster(str(lab.cluster_file), cwd=directory, env={})
    nodes = tuple(lab.nodes[:2])
    bound = bind_placeholders(
        build_plan(variant, cluster, PlanRequest(env={}, cwd=str(directory))),
        PlaceholderValues(
            hosts=nodes,
            ips=tuple(map(lab.get_node_address, nodes)),
            first_ports=(11000 + 200 * run, 11100 + 200 * run),
            public_port=8000,
            model=str(get_tokenizer_directory()),
            slurm_job_id="0",
            **dict.fromkeys(("logs", "scratch"), str(directory)),
        ),
    )
    for name, text in bound.files.items():
        (directory / name).write_text(text)
    starts = [
        shlex.join(["srun", "--overlap", "-N1", "-n1", "-w", nodes[step.nodes[0]], "env"])
        + f" {shlex.join([*(f'{name}={value}' for name, value in step.env.items()), *step.argv])} >{step.log} 2>&1 &"
        for step in bound.steps
    ]
    url, body = bound.serving.url, f'{{"model":"{bound.serving.model_name}","prompt":"hi","max_tokens":2}}'
    script = f"""#!/bin/bash
export NATS_AUTH_TOKEN=floor PATH={shlex.quote(":".join(cluster.path))}:$PATH
{chr(10).join(starts)}
listed() {{ curl -s {url}/health?instances=true | grep -o '"endpoint":"generate"' | wc -l; }}
until (( $(listed) == {len(bound.workers)} )); do sleep 0.05; done
until curl -sf -H content-type:application/json -d '{body}' {url}/v1/completions; do sleep 0.05; done
date +%s.%N >ready
kill $(jobs -p)
"""
    sbatch = ("sbatch", "--parsable", "-N2", "--exclusive", "-w", ",".join(nodes))
    job_id = lab.run_command(*sbatch, input=script, cwd=directory).stdout.strip()
    lab.clock.held_s(job_id)
    lab.wait_until_idle()
    return float((directory / "ready").read_text()) - lab.clock.allocated_at(job_id)


def measure_slurmserve(lab, recipe: Path) -> dict[str, float]:
    job = LabJob(lab, lab.run_json("submit", recipe, "--cluster", "lab")[0]["job"])
    status = job.wait_for_end()
    assert status["state"] == "succeeded", status["cause"]
    job_id = status["slurm_job_id"]
    ready_at = next(event["time"] for event in job.read_events() if event["kind"] == "ready")
    return {
        "ready": ready_at - lab.clock.allocated_at(job_id),
        "held": lab.clock.held_s(job_id),
        "warm-up": sum(point["warmup_s"] for point in status["points"]),
        "measured": sum(point["measured_s"] for point in status["points"]),
    }


def measure_peer(peer: srt_slurm.SrtSlurm, recipe: Path) -> dict[str, float]:
    job_id = peer.apply(recipe)
    held = peer.lab.clock.held_s(job_id)
    peer.lab.wait_until_idle()
    results = peer.results(job_id)
    assert len(results) == 3, f"srt-slurm failed: see {peer.logs(job_id)}"
    return {"held": held, "measured": sum(result["duration"] for result in results)}


def compute_medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: median(run[key] for run in runs) for key in runs[0]}


def compare_single_job(lab, peer: srt_slurm.SrtSlurm | None, workers: int, runs: int) -> None:
    recipe = write_common_recipe(lab.home / f"{workers}p{workers}d.yaml", workers)
    pairs = [({"floor": measure_floor(lab, recipe, run)} | measure_slurmserve(lab, recipe)) for run in range(runs)]
    our = compute_medians(pairs)
    beyond = our["held"] - our["floor"] - our["warm-up"] - our["measured"]
    print(f"{workers}+{workers} workers: floor {our['floor']:.2f} s")
    print(f"  slurmserve  ready {our['ready']:.2f} s = {our['ready'] / our['floor']:.2f}x the floor (goal 1.3x)")
    print(f"  slurmserve  held {our['held']:.1f} s, measured {our['measured']:.1f} s, overhead {beyond:.2f} s")
    if peer:
        its = compute_medians([measure_peer(peer, recipe) for _ in range(runs)])
        # It does not record its warm-up's length. It sends the same requests, and more and longer trials.
        its_beyond = its["held"] - our["floor"] - our["warm-up"] - its["measured"]
        print(f"  srt-slurm   held {its['held']:.1f} s, measured {its['measured']:.1f} s, overhead {its_beyond:.1f} s")
        print(f"  overhead: {beyond / its_beyond:.3f} of srt-slurm's (goal 0.2)")


def measure_sweep(lab, directory: Path) -> tuple[int, float]:
    """Its bring-ups and its node-seconds, with no prompts left from an earlier run."""
    cluster = load_cluster(str(lab.cluster_file), cwd=directory, env={})
    shutil.rmtree(Path(cluster.cache_dir, "prompts"), ignore_errors=True)
    jobs = [job["job"] for job in lab.run_json("submit", directory, "--cluster", "lab")]
    # One wait for all: looking at each job as it ends would take a core from those that follow.
    lab.run_cli("wait", *jobs)
    statuses = lab.run_json("status", *jobs)
    assert [status["state"] for status in statuses] == ["succeeded"] * 12
    allocations = {attempt["slurm_job_id"] for status in statuses for attempt in status["attempts"]}
    node_s = 2 * sum(lab.clock.held_s(job_id) for job_id in allocations)
    lab.wait_until_idle()
    return sum(status["account"]["bring_ups"] for status in statuses), node_s


def compare_sweep(lab, peer: srt_slurm.SrtSlurm | None, runs: int) -> None:
    (directory := lab.home / "sweep").mkdir()
    for deployment in range(3):
        engine = {"startup_time": 30, "enable_prefix_caching": False, "max_num_seqs": 64 << deployment}
        for job in range(4):
            layer = {"engine": engine, "benchmark": {"isl": 128 + 64 * job}}
            write_common_recipe(directory / f"d{deployment}-{job}.yaml", 1, layer)
    print("12 jobs over 3 deployments")
    sweeps = [measure_sweep(lab, directory) for _ in range(runs)]
    for bring_ups, node_s in sweeps:
        print(f"  slurmserve  {bring_ups} bring-ups, {node_s:.1f} node-seconds", flush=True)
    if peer:
        its = 2 * sum(measure_peer(peer, recipe)["held"] for recipe in sorted(directory.iterdir()))
        print(f"  srt-slurm   12 bring-ups, {its:.0f} node-seconds")
        shares = [node_s / its for _, node_s in sweeps]
        print(f"  node-seconds: {median(shares):.3f} of srt-slurm's, at worst {max(shares):.3f} (goal 0.25)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--reuse", action="store_true")
    srt_slurm.add_arguments(parser)
    arguments = parser.parse_args()
    with start_lab(2, rootless=False) as lab:
        lab.clock = AllocationClock(lab)
        peer = srt_slurm.SrtSlurm(lab, arguments) if arguments.srtctl else None
        if arguments.reuse:
            compare_sweep(lab, peer, arguments.runs)
        else:
            for workers in (1, 4):
                compare_single_job(lab, peer, workers, arguments.runs)


if __name__ == "__main__":
    main()
