"""Assigns an EvidenceLevel to each error, based on its kind and on what followed it."""

import math
from collections.abc import Sequence

from orchestrator.diagnosis.log_sources import SUPERVISOR_ROLE
from orchestrator.diagnosis.parsing.error_patterns import SYSTEM_ERROR, extract_topics, states_reason
from orchestrator.diagnosis.parsing.log_summary import SERVING_PHASE, ErrorEvent, ErrorForm
from orchestrator.diagnosis.ranking.candidate import CLOCK_SKEW_S, CauseCandidate, EvidenceLevel
from orchestrator.diagnosis.ranking.timeline import ParsedLog, resolve_host_timestamp

_LEVEL_BY_KIND = {
    "teardown": EvidenceLevel.TEARDOWN,
    "symptom": EvidenceLevel.SYMPTOM,
    "vague": EvidenceLevel.GENERIC_ERROR,
    "killed": EvidenceLevel.KILLED,
    "crash": EvidenceLevel.CRASH,
    "cause": EvidenceLevel.KNOWN_CAUSE,
}
_LEVEL_BY_FORM = {
    "crash": EvidenceLevel.CRASH,
    "error": EvidenceLevel.ERROR,
    "warning": EvidenceLevel.HINT,
    "remark": EvidenceLevel.HINT,
}
_PROGRAM_FAMILY_RULE = "family-program"
"""A missing name or a wrong type is often a consequence of an earlier error."""
_RECOVERY_S, _RECOVERY_LINES = 30.0, 200
"""A process that stays active for longer than either has survived an error."""
PEER_TIMEOUT_S = 330.0
"""Engines time out on an unresponsive peer after 300 s, as Slurm does on an unresponsive node."""


def score_candidates(logs: Sequence[ParsedLog], stopped_at: float | None) -> list[CauseCandidate]:
    """Return the relevant errors with their levels. Errors after `stopped_at` or after a teardown count as its
    effects."""
    candidates = [_build_candidate(logs, log, event) for log in logs for event in log.summary.events]
    started_at = min((time_range.start for log in logs if (time_range := log.time_range)), default=-math.inf)
    # One step can be stopped while the job continues.
    activity_times = (log.resolve_timestamp(log.summary.activity_timestamp) for log in logs if log.summary.serving_line)
    last_activity_at = max(filter(None, activity_times), default=started_at)
    stop_times = [
        candidate.latest
        for candidate in candidates
        if candidate.event.starts_teardown
        and max(candidate.log.summary.ready_line, candidate.log.summary.phase_line) < candidate.event.line
        and last_activity_at - PEER_TIMEOUT_S <= candidate.latest == candidate.earliest
    ]
    teardown_at = min((time for time in [*stop_times, stopped_at or math.inf] if time >= started_at), default=math.inf)
    ready_times = [
        log.resolve_timestamp(log.summary.ready_timestamp) for log in logs if log.source.role == SUPERVISOR_ROLE
    ]
    ready_at = min(filter(None, ready_times), default=-math.inf)
    for candidate in candidates:
        is_recovered = candidate.latest < ready_at and not (
            candidate.has_process_exited or candidate.event.kind == "cause"
        )
        # A frontend that could not set up a model still reports its workers as healthy.
        may_persist = candidate.log.source.role == "frontend" and candidate.event.form == "error"
        min_level = EvidenceLevel.HINT if may_persist and not candidate.event.kind else EvidenceLevel.NOISE
        candidate.level = min_level if is_recovered else _compute_level(candidate)
        candidate.is_during_teardown = candidate.latest >= teardown_at and teardown_at < math.inf
        # A harness appends the logs of several processes to its own, so a later line can have an earlier time.
        is_earlier = candidate.event.next_timestamp and candidate.latest + CLOCK_SKEW_S < teardown_at < math.inf
        is_later = candidate.earliest > teardown_at + CLOCK_SKEW_S
        is_effect = is_later or (candidate.event.is_after_teardown and not is_earlier)
        if is_effect and not (candidate.is_logged_late or candidate.event.is_copy):
            candidate.demote_to(EvidenceLevel.TEARDOWN)
    candidates = [candidate for candidate in candidates if candidate.level]
    _promote_hints(candidates)
    _demote_follow_up_errors(candidates)
    _demote_kills(candidates)
    _demote_recovered_errors(candidates)
    _demote_unrelated_errors(candidates)
    return candidates


