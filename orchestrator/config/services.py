"""The `services` and `host_setup` blocks of a recipe."""

from pathlib import PurePosixPath
from typing import Annotated, Literal

from msgspec import Meta, field

from orchestrator.config.fields import (
    AfterValidator,
    BeforeValidator,
    ConfigModel,
    EnvVariables,
    FreeMap,
    NonEmptyStr,
    PortNumber,
    PositiveInt,
    PositiveSeconds,
    RegexPattern,
    SlurmOptions,
)

ServiceType = Literal[
    "generic",
    "etcd",
    "nats",
    "mooncake-master",
    "mooncake-store",
    "lmcache-server",
    "dcgm-exporter",
    "node-exporter",
    "process-exporter",
    "ray",
    "gms",
    "llm-d-sidecar",
    "otel-collector",
]


class ServicePlacement(ConfigModel, frozen=True, kw_only=True):
    """The nodes on which a service runs."""

    node: Literal["head", "infra", "dedicated", "prefill", "decode", "agg", "workers", "compute", "all"] | None = None
    """`head`, `infra` and `dedicated` run a single instance. The other values run one on every matching node."""
    per: Literal["node", "worker"] = "node"
    """`worker` runs one instance per worker, with that worker's GPUs, instead of one per node."""
    pool: NonEmptyStr | None = None
    """The name of another service, on whose nodes this one runs."""


class TcpProbe(ConfigModel, frozen=True, kw_only=True):
    port: PortNumber
    """The service is ready when this port accepts a connection."""


class HttpProbe(ConfigModel, frozen=True, kw_only=True):
    port: PortNumber
    """The port to which the request is sent."""
    path: str = "/health"
    """The path of the request."""
    status: int = 200
    """The HTTP status code that means that the service is ready."""


class LogProbe(ConfigModel, frozen=True, kw_only=True):
    pattern: RegexPattern
    """The service is ready when its log matches this regular expression."""


