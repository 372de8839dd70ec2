"""A plan: a recipe and a cluster, resolved to every step that will run. Pure data.

A plan contains no host names, addresses or port numbers. Any of its strings may contain the placeholders of
`orchestrator.model.placeholders`, which are replaced once the nodes are allocated.
"""

from typing import Any, Literal

from msgspec import Struct, field

from orchestrator.model.bring_up import CompileCachePlan, WeightPrefetchPlan
from orchestrator.model.codec import FORMAT
from orchestrator.model.instruments import EXPORTER_ROLE, InstrumentSpecs
from orchestrator.model.load import LoadSpec
from orchestrator.model.policy import JobPolicy

WORKER_ROLES = ("prefill", "decode", "agg")
MEMORY_OPTIONS = frozenset(("mem", "mem-per-cpu", "mem-per-gpu"))
CLIENTS_DIRECTORY = ".clients"
"""A subdirectory of the logs directory, which every container mounts."""


class ContainerMount(Struct, frozen=True, kw_only=True):
    source: str
    target: str
    read_only: bool = False


class DynamoInstallSpec(Struct, frozen=True, kw_only=True):
    """The source of the Dynamo package that is installed into an image."""

    kind: Literal["pypi", "wheel", "rev", "top_of_tree"]
    value: str = ""
    git: str | None = None
    patches: tuple[str, ...] = ()


class ImageSpec(Struct, frozen=True, kw_only=True):
    """An image that is imported or built before any GPU is allocated."""

    reference: str
    """A squash file or a registry reference, with aliases resolved."""
    dynamo: DynamoInstallSpec | None = None
    baked_script: str | None = None
    """The host path of a setup script that is run once, to build a derived image."""
    router_plugin: str | None = None
    """The host path of a Rust crate that is linked into `dynamo`."""


class ContainerSpec(Struct, frozen=True, kw_only=True):
    image: str
    """A key of `Plan.images`."""
    mounts: tuple[ContainerMount, ...] = ()
    workdir: str | None = None
    setup_script: str | None = None
    """The path, inside the container, of a script that runs once per container before the command."""
    shared_as: str = ""
    """Steps with the same value share one container filesystem on each node. If empty, the supervisor sets it."""
    is_prepared: bool = False
    """`BenchmarkPlan.prepare_step` writes to this filesystem, and later steps see its changes."""


class ReadinessProbe(Struct, frozen=True, kw_only=True):
    """A check that passes when a step is ready."""

    kind: Literal["tcp", "http", "log", "etcd", "nats"]
    target: str
    """`ip:port`; a URL for `http` and `etcd`; a regular expression for `log`."""
    status: int = 200
    timeout_s: float | None = None
    """By default, `ServingPlan.deadline_s`."""


class WorkerRestartPolicy(Struct, frozen=True, kw_only=True):
    on: Literal["on-failure", "always"]
    max_restarts: int = 3
    backoff_s: float = 10.0
    max_backoff_s: float = 300.0


