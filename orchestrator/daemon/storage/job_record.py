"""The stored types of a job. All are immutable: `TrackedJob` replaces a record to change it."""

import base64
import hashlib
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from orchestrator.model.attempt import Span
from orchestrator.model.canary import CanaryStatus
from orchestrator.model.cause import Cause
from orchestrator.model.codec import FORMAT
from orchestrator.model.finding import Finding
from orchestrator.model.job import JobPoint, Refusal, State
from orchestrator.model.plan import Plan
from orchestrator.model.results import exclude_planned_points

SWEEP_PREFIX = "sw-"
TAG_PREFIX = "slurmserve:"

RECORD_FILE = "job.json"
SPEC_FILE = "spec.json"


def derive_job_id(seed: bytes) -> str:
    """Return an id that starts with a letter, so that no prefix of it parses as a Slurm id or a sweep id."""
    digest = hashlib.sha256(seed).digest()
    return chr(ord("a") + digest[0] % 16) + base64.b32encode(digest[1:6]).decode().lower()[:7]


def derive_sweep_id(seed: bytes) -> str:
    return SWEEP_PREFIX + derive_job_id(b"sweep" + seed)


def format_slurm_tag(attempt_path: Path) -> str:
    """Return the Slurm comment that identifies the allocation requested for the attempt at `attempt_path`."""
    return f"{TAG_PREFIX}{attempt_path.parent.parent.name}:{attempt_path.name}"


class SubmittedRecipe(Struct, frozen=True, kw_only=True):
    """A copy of the recipe, since its file may be edited or deleted while the job is queued."""

    text: str
    sets: tuple[str, ...] = ()
    unsets: tuple[str, ...] = ()


class JobSpec(Struct, frozen=True, kw_only=True):
    """The data that is fixed at submission. It is large, so it is read on demand and never cached."""

    format: int = FORMAT
    plan: Plan
    source: SubmittedRecipe
    resolved: dict[str, Any]
    cluster: dict[str, Any]
    cwd: str
    outputs: str | None = None
    webhook: str | None = None


class StoredEnvironment(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    variables: dict[str, str]


class JobDigests(Struct, frozen=True, kw_only=True):
    """Digests of the parts that a job may have in common with other jobs."""

    deployment: str
    """Covers the part of the fingerprint that is known before images are resolved."""
    work: str
    """Covers the deployment and the benchmark."""
    image: str
    model: str
    allocation: str = ""
    """Covers the Slurm request, the images and the model. It is empty if the job runs only in its own allocation."""


class AttemptRecord(Struct, frozen=True, kw_only=True):
    """One run of a job. An attached attempt runs in the allocation of another job, its owner job."""

    number: int
    submitted_at: float
    allocation: str
    """The directory of the attempt that requested the allocation: this attempt's, or the owner job's."""
    slurm_job_id: str | None = None
    slurm_state: str | None = None
    owner_job: str | None = field(default=None, name="host_job")
    offer: str | None = None
    """For an attached attempt, its file name in the owner's `offers` directory."""
    nodes: tuple[str, ...] = ()
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Literal["succeeded", "failed", "cancelled", "declined"] | None = None
    cause: Cause | None = None
    spans: tuple[Span, ...] = ()
    step_ready_s: frozendict[str, float] = frozendict()
    reused: bool = False
    saved_s: float = 0.0
    was_ready: bool = False
    is_scoring: bool = False
    """It runs only `score_command`, on one node and without GPUs."""
    accepts_offers: bool = True
    """False when an earlier release started it, since that supervisor may misread this release's files."""


class JobRecord(Struct, frozen=True, kw_only=True):
    """A snapshot of a job's state, with the fixed fields that scheduling and listing need."""

    format: int = FORMAT
    job: str
    state: State = "queued"
    reason: str = ""
    directory: str
    """Like the paths in `attempts`, `points` and `cause`, it is absolute in memory and relative in the file."""
    name: str
    recipe: str
    variant: str
    cluster: str
    benchmark: str
    nodes: int
    gpus: int
    digests: JobDigests = field(name="traits")
    created_at: float
    state_since: float
    ended_at: float | None = None
    revision: int = 0
    sweeps: frozendict[str, str] = frozendict()
    """Sweep names by id, oldest first. A job also joins each resumed sweep that skips it."""
    sweep_joined_at: frozendict[str, float] = field(default=frozendict(), name="taken_in_at")
    """The submission time of each such resumed sweep."""
    sweep_refusals: frozendict[str, tuple[Refusal, ...]] = frozendict()
    """The refused variants by sweep id. A sweep has no file, so the record of its newest job holds them."""
    tags: tuple[str, ...] = ()
    priority: int = 0
    rehearsal: bool = False
    planned_points: int = 0
    idempotency_key: str | None = None
    request_digest: str | None = None

    is_managed: bool = field(default=True, name="managed")
    """False for a job from `apply`, which is one Slurm job and is never retried, shared or held."""
    can_share: bool = field(default=False, name="shares")
    max_jobs: int | None = None
    max_nodes: int | None = None
    max_attempts: int = 1
    retry_backoff_s: float = 0.0
    slurm_env: frozendict[str, str] = frozendict()

    fingerprint: str | None = None
    contents: str | None = None
    """Written by release 0.1.0: a digest of the images and the model revision of `points`."""
    stop_request: Literal["cancel", "hold"] | None = field(default=None, name="stop")
    """Cleared when the job has stopped."""
    stop_reason: str = ""
    not_before: float = 0.0
    canary: CanaryStatus | None = None
    excluded_nodes: tuple[str, ...] = field(default=(), name="avoid")
    attempts: tuple[AttemptRecord, ...] = ()
    next_attempt: int = 1
    scored_attempt: int = 0
    """If not 0, the measurement is complete, and each further attempt scores this attempt's files."""
    first_counted_attempt: int = field(default=1, name="budget_from")
    """The first attempt that counts towards `max_attempts`. `slurmserve retry` advances it."""
    points: tuple[JobPoint, ...] = ()
    cause: Cause | None = None
    findings: tuple[Finding, ...] = ()
    warnings: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    queued_s: float = 0.0
    preparing_s: float = 0.0
    has_webhook: bool = False
    pending_webhooks: tuple[str, ...] = field(default=(), name="webhook_due")
    """The ids of the job and of the sweeps whose end has yet to be posted."""

    @property
    def path(self) -> Path:
        return Path(self.directory)

    @property
    def sweep(self) -> str | None:
        return next(reversed(self.sweeps), None)

    @property
    def open_attempt(self) -> AttemptRecord | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].outcome is None else None

    @property
    def needs_own_allocation(self) -> bool:
        """True once the job has reached the time limit of another job's allocation."""
        return any(attempt.outcome == "declined" and attempt.spans for attempt in self.attempts)

    @property
    def can_attach(self) -> bool:
        return self.can_share and not self.needs_own_allocation

    @property
    def kept_points(self) -> tuple[JobPoint, ...]:
        """The points that a further attempt does not repeat."""
        return exclude_planned_points(self.points, (p for p in self.points if p.verdict == "invalid"))
