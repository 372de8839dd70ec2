"""The cause of a job's failure."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.model.cause_codes import CauseCode

RetryAdvice = Literal["no", "same-nodes", "other-nodes"]
CauseFamily = Literal["hardware", "transient", "configuration", "slurm", "unknown"]

PORT_HELD_BY_JOB = "port-held-by-job"
"""The rule of a `port_taken` cause when another slurmserve job holds the port, and will release it."""


@dataclass(frozen=True, kw_only=True)
class Quote:
    file: str
    line: int
    text: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Cause:
    # A CauseCode, or the code of a SlurmserveError.
    code: str
    """The first failure that was observed, such as `step_exited`, `worker_frozen`, `node_failure` or `time_limit`."""
    cause: str
    """A human-readable description."""
    advice: str = ""
    retry: RetryAdvice = "no"
    family: CauseFamily = "unknown"
    rule: str | None = None
    """The diagnosis rule that matched."""
    file: str | None = None
    line: int | None = None
    text: str | None = None
    node: str | None = None
    role: str | None = None
    step: str | None = None
    time: float | None = None
    suspect_nodes: tuple[str, ...] = ()
    """Nodes with evidence of a fault. A node that only observed a peer's failure is not listed."""
    shared: Literal["image", "model", "recipe"] | None = None
    """The input that another job must share with this one to fail in the same way."""
    effects: tuple[Quote, ...] = ()
    """The most severe error of each of up to five other logs. These were classified as effects."""
    certain: bool = True
    """False if the logs do not show that this line ended a process, or that it came first. No node is then blamed."""
    candidates: tuple[Quote, ...] = ()
    """If the cause is not certain, up to five other lines that may be it, the strongest first."""


PREEMPTED = Cause(
    code=CauseCode.PREEMPTED,
    cause="Slurm pre-empted the job",
    advice="Finished points are kept. Use a partition or QOS that is not pre-empted.",
    retry="other-nodes",
    family="slurm",
)
