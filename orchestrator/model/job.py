"""The request and response types of the REST API for jobs and sweeps."""

from dataclasses import dataclass, field
from typing import Literal

from orchestrator.model.attempt import PointProgress, Span, StepStatus
from orchestrator.model.bring_up import BringUpView
from orchestrator.model.canary import CanaryStatus
from orchestrator.model.cause import Cause
from orchestrator.model.finding import Finding
from orchestrator.model.results import PointResult

State = Literal[
    "queued",
    "held",
    "preparing",
    "submitting",
    "pending",
    "starting",
    "running",
    "stopping",
    "succeeded",
    "failed",
    "cancelled",
]

_STATES_AFTER_ATTEMPT: tuple[State, ...] = ("succeeded", "failed", "cancelled", "queued", "held")

# After a restart the daemon sees only the latest phase, so transitions inside an allocation may skip states.
STATE_TRANSITIONS: dict[State, tuple[State, ...]] = {
    "queued": ("preparing", "held", "cancelled"),
    "held": ("queued", "cancelled"),
    "preparing": ("submitting", "queued", "held", "failed", "cancelled"),
    "submitting": ("pending", "queued", "held", "failed", "cancelled"),
    "pending": ("starting", "running", "stopping", *_STATES_AFTER_ATTEMPT),
    "starting": ("running", "stopping", *_STATES_AFTER_ATTEMPT),
    "running": ("starting", "stopping", *_STATES_AFTER_ATTEMPT),
    "stopping": ("starting", "running", *_STATES_AFTER_ATTEMPT),
    "succeeded": (),
    "failed": ("queued",),
    "cancelled": ("queued",),
}
"""The allowed transitions. A deployment that restarts inside its allocation returns to `starting`."""

FINAL_STATES: frozenset[State] = frozenset({"succeeded", "failed", "cancelled"})
INACTIVE_STATES: frozenset[State] = FINAL_STATES | {"held"}
"""States that only a user action can leave. Waiting for a job ends in these."""


@dataclass(frozen=True, kw_only=True)
class Submission:
    """Recipes to run: `recipes`, or `text`."""

    recipes: tuple[str, ...] = ()
    """Files, directories or FILE:selector on the daemon's machine, relative to `cwd`."""
    text: str | None = None
    """A recipe's YAML."""
    name: str = "recipe.yaml"
    """The file name for `text` in messages."""
    selector: str | None = None
    """Selects among the variants of `text`."""
    cluster: str | None = None
    sets: tuple[str, ...] = ()
    unsets: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    """The submitter's environment. The job runs with it, and no response includes it."""
    cwd: str = ""
    """The submitter's working directory, as an absolute path. By default, the user's home directory."""
    idempotency_key: str | None = None
    """Repeating a request with its key returns the same jobs."""
    resume: bool = False
    """Run only the points that have no valid result yet."""
    reuse: bool = True
    rehearse: bool = False
    serve_only: bool = False
    priority: int | None = None
    """By default, the recipe's `policy.priority`."""
    tags: tuple[str, ...] = ()
    waive: tuple[str, ...] = ()
    """Check rules to waive, by name."""
    preflight: bool = True
    """False skips the checks that the model and the image exist, as srtctl's --no-preflight does."""
    setup_script: str | None = None
    webhook: str | None = None
    """A URL that is notified when each job, and the sweep, ends. By default, $SLURMSERVE_WEBHOOK of `env`."""
    outputs: str | None = None
    """srtctl's outputs directory. If set, each job is one Slurm job, is never retried or shared, and the request
    returns after `sbatch` has returned."""
    baseline: str | None = None
    """A job, a sweep or a result directory. A few points run first, and the rest only if those match its results."""
    max_regression: float | None = None
    """With `baseline`: the loss that such a point may show, in percent."""
    for_launcher: bool = False
    """A launcher judges the results: a custom command's files stay in place, and 10% of its requests may fail.
    The request returns at once, even with `outputs`."""


@dataclass(frozen=True, kw_only=True)
class Account:
    """A breakdown of a job's time in seconds. The fields from `bring_up_s` to `other_s` add up to `held_s`."""

    queued_s: float = 0.0
    """Time in the daemon's queue and in Slurm's."""
    preparing_s: float = 0.0
    bring_up_s: float = 0.0
    warm_up_s: float = 0.0
    measuring_s: float = 0.0
    serving_s: float = 0.0
    teardown_s: float = 0.0
    other_s: float = 0.0
    """Allocated time in none of the phases above: between points, or between jobs."""
    held_s: float = 0.0
    node_s: float = 0.0
    gpu_s: float = 0.0
    measuring_gpu_s: float = 0.0
    measuring_share: float | None = None
    """`measuring_gpu_s` divided by `gpu_s`."""
    saved_gpu_s: float = 0.0
    """The GPU time of the bring-ups that reuse avoided."""
    bring_ups: int = 0
    bring_up_steps: dict[str, float] = field(default_factory=dict)
    """Each step's time from its start until it was ready. Steps overlap."""


@dataclass(frozen=True, kw_only=True)
class AttemptView:
    number: int
    directory: str
    logs: str
    slurm_job_id: str | None = None
    slurm_state: str | None = None
    nodes: tuple[str, ...] = ()
    host_job: str | None = None
    """The job whose allocation this attempt shares."""
    reused: bool = False
    """The attempt reused a running deployment."""
    submitted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Literal["succeeded", "failed", "cancelled", "declined"] | None = None
    cause: Cause | None = None
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class JobPoint(PointResult):
    """A point's latest result."""

    attempt: int = 0
    """0 if `--resume` copied the result from an earlier job."""
    path: str | None = None
    """The absolute path of `file`."""