def _build_candidate(logs: Sequence[ParsedLog], log: ParsedLog, event: ErrorEvent) -> CauseCandidate:
    earliest = log.resolve_timestamp(event.timestamp) or -math.inf
    latest = log.resolve_timestamp(event.next_timestamp) or math.inf
    slurm_time = resolve_host_timestamp(logs, event.slurm_timestamp) if event.slurm_timestamp else None
    if slurm_time is not None and slurm_time + CLOCK_SKEW_S >= earliest:
        earliest = latest = slurm_time
    return CauseCandidate(log, event, min(earliest, latest), latest)


def _has_continued(candidate: CauseCandidate, timestamp: str | None, line_count: int) -> bool:
    """Whether the log continued for over `_RECOVERY_S` until `timestamp`, or, without timestamps, for three lines."""
    last_time = candidate.log.resolve_timestamp(timestamp)
    if last_time is None or candidate.latest == math.inf:
        return line_count >= 3
    return line_count > _RECOVERY_LINES or (line_count > 0 and last_time - candidate.latest > _RECOVERY_S)


def _compute_level(candidate: CauseCandidate) -> EvidenceLevel:
    """Return the level for the error's kind or form, adjusted for the rest of its log."""
    event, summary = candidate.event, candidate.log.summary
    level = _LEVEL_BY_KIND.get(event.kind or "", _LEVEL_BY_FORM[event.form])
    if level is EvidenceLevel.GENERIC_ERROR and event.frame_count and event.rule and event.rule.local:
        # The message is generic, but the failure is local to this process.
        level = EvidenceLevel.FINAL_ERROR
    if level is EvidenceLevel.TEARDOWN or candidate.is_logged_late:
        return level
    if event.is_copy:
        return EvidenceLevel.SUSPECT if level >= EvidenceLevel.ERROR else EvidenceLevel.NOISE
    if candidate.is_startup_error:
        return EvidenceLevel.FINAL_ERROR if candidate.has_process_exited else EvidenceLevel.HINT
    is_obsolete_warning = event.form == "warning" and summary.finished_line > event.line
    if is_obsolete_warning or (event.is_plain_text and not event.family):
        return EvidenceLevel.NOISE
    # etcd and NATS can share a log, and either may be ready after the other has died.
    if summary.ready_line > event.line and not (candidate.log.source.role == "infra" and event.form == "crash"):
        return EvidenceLevel.HINT if level is EvidenceLevel.KNOWN_CAUSE and event.is_error else EvidenceLevel.NOISE
    activity_after = summary.activity_count - event.activity_before
    has_advanced = summary.phase_line > event.line
    kept_serving = summary.serving_line > event.line and (
        (candidate.is_handled and event.kind != "cause")
        or _has_continued(candidate, summary.serving_timestamp, activity_after)
    )
    kept_working = _has_continued(candidate, summary.activity_timestamp, activity_after)
    if event.may_be_warning and (activity_after or has_advanced):
        return EvidenceLevel.NOISE if has_advanced or kept_serving else EvidenceLevel.HINT
    if event.may_be_warning and not candidate.has_process_exited:
        return min(level, EvidenceLevel.ERROR)
    if event.is_fatal:
        # The other ranks may stay active for minutes, and the HTTP server for longer.
        return max(level, EvidenceLevel.FINAL_ERROR) if level is EvidenceLevel.ERROR else level
    if level is EvidenceLevel.KNOWN_CAUSE:
        if kept_serving and not candidate.is_hardware_error:
            return EvidenceLevel.HINT
        if not event.is_error and activity_after:
            return EvidenceLevel.HINT if has_advanced else EvidenceLevel.ERROR
        if event.form == "warning" and not candidate.is_hardware_error:
            # Libraries log warnings that match a known cause, and then continue without the feature.
            return EvidenceLevel.ERROR
        return EvidenceLevel.ERROR if kept_serving or (kept_working and has_advanced) else level
    if level is EvidenceLevel.SYMPTOM:
        is_recovered = kept_serving or has_advanced or event.form == "warning"
        return EvidenceLevel.NOISE if is_recovered else level
    if kept_serving or event.form == "warning":
        return EvidenceLevel.HINT
    if level is EvidenceLevel.CRASH and not (has_advanced and kept_working):
        has_continued = (
            has_advanced or activity_after > 2 * candidate.has_process_exited or summary.serving_line > event.line
        )
        level = EvidenceLevel.ERROR if kept_working else EvidenceLevel.FINAL_ERROR if has_continued else level
    elif has_advanced or kept_working:
        return EvidenceLevel.HINT if event.form == "crash" or not has_advanced else EvidenceLevel.NOISE
    elif not activity_after and level is EvidenceLevel.ERROR:
        level = EvidenceLevel.FINAL_ERROR
    elif (
        not activity_after
        and level is EvidenceLevel.HINT
        and (candidate.has_process_exited or SYSTEM_ERROR.search(event.message))
    ):
        level = EvidenceLevel.SUSPECT
    if candidate.is_from_observer:
        max_level = EvidenceLevel.KILLED if candidate.is_independent else EvidenceLevel.ERROR
        return min(level, max_level if event.form == "crash" else EvidenceLevel.SUSPECT)
    return level


