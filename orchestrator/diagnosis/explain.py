"""Finds the root cause of a failure in a directory of logs."""

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

from orchestrator.diagnosis.cause_messages import describe_event
from orchestrator.diagnosis.log_sources import CLIENT_ROLE, find_last_attempt, find_log_sources
from orchestrator.diagnosis.quoting import quote_log_line
from orchestrator.diagnosis.ranking.candidate import CauseCandidate, EvidenceLevel
from orchestrator.diagnosis.ranking.scoring import score_candidates
from orchestrator.diagnosis.ranking.selection import is_certain, select_root_cause
from orchestrator.diagnosis.ranking.timeline import ParsedLog, read_logs
from orchestrator.diagnosis.rules import load_rules
from orchestrator.model.attempt import StepStatus
from orchestrator.model.cause import Cause, Quote
from orchestrator.model.cause_codes import CauseCode, get_cause_properties
from orchestrator.model.codec import FormatError
from orchestrator.model.errors import NotFoundError
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.records import replace
from orchestrator.model.stored_paths import decode_attempt_status

_SIGKILL_STATUSES = frozenset({137, -9})
_SILENT_STATUSES = _SIGKILL_STATUSES | {0, 143, -15}
_KILLED_ADVICE = "Unless a person killed it, the node probably ran out of host memory. See `dmesg` there, and `sacct`."
_DEAD_NODE = re.compile(r"Node failure on ([\w.-]+)")
_MAX_QUOTES = 5


def find_root_cause(
    directory: Path,
    *,
    trigger: Cause | None = None,
    steps: Sequence[StepStatus] = (),
    rule_dirs: Sequence[str | Path] = (),
) -> Cause:
    """Return the root cause of a failure. This blocks for up to a few seconds per gigabyte of logs.

    If `steps` is given, only their logs are read. `trigger` is the first failure that was observed: its code, step
    and node are kept, and the logs supply the other fields where they are more specific. Raise LogRuleError for an
    invalid rule file, and NotFoundError if there is neither a trigger nor a log.
    """
    if trigger and get_cause_properties(trigger.code).is_conclusive:
        return trigger
    if not trigger and (recorded := _read_recorded_cause(find_last_attempt(directory))):
        return recorded
    sources = find_log_sources(directory, steps)
    stopped_at = trigger.time if trigger else None
    logs = read_logs(sources, load_rules(rule_dirs), stopped_at)
    candidates = score_candidates(logs, stopped_at)
    if trigger:
        cause = _refine_trigger(trigger, steps, logs, candidates)
    elif not sources:
        raise NotFoundError(
            "holds no logs", where=str(directory), hint="Give the job's directory, or its `logs` directory."
        )
    else:
        cause = _find_cause_in_logs(directory, logs, candidates)
    if len(logs) < len(sources):
        return replace(cause, cause=f"{cause.cause} ({len(sources) - len(logs)} more could not be read.)")
    return cause


def _find_cause_in_logs(directory: Path, logs: list[ParsedLog], candidates: list[CauseCandidate]) -> Cause:
    chosen = select_root_cause(logs, candidates)
    is_attempt_logs = directory == AttemptDirectory(directory.parent).logs_directory
    # A freeze logs nothing, and logs do not distinguish a planned stop from any other.
    has_error = chosen is not None and chosen.level > EvidenceLevel.SUSPECT
    if is_attempt_logs and (recorded := _read_recorded_cause(directory.parent, requires_success=has_error)):
        return recorded
    if chosen:
        return _build_cause(chosen, candidates)
    return Cause(code=CauseCode.NO_FAILURE, cause=f"No failure shows in {len(logs)} log{'s' * (len(logs) != 1)}.")


def _read_recorded_cause(directory: Path, *, requires_success: bool = False) -> Cause | None:
    """Return the cause in the attempt's status file, if any. The supervisor observed more than the logs show."""
    attempt = AttemptDirectory(directory)
    with contextlib.suppress(OSError, FormatError):
        outcome = decode_attempt_status(attempt.status_file.read_bytes(), attempt).outcome
        if outcome and (outcome.state == "succeeded" or not requires_success):
            message = f"No failure: the attempt ended as {outcome.state}."
            return outcome.cause or Cause(code=CauseCode.NO_FAILURE, cause=message)
    return None


