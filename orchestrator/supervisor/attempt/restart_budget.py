"""Decides whether a failed deployment is restarted inside its allocation."""

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode, get_cause_properties
from orchestrator.model.policy import JobPolicy


class RestartBudget:
    def __init__(self, policy: JobPolicy) -> None:
        self.restart_count = 0
        self._max_restarts = policy.restarts_in_allocation
        self._used_count = 0
        self._valid_count = 0
        self._has_retried_cold = False

    def try_grant_cold_retry(self) -> bool:
        """Count a restart with empty compile caches and return True, once. The policy does not limit it."""
        if self._has_retried_cold:
            return False
        self._has_retried_cold = True
        self.restart_count += 1
        return True

    def try_grant(self, cause: Cause, *, valid_count: int, pending_count: int) -> bool:
        """Count a restart for `cause` and return True, if the policy allows one.

        `valid_count` points have been measured so far, and `pending_count` have yet to run.
        """
        if cause.code == CauseCode.SUSPENDED:
            self.restart_count += 1
            return True
        is_hung = get_cause_properties(cause.code).is_point_hung
        # A valid point since the last restart resets the budget for hung points.
        if is_hung and valid_count > self._valid_count:
            self._used_count = 0
        if self._used_count >= self._max_restarts or not (pending_count if is_hung else cause.retry == "same-nodes"):
            return False
        self.restart_count, self._used_count, self._valid_count = (
            self.restart_count + 1,
            self._used_count + 1,
            valid_count,
        )
        return True
