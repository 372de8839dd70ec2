"""The cost of a bring-up, with real engines on the CPU, beside srt-slurm 3.2.

    python benchmarks/bring_up.py CASE... [--size-gb 4] [--latency-ms 10] [--srtctl PATH]

cold      One job whose checkpoint is on a slow filesystem and not cached, from its allocation until it is ready.
fresh     Four jobs with one model, different flags and a fresh server each: node-seconds outside measuring.
compile   Two vLLM bring-ups with torch.compile: the number of compiler runs in each.
shared    12 jobs over 3 SGLang deployments with prefix caching: bring-ups, and each point beside a fresh server's.
local     One job whose checkpoint is on the local disk and not cached, with and without prefetch and caches.
all       All of these. `cold` and `fresh` share srt-slurm's first job.

It needs root, a C and C++ compiler, and libfuse3-dev. The lab has one node.
"""

import argparse
import sys
from functools import cached_property
from pathlib import Path
from statistics import mean, median, stdev

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import yaml

from benchmarks.support import checkpoint, srt_slurm
from benchmarks.support.timing import AllocationClock
from orchestrator.lab.engines import LAB_ENGINES
from tests.support.engines import load_lab_recipe
from tests.support.jobs import LabJob, merge_layers
from tests.support.lab import start_lab

_TIMEOUT_S = 3600
_WORKLOAD = {"isl": 8, "osl": 2, "concurrencies": [1], "use_chat_template": False, "random_range_ratio": 1.0}
_ALL_OFF = {"policy": {"prefetch_weights": False, "compile_cache": False}}
_COMPILER_WRAPPER = """#!/bin/sh
case "$*" in *.cpp*) echo >>{log} ;; esac
exec g++ "$@"
"""


def _build_args_layer(args: dict) -> dict:
    return {"roles": {"agg": {"args": args}}}


def _build_flag_layer(index: int) -> dict:
    """Return a flag that makes deployment `index` differ from the others, and has no effect at concurrency 1."""
    return _build_args_layer({"max-running-requests": 4 + index})