def _promote_hints(candidates: list[CauseCandidate]) -> None:
    """In a failed job, a hint shortly before the first symptom is more informative than the symptom."""
    failures = [
        candidate
        for candidate in candidates
        if candidate.level > (EvidenceLevel.HINT if candidate.event.kind else EvidenceLevel.SUSPECT)
    ]
    if not failures:
        # Without other evidence, a log that ends right after an error message is the only sign of a failure.
        for candidate in candidates:
            event, last_event = candidate.event, candidate.log.summary.last_event
            is_known = event.has_specific_family or (event.family and candidate.is_near_end and event is last_event)
            is_specific = is_known and (event.is_error if event.phase == SERVING_PHASE else event.form != "warning")
            is_last = max(candidate.log.summary.activity_lines.values(), default=0) <= event.line
            is_final = candidate.level is EvidenceLevel.HINT and is_last and not candidate.is_during_teardown
            if is_final and (event.is_nccl_error or is_specific or candidate.is_starting):
                candidate.level = EvidenceLevel.SUSPECT
        return
    first = min(failures, key=lambda candidate: (not (candidate.event.kind or candidate.is_terminal), candidate.latest))
    # If a process exited because it lost a peer, its own remarks are not the cause.
    secondary_logs = {
        candidate.log for candidate in failures if candidate.may_be_secondary and candidate.event.kind == "symptom"
    }
    is_service_unreachable = any(candidate.mentions_service for candidate in failures)
    for candidate in candidates:
        if candidate.level not in (EvidenceLevel.HINT, EvidenceLevel.SUSPECT) or candidate.event.is_copy:
            continue
        if is_service_unreachable and candidate.is_startup_error:
            candidate.level = EvidenceLevel.FINAL_ERROR
            continue
        is_irrelevant = (
            candidate.log in secondary_logs and candidate.event.form == "remark" and not candidate.event.kind
        )
        has_known_form = candidate.event.family or SYSTEM_ERROR.search(candidate.event.message)
        is_promotable = has_known_form or not is_irrelevant
        candidate.level = _get_promoted_level(candidate, first) if is_promotable else EvidenceLevel.HINT


