"""A daemon with 1,000 queued and 10,000 finished jobs, beside an empty one on a lab of its own.

    python benchmarks/daemon_scale.py [--queued 1000] [--finished 10000] [--limit 20]

The finished jobs are copies of one that really ran. The queued ones are really submitted, and are kept from
starting; `--limit` of them are pending in Slurm, and `--limit 0` puts them all there.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

import httpx
import yaml

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from orchestrator.daemon.storage.job_record import derive_job_id
from orchestrator.host.service_directory import ServiceDirectory
from tests.support.daemon_harness import create_serving_recipe
from tests.support.lab import LabUnderTest, get_tokenizer_directory, start_lab
from tests.support.wait import wait_until

RUNS = 9
IDLE_S = 30


class BenchmarkDaemon:
    def __init__(self, lab: LabUnderTest, limit: int) -> None:
        self.lab = lab
        self.cluster = lab.write_cluster_file(lab.home, limits={"max_jobs": limit or None})
        self.recipe = create_serving_recipe(get_tokenizer_directory(), concurrencies=[1, 2, 4])
        self.waiting = self.recipe | {"sbatch_directives": {"begin": "now+86400"}}

    def submit(self, recipe: dict[str, object], *options: str) -> list[dict[str, str]]:
        file = self.lab.home / "recipe.yaml"
        file.write_text(yaml.safe_dump(recipe))
        return self.lab.run_json("submit", file, "--cluster", self.cluster, "--no-reuse", *options)

    def get(self, path: str) -> httpx.Response:
        transport = httpx.HTTPTransport(uds=ServiceDirectory(self.lab.home).socket_address)
        with httpx.Client(transport=transport, base_url="http://daemon") as client:
            return client.get(path).raise_for_status()

    def time_restart(self) -> float:
        """From no daemon to the answer of `status`."""
        self.lab.run_cli("daemon", "stop")
        return time_action(lambda: self.lab.run_cli("status", "--json"))

    def read_metric(self, name: str) -> float:
        lines = self.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.split()[0].endswith(name))


def time_action(action) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def clone_job(directory: Path, count: int) -> None:
    record = json.loads((directory / "job.json").read_text())
    for number in range(count):
        name = derive_job_id(f"copy {number}".encode())
        changes = {"job": name, "created_at": record["created_at"] - 1 - number, "idempotency_key": name}
        copy = record | changes | {"sweeps": {f"sw-{derive_job_id(bytes(number // 100))}": "copies"}}
        (directory.parent / name).mkdir()
        (directory.parent / name / "job.json").write_text(json.dumps(copy))


def read_cpu_seconds(pid: int) -> float:
    """With its children, so `squeue` counts."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queued", type=int, default=1000)
    parser.add_argument("--finished", type=int, default=10_000)
    parser.add_argument("--limit", type=int, default=20)
    options = parser.parse_args()

    with start_lab(2) as one, start_lab(2) as other:
        empty, full = BenchmarkDaemon(one, options.limit), BenchmarkDaemon(other, options.limit)
        directory = Path(full.submit(full.recipe, "--wait")[0]["directory"])
        full.lab.run_cli("daemon", "stop")
        clone_job(directory, options.finished - 1)
        for file in full.lab.home.glob("index.sqlite*"):
            file.unlink()
        print(f"reindexed {options.finished:,} directories: {time_action(lambda: full.lab.run_cli('status')):.2f} s")

        variants = {"zip_override_n": {"benchmark": {"isl": list(range(16, 16 + options.queued))}}}
        submit_s = time_action(lambda: full.submit({"base": full.waiting} | variants))
        print(f"one submit of {options.queued:,} jobs: {submit_s:.1f} s")
        pending = min(options.limit or options.queued, options.queued)
        wait_until(
            lambda: full.get("/v1/jobs?state=pending&limit=1").json()["total"] >= pending, timeout_s=600, interval_s=1
        )

        empty.lab.run_cli("status")
        for name, action in {
            "status": lambda site: site.lab.run_cli("status"),
            "submit": lambda site: site.submit(site.waiting),
        }.items():
            times = [[time_action(lambda a=action, s=site: a(s)) for site in (empty, full)] for _ in range(RUNS)]
            base, loaded = map(statistics.median, zip(*times, strict=True))
            print(f"{name}: {loaded * 1000:.0f} ms, {loaded / base:.2f}x an empty daemon's (goal 2x)")

        time.sleep(20)  # The tick backs off.
        pid = ServiceDirectory(full.lab.home).get_daemon_pid()
        cpu, queries = read_cpu_seconds(pid), full.read_metric("slurm_queries_total")
        time.sleep(IDLE_S)
        print(f"idle: {100 * (read_cpu_seconds(pid) - cpu) / IDLE_S:.2f}% of a core (goal 2%)")
        queries = full.read_metric("slurm_queries_total") - queries
        print(f"Slurm queries in {IDLE_S} s for {pending} pending jobs: {queries:.0f}")
        peak = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "VmHWM" in line)
        print(f"peak memory: {int(peak.split()[1]) / 1024:.0f} MB (goal 200)")
        print(f"restart: {full.time_restart():.2f} s (goal 3), and {empty.time_restart():.2f} s when empty")


if __name__ == "__main__":
    main()
