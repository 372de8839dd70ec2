"""Injects one fault into a real job on the lab, and checks the job's invariants afterwards."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.jobs import submit_recipe
from tests.support.lab import start_lab
from tests.support.wait import wait_until

RECIPE = {
    "engine": {"speedup_ratio": 1, "startup_time": 2},
    "dynamo": {"request_plane": "nats", "event_plane": "nats"},
    "benchmark": {"concurrencies": [1, 2], "osl": 200, "num_prompts_mult": 2, "random_range_ratio": 1.0},
    "policy": {"max_attempts": 2, "retry_backoff_s": 0},
}
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "exit": signal.SIGTERM}
STEPS = ("etcd", "nats", "prefill-0", "decode-0", "frontend-0", "client")
NODE_FAULTS = ("power off", "partition")
HARMLESS_ACTIONS = ("restart slurmctld", "kill the daemon", "delete the index")
"""A job must succeed despite these."""


def _match_point_stage(name, stage):
    return lambda report: (
        report["current"] and (report["current"]["point"], report["current"]["stage"]) == (name, stage)
    )


PHASES = {
    "queued": lambda report: True,
    "bring-up": lambda report: any(step["role"] == "decode" and step["started_at"] for step in report["steps"]),
    "warm-up": _match_point_stage("c1", "warm-up"),
    "measuring": _match_point_stage("c1", "measuring"),
    "last point": _match_point_stage("c2", "warm-up"),
    "teardown": lambda report: report["phase"] in ("stopping", "ended"),
}
_PHASES_WITH_STEPS = ("bring-up", "warm-up", "measuring", "last point")


@dataclass(frozen=True)
class InjectedFault:
    action: str
    target: str
    phase: str

    def __str__(self):
        return f"{self.action} {self.target}".strip() + f" @ {self.phase}"


def list_faults():
    is_harmful = [
        *((action, step) for action in SIGNALS for step in STEPS),
        *((action, step) for action in NODE_FAULTS for step in ("prefill-0", "decode-0")),
        ("fill the disk", ""),
        ("kill the supervisor", ""),
    ]
    return [
        *(InjectedFault(action, target, phase) for action, target in is_harmful for phase in _PHASES_WITH_STEPS),
        *(InjectedFault(action, "", phase) for action in HARMLESS_ACTIONS for phase in PHASES),
        InjectedFault("sbatch times out", "", "queued"),
    ]


@dataclass
class FaultResult:
    fault: InjectedFault
    violations: list[str] = field(default_factory=list)
    """The invariants that were violated."""
    is_cause_correct: bool | None = None
    """Whether the reported cause names the fault. None for a harmless fault."""
    cause: dict | None = None
    freed_s: float | None = None
    """The time from the fault until Slurm had the healthy nodes back, or the job had restarted on them."""
    directory: str = ""


@contextlib.contextmanager
def open_fault_lab():
    """Run a lab with three nodes, one of them spare, and a jobs directory on its own small filesystem."""
    disk = Path(tempfile.mkdtemp(prefix="ss-disk-", dir="/tmp"))
    try:
        # The nodes see only what was mounted before they started.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64M,mode=700", "none", disk], check=True)
        with start_lab(3, rootless=False) as lab:
            lab.disk = disk
            lab.small_disk = lab.write_cluster_file(lab.home, jobs_dir=str(disk / "jobs"))
            yield lab
    finally:
        subprocess.run(["umount", "--lazy", disk])
        disk.rmdir()


def _install_timing_out_sbatch(lab):
    (directory := lab.home / "slow").mkdir(exist_ok=True)
    real = shutil.which("sbatch", path=lab.env["PATH"])
    (directory / "sbatch").write_text(f"""#!/bin/sh
