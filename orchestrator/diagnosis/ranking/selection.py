"""Selects the root cause among the scored errors of a job's logs."""

from collections.abc import Sequence

from orchestrator.diagnosis.log_sources import CLIENT_ROLE
from orchestrator.diagnosis.parsing.log_summary import SERVING_PHASE
from orchestrator.diagnosis.ranking.candidate import CauseCandidate, EvidenceLevel
from orchestrator.diagnosis.ranking.scoring import PEER_TIMEOUT_S
from orchestrator.diagnosis.ranking.timeline import ParsedLog, find_first_exited_log

_MAX_SECONDARY_LEAD_S = 5.0
"""A peer may detect a crash before the crashing process has written its traceback."""
_NO_TOKENS_RULE = "no-tokens"
"""The only symptom that invalidates a benchmark which ran to completion."""
_EXITED_RULE = "exited"
"""The least specific symptom."""
_NEARBY_LINES = 80
_MIN_QUOTE_LENGTH = 30


def _is_cause_of(first: CauseCandidate, second: CauseCandidate) -> bool:
    """Whether `second` is probably an effect of `first`."""
    if first.is_from_service and second.mentions_service and not second.is_before(first):
        return first.level >= EvidenceLevel.ERROR
    if not first.is_before(second):
        return False
    if second.is_logged_late:
        is_much_earlier = second.earliest - first.earliest > PEER_TIMEOUT_S
        is_process_failure = first.level >= EvidenceLevel.FINAL_ERROR and not first.is_logged_late
        return is_process_failure and (first.is_independent or is_much_earlier)
    processes = {first.event.process, second.event.process} - {""}
    # Ranks that share a log often have no prefix.
    may_be_peers = first.log is not second.log or len(processes) == 2 or second.level is EvidenceLevel.KNOWN_CAUSE
    may_be_reordered = may_be_peers and second.earliest - first.latest < _MAX_SECONDARY_LEAD_S
    may_be_effect = first.may_be_secondary or first.event.kind == "killed"
    if may_be_reordered and may_be_effect and not second.may_be_secondary and second.level >= EvidenceLevel.CRASH:
        return False
    if first.level >= min(second.level, EvidenceLevel.CRASH):
        return True
    if first.log is second.log:
        return first.event.kind == "killed" and not second.is_independent and second.event.kind != "crash"
    return first.level >= EvidenceLevel.KILLED and not second.is_independent


def _select_best(candidates: Sequence[CauseCandidate], preferred_log: ParsedLog | None) -> CauseCandidate:
    max_level = max(candidate.level for candidate in candidates)
    shortlist = [candidate for candidate in candidates if candidate.level >= min(max_level, EvidenceLevel.ERROR)]
    # Only the first error of each level in a log can be a cause, which keeps this linear in the number of errors.
    first_by_class = {
        (candidate.log, candidate.level, candidate.is_logged_late, candidate.is_independent): candidate
        for candidate in reversed(shortlist)
    }
    shortlist = list(reversed(first_by_class.values()))
    roots = [
        candidate for candidate in shortlist if not any(_is_cause_of(other, candidate) for other in shortlist)
    ] or shortlist
    return min(roots, key=lambda candidate: _get_sort_key(candidate, preferred_log))


def _get_sort_key(candidate: CauseCandidate, preferred_log: ParsedLog | None) -> tuple[float, ...]:
    """Return a key by which the most probable root cause sorts first."""
    level = candidate.level
    is_preferred = candidate.log is preferred_log and not candidate.may_be_secondary
    return (
        not candidate.is_logged_late,
        not (level >= EvidenceLevel.CRASH and is_preferred),
        not (level >= EvidenceLevel.CRASH and candidate.is_independent),
        not (level >= EvidenceLevel.KILLED and is_preferred),
        -min(level, EvidenceLevel.CRASH),
        candidate.may_be_secondary,
        -level,
        candidate.event.rule_id == _EXITED_RULE,
        candidate.log is not preferred_log,
        candidate.is_from_observer,
        not candidate.event.is_fatal,
        candidate.latest,
    )


