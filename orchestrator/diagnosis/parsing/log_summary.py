"""The result of parsing one log: its error events, and the progress of its process."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from orchestrator.diagnosis.parsing.line_parser import NCCL_ERROR
from orchestrator.diagnosis.rules import LogRule, LogRuleKind
from orchestrator.model.records import replace

MAX_EVENTS = 400
STARTUP_PHASES = ("starting", "loading", "compiling", "capturing graphs", "warming up")
"""In chronological order."""
SERVING_PHASE = "serving"
_VARIABLE_WORD = re.compile(r"\w*\d\w*")
_BROADEST_FAMILY_RULE = "family-configuration"

ErrorForm = Literal["crash", "error", "warning", "remark"]
"""`crash`: an exception, panic or fatal line. `error`, `warning`: a line at that log level. `remark`: any other line
that mentions a failure."""


class ErrorReason(NamedTuple):
    """A line that gives the reason which a nearby error lacks."""

    line: int
    text: str
    message: str
    rule: LogRule | None
    family: LogRule | None


@dataclass(kw_only=True, slots=True, eq=False)
class ErrorEvent:
    line: int
    text: str
    message: str
    form: ErrorForm
    rule: LogRule | None
    """The rule that classifies the line as a cause, a symptom or another kind of failure."""
    family: LogRule | None
    phase: str
    timestamp: str | None
    """The line's timestamp, or the last one before it."""
    next_timestamp: str | None = None
    """The line's timestamp, or the first one after it."""
    slurm_timestamp: str | None = None
    activity_before: int = 0
    """The value of `LogSummary.activity_count` at this line."""
    may_be_warning: bool = False
    """The traceback follows a warning, and may belong to it."""
    is_caught: bool = False
    """A handler logged this traceback, so the exception did not end the process by itself."""
    is_copy: bool = False
    """The line is part of a copy of another log's tail."""
    starts_teardown: bool = False
    """The line reports that the step is being stopped."""
    is_after_teardown: bool = False
    is_fatal: bool = False
    """The line or an adjacent one reports that a process has exited."""
    is_fatal_by_level: bool = False
    """Only the log level marks the line as fatal. It is downgraded if the process continues."""
    is_plain_text: bool = False
    """The line has no level and no failure keyword. It is recorded only because the log ends with it."""
    is_persistent: bool = False
    """The process repeats the line until the log ends, and makes no progress."""
    process: str = ""
    heading: str = ""
    """The first line of the message, if this is a later one."""
    detail: str = ""
    """The rest of the message, or the statement that raised an exception which has none."""
    frame_count: int = 0
    """The number of frames in the traceback."""
    reason: ErrorReason | None = None

    def inherit_family(self, rule_to_inherit: LogRule | None) -> None:
        """Use the less specific `rule_to_inherit` as the family, for its retry advice, unless there is one."""
        if rule_to_inherit and rule_to_inherit.cause and not self.family:
            self.family = replace(rule_to_inherit, kind="family")

    def move_to_reason(self) -> None:
        """Replace the line, text and rules with those of `reason`, keeping the flags about the process."""
        if (reason := self.reason) and self.kind != "symptom":
            previous_rule = self.effective_rule
            self.line, self.text, self.message, self.rule, self.family = reason
            self.inherit_family(previous_rule)
            self.form = "crash" if self.form == "crash" else "error"
            self.heading, self.detail, self.reason = "", "", None

    @property
    def kind(self) -> LogRuleKind | None:
        return self.rule.kind if self.rule else None

    @property
    def rule_id(self) -> str | None:
        return self.rule.id if self.rule else None

    @property
    def effective_rule(self) -> LogRule | None:
        """The rule that matched the line, or else its family rule."""
        return self.rule or self.family

    @property
    def may_be_cause(self) -> bool:
        """No rule classifies the line as a symptom, a teardown, a kill, a signal or a generic error."""
        return self.kind in (None, "cause")

    @property
    def is_symptom(self) -> bool:
        return self.kind in ("symptom", "teardown")

    @property
    def is_error(self) -> bool:
        return self.form in ("crash", "error")

    @property
    def has_specific_family(self) -> bool:
        """A family rule matches. The broadest counts only for errors, since many lines have a word like "invalid"."""
        return self.family is not None and (self.is_error or self.family.id != _BROADEST_FAMILY_RULE)

    @property
    def signature(self) -> str:
        """The same for the reports of one error by different ranks or at different times."""
        return self.rule_id or _VARIABLE_WORD.sub("", self.message[:200])

    @property
    def full_message(self) -> str:
        """The whole message, as far as it was kept."""
        return " ".join(filter(None, (self.heading, self.message, self.detail)))

    @property
    def is_nccl_error(self) -> bool:
        return NCCL_ERROR in self.text


@dataclass(kw_only=True)
class LogSummary:
    """Each `_line` field is the number of the last line of that kind, or 0."""

    events: list[ErrorEvent] = field(default_factory=list)
    roles: set[str] = field(default_factory=set)
    """The roles that the log's content indicates."""
    phase: str = STARTUP_PHASES[0]
    last_line: int = 0
    phase_line: int = 0
    ready_line: int = 0
    serving_line: int = 0
    finished_line: int = 0
    exit_line: int = 0
    """`srun` reports that a task exited before any teardown."""
    final_message: ErrorEvent | None = None
    """The last line, if it is plain text or a failure at the INFO level. It may give the reason for an exit."""
    ready_timestamp: str | None = None
    serving_timestamp: str | None = None
    activity_count: int = 0
    """The number of activity lines, which report normal operation."""
    activity_lines: dict[str, int] = field(default_factory=dict)
    """The number of the last activity line of each process, excluding lines that report a wait."""
    activity_timestamp: str | None = None
    first_timestamps: dict[int, tuple[str | None, str]] = field(default_factory=dict)
    """For each timestamp length, and thus format: the preceding timestamp, and the first of that length."""
    last_timestamp: str | None = None

    @property
    def progress_line(self) -> int:
        return max(self.phase_line, self.ready_line, self.serving_line, self.finished_line)

    @property
    def last_event(self) -> ErrorEvent | None:
        return self.events[-1] if self.events else None


def advance_phase(current: str, new: str) -> str:
    """Return the later phase, since ranks progress at different speeds. A site-defined phase always applies."""
    return current if current in STARTUP_PHASES and new in STARTUP_PHASES[: STARTUP_PHASES.index(current)] else new


def sample_events(events: list[ErrorEvent]) -> list[ErrorEvent]:
    """Keep the first and the last few events of each form and rule."""
    groups: dict[tuple[ErrorForm, str | None], list[ErrorEvent]] = {}
    for event in events:
        groups.setdefault((event.form, event.rule_id), []).append(event)
    keep_count = max(MAX_EVENTS // 4 // len(groups), 1)
    kept = {event for group in groups.values() for event in (*group[:keep_count], *group[-keep_count:])}
    return [event for event in events if event in kept]
