"""Job records for the tests of the daemon's pure decisions."""

import itertools

from orchestrator.daemon.storage.job_record import AttemptRecord, JobDigests, JobRecord, derive_job_id
from orchestrator.model.cause import Cause

_numbers = itertools.count(1)


def create_record(*, deployment="d", image="i", model="m", allocation="", **fields):
    number = next(_numbers)
    job = derive_job_id(str(number).encode())
    defaults = {
        "job": job,
        "directory": f"/jobs/{job}",
        "name": "name",
        "recipe": "recipe.yaml",
        "variant": "base",
        "cluster": "lab",
        "benchmark": "sa-bench",
        "nodes": 2,
        "gpus": 16,
        "digests": JobDigests(
            deployment=deployment, work=f"w{number}", image=image, model=model, allocation=allocation
        ),
        "created_at": float(number),
        "state_since": float(number),
        "max_attempts": 3,
        "retry_backoff_s": 30.0,
    }
    return JobRecord(**defaults | fields)


def create_attempt(number=1, **fields):
    defaults = {"submitted_at": 1.0, "allocation": "/jobs/a/attempts/1", "nodes": ("n1", "n2"), "started_at": 2.0}
    return AttemptRecord(number=number, **defaults | fields)


def create_cause(**fields):
    return Cause(**{"code": "step_exited", "cause": "decode-0 exited"} | fields)


def create_failed_record(*causes, was_ready=False, **fields):
    """Return a record with one failed attempt for each cause."""
    attempts = [create_attempt(n, outcome="failed", cause=c, was_ready=was_ready) for n, c in enumerate(causes, 1)]
    return create_record(state="failed", attempts=tuple(attempts), cause=causes[-1], **fields)
