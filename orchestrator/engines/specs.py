"""The values that an engine or a frontend declares or returns."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from orchestrator.engines.requirements import ServerSpec

KEEP_ENVIRONMENT_COMMAND = "export SPT_NOENV=1"
"""For a program that sets its title at once. By default setproctitle overwrites /proc/PID/environ, in which the node's
agent finds a step's marker."""


class SidecarSpec(Struct, frozen=True, kw_only=True):
    """The Dynamo sidecar of one process."""

    grpc_port: str
    flags: dict[str, Any] = field(default_factory=dict)
    runs_on_followers: bool = False
    """If the process spans nodes, a sidecar on each further node relays that node's KV events."""


class ProcessSpec(Struct, frozen=True, kw_only=True):
    """One step of a worker."""

    nodes: tuple[int, ...]
    gpus: tuple[int, ...]
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    """Overrides the recipe's variables."""
    default_env: dict[str, str] = field(default_factory=dict)
    """The recipe's variables override these."""
    unset_variables: tuple[str, ...] = ()
    preamble: tuple[str, ...] = ()
    port: str | None = None
    """The port of the engine's own HTTP server, if it runs one."""
    server: ServerSpec | None = None
    """Where a router sends requests."""
    sidecar: SidecarSpec | None = None
    metrics_port: str | None = None
    """Where the engine exports metrics, if not on `port`. Dynamo's worker exports them on its system port."""
    exports_metrics: bool = True
    """False for a rank that reports through its leader."""
    instance_count: int = 0
    """How many times the process registers with the frontend."""
    task_count: int = 1
    mpi: str | None = None
    srun_options: dict[str, str] = field(default_factory=dict)


class CachePolicy(Struct, frozen=True, kw_only=True):
    is_enabled: bool = True
    """The worker may keep an earlier job's prompts."""
    reset_path: str | None = None
    """A POST to this path, on each process that registers, empties every cache tier."""
    reset_body: dict[str, str] = field(default_factory=dict)
    reset_env: dict[str, str] = field(default_factory=dict)
    """The variables that make the worker serve `reset_path`."""


class WorkerSpec(Struct, frozen=True, kw_only=True):
    processes: list[ProcessSpec]
    """The leader comes first."""
    cache: CachePolicy = CachePolicy()
    files: dict[str, Callable[[], str]] = field(default_factory=dict)
    """Renders each file of the log directory, by name. Workers that name the same file share the first's."""
    selects_gpus: bool = False
    """The worker's flags name its GPUs, so all GPUs of the node must stay visible."""
    connectors: tuple[str, ...] = ()
    """See `WorkerEndpoint.connectors`."""
    start_batch_size: int = 0
    """Start a node's workers this many at a time. 0 starts all at once."""
    metrics_path: str = "/metrics"
    has_gateway: bool = False
    """See `Worker.has_gateway`."""


class StoreConfigFile(Struct, frozen=True, kw_only=True):
    """The configuration file of a process's Mooncake Store client."""

    variable: str
    """The variable that names the file."""
    name: str
    """Without a suffix. Files that differ by role or by GPU get one."""
    values: dict[str, Any]
    needs_metadata_server: bool = False
    """Without a `metadata_server`, the client would not find the segments that are registered with the master."""


class Parallelism(Struct, frozen=True, kw_only=True):
    """How a worker's flags divide the model among its GPUs."""

    rank_count: int
    """The number of GPUs that the flags ask for."""
    attention_dp: int = 1
    """The number of data-parallel attention groups whose batch limits share the worker's."""
    attention_tp: int
    """The number of shards of the attention heads."""
    dense_tp: int
    """The number of shards of a dense feed-forward layer."""
    expert_groups: int
    """The number of groups among which the experts are distributed."""
    expert_tp: int
    """The number of shards of each expert."""
    moe_weight_shards: int
    """The number of shards of the weights of a mixture-of-experts model. A dense model has TP x PP."""
    replicates_shared_experts: bool = False
    """With all-to-all dispatch, each rank holds the shared experts whole."""
    tp_divisors: tuple[str, ...] = ("ep",)
    """The settings whose sizes must divide the tensor-parallel size."""


