"""Typed records of Slurm's jobs, partitions and nodes."""

import re
from typing import Literal

from msgspec import Struct

SlurmPhase = Literal["pending", "running", "ended"]

# A state that is not listed counts as running, so one that a later Slurm adds never ends a job.
PHASE_BY_STATE: dict[str, SlurmPhase] = {
    "PENDING": "pending",
    "CONFIGURING": "pending",
    "EXPEDITING": "pending",
    "POWER_UP_NODE": "pending",
    "REQUEUED": "pending",
    "REQUEUE_FED": "pending",
    "REQUEUE_HOLD": "pending",
    "RESV_DEL_HOLD": "pending",
    "SPECIAL_EXIT": "pending",
    "BOOT_FAIL": "ended",
    "CANCELLED": "ended",
    "COMPLETED": "ended",
    "DEADLINE": "ended",
    "FAILED": "ended",
    "NODE_FAIL": "ended",
    "OUT_OF_MEMORY": "ended",
    "PREEMPTED": "ended",
    "REVOKED": "ended",
    "TIMEOUT": "ended",
}

_REDUCE_SIZE_HINT = "Ask for fewer nodes or GPUs, or use another partition or QOS."
_REDUCE_PER_NODE_HINT = "Ask for fewer GPUs, CPUs or less memory on each node, or use another partition or QOS."
_REDUCE_TIME_HINT = "Lower slurm.time_limit, or use another partition or QOS."
# Slurm accepts these jobs and then keeps them pending until an administrator changes a limit. The keys match the
# start of squeue's Reason, which is a sentence in place of the code where the controller has stored one.
_HINTS_BY_BLOCKING_REASON = {
    "PartitionConfig": "The partition has too few nodes, or too short a time limit, for this job.",
    "PartitionNodeLimit": "The partition has too few nodes, or does not take jobs of this size.",
    "PartitionTimeLimit": _REDUCE_TIME_HINT,
    r"(QOS|Assoc)Max(WallDuration|\w+Minutes)PerJob": _REDUCE_TIME_HINT,
    r"(QOS|Assoc)Max\w+PerJob": _REDUCE_SIZE_HINT,
    r"(QOS|Assoc)Max\w+PerNode|MaxMemPerLimit": _REDUCE_PER_NODE_HINT,
    "QOSMinGRES": "This QOS takes only jobs with more GPUs. Use another partition or QOS.",
    "QOSMin": "This QOS takes only larger jobs. Use another partition or QOS.",
    "InvalidAccount|AccountNotAllowed|Job's account not permitted": "Set an account that you may use in this "
    "partition.",
    "InvalidQOS|QOSNotAllowed|Job's QOS not permitted": "Set a QOS that you may use in this partition.",
    r"uid \d+ not in group permitted": "Use a partition that one of your Unix groups may use.",
    "BadConstraints": "No set of nodes in the partition has the job's features, GPUs, CPUs and memory.",
    r"ReservationDeleted|Reservation \S+ was deleted": "Set sbatch_directives.reservation to one that exists.",
    "DependencyNeverSatisfied": "The job that this one depends on has failed.",
}


class SlurmJob(Struct, frozen=True, kw_only=True):
    """One job. The components of a heterogeneous job are merged under the first one's id."""

    id: str
    state: str
    """Slurm's state name: PENDING, RUNNING, COMPLETING, NODE_FAIL..."""
    reason: str = ""
    partition: str = ""
    """A comma-separated list while a job that may use several partitions is pending."""
    nodes: tuple[str, ...] = ()
    start_estimate: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int = 0
    signal: int = 0
    comment: str = ""
    """The tag that the job was submitted with, or the whole comment of a job without a tag."""

    @property
    def phase(self) -> SlurmPhase:
        """COMPLETING counts as running: the nodes are still held and the final state is hidden."""
        return PHASE_BY_STATE.get(self.state, "running")

    @property
    def has_ended(self) -> bool:
        return self.phase == "ended"

    @property
    def never_starts_hint(self) -> str | None:
        """A hint if the job is pending for a reason that will not resolve by itself, else None."""
        # With several partitions, the reason refers to only one, and another may still start the job.
        if self.state not in ("PENDING", "RESV_DEL_HOLD") or "," in self.partition:
            return None
        return next(
            (hint for pattern, hint in _HINTS_BY_BLOCKING_REASON.items() if re.match(pattern, self.reason)), None
        )


class SlurmPartition(Struct, frozen=True, kw_only=True):
    name: str
    is_default: bool
    is_up: bool
    nodes: tuple[str, ...]
    max_nodes: int | None
    max_time_s: int | None
    default_memory_mib_per_node: int | None = None
    default_memory_mib_per_cpu: int | None = None


class SlurmNode(Struct, frozen=True, kw_only=True):
    name: str
    address: str
    state: str
    """Slurm's state names, such as IDLE or MIXED+DRAIN."""
    architecture: str
    """Empty for a node that has not registered."""
    gpus: int
    gpu_type: str
    cpus: int
    memory_mib: int
    partitions: tuple[str, ...]

    @property
    def is_usable(self) -> bool:
        return {"DOWN", "DRAIN", "ERROR", "FAIL", "NOT_RESPONDING", "INVALID_REG", "FUTURE"}.isdisjoint(
            self.state.replace("*", "+NOT_RESPONDING").split("+")
        )