def _get_promoted_level(hint: CauseCandidate, failure: CauseCandidate) -> EvidenceLevel:
    event, summary = hint.event, hint.log.summary
    is_recent = failure.earliest - PEER_TIMEOUT_S <= hint.earliest <= failure.latest + CLOCK_SKEW_S
    is_error = event.is_error and not event.may_be_warning
    is_strong = hint.level is EvidenceLevel.SUSPECT or (is_error and (is_recent or event.kind))
    if is_strong and not hint.is_from_observer and event.kind != "vague":
        return EvidenceLevel.ERROR
    if event.form == "remark" and not (event.timestamp or event.kind or hint.is_near_end or hint.log is failure.log):
        return hint.level
    is_final = summary.activity_count - event.activity_before <= (2 if event.form == "remark" else 0)
    indicators = (
        event.kind in ("cause", "vague"),
        event.is_persistent,
        is_error and summary.serving_line < event.line and hint.earliest <= failure.latest,
        is_recent and (event.is_error or event.has_specific_family or hint.is_from_service or is_final),
        hint.is_last and (event.is_nccl_error or (event.form == "remark" and event.family)),
    )
    return EvidenceLevel.SUSPECT if any(indicators) else hint.level


def _demote_follow_up_errors(candidates: list[CauseCandidate]) -> None:
    """After a library's generic error or an engine's exit, demote the following lines that match no rule.

    This applies to errors after an exit, to remarks after a generic error, and to both if that may be secondary.
    """
    follow_up_forms: dict[ParsedLog, set[ErrorForm]] = {}
    dead_engine_logs: set[ParsedLog] = set()
    for candidate in candidates:
        event = candidate.event
        if candidate.log in dead_engine_logs and event.form == "error" and not event.rule:
            candidate.demote_to(EvidenceLevel.HINT)
        if candidate.level is EvidenceLevel.SYMPTOM and event.frame_count and event.rule_id == "engine-died":
            dead_engine_logs.add(candidate.log)
        if event.form in follow_up_forms.get(candidate.log, ()) and not event.effective_rule:
            candidate.demote_to(EvidenceLevel.SUSPECT)
        if candidate.level is EvidenceLevel.GENERIC_ERROR:
            forms = follow_up_forms.setdefault(candidate.log, set())
            forms.update(("remark", "error") if candidate.may_be_secondary else ("remark",))


def _demote_kills(candidates: list[CauseCandidate]) -> None:
    """Engines kill themselves after an error, so a kill is a cause only if no error preceded it."""
    max_levels: dict[tuple[ParsedLog, int], EvidenceLevel] = {}
    # srt-slurm copies the tail of the killed process's log into its own, below the report of the kill.
    crashed_logs = {each.log for each in candidates if each.event.is_copy and each.event.form == "crash"}
    for candidate in candidates:
        event = candidate.event
        segment = candidate.log, event.activity_before
        max_level = (
            EvidenceLevel.SYMPTOM if candidate.log in crashed_logs else max_levels.get(segment, EvidenceLevel.KILLED)
        )
        if event.is_fatal and event.form == "crash" and candidate.level >= EvidenceLevel.GENERIC_ERROR:
            crashed_logs.add(candidate.log)
        if event.kind == "killed":
            candidate.demote_to(max_level)
        if candidate.level >= EvidenceLevel.SYMPTOM:
            is_explained = candidate.level >= EvidenceLevel.GENERIC_ERROR or candidate.may_be_secondary
            max_levels[segment] = min(max_level, EvidenceLevel.SYMPTOM if is_explained else EvidenceLevel.SUSPECT)


