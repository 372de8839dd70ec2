"""The model of a recipe, in schema 2 layout. `schema1.py` converts a schema 1 file to this layout."""

from typing import Annotated

from msgspec import field

from orchestrator.config.benchmark import BenchmarkConfig, PostEvalConfig
from orchestrator.config.fields import (
    ConfigModel,
    EnvVariables,
    FreeMap,
    NonEmptyStr,
    PolicyKeys,
    PositiveInt,
    PositiveSeconds,
    RegexPattern,
    SlurmOptions,
    TimeLimit,
    allow_shorthand,
)
from orchestrator.config.frontend import FrontendConfig
from orchestrator.config.observability import ObservabilityConfig, ProfilingConfig, TelemetryConfig
from orchestrator.config.roles import DynamoConfig, EngineConfig, RoleConfig, RolesConfig
from orchestrator.config.services import HostSetup, ServiceConfig


class ModelConfig(ConfigModel, frozen=True, kw_only=True):
    """The model, and the container image that serves it."""

    path: NonEmptyStr
    """An alias from the cluster's `model_paths`, a directory, or `hf:<repo>`. `$VAR` is expanded."""
    container: NonEmptyStr
    """An alias from the cluster's `containers`, a squashfs file, or a registry reference."""
    precision: str = ""
    """A label for the results, such as `fp8`."""
    stage_dir: NonEmptyStr | None = None
    """A node-local directory to which the model is copied before the workers start."""
    hf_snapshot_path: NonEmptyStr | None = None
    """For an `hf:` model, the container path of the snapshot to serve: `CACHE/models--OWNER--NAME/snapshots/COMMIT`."""


class ResourcesConfig(ConfigModel, frozen=True, kw_only=True):
    """The hardware of the nodes, and how workers are placed on them."""

    gpu_type: str | None = None
    """A label for the GPU model, such as `h100`. The default is the cluster's `default_gpu_type`."""
    gpus_per_node: PositiveInt | None = None
    """The number of GPUs on each node. The default is the cluster's `gpus_per_node`, or else 4."""
    spread_workers: bool = False
    """Place at most one worker on each node."""
    het_jobs: bool | None = None
    """Request the prefill and decode nodes as two components of a heterogeneous Slurm job. The default is the
    cluster's `use_het_jobs`."""


class SlurmConfig(ConfigModel, frozen=True, kw_only=True):
    """Settings of the Slurm allocation. An omitted key takes the cluster's default."""

    time_limit: TimeLimit | None = None
    """The job's time limit, in Slurm's format. If neither recipe nor cluster sets it, one hour."""
    partition: str | None = None
    """The Slurm partition. If neither recipe nor cluster sets it, $SLURM_PARTITION."""
    account: str | None = None
    """The Slurm account. If neither recipe nor cluster sets it, $SLURM_ACCOUNT."""


class HealthCheck(ConfigModel, frozen=True, kw_only=True):
    """Failure detection at start-up. The deployment must be ready within `max_attempts * interval_seconds`."""

    max_attempts: PositiveInt = 180
    """Multiplied by `interval_seconds`, this gives the start-up timeout in seconds."""
    interval_seconds: PositiveSeconds = 10.0
    """Only a factor of the start-up timeout. Readiness is detected at once, whatever the value."""
    fatal_log_markers: bool = True
    """End the job as soon as a worker logs a line that is known to be fatal."""
    extra_fatal_log_patterns: tuple[RegexPattern, ...] = ()
    """Regular expressions for further log lines that end the job."""


class ModelIdentity(ConfigModel, frozen=True, kw_only=True):
    repo: str | None = None
    """The model's Hugging Face repository."""
    revision: str | None = None
    """The commit of that repository. A full commit pins an `hf:` model, unless a role has a `revision` flag."""


class ContainerIdentity(ConfigModel, frozen=True, kw_only=True):
    image: str | None = None
    """The image's registry reference."""


class IdentityConfig(ConfigModel, frozen=True, kw_only=True):
    """The model, image and package versions that the recipe expects. A mismatch is reported."""

    model: ModelIdentity | None = None
    """The expected model."""
    container: ContainerIdentity | None = None
    """The expected image."""
    frameworks: dict[str, str] = field(default_factory=dict)
    """The expected versions of packages in the image, by package name."""


class Recipe(ConfigModel, frozen=True, kw_only=True):
    """One Slurm job: a deployment, and the benchmark to run against it."""

    name: NonEmptyStr
    """The job's name. If $RUNNER_NAME is set, Slurm shows that instead."""
    model: ModelConfig
    """The model, and the container image that serves it."""
    resources: ResourcesConfig = field(default_factory=ResourcesConfig)
    """The hardware of the nodes."""
    engine: Annotated[EngineConfig, allow_shorthand("type")] | None = None
    """The inference engine of all roles. The default is SGLang."""
    roles: RolesConfig = field(default_factory=RolesConfig)
    """The workers, by role."""
    frontend: FrontendConfig = field(default_factory=FrontendConfig)
    """The server or router to which clients send requests."""
    dynamo: DynamoConfig = field(default_factory=DynamoConfig)
    """The Dynamo version and its settings."""
    benchmark: BenchmarkConfig = field(default_factory=BenchmarkConfig)
    """The workload to run against the deployment."""
    post_eval: PostEvalConfig | None = None
    """The accuracy evaluation that can follow the benchmark."""
    services: tuple[ServiceConfig, ...] = ()
    """Auxiliary processes that run alongside the workers."""
    host_setup: HostSetup | None = None
    """Commands to run on the nodes, outside any container. This replaces the cluster's whole
    `default_host_setup`."""
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    """The partition, account and time limit."""
    sbatch_directives: SlurmOptions = field(default_factory=dict)
    """Options for sbatch, passed as `--key=value`, or as `--key` if the value is empty. They override the
    generated options."""
    srun_options: SlurmOptions = field(default_factory=dict)
    """Options for the `srun` of every step except nginx and `host_setup`, in the form of `sbatch_directives`."""
    reuse_container: bool | None = None
    """Run the client in the workers' container filesystem, if it has their image. The deployment's steps always
    share one on each node. The default is the cluster's `default_reuse_container`."""
    environment: EnvVariables = field(default_factory=dict)
    """Environment variables for the workers, the frontends and the client. They override a role's `env`. Services
    inherit them, unless their own `env` or their image sets them."""
    extra_mount: tuple[str, ...] = ()
    """Container mounts, each as `host_path:container_path`. `$VAR` and `~` are expanded."""
    container_mounts: dict[str, str] = field(default_factory=dict)
    """Container mounts, as a map from host path to container path. Placeholders such as `{job_id}` and
    `{log_dir}` are also expanded."""
    setup_script: NonEmptyStr | None = None
    """The name of a script in `/configs` that runs first in each container."""
    health_check: HealthCheck | None = None
    """The start-up timeout and fatal log lines. The default is the cluster's `default_health_check`."""
    identity: IdentityConfig | None = None
    """The model, image and package versions that the recipe expects."""
    profiling: ProfilingConfig | None = None
    """Profiling of the workers."""
    telemetry: TelemetryConfig | None = None
    """Sampling of GPU power."""
    observability: ObservabilityConfig | None = None
    """Tracing and metrics collection."""
    reporting: FreeMap | None = None
    """srt-slurm's status webhooks and log uploads."""
    policy: PolicyKeys = field(default_factory=dict)
    """Retries, timeouts and validity limits. Each key overrides the cluster's `policy`."""

    def get_engine(self, role: RoleConfig) -> EngineConfig:
        return role.engine or self.engine or EngineConfig()
