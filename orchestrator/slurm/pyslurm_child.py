"""A script that prints this user's jobs, queried through pyslurm, for each line on stdin.

libslurm blocks, and exits the process on some errors, so it must not run inside the daemon.
"""

import json
import os
import sys
from typing import Any

lazy import pyslurm


def _format_row(job: Any) -> list[str]:
    """Return the fields of SQUEUE_FIELDS, formatted as squeue prints them."""
    job_id = job.id
    if job.heterogeneous_id:
        job_id = f"{job.heterogeneous_id}+{job.heterogeneous_offset or 0}"
    status = f"{job.exit_code or 0}:{job.exit_code_signal or 0}"
    fields = (job_id, job.state, job.state_reason, job.partition, job.allocated_nodes)
    return [str(field or "") for field in (*fields, job.start_time, job.end_time, status, job.comment)]


def main() -> None:
    print(json.dumps(pyslurm.slurm_api_version()[:2]), flush=True)
    for _ in sys.stdin:
        try:
            rows = [_format_row(job) for job in pyslurm.Jobs.load().values() if job.user_id == os.getuid()]
        except pyslurm.RPCError as error:
            print(json.dumps({"error": str(error)}), flush=True)
        else:
            print(json.dumps({"rows": rows}), flush=True)


if __name__ == "__main__":
    main()