class Step(Struct, frozen=True, kw_only=True):
    """One `srun`."""

    name: str
    """Unique in the plan: `etcd`, `prefill-0`, `decode-1-r1`, `frontend-0`."""
    role: str
    """One of WORKER_ROLES, else `frontend`, `nginx`, `etcd`, `nats`, `mooncake`, `service`, `client`..."""
    nodes: tuple[int, ...]
    argv: tuple[str, ...]
    log: str
    """A file name in the logs directory."""
    env: dict[str, str] = field(default_factory=dict)
    """Overrides the submitter's environment and the image's."""
    inherited_env: dict[str, str] = field(default_factory=dict)
    """Overrides the submitter's environment, but not the image's."""
    worker: int | None = None
    rank: int = 0
    gpus: tuple[int, ...] = ()
    """GPU indices on the first of `nodes`, and on the others unless `uneven_gpus` is set."""
    uneven_gpus: tuple[tuple[int, ...], ...] = ()
    """The GPU indices on each of `nodes`, if they differ between nodes. The step has one task for each."""
    tasks: int = 1
    mpi: str | None = None
    srun_options: dict[str, str] = field(default_factory=dict)
    container: ContainerSpec | None = None
    """If None, the command runs directly on the node."""
    preamble: tuple[str, ...] = ()
    """Shell commands that run before `argv`, in the same shell."""
    after: tuple[str, ...] = ()
    """Steps that must be ready before this one starts."""
    lifetime: Literal["service", "task", "terminal", "teardown"] = "service"
    """A service runs until teardown, and any exit is a failure. A task is ready once it has exited with status 0.
    The job ends when its terminal steps exit. A teardown step runs last, whatever the outcome."""
    ready: tuple[ReadinessProbe, ...] = ()
    """A service is ready when all of these pass."""
    critical: bool = True
    timeout_s: float | None = None
    """The maximum run time of a task or a teardown step."""
    url: str | None = None
    """The base URL of the step's own HTTP server: Dynamo's system port, an engine's or a frontend's."""
    metrics_url: str | None = None
    named_metrics_urls: dict[str, str] = field(default_factory=dict)
    """The Prometheus endpoints that a service declares, by name."""

    @property
    def all_env(self) -> dict[str, str]:
        return self.inherited_env | self.env

    @property
    def gpus_by_node(self) -> dict[int, tuple[int, ...]]:
        return dict(zip(self.nodes, self.uneven_gpus or [self.gpus] * len(self.nodes), strict=True))


class WorkerPlan(Struct, frozen=True, kw_only=True):
    """One model replica. Its steps are started and stopped together."""

    role: str
    index: int
    engine: str
    steps: tuple[str, ...]
    """The leader comes first."""
    gpus: int
    instances: int = 1
    """The number of instances that it registers with the frontend."""
    has_gateway: bool = False
    """Its instances are processes of Dynamo's SGLang gateway, and `Step.metrics_url` counts only the requests of the
    first. A Dynamo release without the gateway registers one instance, which represents all of them."""
    restart: WorkerRestartPolicy | None = None
    flush_urls: tuple[str, ...] | None = None
    """A POST to each of these resets every cache tier. Empty if prefix caching is off. None if a reset cannot be
    verified, in which case the deployment is restarted for the next job."""
    flush_body: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"


class ServingPlan(Struct, frozen=True, kw_only=True):
    """The deployment's public endpoint and its readiness conditions."""

    frontend: str
    """The recipe's `frontend.type`."""
    url: str
    """The public base URL. It is nginx's, if nginx runs."""
    frontend_urls: tuple[str, ...]
    """Each frontend's own base URL."""
    node: int
    """The node of the public port."""
    model_name: str
    deadline_s: float
    """The timeout for the whole bring-up."""
    etcd_url: str | None = None
    """The etcd in which Dynamo's workers register."""
    namespace: str = "dynamo"
    router_instances: dict[str, int] | None = None
    """The prefill and decode entries that each frontend must list, if not the sum of the workers' `instances`."""
    router_keeps_state: bool = False
    """The frontend stores prefixes, tokens or sessions, so it is restarted for the next job."""
    conditional_prefill: bool = False
    """The router may intentionally send a request to a decode worker without a remote prefill."""
    fatal_log_markers: bool = True
    fatal_log_patterns: tuple[str, ...] = ()


class BenchmarkPoint(Struct, frozen=True, kw_only=True):
    """One measurement against a deployment, or one evaluation. It has a `load` or a `step`."""

    name: str
    """Unique in the job, and safe as a file name."""
    isl: int | None = None
    osl: int | None = None
    concurrency: int | None = None
    load: LoadSpec | None = None
    """Run by the built-in load generator."""
    step: Step | None = None
    """Run as a command."""
    client: str | None = None
    """The bundled script that the command runs. The supervisor copies it into CLIENTS_DIRECTORY."""
    evaluates: bool = False
    """The point is an accuracy evaluation."""
    reader: str = "sa-bench"
    """The name of the parser that reads and validates the point's output."""
    result_file: str | None = None
    """Relative to the logs directory. Only a valid point's result is stored under this name."""
    params: dict[str, Any] = field(default_factory=dict)
    required: bool = True
    """If False, a failure of this point is only a warning."""