class MetricSelector(Struct, frozen=True):
    name: str
    label_pattern: str = ""
    """A regular expression that a sample's labels must contain."""


type MetricSelectors = tuple[MetricSelector, ...]


def select_metrics(*names: str, label_pattern: str = "") -> MetricSelectors:
    return tuple(MetricSelector(name, label_pattern) for name in names)


class MetricNames(Struct, frozen=True, kw_only=True):
    """A server's Prometheus series. In each field but `progress`, the first series that exists is used."""

    requests: MetricSelectors = ()
    failed_requests: MetricSelectors = ()
    in_flight: MetricSelectors = ()
    output_tokens: MetricSelectors = ()
    prompt_tokens: MetricSelectors = ()
    cached_tokens: MetricSelectors = ()
    progress: MetricSelectors = ()
    """Series that change while a long queue of large prompts has not yet produced a token."""


class ProgramSpec(Struct, frozen=True, kw_only=True):
    """How to load a program's argument parser in an image without starting the program."""

    name: str
    """The module after `python -m`, or an executable and its subcommand."""
    parser_functions: tuple[str, ...]
    """`module:function` that reads the command line, newest release first."""
    parser_classes: tuple[str, ...] = ()
    """If given, the function adds its flags to an instance of the first `module:class` that exists."""
    subcommand: tuple[str, ...] = ()
    """The arguments that select this parser, and that it does not receive."""
    rejects_leftovers: bool = False
    """The program's own code, not its parser, rejects unknown arguments."""


class ConfigModelSpec(Struct, frozen=True, kw_only=True):
    """Where an engine declares the pydantic model of its configuration file. Paths start with a top-level package."""

    source_file: str
    root_class: str
    reader_files: tuple[str, ...]
    """Glob patterns for other code that may consume or rename keys before the model gets them."""


class InspectionSpec(Struct, frozen=True, kw_only=True):
    """The Python packages of an engine or a frontend."""

    package: str
    """The top-level import name."""
    distribution: str
    """The distribution whose version is the engine's or the frontend's."""
    recorded_distributions: tuple[str, ...]
    """Regular expressions for the distributions whose versions are recorded."""
    pinned_distributions: tuple[str, ...] = ()
    """Regular expressions for the distributions that installing Dynamo must not replace."""
    source_directories: tuple[str, ...] = ()
    """Where the upstream image keeps the code, outside site-packages."""
    programs: tuple[ProgramSpec, ...] = ()
    config_model: ConfigModelSpec | None = None
    """Set if a role's `args` are a configuration file instead of flags."""


class HubArgument(Struct, frozen=True):
    """An argument whose value may be a hub repository's id. Names are spelled with hyphens."""

    names: tuple[str, ...]
    revision_name: str = ""
    needs_weights: bool = True


class ProfilerSupport(Struct, frozen=True, kw_only=True):
    supported_types: tuple[str, ...] = ("nsys-time",)
    """Values of `profiling.type`."""
    extra_nsys_traces: tuple[str, ...] = ()
    """Added to the default of `profiling.nsys_trace`."""
    nsys_sample: str | None = None
    """The value of nsys's `--sample`."""
    forks_under_dynamo: bool = True
    """nsys must follow forked processes when Dynamo runs the engine."""


class ProfilerWindow(Struct, frozen=True, kw_only=True):
    """The engine steps that one process is to capture."""

    type: str
    """`torch` or `nsys`."""
    start_step: int
    stop_step: int
    output_directory: str
    argv: tuple[str, ...]
    """The process's command."""


class ProfilerSettings(Struct, frozen=True, kw_only=True):
    """What makes a process capture a `ProfilerWindow`."""

    env: dict[str, str] = field(default_factory=dict)
    extra_argv: tuple[str, ...] = ()
    start_request: dict[str, Any] | None = None
    """The body of the request that starts the profiler. None if the engine starts it by itself."""
