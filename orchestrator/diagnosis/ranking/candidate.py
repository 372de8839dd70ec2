"""An error as a candidate for the root cause, with its time interval and its strength as evidence."""

import re
from dataclasses import dataclass
from enum import IntEnum

from orchestrator.diagnosis.log_sources import CLIENT_ROLE, SERVICE_ROLES, SUPERVISOR_ROLE
from orchestrator.diagnosis.parsing.log_summary import SERVING_PHASE, ErrorEvent
from orchestrator.diagnosis.ranking.timeline import ParsedLog

_SERVICE = re.compile(r"etcd|\bnats|jetstream|\blease\b|:2379|:4222", re.IGNORECASE)
_MAX_TRAILING_LINES = 3
CLOCK_SKEW_S = 1.0
"""Many logs have timestamps in whole seconds, and the clocks of nodes differ slightly."""


class EvidenceLevel(IntEnum):
    """How strongly a line indicates the root cause, in ascending order."""

    NOISE = 0
    TEARDOWN = 1
    """The line announces a requested stop, or follows one."""
    HINT = 2
    """A warning, or an error that the process survived. By itself it does not indicate a failure."""
    SYMPTOM = 3
    SUSPECT = 4
    """A hint that is recent or matches a rule, in a job that failed."""
    GENERIC_ERROR = 5
    ERROR = 6
    KILLED = 7
    FINAL_ERROR = 8
    """An error with no further activity in its log."""
    CRASH = 9
    KNOWN_CAUSE = 10


@dataclass(eq=False)
class CauseCandidate:
    log: ParsedLog
    event: ErrorEvent
    earliest: float
    latest: float
    level: EvidenceLevel = EvidenceLevel.NOISE
    is_during_teardown: bool = False
    """The error may have occurred after the job was asked to stop."""

    @property
    def is_from_observer(self) -> bool:
        """The log is the client's or the supervisor's, which mostly report failures of the servers."""
        return self.log.source.role in (CLIENT_ROLE, SUPERVISOR_ROLE)

    @property
    def is_from_service(self) -> bool:
        return self.log.source.role in SERVICE_ROLES

    @property
    def is_independent(self) -> bool:
        """The exit of another process cannot have caused this error."""
        rule = self.event.effective_rule
        if rule is None or rule.kind not in ("cause", "family"):
            return False
        return rule.family == "configuration" or rule.blames_node or rule.local

    @property
    def may_be_secondary(self) -> bool:
        """A process can log this error because another process has exited."""
        rule = self.event.effective_rule
        is_transient = rule is not None and rule.family in ("transient", "hardware")
        return is_transient and not self.is_independent

    @property
    def is_peer_failure(self) -> bool:
        """The error reports an unresponsive peer, rather than a fault of this process."""
        if self.is_from_observer and not self.event.is_copy:
            return not (self.is_independent or self.is_logged_late)
        return self.may_be_secondary and (self.event.kind == "vague" or not self.is_hardware_error)

    @property
    def is_startup_error(self) -> bool:
        """The line is from etcd or NATS and has no log level, which only their startup errors lack."""
        return self.is_from_service and self.event.form == "remark" and not self.event.kind

    @property
    def mentions_service(self) -> bool:
        """The error mentions etcd or NATS, and comes from another process."""
        match = _SERVICE.search(self.event.message)
        return bool(match) and not self.is_from_service and not self.is_independent

    @property
    def is_hardware_error(self) -> bool:
        """The error is from a GPU, a network adapter or a disk."""
        rule = self.event.effective_rule
        return rule is not None and rule.family == "hardware" and self.event.form != "remark"

    @property
    def is_terminal(self) -> bool:
        """The process exited, or the error is a signal or an uncaught exception with no activity after it."""
        uncaught = self.event.form == "crash" and not (self.event.may_be_warning or self.event.is_caught)
        return self.has_process_exited or self.event.kind == "crash" or (uncaught and self.is_last)

    @property
    def is_last(self) -> bool:
        """The log shows no activity after the error."""
        return self.log.summary.activity_count == self.event.activity_before

    @property
    def is_near_end(self) -> bool:
        """The log ends on this error or a later one. `is_last` also holds before any amount of plain output."""
        return self.log.summary.last_line - self.log.summary.events[-1].line <= _MAX_TRAILING_LINES

    @property
    def is_starting(self) -> bool:
        return self.log.summary.phase_line > 0 and self.event.phase != SERVING_PHASE

    @property
    def is_handled(self) -> bool:
        """The program caught and logged the error, and nothing indicates that it then exited."""
        event = self.event
        if event.is_fatal or event.kind == "crash":
            return False
        return event.form != "crash" or event.is_caught or event.may_be_warning

    @property
    def is_recovered(self) -> bool:
        """The error was handled, and the same process logged activity afterwards."""
        return self.is_handled and self.log.summary.activity_lines.get(self.event.process, 0) > self.event.line

    @property
    def has_process_exited(self) -> bool:
        """The process is known to have exited."""
        return self.event.is_fatal or self.log.summary.exit_line > self.event.line

    @property
    def is_requested_kill(self) -> bool:
        """The line is srun's report of a kill, and the log ends there with a forced termination of the step."""
        last = self.log.summary.events[-1]
        is_forced = last.message.startswith("srun: Force Terminated") and last.line - self.event.line <= 1
        return is_forced and (self.event is last or self.event.kind == "killed")

    @property
    def is_logged_late(self) -> bool:
        return self.event.rule is not None and self.event.rule.late

    def demote_to(self, max_level: EvidenceLevel) -> None:
        self.level = min(self.level, max_level)

    def is_before(self, other: CauseCandidate) -> bool:
        """Whether this error certainly preceded `other`, allowing for clock skew."""
        if self.log is other.log:
            return self.event.line < other.event.line
        whole_seconds = self.latest % 1 == 0
        return self.latest + (CLOCK_SKEW_S if whole_seconds else CLOCK_SKEW_S / 10) <= other.earliest
