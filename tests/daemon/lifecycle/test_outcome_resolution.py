import pytest

from orchestrator.daemon.lifecycle.outcome_resolution import AttemptEvidence, resolve_outcome
from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.model.attempt import AttemptOutcome
from orchestrator.slurm.records import SlurmJob
from tests.support.daemon_records import create_cause

CRASH = AttemptOutcome(state="failed", cause=create_cause())
TERMINATED = AttemptOutcome(state="failed", cause=create_cause(code="terminated"))


def create_slurm_job(state, **fields):
    return SlurmJob(id="7", state=state, **{"started_at": 900.0, "nodes": ("n1",)} | fields)


def resolve_code(**evidence):
    outcome = resolve_outcome(
        AttemptEvidence(**{"reported_at": 1000.0, "is_slurm_newer": True} | evidence), DaemonTimeouts()
    )
    return outcome and (outcome.cause.code if outcome.cause else outcome.state)


@pytest.mark.parametrize("reported", [CRASH, TERMINATED, None])
@pytest.mark.parametrize(
    ("state", "expected"),
    [("NODE_FAIL", "node_failure"), ("PREEMPTED", "preempted"), ("TIMEOUT", "time_limit"), ("CANCELLED", "cancelled")],
)
def test_a_final_slurm_state_overrides_the_crash_that_it_causes(reported, state, expected):
    assert resolve_code(outcome=reported, slurm_job=create_slurm_job(state, ended_at=1001.0), unchanged_s=2) == expected


def test_a_later_failure_of_a_shared_allocation_does_not_override_an_earlier_one():
    assert resolve_code(outcome=CRASH, slurm_job=create_slurm_job("NODE_FAIL", ended_at=9000.0)) == "step_exited"


def test_a_success_is_never_overridden():
    assert (
        resolve_code(
            outcome=AttemptOutcome(state="succeeded"), slurm_job=create_slurm_job("NODE_FAIL"), is_stop_requested=True
        )
        == "succeeded"
    )


@pytest.mark.parametrize(
    ("unchanged_s", "is_attached", "expected"),
    [(600, False, None), (2000, False, "supervisor_silent"), (2000, True, None)],
)
def test_a_supervisor_that_never_reports_does_not_hold_its_nodes(unchanged_s, is_attached, expected):
    evidence = {"reported_at": None, "unchanged_s": unchanged_s, "is_attached": is_attached}
    assert resolve_code(slurm_job=create_slurm_job("RUNNING"), **evidence) == expected


def test_a_completed_slurm_job_without_a_reported_outcome_is_not_a_success():
    assert resolve_code(slurm_job=create_slurm_job("COMPLETED"), unchanged_s=5) is None
    assert resolve_code(slurm_job=create_slurm_job("COMPLETED"), unchanged_s=100) == "supervisor_lost"


def test_a_failure_waits_for_one_poll_or_a_timeout():
    assert resolve_code(outcome=CRASH, slurm_job=create_slurm_job("RUNNING"), is_slurm_newer=False) is None
    assert resolve_code(outcome=CRASH, slurm_job=create_slurm_job("RUNNING")) == "step_exited"
    assert resolve_code(outcome=CRASH, is_slurm_newer=False, unchanged_s=10) == "step_exited"


def test_a_signal_waits_for_the_state_that_completing_hides():
    assert resolve_code(outcome=TERMINATED, slurm_job=create_slurm_job("COMPLETING"), unchanged_s=10) is None
    assert (
        resolve_code(outcome=TERMINATED, slurm_job=create_slurm_job("COMPLETING", reason="NodeDown")) == "node_failure"
    )
    assert resolve_code(outcome=TERMINATED, slurm_job=create_slurm_job("FAILED")) == "terminated"


def test_an_unreachable_slurm_ends_no_attempt():
    assert resolve_code(unchanged_s=9999) is None
    assert resolve_code(unchanged_s=9999, is_stop_requested=True) is None


def test_a_silent_supervisor_times_out_only_while_its_slurm_job_is_running():
    assert resolve_code(slurm_job=create_slurm_job("RUNNING"), unchanged_s=200) == "supervisor_silent"
    assert resolve_code(slurm_job=create_slurm_job("RUNNING"), unchanged_s=70) is None
    assert resolve_code(slurm_job=create_slurm_job("SUSPENDED"), unchanged_s=9999) is None
    assert (
        resolve_code(slurm_job=create_slurm_job("RUNNING"), unchanged_s=9999, reported_at=None, is_attached=True)
        is None
    )


def test_a_job_missing_from_slurm_is_lost_only_if_its_report_is_also_unchanged():
    assert resolve_code(missing_s=5, unchanged_s=9999) is None
    assert resolve_code(missing_s=9999, unchanged_s=5) is None
    assert resolve_code(missing_s=100, unchanged_s=100) == "slurm_lost"


def test_a_job_that_can_never_start_fails_and_one_that_must_wait_does_not():
    assert resolve_code(slurm_job=create_slurm_job("PENDING", reason="PartitionConfig")) == "never_starts"
    assert (
        resolve_code(slurm_job=create_slurm_job("PENDING", reason="QOSMaxJobsPerUserLimit"), unchanged_s=9999) is None
    )


def test_a_supervisor_that_never_reported_is_distinguished_from_a_killed_one():
    assert (
        resolve_code(slurm_job=create_slurm_job("FAILED", exit_code=127), reported_at=None, unchanged_s=2)
        == "supervisor_start"
    )
    evidence = AttemptEvidence(slurm_job=create_slurm_job("FAILED", signal=9), reported_at=1.0, unchanged_s=2)
    killed = resolve_outcome(evidence, DaemonTimeouts())
    assert "signal 9" in killed.cause.cause


def test_an_invalid_account_fails_only_after_a_timeout():
    pending = create_slurm_job("PENDING", reason="InvalidAccount")
    assert resolve_code(slurm_job=pending, reported_at=None, unchanged_s=30) is None
    assert resolve_code(slurm_job=pending, reported_at=None, unchanged_s=1000) == "never_starts"
