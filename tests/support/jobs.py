"""A mocker job on the lab, submitted through the CLI, with methods to inspect it and to signal its steps."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

import yaml

from orchestrator.model.codec import encode_json
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.stored_paths import decode_attempt_status
from tests.support import light_dynamo
from tests.support.lab import MODEL
from tests.support.wait import wait_until

RECIPE = {
    "schema": 2,
    "name": "under-test",
    "model": {"path": f"hf:{MODEL}", "container": "lab", "precision": "bf16"},
    "engine": {"type": "mocker", "speedup_ratio": 10},
    "roles": {"prefill": {"nodes": 1, "workers": 1, "gpus": 4}, "decode": {"nodes": 1, "workers": 1, "gpus": 4}},
    "frontend": {"type": "dynamo", "enable_multiple_frontends": False},
    "dynamo": {"install": False},
    "benchmark": {
        "type": "sa-bench",
        "isl": 64,
        "osl": 16,
        "concurrencies": [2],
        "num_prompts_mult": 2,
        "num_warmup_mult": 1,
    },
    "policy": {"max_attempts": 1},
}
ENDLESS_POINT = {"engine": {"speedup_ratio": 1}, "benchmark": {"osl": 4000, "num_prompts_mult": 50}}
"""A point that outlasts any test."""


def merge_layers(base, *layers):
    """Merge `layers` into `base`: dicts merge recursively, None removes a key, and any other value replaces."""
    for layer in layers:
        base = dict(base)
        for key, value in layer.items():
            if value is None:
                base.pop(key, None)
            else:
                are_both_maps = isinstance(value, dict) and isinstance(base.get(key), dict)
                base[key] = merge_layers(base[key], value) if are_both_maps else value
    return base


def replace_benchmark(benchmark):
    """Return a layer that replaces the whole benchmark section."""
    return {"benchmark": dict.fromkeys(RECIPE["benchmark"]) | benchmark}


def write_cluster_with_programs(lab, directory, programs, **keys):
    """Write the lab's cluster profile with the directory `programs` first on its `path`."""
    path = yaml.safe_load(lab.cluster_file.read_text())["path"]
    return lab.write_cluster_file(directory, path=[str(programs), *path], **keys)


def write_light_cluster(lab, directory):
    return write_cluster_with_programs(lab, directory, light_dynamo.install(Path(directory) / "light"))


def write_recipe(directory, *layers):
    descriptor, path = tempfile.mkstemp(".yaml", dir=directory)
    with open(descriptor, "w") as file:
        yaml.safe_dump(merge_layers(RECIPE, *layers), file)
    return path


def submit_recipe(lab, directory, *layers, cluster="lab", arguments=(), **options):
    [reply] = lab.run_json("submit", write_recipe(directory, *layers), "--cluster", cluster, *arguments, **options)
    return LabJob(lab, reply["job"])


class LabJob:
    def __init__(self, lab, job_id):
        self.lab = lab
        self.id = job_id
        self.directory = Path(self.get_status()["directory"])

    def get_status(self):
        return self.lab.run_json("status", self.id, check=False)[0]

    def wait_for_end(self):
        """Wait until the job has ended and none of its processes is left, and return its status."""
        self.lab.run_cli("wait", self.id, check=False)
        status = self.get_status()
        ids = {attempt["slurm_job_id"] for attempt in status["attempts"]}
        wait_until(lambda: all(job.has_ended for job in self.lab.list_slurm_jobs() if job.id in ids))
        wait_until(lambda: not self.list_pids(), description=f"{self.list_pids()} to end")
        return status

    @property
    def attempt_directory(self):
        """The latest attempt's directory."""
        return max(self.directory.glob("attempts/*"), key=lambda path: int(path.name), default=self.directory)

    def read_report(self):
        """Read the supervisor's status file, which needs no daemon."""
        with contextlib.suppress(FileNotFoundError):
            attempt = AttemptDirectory(self.attempt_directory)
            return json.loads(encode_json(decode_attempt_status(attempt.status_file.read_bytes(), attempt)))
        return {"phase": None, "steps": [], "points": [], "current": None, "outcome": None}

    def read_events(self):
        return [json.loads(line) for line in (self.attempt_directory / "events.jsonl").read_text().splitlines()]

    def get_step(self, name):
        return next((step for step in self.read_report()["steps"] if step["name"] == name), {})

    def wait_for_report(self, condition):
        def check_condition():
            report = self.read_report()
            assert condition(report) or not report["outcome"], f"the job has ended: {report['outcome']}"
            return condition(report) and report

        return wait_until(check_condition, description="the status file to meet the condition")

    def wait_for_traffic(self):
        return self.wait_for_report(lambda report: report["current"] and report["current"]["stage"] != "preparing")

    def list_pids(self, step=""):
        """Return the pids of a step's tasks and their children or, without `step`, of all of the job's processes."""
        reports = (json.loads(path.read_text()) for path in self.directory.glob("attempts/*/report.json"))
        jobs = {f"SLURM_JOB_ID={report['slurm_job_id']}" for report in reports}
        pids = []
        for pid in self.lab.list_job_processes():
            env = read_process_env(pid)
            marker = env.get("SLURMSERVE_STEP", "") if "SLURM_STEP_ID" in env else ""
            if f"SLURM_JOB_ID={env.get('SLURM_JOB_ID')}" in jobs and (not step or marker.endswith(f"/{step}")):
                pids.append(pid)
        return pids

    def send_signal(self, step, signal_number):
        for pid in wait_until(lambda: self.list_pids(step), description=f"{step} to run"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    def get_supervisor_pid(self):
        lines = self.lab.list_job_processes()
        return next(pid for pid in self.list_pids() if "-m orchestrator.supervisor /" in lines.get(pid, ""))


def read_process_env(pid):
    with contextlib.suppress(OSError):
        entries = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
        return dict(entry.split("=", 1) for entry in entries if "=" in entry)
    return {}
