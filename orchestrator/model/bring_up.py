"""What a plan does to shorten its bring-up, and what the supervisor reports about one."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

BringUpPhase = Literal[
    "container", "waiting", "imports", "init", "weights", "compile", "graph_capture", "registration", "unknown"
]


class WeightSource(Struct, frozen=True, kw_only=True):
    """A checkpoint that a node's workers load."""

    directory: str
    """The path on the node."""
    file_patterns: tuple[str, ...]
    """The loader takes the files of the first pattern that matches any."""
    partition_by: Literal["experts", "layers"] | None = None
    """The node loads only part `partition_index` of `partition_count` equal ranges of these."""
    partition_index: int = 0
    partition_count: int = 1


class WeightPrefetchPlan(Struct, frozen=True, kw_only=True):
    node: int
    sources: tuple[WeightSource, ...]
    """In the order in which they are loaded."""
    reserved_bytes: int = 0
    """The host memory that the node's KV pools will take."""


class CompileCachePlan(Struct, frozen=True, kw_only=True):
    """The compile and autotune cache of one role's workers."""

    role: str
    image: str | None
    """A key of `Plan.images`, or None outside a container."""
    gpu_type: str
    directory: str
    """The node's working copy, as the workers see it."""
    variables: dict[str, str]
    """Defaults that are set at launch, after the preamble."""
    settings_digest: str
    """Of the role's engine arguments and variables. A snapshot with the same digest is preferred."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PhaseSpan:
    phase: BringUpPhase
    start: float
    end: float | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class WeightPrefetchStatus:
    node: str
    state: Literal["reading", "complete", "stopped", "memory_limit", "not_cached", "failed"]
    """`stopped`: the workers finished loading first. `not_cached`: the filesystem bypasses the page cache."""
    total_bytes: int = 0
    resident_bytes: int | None = None
    """Already in the page cache. None if the kernel does not report it, as for another user's files."""
    read_bytes: int = 0
    """Includes what was evicted and read again."""
    duration_s: float = 0.0
    error: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class CompileCacheStatus:
    node: str
    key: str
    """Identifies the image, the setup script, the GPU type and the user."""
    state: Literal["warm", "cold", "off"]
    reason: str = ""
    snapshot: str | None = None
    """The name of the snapshot that was restored."""
    restored_files: int = 0
    new_files: int | None = None
    """The files that the bring-up created or changed. None until the deployment is ready."""


@dataclass(frozen=True, kw_only=True)
class WorkerBringUp:
    """One step of a worker."""

    step: str
    role: str
    nodes: tuple[str, ...]
    total_s: float
    phase_s: dict[str, float]
    """Seconds by `BringUpPhase`, in that order. They add up to `total_s`."""
    spans: tuple[PhaseSpan, ...]


@dataclass(frozen=True, kw_only=True)
class BringUpView:
    """The latest bring-up of a job's latest attempt."""

    workers: tuple[WorkerBringUp, ...]
    slowest_step: str
    slowest_nodes: tuple[str, ...]
    advice: tuple[str, ...] = ()
    """What would shorten it."""
    weight_prefetches: tuple[WeightPrefetchStatus, ...] = ()
    compile_caches: tuple[CompileCacheStatus, ...] = ()