@dataclass(frozen=True, kw_only=True)
class DamagedFile:
    """A stored file that cannot be read. It is never deleted or overwritten without a copy."""

    path: str
    job: str | None = None
    problem: str
    hint: str = ""


@dataclass(frozen=True, kw_only=True)
class JobView:
    job: str
    state: State
    reason: str = ""
    """A human-readable reason for the state: what the job waits for, or why it was not retried."""
    name: str
    recipe: str
    variant: str
    cluster: str
    ssh: str | None = None
    """The login node that has `directory`, if that is not the daemon's machine."""
    directory: str
    sweep: str | None = None
    tags: tuple[str, ...] = ()
    priority: int = 0
    nodes: int
    gpus: int
    """The total GPU count of the job's nodes."""
    benchmark: str
    rehearsal: bool = False
    created_at: float
    ended_at: float | None = None
    revision: int = 0
    """Changes with every update of the job, including new events."""
    slurm_job_id: str | None = None
    """Of the latest attempt."""
    expected_start_at: float | None = None
    """Slurm's estimate, while the job is pending."""
    time_limit_at: float | None = None
    endpoint: str | None = None
    attempts: tuple[AttemptView, ...] = ()
    steps: tuple[StepStatus, ...] = ()
    """The steps of the latest attempt. In a job list, only running jobs have them."""
    bring_up: BringUpView | None = None
    """Present together with `steps`, unless the attempt reused a deployment."""
    waiting_for: tuple[str, ...] = ()
    current: PointProgress | None = None
    planned_points: int = 0
    points: tuple[JobPoint, ...] = ()
    canary: CanaryStatus | None = None
    """Set for a job that was submitted with a baseline."""
    cause: Cause | None = None
    findings: tuple[Finding, ...] = ()
    """Warnings, and errors that were waived."""
    warnings: tuple[str, ...] = ()
    """Warnings about the cluster profile, and from image and model preparation."""
    unchecked: tuple[str, ...] = ()
    account: Account = field(default_factory=Account)
    damaged_files: tuple[DamagedFile, ...] = ()

    @property
    def done_point_count(self) -> int:
        """An invalid point, such as one that a cancel interrupted, is not done: a retry runs it again."""
        return sum(point.verdict != "invalid" for point in self.points)


@dataclass(frozen=True, kw_only=True, slots=True)
class Refusal:
    """A recipe variant that was rejected, so no job was created for it."""

    recipe: str
    variant: str | None = None
    code: str
    error: str
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Submitted:
    sweep: str | None = None
    """Set when the submission holds more than one job."""
    jobs: tuple[JobView, ...] = ()
    skipped: tuple[JobView, ...] = ()
    """With `resume`: earlier jobs that have done the same work or are doing it. They join the sweep."""
    refused: tuple[Refusal, ...] = ()


@dataclass(frozen=True, kw_only=True)
class JobPage:
    jobs: tuple[JobView, ...]
    """Newest first."""
    total: int
    next_cursor: str | None = None
    revision: int = 0


@dataclass(frozen=True, kw_only=True)
class SweepView:
    sweep: str
    name: str
    state: Literal["running", "held", "succeeded", "failed", "cancelled"]
    created_at: float
    ended_at: float | None = None
    jobs: tuple[str, ...]
    counts: dict[str, int]
    """The number of the sweep's jobs in each state."""
    account: Account
    refused: tuple[Refusal, ...] = ()
    """The variants of the submission for which no job was created."""


@dataclass(frozen=True, kw_only=True)
class SweepPage:
    sweeps: tuple[SweepView, ...]
    """Newest first."""
    total: int
    next_cursor: str | None = None


@dataclass(frozen=True, kw_only=True)
class LogFile:
    name: str
    """Relative to the attempt's logs directory."""
    attempt: int
    step: str | None = None
    path: str
    size: int
    modified_at: float


@dataclass(frozen=True, kw_only=True)
class LogChunk:
    name: str
    attempt: int
    offset: int
    next_offset: int
    size: int
    """The size of the whole file in bytes."""
    text: str
    complete: bool
    """The attempt has ended and this is the end of the file."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Quarantined:
    node: str
    cluster: str
    reason: str
    job: str | None = None
    """The job whose failure caused the quarantine. None if a user added the node."""
    since: float
    until: float


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The estimated cost of a set of plans."""

    jobs: int
    allocations: int
    """The allocation count with reuse, assuming that each deployment's jobs fit in its time limit."""
    bring_ups: int
    """Exceeds `allocations` if a deployment's caches cannot be reset between jobs."""
    largest_nodes: int
    total_nodes: int
    """Summed over the allocations."""
    gpu_hours: float | None
    """Covers the jobs whose duration is known from earlier runs. None if there is no such job."""
    estimated_jobs: int


@dataclass(frozen=True, kw_only=True)
class Collected:
    """What `gc` removed, or would remove."""

    jobs: tuple[str, ...]
    files: int
    freed_bytes: int
    paths: tuple[str, ...] = ()
    """The paths of the files."""
    kept_paths: tuple[str, ...] = ()
    """With `results`: files in those jobs' directories that slurmserve did not create, and which stay."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Statistics for /metrics and `daemon status`. Counters are reset when the daemon starts."""

    jobs: dict[str, int]
    """The job count for each state."""
    allocations: int
    """The number of running or pending allocations."""
    nodes: int
    quarantined: int
    slurm_queries: int
    slurm_query_failures: int
    retries: int
    webhook_failures: int
    roots: dict[str, str]
    """Each jobs directory, with `ok` or the error that prevents the daemon from serving it."""