def _validate_relative_path(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{text!r} leaves its directory; write a relative path without `..`")
    return text


class FileProbe(ConfigModel, frozen=True, kw_only=True):
    path: Annotated[NonEmptyStr, AfterValidator(_validate_relative_path)]
    """The service is ready when it has created this file, relative to the logs directory. Placeholders such as
    `{index}` are expanded."""


class ReadinessConfig(ConfigModel, frozen=True, kw_only=True):
    """How to detect that a service is ready. Give one of `port`, `tcp`, `http`, `log` and `file`."""

    port: PortNumber | None = None
    """Short for `tcp: {port: ...}`."""
    tcp: TcpProbe | None = None
    """Wait until a TCP port accepts connections."""
    http: HttpProbe | None = None
    """Wait until an HTTP request returns the expected status."""
    log: LogProbe | None = None
    """Wait until a line appears in the service's log."""
    file: FileProbe | None = None
    """Wait until the service creates a file."""
    timeout_seconds: PositiveSeconds = 120.0
    """The job fails if the service is not ready within this time."""
    interval_seconds: PositiveSeconds = 2.0
    """The maximum interval between probes."""


class ServiceMetrics(ConfigModel, frozen=True, kw_only=True):
    """A Prometheus endpoint of a service."""

    port: PortNumber
    """The endpoint's port."""
    path: str = "/metrics"
    """The endpoint's URL path."""
    nodes: Literal["all", "first"] = "all"
    """Whether all instances of the service have the endpoint, or only the first."""
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")] | None = None
    """The endpoint's name in the results."""


def _validate_fixed_ref(rev: str) -> str:
    if rev.strip() in ("main", "master", "HEAD"):
        raise ValueError(f"{rev!r} changes between jobs; write a commit, a tag or `refs/pull/N/head`")
    return rev.strip()


class ServiceSource(ConfigModel, frozen=True, kw_only=True):
    """A Git repository, which is cloned to `services/<name>/src` in the logs directory."""

    git: NonEmptyStr
    """The repository's URL."""
    rev: Annotated[NonEmptyStr, AfterValidator(_validate_fixed_ref)]
    """A commit, a tag or `refs/pull/N/head`."""
    path: Annotated[NonEmptyStr, AfterValidator(_validate_relative_path)] | None = None
    """The subdirectory in which the service is built and run."""
    sha: NonEmptyStr | None = None
    """The commit to which `rev` resolves, if it is already known."""


def _wrap_single_item(value: object) -> object:
    return [value] if isinstance(value, dict) else value


class ServiceConfig(ConfigModel, frozen=True, kw_only=True):
    """An auxiliary process that runs alongside the workers. A service with the name of an implicit one, such
    as `etcd`, replaces it."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
    """A name that is unique in the recipe. The service logs to `service_<name>.out`."""
    type: ServiceType = "generic"
    """The kind of service. Each type has a default command, placement and readiness probe."""
    command: tuple[str, ...] = ()
    """The executable and its arguments. They are not interpreted by a shell."""
    args: tuple[str, ...] = ()
    """Extra arguments to append to the command."""
    preamble: str | None = None
    """Shell commands that run before the command."""
    container: NonEmptyStr | None = None
    """The service's image. The default is the image of its type, or else `model.container`."""
    host_native: bool = False
    """Run the service and its `build_command` directly on the node, without a container."""
    env: EnvVariables = field(default_factory=dict)
    """Environment variables for the service. The top-level `environment` does not apply to services."""
    options: FreeMap = field(default_factory=dict)
    """Type-specific settings, such as `max_payload_mb` for `nats`, and `port`, `dashboard_port` and `num_gpus` for
    `ray`."""
    srun_options: SlurmOptions = field(default_factory=dict)
    """Extra options for the service's `srun`."""
    enabled: bool = True
    """False disables the service, and also removes an implicit service of the same name."""
    external: NonEmptyStr | None = None
    """For etcd, NATS and Mooncake: the address of a running instance to use instead of starting one."""
    placement: ServicePlacement | None = None
    """The nodes on which the service runs. The default depends on `type`."""
    nodes: PositiveInt | None = None
    """The number of nodes to add to the job as this service's own pool."""
    start: Literal["infra", "before_workers", "after_frontend"] | None = None
    """The start-up phase in which the service starts. The default depends on `type`."""
    readiness: ReadinessConfig | None = None
    """How to detect that the service is ready. The default depends on `type`."""
    critical: bool | None = None
    """Fail the job if the service exits. The default depends on `type`."""
    terminal: bool = False
    """End the job when this service exits, with the service's exit status. This requires the `manual` benchmark."""
    inherit_discovery_env: bool = True
    """Set ETCD_ENDPOINTS and NATS_SERVER in the service's environment."""
    cpus_per_task: PositiveInt | None = None
    """The value of `--cpus-per-task` for the service's `srun`."""
    cpu_bind: str | None = None
    """The value of `--cpu-bind` for the service's `srun`."""
    source: ServiceSource | None = None
    """A Git repository to clone before the service starts. The service must have a single instance."""
    build_command: tuple[str, ...] = ()
    """The command that builds the clone of `source`."""
    build_timeout_seconds: PositiveSeconds = 1800.0
    """The timeout for `build_command`."""
    metrics: Annotated[tuple[ServiceMetrics, ...], BeforeValidator(_wrap_single_item)] = ()
    """The service's Prometheus endpoints, which are saved with each point."""


class HostSetup(ConfigModel, frozen=True, kw_only=True):
    """Shell commands that run directly on the nodes, outside any container."""

    commands: tuple[str, ...] = ()
    """Commands that run before any other step starts."""
    teardown: tuple[str, ...] = ()
    """Commands that run last, however the job ends. They never change the job's outcome."""
    nodes: Literal["all", "workers"] = "all"
    """Run the commands on all nodes, or only on the worker nodes."""
    ignore_failure: bool = False
    """Continue the job if a command fails."""
    timeout_seconds: PositiveSeconds = 300.0
    """The timeout for the commands."""
