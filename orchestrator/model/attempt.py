"""The specification that the daemon gives a supervisor, and the status that the supervisor reports back."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from orchestrator.model.bring_up import CompileCacheStatus, PhaseSpan, WeightPrefetchStatus
from orchestrator.model.cause import Cause
from orchestrator.model.codec import FORMAT
from orchestrator.model.plan import Plan
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.results import PointResult
from orchestrator.model.site import SiteSettings

StepState = Literal["waiting", "starting", "ready", "done", "failed", "stopped"]


class AttemptSpec(Struct, frozen=True, kw_only=True):
    """One attempt at a job. The daemon writes it before `sbatch`, or before offering it to a running supervisor."""

    format: int = FORMAT
    job: str
    attempt: int
    plan: Plan
    prepared: PreparedArtifacts
    site: SiteSettings
    cwd: str
    finished_points: tuple[PointResult, ...] = field(default=(), name="finished")
    """Points that earlier attempts completed. They are not run again."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """Recorded with each result: the resolved recipe, waivers, the fingerprint."""
    fingerprint: str | None = None
    """Attempts with an equal one share a bring-up. With None, the attempt gets its own and passes none on."""
    allocation_digest: str = ""
    """Attempts with an equal one may run in each other's allocation. If it is empty, this one runs in its own."""
    files_digest: str = ""
    """Covers the deployment's files and the submitter's variables, on which a setup script may depend."""
    expected_s: float | None = None
    """The expected duration of the points, estimated from earlier runs."""
    outputs: str | None = None
    """For srtctl's layout: logs go to `<outputs>/<Slurm job id>/logs`, and the attempt's `logs` is a symlink to it."""


class AttemptClaim(Struct, frozen=True, kw_only=True):
    """The allocation that runs an attempt, and the attempt that requested that allocation."""

    format: int = FORMAT
    slurm_job_id: str
    job: str
    attempt: int


@dataclass(frozen=True, kw_only=True, slots=True)
class StepStatus:
    name: str
    role: str
    worker: int | None = None
    nodes: tuple[str, ...]
    gpus: tuple[int, ...] = ()
    log: str
    """The absolute path. The serving steps of an attached job log in the directory of the attempt that started them."""
    state: StepState = "waiting"
    phase: str = ""
    """For a worker: starting, loading, capturing graphs, registered..."""
    started_at: float | None = None
    ready_at: float | None = None
    ended_at: float | None = None
    status: int | None = None
    restarts: int = 0
    timeline: tuple[PhaseSpan, ...] = ()
    """For a worker: the phases of its first start."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PointProgress:
    point: str
    stage: str
    """preparing, warm-up or measuring."""
    done: int = 0
    total: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Span:
    kind: Literal["bring-up", "warm-up", "measuring", "serving", "teardown"]
    start: float
    end: float | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class AttemptOutcome:
    state: Literal["succeeded", "failed", "cancelled", "declined"]
    """`declined`: an attached job that did not fit the allocation, or did not finish in it. It is queued again."""
    cause: Cause | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class AttemptStatus:
    """The state of an attempt. The supervisor rewrites the whole file after every change."""

    format: int = FORMAT
    slurm_job_id: str
    nodes: tuple[str, ...]
    phase: Literal["starting", "running", "stopping", "ended"]
    started_at: float
    updated_at: float
    time_limit_at: float | None = None
    endpoint: str | None = None
    """The public URL, once the deployment is ready."""
    steps: tuple[StepStatus, ...] = ()
    waiting_for: tuple[str, ...] = ()
    current: PointProgress | None = None
    points: tuple[PointResult, ...] = ()
    spans: tuple[Span, ...] = ()
    weight_prefetches: tuple[WeightPrefetchStatus, ...] = ()
    compile_caches: tuple[CompileCacheStatus, ...] = ()
    reused: bool = False
    """The attempt reused the deployment of an earlier job."""
    outcome: AttemptOutcome | None = None
    """Set together with the phase `ended`, after all processes of the attempt have stopped."""