case "$*" in *--test-only*|*--version*|*--help*) exec {real} "$@";; esac
{real} "$@" >/dev/null
echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1
""")
    (directory / "sbatch").chmod(0o755)
    return {"PATH": f"{directory}:{lab.env['PATH']}"}


def _kill_daemon(lab):
    pid = lab.run_json("daemon", "status")[0]["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: lab.run_cli("daemon", "status", check=False).returncode)


def _inject_fault(lab, job, fault):
    """Return the node that the fault affected, or None."""
    if fault.action in SIGNALS:
        job.send_signal(fault.target, SIGNALS[fault.action])
    elif fault.action in NODE_FAULTS:
        [node] = job.get_step(fault.target)["nodes"]
        (lab.power_off if fault.action == "power off" else lab.isolate_node)(node)
        return node
    elif fault.action == "fill the disk":
        with contextlib.suppress(OSError), open(lab.disk / "filler", "wb", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))
    elif fault.action == "kill the supervisor":
        os.kill(job.get_supervisor_pid(), signal.SIGKILL)
    elif fault.action == "restart slurmctld":
        lab.restart_controller()
    elif fault.action in ("kill the daemon", "delete the index"):
        _kill_daemon(lab)
        if fault.action == "delete the index":
            files = list(lab.home.glob("**/index.sqlite*"))
            assert files, "there is no index to delete"
            for file in files:
                file.unlink()
    return None


def _is_cause_correct(cause, fault, node):
    if not cause:
        return False
    if fault.action in SIGNALS:
        return cause["step"] == fault.target
    if fault.action in NODE_FAULTS:
        return (cause["code"], cause["node"]) == ("node_failure", node)
    return cause["code"] == {"fill the disk": "disk_full", "kill the supervisor": "supervisor_lost"}[fault.action]


def _read_events(job):
    texts = (path.read_text() for path in sorted(job.directory.glob("attempts/*/events.jsonl")))
    for line in (line for text in texts for line in text.splitlines()):
        with contextlib.suppress(ValueError):
            yield json.loads(line)


def run_fault(lab, fault, *layers, delay_s=0.0):
    result = FaultResult(fault)
    known_ids = {slurm_job.id for slurm_job in lab.list_slurm_jobs()}
    env = _install_timing_out_sbatch(lab) if fault.action == "sbatch times out" else {}
    job = submit_recipe(lab, lab.home, RECIPE, *layers, cluster=lab.small_disk, env=env)
    result.directory = str(job.directory)
    job.wait_for_report(PHASES[fault.phase])
    time.sleep(delay_s)  # Not a wait: it moves the fault around within its phase.
    before = job.read_report()
    node = _inject_fault(lab, job, fault)
    injected_at = time.time()
    is_harmful = fault.action not in (*HARMLESS_ACTIONS, "sbatch times out")

    def list_restarts():
        return [event for event in _read_events(job) if event["kind"] == "restart"]

    def is_released():
        # Slurm lists a job as completing for as long as it waits for a dead node.
        slurm_job = next(slurm_job for slurm_job in lab.list_slurm_jobs() if slurm_job.id == before["slurm_job_id"])
        return list_restarts() or slurm_job.has_ended or (node and slurm_job.state != "RUNNING")

    if is_harmful:
        wait_until(is_released, timeout_s=180, interval_s=0.1)
        result.freed_s = time.time() - injected_at
    (lab.disk / "filler").unlink(missing_ok=True)
    lab.run_cli("wait", job.id, check=False)
    if node:
        lab.power_off(node)
        lab.boot_node(node)
        lab.run_cli("nodes", "clear", "--all")
    status = job.wait_for_end()

    submitted = {slurm_job.id for slurm_job in lab.list_slurm_jobs()} - known_ids
    finished = {point["point"] for point in before["points"] if point["verdict"] == "valid"}
    valid = {point["point"]: point for point in status["points"] if point["verdict"] == "valid"}
    files = [json.loads(path.read_text()) for path in job.directory.glob("attempts/*/logs/*isl*/results_*.json")]
    run_counts = Counter(
        event["data"]["point"]
        for event in _read_events(job)
        if event["kind"] == "point" and " is valid" in event["message"]
    )
    has_recovered = len(status["attempts"]) > 1 or list_restarts()
    invariants = {
        "the job was lost": status["state"] in ("succeeded", "failed"),
        "it was submitted twice": submitted == {attempt["slurm_job_id"] for attempt in status["attempts"]} - {None},
        "a point was run twice": max(run_counts.values(), default=1) == 1,
        "a finished point was lost": finished <= valid.keys() and all(Path(p["path"]).exists() for p in valid.values()),
        "a bad result can be collected": len(files) == len(valid)
        and all(f["completed"] == f["num_prompts"] for f in files),
        "it succeeded wrongly": status["state"] != "succeeded"
        or (len(valid) == 2 and (has_recovered or not is_harmful)),
        "a harmless fault failed it": is_harmful or status["state"] == "succeeded",
        "an allocation was left": all(slurm_job.has_ended for slurm_job in lab.list_slurm_jobs()),
    }
    result.violations = [violation for violation, holds in invariants.items() if not holds]
    if is_harmful:
        result.cause = next((event["data"]["cause"] for event in list_restarts()), status["attempts"][0]["cause"])
        result.is_cause_correct = _is_cause_correct(result.cause, fault, node)
    return result