class BringUpBenchmark:
    def __init__(self, lab, arguments: argparse.Namespace, models: tuple[Path, Path, Path]) -> None:
        self._lab = lab
        self._clock = AllocationClock(lab)
        self._peer = srt_slurm.SrtSlurm(lab, arguments) if arguments.srtctl else None
        self._arguments = arguments
        self._recipe_count = 0
        self._disk_model, self._memory_model, self._slow_model = models

    @cached_property
    def _cold_peer_job(self) -> dict[str, float]:
        checkpoint.evict_checkpoint(self._slow_model)
        return self._run_peer_job(0)

    def run_cold(self) -> None:
        read_s = checkpoint.measure_parallel_read(self._slow_model)
        memory_s = self._measure_start(self._memory_model, _ALL_OFF)
        own_s = self._measure_start(self._slow_model)
        print(f"  a parallel read {read_s:.1f} s; a start with the weights in memory {memory_s:.1f} s")
        print(f"  slurmserve {own_s:.1f} s = {own_s / max(read_s, memory_s):.2f}x the longer of those (goal 1.2x)")
        if self._peer:
            peer_s = self._cold_peer_job["ready_s"]
            print(f"  srt-slurm {peer_s:.1f} s; slurmserve takes {own_s / peer_s:.2f} of that (goal 0.5)")

    def run_fresh(self) -> None:
        if self._peer:
            # The later jobs find what the first has left in the node's page cache.
            peer_jobs = [self._cold_peer_job, *map(self._run_peer_job, range(1, 4))]
        checkpoint.evict_checkpoint(self._slow_model)
        jobs = self._run_jobs(*(self._write_recipe(self._slow_model, _build_flag_layer(index)) for index in range(4)))
        allocations = {attempt["slurm_job_id"] for job in jobs for attempt in job["attempts"]}
        own_s = sum(map(self._clock.held_s, allocations)) - sum(p["measured_s"] for job in jobs for p in job["points"])
        bring_up_count = sum(job["account"]["bring_ups"] for job in jobs)
        print(f"  slurmserve {own_s:.0f} node-seconds: {bring_up_count} bring-ups in {len(allocations)} allocations")
        if self._peer:
            times = [job["unmeasured_s"] for job in peer_jobs]
            print(f"  srt-slurm on one node, back to back: {' + '.join(f'{seconds:.0f}' for seconds in times)}")
            print(f"  slurmserve takes {own_s / sum(times):.2f} of that (goal 0.33),")
            print(f"  and {own_s / (4 * times[0]):.2f} of 4x its first job, as if each job got a cold node")

    def run_compile(self) -> None:
        self._lab.start_cluster(engine="vllm")
        compiler, log = self._lab.home / "g++", self._lab.home / "compiler-runs"
        compiler.write_text(_COMPILER_WRAPPER.format(log=log))
        compiler.chmod(0o755)
        layers = (
            {"engine": {"type": "vllm", "connector": "none", "set_visible_devices": True}},
            {"environment": {"CXX": str(compiler)}},
        )
        for name in ("first", "second"):
            log.write_text("")
            [job] = self._run_jobs(self._write_recipe(self._memory_model, *layers, engine="vllm"))
            [cache] = job["bring_up"]["compile_caches"]
            print(
                f"  {name}: {len(log.read_text())} compiler runs, cache {cache['state']},"
                f" {cache['new_files']} new files, ready in {self._get_ready_s(job):.1f} s"
            )
        print("  (goal: no compiler run in the second)")
        self._lab.start_cluster(engine="sglang")

    def run_shared(self) -> None:
        """All jobs send the same prompts. Each deployment's first job is a fresh server's, and the rest follow it."""
        layers = ({"benchmark": {"isl": 48, "osl": 2}}, _build_args_layer({"disable-radix-cache": None}))
        checkpoint.evict_checkpoint(self._slow_model)
        recipes = [self._write_recipe(self._slow_model, _build_flag_layer(index // 4), *layers) for index in range(12)]
        jobs = self._run_jobs(*recipes)
        print(f"  {sum(job['account']['bring_ups'] for job in jobs)} bring-ups (goal 3)")
        fresh, reused = (
            [job["points"][0]["metrics"] for job in jobs if job["attempts"][-1]["reused"] == is_reused]
            for is_reused in (False, True)
        )
        for metric in ("mean_ttft_ms", "output_throughput", "cached_share"):
            fresh_values, reused_values = ([point[metric] for point in points] for points in (fresh, reused))
            print(
                f"  {metric}: fresh {mean(fresh_values):.3f} +- {stdev(fresh_values):.3f} (standard deviation);"
                f" reused {min(reused_values, default=0):.3f} to {max(reused_values, default=0):.3f}"
            )

    def run_local(self) -> None:
        # The first start also reads the engine's own files.
        self._measure_start(self._memory_model, _ALL_OFF)
        times: dict[bool, list[float]] = {True: [], False: []}
        for run in range(self._arguments.runs):
            for is_on in (run % 2 == 0, run % 2 == 1):
                times[is_on].append(self._measure_start(self._disk_model, {} if is_on else _ALL_OFF))
        on_s, off_s = median(times[True]), median(times[False])
        print(f"  on {on_s:.1f} s, off {off_s:.1f} s: {on_s / off_s:.2f}x (goal 1.0x)")
        print(f"  runs: on {[round(t, 1) for t in times[True]]}, off {[round(t, 1) for t in times[False]]}")

    def _write_recipe(self, model: Path, *layers: dict, engine: str = "sglang", is_for_peer: bool = False) -> Path:
        shipped = load_lab_recipe(engine)
        args = shipped["roles"]["prefill" if engine == "sglang" else "agg"]["args"]
        self._recipe_count += 1
        recipe = {
            "schema": 2,
            "name": f"bring-up-{self._recipe_count}",
            "model": {"path": str(model), "container": "lab", "precision": "bf16"},
            "resources": {"gpu_type": "h100", "gpus_per_node": 8},
            "engine": engine,
            "roles": {"agg": {"nodes": 1, "workers": 1, "gpus": 1, "args": args}},
            "frontend": shipped["frontend"],
            "dynamo": shipped["dynamo"],
            "environment": LAB_ENGINES[engine].get_variables(rootless=False),
            "benchmark": shipped["benchmark"] | _WORKLOAD,
        }
        changes = {"disaggregation-transfer-backend": None, "enforce-eager": None, "served-model-name": "model"}
        if engine == "sglang":
            changes["max-total-tokens"] = 1024
        # Random weights produce garbage, so the output check is waived.
        own_layer = {} if is_for_peer else {"policy": {"waive": ["model-output"]}}
        path = self._lab.home / f"{recipe['name']}.yaml"
        layers = (srt_slurm.RECIPE_LAYER, _build_args_layer(changes), own_layer, *layers)
        path.write_text(yaml.safe_dump(merge_layers(recipe, *layers)))
        return path

    def _run_jobs(self, *recipes: Path) -> list[dict]:
        ids = [job["job"] for job in self._lab.run_json("submit", *recipes, "--cluster", "lab", timeout=_TIMEOUT_S)]
        self._lab.run_cli("wait", *ids, timeout=_TIMEOUT_S)
        self._lab.wait_until_idle()
        if self._arguments.verbose:
            print(self._lab.run_cli("status", *ids).stdout)
        return self._lab.run_json("status", *ids)

    def _get_ready_s(self, job: dict) -> float:
        events = LabJob(self._lab, job["job"]).read_events()
        ready_at = next(event["time"] for event in events if event["kind"] == "ready")
        return ready_at - self._clock.allocated_at(job["slurm_job_id"])

    def _measure_start(self, model: Path, *layers: dict) -> float:
        checkpoint.evict_checkpoint(model)
        return self._get_ready_s(*self._run_jobs(self._write_recipe(model, *layers)))

    def _run_peer_job(self, index: int) -> dict[str, float]:
        job_id = self._peer.apply(self._write_recipe(self._slow_model, _build_flag_layer(index), is_for_peer=True))
        held_s = self._clock.held_s(job_id)
        self._lab.wait_until_idle()
        results = self._peer.results(job_id)
        assert results, f"srt-slurm failed: see {self._peer.logs(job_id)}"
        return {
            "ready_s": self._peer.get_ready_time(job_id) - self._clock.allocated_at(job_id),
            "unmeasured_s": held_s - sum(result["duration"] for result in results),
        }


def main() -> None:
    cases = ("cold", "fresh", "shared", "local", "compile")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=(*cases, "all"), metavar="CASE")
    parser.add_argument("--size-gb", type=float, default=4)
    parser.add_argument("--latency-ms", type=float, default=10)
    parser.add_argument("--runs", type=int, default=2, help="runs of each side in `local`")
    parser.add_argument("--verbose", action="store_true", help="print each job's status")
    srt_slurm.add_arguments(parser)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    disk_model = checkpoint.generate_checkpoint(arguments.size_gb)
    with (
        checkpoint.copy_to_memory(disk_model) as memory_model,
        # The lab's node sees only the mounts that exist when it starts.
        checkpoint.mount_slow_filesystem(memory_model, arguments.latency_ms) as slow_model,
        start_lab(1, rootless=False, engine="sglang") as lab,
    ):
        benchmark = BringUpBenchmark(lab, arguments, (disk_model, memory_model, slow_model))
        for case in cases if "all" in arguments.cases else arguments.cases:
            print(f"{case}: {arguments.size_gb:g} GB, {arguments.latency_ms:g} ms a read")
            getattr(benchmark, f"run_{case}")()


if __name__ == "__main__":
    main()
