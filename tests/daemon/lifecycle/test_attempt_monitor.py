"""The reason and start estimate that a job shows between `sbatch` and its first report."""

import pytest

from orchestrator.daemon.lifecycle.attempt_monitor import update_wait_reason
from orchestrator.slurm.records import SlurmJob
from tests.support.daemon_records import create_attempt


@pytest.mark.parametrize(
    ("state", "is_cancelled", "is_slurm_unreachable", "reason"),
    [
        ("RUNNING", False, False, "the batch script is starting"),
        ("PENDING", True, False, "cancelling"),
        ("PENDING", False, True, "Slurm does not answer"),
    ],
)
def test_a_start_estimate_is_shown_only_while_the_job_is_pending(
    create_job, state, is_cancelled, is_slurm_unreachable, reason
):
    job = create_job(state="pending", attempts=(create_attempt(),))
    fields = {"id": "7", "reason": "Priority", "start_estimate": 2e9}
    update_wait_reason(job, SlurmJob(state="PENDING", **fields), is_slurm_unreachable=False)
    assert (job.record.reason, job.expected_start_at) == ("Slurm: Priority", 2e9)

    if is_cancelled:
        job.request_cancel()
    update_wait_reason(job, SlurmJob(state=state, **fields), is_slurm_unreachable=is_slurm_unreachable)
    assert (job.record.reason, job.expected_start_at) == (reason, None)
