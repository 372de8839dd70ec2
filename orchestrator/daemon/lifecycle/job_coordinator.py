"""Transitions that affect more than one job: sweep webhooks, held sweep members and the node quarantine."""

from collections.abc import Collection

from orchestrator.daemon.lifecycle.retry_policy import decide_retry, find_shared_failure_scope
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_index import JobFilter
from orchestrator.daemon.storage.node_quarantine import DEFAULT_DURATION_S, select_faulty_nodes
from orchestrator.model.attempt import AttemptOutcome
from orchestrator.model.cause import Cause
from orchestrator.model.job import FINAL_STATES, INACTIVE_STATES, State

_UNSTARTED_STATES: frozenset[State] = frozenset({"queued", "preparing", "submitting", "pending"})


class JobCoordinator:
    """No method awaits, so no other task sees a transition without its consequences."""

    def __init__(self, registry: JobRegistry) -> None:
        self._registry = registry
        self.retry_count = 0

    def finish_job(self, job: TrackedJob, state: State, reason: str = "", cause: Cause | None = None) -> None:
        """Move `job` to a final state or to `held`."""
        job.become_inactive(state, reason, cause, self._list_due_webhooks(job, state))
        if state == "failed":
            self._hold_sweep_members(job)

    def cancel_job(self, job: TrackedJob) -> None:
        if job.record.state in ("queued", "held"):
            self.finish_job(job, "cancelled")
        else:
            job.request_cancel()

    def complete_stop_request(self, job: TrackedJob) -> None:
        """Hold or cancel `job` as requested, now that nothing of it is running."""
        if job.record.stop_request == "hold":
            self.finish_job(job, "held", job.record.stop_reason)
        else:
            self.finish_job(job, "cancelled")

    def requeue_job(self, job: TrackedJob, reason: str = "", delay_s: float = 0.0) -> None:
        """A pending stop request takes precedence."""
        if job.record.stop_request:
            self.complete_stop_request(job)
        else:
            job.return_to_queue(reason, delay_s)

    def retry_job(self, job: TrackedJob) -> None:
        """Queue a failed, cancelled or held job again, with all of its `max_attempts` available."""
        job.reset_retry_budget()
        self.requeue_job(job, "retried on request")

    def complete_attempt(self, job: TrackedJob, outcome: AttemptOutcome, partition_nodes: Collection[str]) -> None:
        """Close the open attempt and choose the next state. `partition_nodes` is empty if it is unknown."""
        job.close_attempt(outcome)
        stop_request = job.record.stop_request
        if outcome.state == "succeeded":
            self.finish_job(job, "succeeded")
        elif outcome.state == "declined":
            self.requeue_job(job, "it did not fit the shared allocation, and gets another")
        elif stop_request == "cancel" or (stop_request and outcome.state == "cancelled"):
            self.complete_stop_request(job)
        elif outcome.state == "cancelled":
            self.finish_job(job, "cancelled", "the Slurm job was cancelled from outside")
        else:
            assert outcome.cause is not None
            self._handle_failure(job, outcome.cause, partition_nodes)

    def _handle_failure(self, job: TrackedJob, cause: Cause, partition_nodes: Collection[str]) -> None:
        decision = decide_retry(job.record)
        job.add_event("attempt_failed", f"attempt {job.last_attempt.number} failed: {cause.cause}", node=cause.node)
        if decision.clears_quarantine:
            for entry in job.store.quarantine.remove_entries(lambda entry: entry.job == job.id):
                message = f"{entry.node} leaves quarantine: the failure also occurred on other nodes"
                job.add_event("quarantine", message, node=entry.node)
        elif cause.retry == "other-nodes":
            _quarantine_suspect_nodes(job, cause, partition_nodes)
        if decision.should_retry:
            self.retry_count += 1
            job.record_retried_failure(cause, decision.excluded_nodes)
            self.requeue_job(job, decision.reason, decision.delay_s)
        else:
            self.finish_job(job, "failed", decision.reason, cause)

    def _list_due_webhooks(self, job: TrackedJob, state: State) -> list[str]:
        """Return the ids of the job and of the sweeps that end when `job` enters `state`."""
        if not job.record.has_webhook:
            return []
        ended_sweeps = set(job.record.sweeps)
        for other in self._registry.active_jobs.values():
            if not ended_sweeps:
                break
            if other is not job and other.record.state not in INACTIVE_STATES:
                ended_sweeps.difference_update(other.record.sweeps)
        return [*([job.id] if state in FINAL_STATES else []), *ended_sweeps]

    def _hold_sweep_members(self, failed_job: TrackedJob) -> None:
        """Hold the unstarted jobs of the same sweep that would repeat the failure."""
        failed = failed_job.record
        waiting_jobs = [
            job
            for job in self._registry.active_jobs.values()
            if failed.sweep in job.record.sweeps
            and job.record.state in _UNSTARTED_STATES
            and job.record.stop_request is None
        ]
        if not (waiting_jobs and failed.is_managed and failed.sweep and failed.cause):
            return
        job_filter = JobFilter(states=["failed"], labels=[("sweep", failed.sweep)])
        earlier_failures = [job.record for job in self._registry.find_jobs(job_filter, limit=50)]
        for job in waiting_jobs:
            if scope := find_shared_failure_scope(failed, job.record, earlier_failures):
                reason = (
                    f"job {failed.job}, which has the same {scope}, failed: {failed.cause.cause.rstrip('.')}. "
                    "`slurmserve retry` releases it."
                )
                if job.record.state == "queued":
                    self.finish_job(job, "held", reason)
                else:
                    job.request_hold(reason)


def _quarantine_suspect_nodes(job: TrackedJob, cause: Cause, partition_nodes: Collection[str]) -> None:
    quarantine, cluster, allocated = job.store.quarantine, job.record.cluster, job.last_attempt.nodes
    selection = select_faulty_nodes(
        cause.suspect_nodes,
        allocated=allocated,
        partition=partition_nodes or allocated,
        entries=quarantine.list_entries(cluster),
    )
    quarantine.add_nodes(selection.nodes, cluster=cluster, reason=cause.cause, job=job.id)
    for node in selection.nodes:
        job.add_event("quarantine", f"{node} is quarantined for {DEFAULT_DURATION_S / 3600:g} h", node=node)
    if selection.skip_reason:
        skipped = ", ".join(node for node in cause.suspect_nodes if node not in selection.nodes)
        job.add_event("quarantine", f"not quarantined: {skipped}; {selection.skip_reason}")