class BenchmarkPlan(Struct, frozen=True, kw_only=True):
    type: str
    """`manual` serves until it is cancelled."""
    node: int
    points: tuple[BenchmarkPoint, ...] = ()
    stream_output: bool = False
    container: ContainerSpec | None = None
    """The engine's container, for tokenizers that need the engine's own code."""
    params: dict[str, Any] = field(default_factory=dict)
    """Parameters that apply to every point."""
    instruments: InstrumentSpecs = field(default_factory=InstrumentSpecs)
    real_steps: tuple[Step, ...] = ()
    """If `Plan.steps` use synthetic acceptance: the same deployment without it, for accuracy evaluations."""
    prepare_step: Step | None = None
    """Runs during bring-up. The points wait for it."""
    score_point: BenchmarkPoint | None = None
    """Runs after `points`, once the GPUs are released."""
    for_launcher: bool = False
    """A launcher reads the job's files: an invalid result stays where its command wrote it."""


class ModelSpec(Struct, frozen=True, kw_only=True):
    source: str
    """A directory, or `hf:REPO`, with aliases resolved."""
    revision: str | None = None
    weights: bool = True
    """False when only the tokenizer and the configuration are needed."""


class FixedPort(Struct, frozen=True, kw_only=True):
    """A port number that the recipe specifies."""

    node: int
    port: int
    step: str


class Plan(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    recipe: str
    """The recipe's path, as it was given."""
    variant: str
    name: str
    nodes: int
    gpus_per_node: int
    gpu_type: str = ""
    sbatch: tuple[dict[str, str], ...]
    """Directives for each component of the job; an empty value is a bare flag. Nodes are numbered
    through the components in order."""
    model: ModelSpec | None
    extra_models: tuple[ModelSpec, ...] = ()
    """Draft models and tokenizers from the hub, indexed by the `extra_model` placeholders."""
    images: dict[str, ImageSpec] = field(default_factory=dict)
    steps: tuple[Step, ...]
    workers: tuple[WorkerPlan, ...]
    serving: ServingPlan | None
    """None when the recipe has only services."""
    benchmark: BenchmarkPlan
    files: dict[str, str] = field(default_factory=dict)
    """File contents by name, written to the logs directory before any step starts."""
    port_counts: tuple[int, ...]
    """For each node, the number of consecutive ports that its `port` placeholders use."""
    fixed_ports: tuple[FixedPort, ...] = ()
    weight_prefetches: tuple[WeightPrefetchPlan, ...] = ()
    compile_caches: tuple[CompileCachePlan, ...] = ()
    policy: JobPolicy = field(default_factory=JobPolicy)
    rehearsal: bool = False
    labels: dict[str, Any] = field(default_factory=dict)
    """Metadata that is stored with results: precision, identity, synthetic acceptance."""
    warnings: tuple[str, ...] = ()

    @property
    def all_steps(self) -> tuple[Step, ...]:
        """`steps`, followed by the benchmark's commands."""
        benchmark = self.benchmark
        commands = (point.step for point in (*benchmark.points, benchmark.score_point) if point)
        return (*self.steps, *(step for step in (*commands, benchmark.prepare_step) if step))

    @property
    def required_images(self) -> dict[str, ImageSpec]:
        """`images`, without those that only optional exporters use."""
        uses = {(s.container.image, s.critical or s.role != EXPORTER_ROLE) for s in self.all_steps if s.container}
        return {key: image for key, image in self.images.items() if (key, True) in uses or (key, False) not in uses}

    @property
    def allocation_directives(self) -> list[dict[str, str]]:
        """`sbatch`, without the job's name. Jobs with equal directives can run in one allocation."""
        return [{key: value for key, value in component.items() if key != "job-name"} for component in self.sbatch]
