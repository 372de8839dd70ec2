"""Determines an attempt's outcome from its supervisor's report and its Slurm state. Pure."""

import math
from dataclasses import dataclass

from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.model.attempt import AttemptOutcome
from orchestrator.model.cause import PREEMPTED, Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.codec import FormatError
from orchestrator.model.records import replace
from orchestrator.slurm.records import SlurmJob

_NODE_FAILURE = Cause(
    code=CauseCode.NODE_FAILURE,
    cause="Slurm ended the job because one of its nodes failed",
    advice="The recipe is not at fault. `slurmserve nodes` lists the quarantined nodes.",
    retry="other-nodes",
    family="hardware",
)
_TIME_LIMIT = Cause(
    code=CauseCode.TIME_LIMIT,
    cause="Slurm ended the job at its time limit",
    advice="`slurmserve retry` runs the unfinished points. Or raise slurm.time_limit.",
    family="slurm",
)
_OVERRIDING_OUTCOMES = {
    "NODE_FAIL": AttemptOutcome(state="failed", cause=_NODE_FAILURE),
    "BOOT_FAIL": AttemptOutcome(state="failed", cause=_NODE_FAILURE),
    "TIMEOUT": AttemptOutcome(state="failed", cause=_TIME_LIMIT),
    "DEADLINE": AttemptOutcome(state="failed", cause=replace(_TIME_LIMIT, cause="The job missed its Slurm deadline")),
    "PREEMPTED": AttemptOutcome(state="failed", cause=PREEMPTED),
    "CANCELLED": AttemptOutcome(state="cancelled"),
}
# COMPLETING hides the final state, and can last for minutes on a dead node. The reason reveals it.
_STATE_BY_COMPLETING_REASON = {"NodeDown": "NODE_FAIL", "TimeLimit": "TIMEOUT"}

_SAME_FAILURE_WINDOW_S = 120.0
# How long a reported failure waits for a Slurm state that may override it, by cause code.
_SLURM_STATE_TIMEOUTS_S: dict[str, float] = {CauseCode.TERMINATED: 60.0}
_DEFAULT_SLURM_STATE_TIMEOUT_S = 5.0
# How long an ended Slurm job waits for its final report, which NFS may delay, by Slurm state.
_REPORT_TIMEOUTS_S = {"COMPLETED": 60.0}
_DEFAULT_REPORT_TIMEOUT_S = 1.0
# Slurm also reports the first two while its accounting database is unreachable, and BadConstraints while node
# features are being changed.
_TRANSIENT_REASON_TIMEOUTS_S = {"InvalidAccount": 600.0, "InvalidQOS": 600.0, "BadConstraints": 600.0}
_MISSING_TIMEOUT_S = 60.0
# Slurm reports RUNNING during the site's prolog too.
_FIRST_REPORT_TIMEOUT_S = 1800.0


@dataclass(frozen=True, kw_only=True)
class AttemptEvidence:
    outcome: AttemptOutcome | None = None
    """The outcome in the supervisor's report."""
    reported_at: float | None = None
    """The time of the latest report, or None if there is none."""
    unchanged_s: float = 0.0
    """How long the report and the Slurm state have been observed without a change."""
    slurm_job: SlurmJob | None = None
    is_slurm_newer: bool = False
    """Slurm was polled after the report last changed."""
    missing_s: float = 0.0
    """How long successful polls have not listed the job."""
    is_stop_requested: bool = False
    is_attached: bool = False
    """The attempt was offered to another job's allocation, and has no report until the offer is taken."""
    report_error: FormatError | None = None
    """Why the latest report cannot be decoded."""


def resolve_outcome(evidence: AttemptEvidence, timeouts: DaemonTimeouts) -> AttemptOutcome | None:
    """Return None while the attempt is running, or while the evidence is inconclusive."""
    reported, slurm_job, unchanged_s = evidence.outcome, evidence.slurm_job, evidence.unchanged_s
    if reported is not None and reported.state == "succeeded":
        return reported
    if evidence.is_stop_requested and (reported or evidence.missing_s or (slurm_job and slurm_job.has_ended)):
        return AttemptOutcome(state="cancelled")
    if reported is not None and reported.state != "failed":
        return reported
    overriding = _find_overriding_outcome(evidence)
    if reported is not None:
        return overriding or (reported if _is_slurm_state_conclusive(reported, evidence) else None)
    if evidence.report_error and (slurm_job.has_ended if slurm_job else evidence.missing_s > _MISSING_TIMEOUT_S):
        return overriding or _create_failure(_describe_damaged_report(evidence.report_error))
    if slurm_job is None:
        is_lost = min(evidence.missing_s, unchanged_s) > _MISSING_TIMEOUT_S
        return _create_failure(_describe_missing_job()) if is_lost else None
    advice = slurm_job.never_starts_hint
    if advice and unchanged_s >= _TRANSIENT_REASON_TIMEOUTS_S.get(slurm_job.reason, 0.0):
        message = f"Slurm can never start this job ({slurm_job.reason})"
        return _create_failure(Cause(code=CauseCode.NEVER_STARTS, cause=message, advice=advice, family="configuration"))
    if slurm_job.state == "RUNNING" and unchanged_s > _get_silence_timeout_s(evidence, timeouts):
        return _create_failure(_describe_silent_supervisor(slurm_job))
    is_report_overdue = unchanged_s >= _REPORT_TIMEOUTS_S.get(slurm_job.state, _DEFAULT_REPORT_TIMEOUT_S)
    if slurm_job.has_ended and (is_report_overdue or slurm_job.started_at is None):
        has_started = evidence.reported_at is not None
        return overriding or _create_failure(_describe_lost_supervisor(slurm_job, has_started=has_started))
    return None


