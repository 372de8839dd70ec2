"""Builds the description, the advice and the retry decision for the selected log line."""

import re

from orchestrator.diagnosis.parsing.log_summary import ErrorEvent
from orchestrator.diagnosis.quoting import quote_log_line
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.records import replace

_MAX_SUMMARY_LENGTH = 240
_DEFAULT_ADVICE = "Read the lines around it, and the same moment in the other logs."
_CLIENT_ADVICE = "Correct the command's script, or install what it imports into the Python that runs it."


def _summarize_event(event: ErrorEvent) -> str:
    text = re.sub(r"^what\(\):\s*", "", quote_log_line(event.full_message))
    return text if len(text) <= _MAX_SUMMARY_LENGTH else text[:_MAX_SUMMARY_LENGTH].rsplit(" ", 1)[0] + "…"


def describe_event(event: ErrorEvent, *, is_client: bool = False) -> Cause:
    """Return a cause with the fields that depend only on `event`."""
    rule = event.effective_rule
    if rule is not None and rule.kind == "vague" and event.family and event.family.blames_node:
        rule = event.family
    if rule is None:
        message = f"Unknown error: {_summarize_event(event)}"
        return Cause(
            code=CauseCode.LOG, cause=message, advice=_DEFAULT_ADVICE, line=event.line, text=quote_log_line(event.text)
        )
    if is_client and rule.kind == "family" and rule.shared == "image":
        # A Python exception in the user's script says nothing about the image, or about other jobs that use it.
        rule = replace(rule, cause="The benchmark command raised an exception", advice=_CLIENT_ADVICE, shared=None)
    if event.is_symptom:
        message = f"Cause not found. The logs show only a symptom: {_summarize_event(event)}"
    elif rule.kind == "family" or (rule.kind == "vague" and event.detail):
        message = f"{rule.cause.rstrip('.')}: {_summarize_event(event)}"
    else:
        message = rule.cause
    return Cause(
        code=CauseCode.LOG,
        cause=message,
        advice=rule.advice or _DEFAULT_ADVICE,
        retry=rule.retry,
        family="unknown" if event.is_symptom else rule.family,
        rule=rule.id,
        shared=rule.shared,
        line=event.line,
        text=quote_log_line(event.text),
    )
