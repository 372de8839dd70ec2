from orchestrator.model.cause import Cause
from orchestrator.model.policy import JobPolicy
from orchestrator.supervisor.attempt.restart_budget import RestartBudget

HANG = Cause(code="stalled", cause="")
TRANSIENT = Cause(code="step_exited", cause="", retry="same-nodes")


def test_hung_points_are_granted_restarts_until_two_are_consecutive():
    budget = RestartBudget(JobPolicy())
    assert [budget.try_grant(HANG, valid_count=valid_count, pending_count=5) for valid_count in (0, 1, 2, 2)] == [
        True,
        True,
        True,
        False,
    ]


def test_no_restart_is_granted_without_pending_points_or_beyond_the_policy():
    assert not RestartBudget(JobPolicy()).try_grant(HANG, valid_count=1, pending_count=0)
    assert not RestartBudget(JobPolicy()).try_grant(Cause(code="step_exited", cause=""), valid_count=1, pending_count=1)
    assert not RestartBudget(JobPolicy(restarts_in_allocation=0)).try_grant(HANG, valid_count=1, pending_count=1)
    budget = RestartBudget(JobPolicy())
    assert [budget.try_grant(TRANSIENT, valid_count=valid_count, pending_count=5) for valid_count in (0, 1)] == [
        True,
        False,
    ]