def _get_silence_timeout_s(evidence: AttemptEvidence, timeouts: DaemonTimeouts) -> float:
    if evidence.reported_at:
        return timeouts.supervisor_silence_s
    return math.inf if evidence.is_attached or evidence.report_error else _FIRST_REPORT_TIMEOUT_S


def _create_failure(cause: Cause) -> AttemptOutcome:
    return AttemptOutcome(state="failed", cause=cause)


def _find_overriding_outcome(evidence: AttemptEvidence) -> AttemptOutcome | None:
    slurm_job = evidence.slurm_job
    if slurm_job is None:
        return None
    # A shared allocation may continue for hours after one of its jobs has failed.
    if evidence.outcome and (slurm_job.ended_at or 0.0) > (evidence.reported_at or 0.0) + _SAME_FAILURE_WINDOW_S:
        return None
    state = (
        _STATE_BY_COMPLETING_REASON.get(slurm_job.reason, "") if slurm_job.state == "COMPLETING" else slurm_job.state
    )
    overriding = _OVERRIDING_OUTCOMES.get(state)
    reported_cause = evidence.outcome and evidence.outcome.cause
    if overriding and overriding.cause and reported_cause and reported_cause.code == overriding.cause.code:
        # The supervisor's cause also has the node and the log line.
        return evidence.outcome
    return overriding


def _is_slurm_state_conclusive(reported: AttemptOutcome, evidence: AttemptEvidence) -> bool:
    code, slurm_job = reported.cause.code if reported.cause else "", evidence.slurm_job
    if evidence.unchanged_s > _SLURM_STATE_TIMEOUTS_S.get(code, _DEFAULT_SLURM_STATE_TIMEOUT_S):
        return True
    if not evidence.is_slurm_newer:
        return False
    return (
        slurm_job is None
        or slurm_job.has_ended
        or (slurm_job.state == "RUNNING" and code not in _SLURM_STATE_TIMEOUTS_S)
    )


def _describe_silent_supervisor(slurm_job: SlurmJob) -> Cause:
    node = next(iter(slurm_job.nodes), None)
    return Cause(
        code=CauseCode.SUPERVISOR_SILENT,
        cause=f"The supervisor has stopped reporting: it is frozen, or {node} is down or cut off",
        advice="Ask the site's operators to look at that node and at its shared filesystem.",
        retry="other-nodes",
        family="hardware",
        role="supervisor",
        node=node,
    )


def _describe_damaged_report(error: FormatError) -> Cause:
    return Cause(
        code=error.code,
        cause=f"The attempt's outcome is unknown, since its report {error.what}",
        advice=error.hint or "Its logs and result files are kept. `slurmserve retry` runs the missing points.",
        file=error.where,
    )


def _describe_missing_job() -> Cause:
    return Cause(
        code=CauseCode.SLURM_LOST,
        cause="Slurm no longer knows the job, and its supervisor left no outcome",
        advice="It ended while no daemon ran, or the controller lost its state. `slurmserve retry` runs the "
        "unfinished points.",
        family="slurm",
    )


def _describe_lost_supervisor(slurm_job: SlurmJob, *, has_started: bool) -> Cause:
    if slurm_job.state == "OUT_OF_MEMORY":
        return Cause(
            code=CauseCode.OUT_OF_MEMORY,
            cause="Slurm killed the job for using more host memory than it was given",
            advice="Ask for more with sbatch_directives.mem; `0` means all of a node's.",
            family="configuration",
        )
    # A shell reports a signal as 128 plus its number.
    signal = slurm_job.signal or (slurm_job.exit_code - 128 if slurm_job.exit_code > 128 else 0)
    exit_description = f"was killed by signal {signal}" if signal else f"exited with status {slurm_job.exit_code}"
    if has_started:
        return Cause(
            code=CauseCode.SUPERVISOR_LOST,
            cause=f"The supervisor {exit_description} before it recorded an outcome",
            advice="Read supervisor.log. Finished points are kept, and `slurmserve retry` runs the rest.",
            role="supervisor",
            node=next(iter(slurm_job.nodes), None),
        )
    return Cause(
        code=CauseCode.SUPERVISOR_START,
        cause=f"The supervisor did not start: the batch script {exit_description}",
        advice="The compute nodes must see the cluster's jobs_dir, and a `python` with this release of "
        "slurmserve. `slurmserve cluster check` tests both, and `slurmserve cluster setup` stages one.",
        family="configuration",
        role="supervisor",
        node=next(iter(slurm_job.nodes), None),
    )