def _refine_trigger(
    trigger: Cause, steps: Sequence[StepStatus], logs: list[ParsedLog], candidates: list[CauseCandidate]
) -> Cause:
    trigger_log = next((log for log in logs if trigger.step and log.source.step == trigger.step), None)
    status = next((step.status for step in steps if step.name == trigger.step), None)
    is_silent = get_cause_properties(trigger.code).is_silent or (
        trigger.code == CauseCode.STEP_EXITED and status in _SILENT_STATUSES
    )

    def is_relevant(candidate: CauseCandidate) -> bool:
        if not is_silent:
            return candidate.level >= (
                EvidenceLevel.SUSPECT
                if candidate.log is trigger_log and not trigger.line
                else EvidenceLevel.GENERIC_ERROR
            )
        if candidate.log is trigger_log:
            return candidate.level >= EvidenceLevel.FINAL_ERROR
        return (
            candidate.level >= EvidenceLevel.CRASH
            and candidate.is_independent
            and candidate.latest <= (trigger.time or 0)
        )

    chosen = select_root_cause(logs, [candidate for candidate in candidates if is_relevant(candidate)], trigger_log)
    # A kill after the trigger may be the supervisor's teardown. One that is logged before the trigger's line cannot
    # be.
    precedes_trigger = chosen and chosen.log is trigger_log and chosen.event.line <= (trigger.line or 0)
    if chosen is None or (chosen.event.kind == "killed" and not precedes_trigger):
        advice = _KILLED_ADVICE if is_silent and status in _SIGKILL_STATUSES else trigger.advice
        return replace(
            trigger, advice=advice, file=trigger.file or (str(trigger_log.source.path) if trigger_log else None)
        )
    log_cause = _build_cause(chosen, candidates)
    step_prefix = f"In {log_cause.step}: " if log_cause.step and log_cause.step != trigger.step else ""
    classification = (
        log_cause if log_cause.family != "unknown" or chosen.level >= EvidenceLevel.FINAL_ERROR else trigger
    )
    return replace(
        log_cause,
        code=trigger.code,
        cause=f"{trigger.cause.rstrip('.')}. {step_prefix}{log_cause.cause}",
        retry=classification.retry,
        family=classification.family,
        step=trigger.step or log_cause.step,
        node=trigger.node or (None if step_prefix and trigger.step else log_cause.node),
        role=trigger.role or (None if step_prefix and trigger.step else log_cause.role),
        time=trigger.time or log_cause.time,
        suspect_nodes=classification.suspect_nodes or log_cause.suspect_nodes,
    )


def _build_cause(chosen: CauseCandidate, candidates: Sequence[CauseCandidate]) -> Cause:
    source, event = chosen.log.source, chosen.event
    rule = event.effective_rule
    # A multi-node step has one log, so a line in it is evidence only against a node that the line names.
    words = set(re.findall(r"[\w-]+", event.text))
    named_nodes = [node for node in source.nodes if len(source.nodes) == 1 or node in words]
    if dead_node := _DEAD_NODE.search(event.message):
        named_nodes = [dead_node[1]]
    cause = replace(
        describe_event(event, is_client=source.role == CLIENT_ROLE),
        file=str(source.path),
        node=next(iter(named_nodes or source.nodes), None),
        role=source.role,
        step=source.step,
        time=chosen.earliest if math.isfinite(chosen.earliest) else None,
        suspect_nodes=tuple(named_nodes[:1]) if dead_node or (rule and rule.blames_node) else (),
    )
    others = sorted(candidates, key=lambda candidate: -candidate.level)
    if is_certain(chosen, candidates):
        effects = (
            other
            for other in others
            if other.level >= (EvidenceLevel.SYMPTOM if other.event.kind else EvidenceLevel.GENERIC_ERROR)
        )
        return replace(cause, effects=_quote_distinct(chosen, effects, lambda other: other.log))
    rivals = (other for other in others if other.level >= EvidenceLevel.HINT)
    return replace(
        cause,
        cause=cause.cause if cause.cause.startswith("Cause not found") else f"Not certain. {cause.cause}",
        suspect_nodes=(),
        shared=None,
        certain=False,
        candidates=_quote_distinct(chosen, rivals, lambda other: other.event.signature),
    )


def _quote_distinct(
    chosen: CauseCandidate, others: Iterable[CauseCandidate], get_key: Callable[[CauseCandidate], Hashable]
) -> tuple[Quote, ...]:
    """Quote the first of `others` for each key but that of `chosen`."""
    first_by_key = {get_key(chosen): chosen}
    for other in others:
        first_by_key.setdefault(get_key(other), other)
    return tuple(
        Quote(file=str(other.log.source.path), line=other.event.line, text=quote_log_line(other.event.message))
        for other in list(first_by_key.values())[1 : 1 + _MAX_QUOTES]
    )
