"""The supervisor's memory and CPU time as a job grows, with light stand-ins for the workers.

    python benchmarks/supervisor_scale.py [NODES...]

Each node runs two workers. The smallest job is the baseline for the time that each further node adds.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.support.jobs import replace_benchmark, submit_recipe, write_light_cluster
from tests.support.lab import start_lab


def measure_supervisor(lab, nodes: int) -> tuple[float, float, float, float]:
    role = {"nodes": nodes // 2, "workers": nodes, "gpus": 4}
    layers = replace_benchmark({"type": "manual"}), {"roles": {"prefill": role, "decode": role}}
    job = submit_recipe(lab, lab.home, *layers, cluster=write_light_cluster(lab, lab.home))
    report = job.wait_for_report(lambda report: report["phase"] == "running")
    process = Path(f"/proc/{job.get_supervisor_pid()}")
    cpu_s = sum(map(int, (process / "stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")
    peak_mb = int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    lab.run_cli("cancel", job.id)
    account = job.wait_for_end()["account"]
    return report["spans"][0]["end"] - report["spans"][0]["start"], account["teardown_s"], cpu_s, peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nodes", nargs="*", type=int, default=[4, 16, 32, 64])
    sizes = parser.parse_args().nodes
    print("nodes  workers  bring-up s  teardown s  CPU s  peak MB  CPU ms for each added node")
    with start_lab(max(sizes)) as lab:
        baseline = None
        for nodes in sizes:
            up_s, down_s, cpu_s, peak_mb = measure_supervisor(lab, nodes)
            each = f"{1000 * (cpu_s - baseline) / (nodes - sizes[0]):.0f}" if baseline else "-"
            baseline = baseline or cpu_s
            print(f"{nodes:5}  {2 * nodes:7}  {up_s:10.1f}  {down_s:10.1f}  {cpu_s:5.2f}  {peak_mb:7.0f}  {each}")


if __name__ == "__main__":
    main()