def _demote_recovered_errors(candidates: list[CauseCandidate]) -> None:
    """Demote a handled error if the process stayed active, or failed much later with another error."""
    terminal_errors = {
        candidate.log: candidate
        for candidate in candidates
        if candidate.level >= EvidenceLevel.GENERIC_ERROR and candidate.is_terminal
    }
    for candidate in candidates:
        terminal_error = terminal_errors.get(candidate.log, candidate)
        is_separate = _is_separate_failure(terminal_error, candidate)
        is_resolved = is_separate or (candidate.is_handled and _is_resolved(candidate, terminal_error))
        if is_resolved and not (candidate.is_hardware_error or candidate.is_logged_late):
            candidate.demote_to(EvidenceLevel.SUSPECT)


def _is_resolved(error: CauseCandidate, terminal_error: CauseCandidate) -> bool:
    event = error.event
    has_resumed = error.is_recovered and terminal_error.event.activity_before > event.activity_before
    lead_s = terminal_error.earliest - error.latest
    if event.kind:
        # A known error can have a delayed effect, so only a self-explanatory failure outranks it.
        return has_resumed and terminal_error.event.may_be_cause and not terminal_error.may_be_secondary
    if terminal_error.is_peer_failure and (event.phase == SERVING_PHASE or not has_resumed):
        # A server that has lost a thread stays active briefly, and then hangs.
        return lead_s > PEER_TIMEOUT_S
    return has_resumed or lead_s > _RECOVERY_S


def _is_separate_failure(terminal_error: CauseCandidate, error: CauseCandidate) -> bool:
    """Whether `terminal_error` is an independent exception, which neither repeats `error` nor results from it."""
    last, first = terminal_error.event, error.event
    may_be_consequence = last.family is not None and last.family.id == _PROGRAM_FAMILY_RULE
    is_independent = terminal_error.is_independent and last.frame_count > 0 and not may_be_consequence
    is_earlier_handled = first.is_caught and not first.kind and first.line < last.line
    if not (is_independent and is_earlier_handled and states_reason(last.message)):
        return False
    return extract_topics(first.full_message).isdisjoint(extract_topics(last.full_message))


def _demote_unrelated_errors(candidates: list[CauseCandidate]) -> None:
    """Healthy processes log errors too. Demote a non-fatal error unless it can explain the strongest evidence."""
    terminal_errors = {
        candidate.log: candidate.event.line
        for candidate in candidates
        if candidate.level > EvidenceLevel.HINT and candidate.is_terminal
    }
    nonfatal = {
        each
        for each in candidates
        if not (each.event.kind or each.is_hardware_error or each.is_startup_error)
        and terminal_errors.get(each.log, 0) < each.event.line
    }
    evidence = [each for each in candidates if each not in nonfatal and each.level >= EvidenceLevel.SUSPECT]
    if not evidence:
        return
    best = max(
        evidence,
        key=lambda candidate: (
            candidate.level >= EvidenceLevel.ERROR and not candidate.is_peer_failure,
            candidate.level,
            -candidate.latest,
        ),
    )
    for candidate in nonfatal:
        if candidate.log is not best.log and not _may_explain(candidate, best):
            candidate.demote_to(EvidenceLevel.HINT)


def _may_explain(error: CauseCandidate, failure: CauseCandidate) -> bool:
    """Whether `error` can have caused `failure`: minutes later if that is a peer timeout, else only at once."""
    lead_s = failure.earliest - error.latest
    if failure.is_peer_failure:
        # A worker that exited on a timeout without naming a peer outranks a non-fatal line.
        has_exited = failure.is_terminal and not failure.event.kind and not failure.is_from_observer
        return lead_s <= PEER_TIMEOUT_S and (not has_exited or error.event.form == "crash" or error.may_be_secondary)
    # Only an exception can have stopped its process, and only an unclassified failure can have resulted from that.
    is_unknown = not failure.event.effective_rule
    return error.event.form == "crash" and is_unknown and math.isfinite(failure.earliest) and lead_s <= _RECOVERY_S
