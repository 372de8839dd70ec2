"""Formats a root cause for `why`, `status` and `submit --wait`."""

from orchestrator.cli.views.text import format_fields
from orchestrator.model.cause import Cause, RetryAdvice

_RETRY_TEXTS: dict[RetryAdvice, str] = {
    "no": "cannot help",
    "same-nodes": "may help, on the same nodes",
    "other-nodes": "may help, on other nodes",
}


def _format_retry_advice(cause: Cause) -> str:
    is_unknown = cause.retry == "no" and (cause.family == "unknown" or not cause.certain)
    return "nothing shows that it would help" if is_unknown else _RETRY_TEXTS[cause.retry]


def format_cause(cause: Cause) -> str:
    step = cause.step or cause.role
    return format_fields(
        [
            ("cause", cause.cause),
            ("where", " on ".join(part for part in (step, cause.node) if part)),
            ("file", f"{cause.file}:{cause.line}" if cause.file and cause.line else cause.file),
            ("line", cause.text),
            ("fix", cause.advice),
            ("retry", _format_retry_advice(cause)),
        ]
    )
