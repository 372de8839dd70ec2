"""The codes of failure causes, and the properties that decide how each is handled.

`Cause.code` is a plain string, because it may also hold the code of a `SlurmserveError` or one that another
release stored. Compare it with `==`, never with `is`.
"""

from enum import StrEnum, auto

from msgspec import Struct


class CauseCode(StrEnum):
    """The first failure that was observed. Each value is its name in lower case."""

    # Set by diagnosis.
    NO_FAILURE = auto()
    """The job or the logs show no failure."""
    LOG = auto()
    """The cause was found in a directory of logs, without a trigger from the supervisor."""
    FATAL_LOG = auto()

    # Set by the supervisor.
    CANCELLED = auto()
    TERMINATED = auto()
    SUSPENDED = auto()
    NODE_CHECK = auto()
    PORT_TAKEN = auto()
    CONTAINER_START = auto()
    NOT_READY = auto()
    STEP_EXITED = auto()
    STEP_FROZEN = auto()
    WORKER_FROZEN = auto()
    WORKER_LEFT = auto()
    STALLED = auto()
    POINT_DEADLINE = auto()
    CLIENT_TIMEOUT = auto()
    INVALID_POINT = auto()
    WRONG_OUTPUT = auto()
    TELEMETRY = auto()
    PROFILER = auto()
    DISK_FULL = auto()

    # Set by the supervisor or the daemon.
    TIME_LIMIT = auto()
    PREEMPTED = auto()
    NODE_FAILURE = auto()
    STORAGE = auto()
    INTERNAL = auto()

    # Set by the daemon.
    NEVER_STARTS = auto()
    QUARANTINE = auto()
    OUT_OF_MEMORY = auto()
    SLURM_LOST = auto()
    SUPERVISOR_START = auto()
    SUPERVISOR_LOST = auto()
    SUPERVISOR_SILENT = auto()


class CauseProperties(Struct, frozen=True, kw_only=True):
    is_external: bool = False
    """A user or Slurm stopped the attempt, so there is no failure to diagnose."""
    is_conclusive: bool = False
    """The cause is final. The logs can only hold the crashes that followed it."""
    is_random: bool = False
    """It can occur on any node at any time, so a repeat on other nodes is no evidence against the recipe."""
    may_be_shared: bool = True
    """Waiting jobs with the same image, model or deployment may fail in the same way."""
    is_node_loss: bool = False
    """A node of the allocation is down or unreachable, so no further job may attach to the allocation."""
    is_step_crash: bool = False
    """A step exited or logged a fatal error, which a failure of etcd or NATS can also cause."""
    is_step_frozen: bool = False
    """The step in `Cause.step` neither responds nor makes progress."""
    is_point_hung: bool = False
    """A benchmark point timed out, and the step that caused it is unknown."""
    is_silent: bool = False
    """The worker stopped without logging an error, so the errors of other steps are probably effects."""
    may_follow_suspension: bool = False
    """A suspension of the Slurm job can cause it, through timeouts that expire on resumption."""
    keeps_deployment_usable: bool = False
    """The deployment is healthy, and can serve the next attached job."""


_DEFAULT_PROPERTIES = CauseProperties()
_PROPERTIES: dict[str, CauseProperties] = {
    CauseCode.CANCELLED: CauseProperties(is_external=True, keeps_deployment_usable=True),
    CauseCode.TERMINATED: CauseProperties(is_external=True, is_conclusive=True, may_be_shared=False),
    CauseCode.TIME_LIMIT: CauseProperties(is_external=True, is_conclusive=True, may_be_shared=False),
    CauseCode.PREEMPTED: CauseProperties(is_external=True, is_random=True, may_be_shared=False),
    CauseCode.NODE_FAILURE: CauseProperties(is_conclusive=True, is_random=True, may_be_shared=False, is_node_loss=True),
    CauseCode.SLURM_LOST: CauseProperties(is_random=True, may_be_shared=False),
    CauseCode.SUPERVISOR_LOST: CauseProperties(may_be_shared=False),
    CauseCode.SUPERVISOR_SILENT: CauseProperties(is_node_loss=True),
    CauseCode.NODE_CHECK: CauseProperties(is_conclusive=True),
    CauseCode.PORT_TAKEN: CauseProperties(is_conclusive=True),
    CauseCode.STORAGE: CauseProperties(is_conclusive=True),
    CauseCode.WRONG_OUTPUT: CauseProperties(is_conclusive=True),
    CauseCode.DISK_FULL: CauseProperties(is_conclusive=True, may_be_shared=False),
    CauseCode.INTERNAL: CauseProperties(is_conclusive=True, may_be_shared=False),
    CauseCode.NOT_READY: CauseProperties(may_follow_suspension=True),
    CauseCode.STEP_EXITED: CauseProperties(is_step_crash=True, may_follow_suspension=True),
    CauseCode.FATAL_LOG: CauseProperties(is_step_crash=True, may_follow_suspension=True),
    CauseCode.STEP_FROZEN: CauseProperties(is_step_frozen=True, may_follow_suspension=True),
    CauseCode.WORKER_FROZEN: CauseProperties(is_step_frozen=True, is_silent=True, may_follow_suspension=True),
    CauseCode.WORKER_LEFT: CauseProperties(is_silent=True, may_follow_suspension=True),
    CauseCode.STALLED: CauseProperties(is_point_hung=True, may_follow_suspension=True),
    CauseCode.POINT_DEADLINE: CauseProperties(is_point_hung=True),
    CauseCode.INVALID_POINT: CauseProperties(keeps_deployment_usable=True),
}


def get_cause_properties(code: str) -> CauseProperties:
    """Return the properties of `code`. A code without a row, known or not, has the defaults."""
    return _PROPERTIES.get(code, _DEFAULT_PROPERTIES)