def _find_more_specific(chosen: CauseCandidate, candidates: Sequence[CauseCandidate]) -> CauseCandidate:
    """Replace a generic error with a specific one just above it, or a warning with the exception that follows it."""
    event = chosen.event
    own = [other for other in candidates if other.log is chosen.log]
    if event.kind == "cause" and not event.is_error:
        crashes = (other for other in own if other.event.rule is event.rule and other.event.form == "crash")
        return next((other for other in crashes if other.event.line > event.line), chosen)
    if event.may_be_cause:
        # A launcher or a client repeats the message of the engine's exception inside its own.
        restated = (
            other
            for other in own
            if other.event.frame_count and other.event.line < event.line
            if len(text := other.event.message.partition(": ")[2]) > _MIN_QUOTE_LENGTH
            if text in event.message and not event.message.endswith(other.event.message)
        )
        return next(restated, chosen)
    min_level = EvidenceLevel.HINT if event.kind == "vague" else EvidenceLevel.ERROR
    specific = [other for other in own if other.event.may_be_cause]
    above = [
        other
        for other in specific
        if other.level >= (EvidenceLevel.ERROR if other.is_recovered and other.event.is_error else min_level)
        and 0 < event.line - other.event.line <= _NEARBY_LINES + 3 * event.frame_count
        and event.activity_before - other.event.activity_before <= 2
        and (other.level >= EvidenceLevel.ERROR or other.event.has_specific_family or other.event.is_nccl_error)
    ]
    # A library's message about its own error outranks another library's warning.
    from_nccl = [other for other in specific if other.event.is_nccl_error and "nccl" in event.message.lower()]
    # NCCL writes to a buffered stdout, so its reason may come after the exception.
    below = (other for other in from_nccl if 0 < other.event.line - event.line <= _NEARBY_LINES)
    more_specific = max(
        above, key=lambda other: (other.event.is_error or other in from_nccl, other.level), default=next(below, chosen)
    )
    if event.kind == "vague":
        more_specific.event.inherit_family(event.rule)
    return more_specific


def _has_benchmark_finished(logs: Sequence[ParsedLog], candidates: Sequence[CauseCandidate]) -> bool:
    """Whether the benchmark ran to completion, with no later error from the client or the supervisor."""
    client_errors = [
        candidate
        for candidate in candidates
        if candidate.level >= EvidenceLevel.SYMPTOM
        and candidate.is_from_observer
        and not candidate.is_requested_kill
        and (candidate.event.line > candidate.log.summary.finished_line or candidate.event.rule_id == _NO_TOKENS_RULE)
        and (candidate.event.kind or candidate.event.form == "crash" or not candidate.log.summary.finished_line)
    ]
    return not client_errors and any(log.summary.finished_line for log in logs)


def _is_planned_stop(evidence: Sequence[CauseCandidate]) -> bool:
    """Whether the only evidence, apart from rejected requests, is a requested stop of servers that were ready."""
    return any(each.level is EvidenceLevel.TEARDOWN and each.event.phase == SERVING_PHASE for each in evidence) and all(
        (each.event.phase == SERVING_PHASE and each.is_recovered and not each.event.kind)
        or (each.level is EvidenceLevel.TEARDOWN and not each.is_from_observer and not each.is_starting)
        for each in evidence
    )


def is_certain(chosen: CauseCandidate, candidates: Sequence[CauseCandidate]) -> bool:
    """Whether `chosen` ended its process, and no other log has a different error that is as strong and as early."""
    has_ended = chosen.level >= (EvidenceLevel.GENERIC_ERROR if chosen.is_terminal else EvidenceLevel.KILLED)
    return has_ended and not any(
        rival.log is not chosen.log
        and rival.level >= chosen.level
        and rival.event.signature != chosen.event.signature
        and not (rival.may_be_secondary or chosen.is_before(rival) or chosen.is_logged_late)
        for rival in candidates
    )


def select_root_cause(
    logs: Sequence[ParsedLog], candidates: Sequence[CauseCandidate], preferred_log: ParsedLog | None = None
) -> CauseCandidate | None:
    """Return the root cause, or None if nothing indicates a failure. `preferred_log` is that of the first process to
    exit."""
    evidence = [candidate for candidate in candidates if candidate.level is not EvidenceLevel.HINT]
    if _has_benchmark_finished(logs, candidates):
        evidence = [
            candidate
            for candidate in evidence
            if candidate.level >= (EvidenceLevel.ERROR if candidate.event.kind == "cause" else EvidenceLevel.KILLED)
            and (candidate.is_logged_late or not (candidate.is_during_teardown or candidate.is_requested_kill))
            and (candidate.event.kind or candidate.event.form == "crash")
        ]
    if not evidence or _is_planned_stop(evidence):
        return None
    chosen = _find_more_specific(_select_best(evidence, preferred_log or find_first_exited_log(logs)), candidates)
    # The client's last error is more specific than the report that the benchmark exited.
    client_errors = (
        candidate
        for candidate in reversed(candidates)
        if candidate.log.source.role == CLIENT_ROLE
        and candidate.event.form != "warning"
        and candidate.event.kind is None
        and candidate.is_last
    )
    return next(client_errors, chosen) if chosen.event.rule_id == _EXITED_RULE else chosen
