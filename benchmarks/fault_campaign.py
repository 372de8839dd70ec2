"""A seeded campaign of faults against real jobs on the lab, under the default policy's deadlines. Needs root.

    python benchmarks/fault_campaign.py [--faults N] [--seed 1] [--labs 4] [--only TEXT]
    python benchmarks/fault_campaign.py --faults 0 --srtctl PATH --srtctl-path DIRECTORY

Each fault gets a job of its own: real Dynamo over NATS, a prefill and a decode mocker, two points. The seed
orders the faults and moves each within its phase. With --srtctl, a decode worker of srt-slurm's is killed,
told to exit and frozen in the same way. It exits with 1 when a promise is broken.
"""

import argparse
import os
import random
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.support import srt_slurm
from benchmarks.support.timing import write_common_recipe
from tests.support.faults import SIGNALS, FaultResult, InjectedFault, list_faults, open_fault_lab, run_fault
from tests.support.lab import start_lab
from tests.support.wait import wait_until

PEER_PATIENCE_S = 60


def inject_faults(queue: Iterator[tuple[InjectedFault, float]], keep: Path | None) -> list[FaultResult]:
    findings = []
    with open_fault_lab() as lab:
        for fault, delay_s in queue:
            findings.append(inject_fault(lab, fault, delay_s, keep))
            if not findings[-1].directory:
                break
        else:
            return findings
    # After a fault that could not be judged, the lab's state is unknown.
    return findings + inject_faults(queue, keep)


def inject_fault(lab, fault: InjectedFault, delay_s: float, keep: Path | None) -> FaultResult:
    try:
        finding = run_fault(lab, fault, delay_s=delay_s)
    except Exception as error:
        finding = FaultResult(fault, violations=[f"it could not be judged: {error}"[:300]])
    bad = finding.violations or finding.is_cause_correct is False
    freed = "" if finding.freed_s is None else f"{finding.freed_s:5.1f} s"
    detail = finding.violations or (finding.cause or {}).get("cause", "")[:150]
    print(f"{'BAD' if bad else 'ok':3} {fault!s:38} {freed:8} {detail}", flush=True)
    if bad and keep:
        source = Path(finding.directory or lab.disk)
        shutil.copytree(
            source, keep / f"{fault}-{source.name}".replace(" ", "_"), ignore=shutil.ignore_patterns("filler")
        )
    return finding


def print_summary(findings: list[FaultResult]) -> None:
    harmful = [finding for finding in findings if finding.is_cause_correct is not None]
    named = sum(finding.is_cause_correct for finding in harmful)
    print(f"\n{len(findings)} faults, {sum(bool(finding.violations) for finding in findings)} broke a promise")
    print(f"named: {named} of {len(harmful)} harmful ones ({named / max(len(harmful), 1):.1%})")
    times = defaultdict(list)
    for finding in harmful:
        times[finding.fault.action].append(finding.freed_s)
    print("seconds from the fault to free nodes: median, worst, count")
    for action, seconds in sorted(times.items()):
        print(f"  {action:20} {median(seconds):5.1f} {max(seconds):5.1f} {len(seconds):4}")


def inject_peer_fault(arguments: argparse.Namespace, action: str, phase: str) -> str:
    with start_lab(2, rootless=False) as lab:
        peer = srt_slurm.SrtSlurm(lab, arguments)
        slow = {
            "engine": {"speedup_ratio": 1, "startup_time": 20 if phase == "bring-up" else 0},
            "benchmark": {"osl": 1000, "concurrencies": [2]},
        }
        logs = peer.logs(peer.apply(write_common_recipe(lab.home / "peer.yaml", 1, slow)))
        name, sign = ("*_decode_w0.out", "mocker worker") if phase == "bring-up" else ("benchmark.out", "Starting main")
        wait_until(lambda: any(sign in log.read_text() for log in logs.glob(name)), timeout_s=300)
        workers = (
            pid for pid, line in lab.list_job_processes().items() if re.match(r"python3 -m \S+mocker.* decode", line)
        )
        os.kill(next(workers), SIGNALS[action])
        began = time.monotonic()
        while not (seen := lab.list_slurm_jobs()[-1]).ended and time.monotonic() - began < PEER_PATIENCE_S:
            time.sleep(0.5)
        ending = f"free, as {seen.state}," if seen.ended else "still held"
        return f"srt-slurm, {action} decode-0 @ {phase}: {ending} after {time.monotonic() - began:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=2 * len(list_faults()))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--labs", type=int, default=4)
    parser.add_argument("--only", default="", help="a pattern that a fault's name must hold")
    parser.add_argument("--keep", type=Path, help="a directory for the job directories of faults that went badly")
    srt_slurm.add_arguments(parser)
    arguments = parser.parse_args()
    dice = random.Random(arguments.seed)
    faults = [fault for fault in list_faults() if re.search(arguments.only, str(fault))]
    dice.shuffle(faults)
    queue = iter([(fault, dice.uniform(0, 0.5)) for fault in islice(cycle(faults), arguments.faults)])
    with ThreadPoolExecutor(arguments.labs) as pool:
        shares = pool.map(lambda _: inject_faults(queue, arguments.keep), range(arguments.labs))
        findings = [finding for share in shares for finding in share]
        print_summary(findings)
        if arguments.srtctl:
            cases = [(action, phase) for action in SIGNALS for phase in ("bring-up", "measuring")]
            # One at a time: its etcd always keeps its data in /tmp/etcd, which the labs' nodes share.
            for case in (case for case in cases if re.search(arguments.only, "{} decode-0 @ {}".format(*case))):
                print(inject_peer_fault(arguments, *case), flush=True)
    sys.exit(any(finding.violations for finding in findings))


if __name__ == "__main__":
    main()
