"""Finished sweeps with chosen metrics, written as copies of the directory of a job that really ran."""

import json
import shutil
from pathlib import Path

import msgspec

from orchestrator.daemon.storage.job_record import derive_job_id, derive_sweep_id
from tests.support.jobs import merge_layers
from tests.support.outputs import build_result

_RESULT_DIRECTORY = "sa-bench_isl_1024_osl_1024"


def build_curve(concurrencies, *, gpus=8, margin_share=0.0, **server):
    """Return the metrics of one point for each concurrency. `server` holds the arguments of `build_result`."""
    curve = []
    for concurrency in concurrencies:
        metrics = {
            key: value for key, value in build_result(concurrency, **server).items() if type(value) in (int, float)
        }
        margins = {f"ci95_{key}": value * margin_share for key, value in metrics.items() if margin_share}
        curve.append(metrics | margins | {"gpus": gpus})
    return curve


class StoredSweepWriter:
    def __init__(self, template_directory, jobs_directory):
        self._template = Path(template_directory)
        self._jobs_directory = Path(jobs_directory)
        self._record = json.loads((self._template / "job.json").read_text())
        self._point = self._record["points"][0]
        self._result = json.loads((self._template / self._point["path"]).read_text())
        self._job_count = 0

    def write_sweep(self, name, curves, *, provenance=None, has_files=True):
        """Write a job for each name in `curves`. Return the sweep's id, and the ids of the jobs by name.

        `provenance` is merged into that of every result. Without `has_files`, a job has no attempt directory.
        """
        sweep = derive_sweep_id(name.encode())
        return sweep, {
            job_name: self._write_job(job_name, curve, {sweep: name}, provenance or {}, has_files)
            for job_name, curve in curves.items()
        }

    def _write_job(self, name, curve, sweeps, provenance, has_files):
        self._job_count += 1
        job = derive_job_id(f"stored {self._job_count}".encode())
        directory = self._jobs_directory / job
        points = [self._build_point(metrics) for metrics in curve]
        if has_files:
            shutil.copytree(self._template, directory, ignore=shutil.ignore_patterns("sa-bench_*"))
            (directory / "attempts/1/logs" / _RESULT_DIRECTORY).mkdir()
            for point in points:
                changes = point["metrics"] | {"isl": 1024, "osl": 1024, "mocker": False}
                labels = {"job": job, "name": name, "point": point["point"], "recipe": {"engine": {"type": "sglang"}}}
                result = self._result | changes
                result["provenance"] = merge_layers(result["provenance"], labels, provenance)
                (directory / point["path"]).write_bytes(msgspec.json.format(msgspec.json.encode(result), indent=1))
        else:
            directory.mkdir(parents=True)
            for file_name in ("spec.json", "environment.json", "events.jsonl"):
                shutil.copy(self._template / file_name, directory)
        changes = {
            "job": job,
            "name": name,
            "created_at": self._record["created_at"] + self._job_count / 1000,
            "idempotency_key": job,
            "sweeps": sweeps,
            "points": points,
            "planned_points": len(points),
        }
        (directory / "job.json").write_bytes(msgspec.json.encode(self._record | changes))
        return job

    def _build_point(self, metrics):
        concurrency = metrics["max_concurrency"]
        file = f"{_RESULT_DIRECTORY}/results_concurrency_{concurrency}_gpus_{metrics['gpus']}.json"
        is_valid = metrics["completed"] == metrics["num_prompts"]
        return self._point | {
            "point": f"c{concurrency}",
            "verdict": "valid" if is_valid else "invalid",
            "reasons": [] if is_valid else ["requests failed"],
            "notes": [],
            "mocker": False,
            "isl": 1024,
            "osl": 1024,
            "concurrency": concurrency,
            "metrics": self._point["metrics"] | metrics,
            "file": file,
            "path": f"attempts/1/logs/{file}",
        }
