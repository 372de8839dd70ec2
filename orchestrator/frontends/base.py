"""The interface of a frontend. A frontend subclasses `FrontendPlugin` and is listed in `registry.FRONTENDS`."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from orchestrator.engines.arguments import Flags, format_flags, omit_flags
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.requirements import WorkerRequirements
from orchestrator.engines.specs import InspectionSpec, MetricNames
from orchestrator.model.plan import ReadinessProbe
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.engines.context import DeploymentContext, ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement


class CompanionSpec(Struct, frozen=True, kw_only=True):
    """A process that a frontend needs beside its own, such as a proxy in front of it or of a worker."""

    name: str
    kind: Literal["ingress", "worker_proxy", "service"]
    """An `ingress` has the frontend's image and variables, and starts after it. A `worker_proxy` runs in
    `model.container`, and its `argv` starts with the name of an `in_image` script. A `service` takes its settings from
    the recipe's service of type `FrontendPlugin.service_type`."""
    node: int
    argv: tuple[str, ...]
    ready: ReadinessProbe
    env: dict[str, str] = field(default_factory=dict)
    gpus: tuple[int, ...] = ()
    """The GPUs of the worker process that it belongs to."""


class FrontendSpec(Struct, frozen=True, kw_only=True):
    """One frontend process."""

    command: tuple[str, ...]
    flags: Flags
    """These override `frontend.args`, whose ports they already take into account."""
    log_name: str
    env: dict[str, str] = field(default_factory=dict)
    """The recipe's variables override these."""
    files: dict[str, str] = field(default_factory=dict)
    """Written to the log directory, by name."""
    preamble: tuple[str, ...] = ()
    waits_for_workers: bool = False
    ready: ReadinessProbe | None = None
    """By default, `GET /health` on the frontend's port."""
    metrics_url: str | None = None
    uses_mpi: bool = False
    companions: tuple[CompanionSpec, ...] = ()


class ProbeContext(Struct, frozen=True, kw_only=True):
    """What the supervisor gives to a readiness check."""

    url: str
    """The base URL of one frontend process."""
    metrics_url: str | None = None
    model_name: str
    expected_instances: Counter[str]
    """For `prefill` and `decode`. An aggregated worker counts as `decode`."""
    minimum_instances: Counter[str]
    """As `expected_instances`, but 1 for a gateway, which an older Dynamo does not run."""
    headers: dict[str, str] | None
    """Authorization for the OpenAI routes."""
    fetch_response: Callable[..., Awaitable[Any]]
    """Takes a URL, `headers` and `timeout_s`. Returns an httpx response, or None if none arrives."""
    fetch_json: Callable[..., Awaitable[dict[str, Any]]]
    """Takes the same arguments. Returns the object in a 200 response, and otherwise an empty one."""


class PendingCondition(Struct, frozen=True):
    """What a frontend that is not ready is waiting for."""

    description: str
    instance_counts: tuple[Counter[str], Counter[str]] | None = None
    """The instances that the frontend lists, and those that it must list."""


class FrontendPlugin:
    """All that slurmserve knows about one frontend. The defaults describe a worker's own server."""

    name: ClassVar[str]
    """The value of `frontend.type`."""
    engine_names: ClassVar[tuple[str, ...]] = ()
    """The engines that it can serve, unless `supports_engine` is overridden."""
    inspection: ClassVar[InspectionSpec | None] = None
    has_native_build: ClassVar[bool] = False
    """Its executable may be a native binary, in an image that lacks the Python package of `inspection`."""
    metrics: ClassVar[MetricNames | None] = None
    """The series at its /metrics. None if client traffic is counted on the workers."""
    uses_dynamo: ClassVar[bool] = False
    """The workers run under Dynamo, and register in etcd."""
    runs_dynamo: ClassVar[bool] = False
    """The frontend's process is Dynamo's. Several of them can share a node."""
    uses_etcd: ClassVar[bool] = False
    """Without Dynamo: the workers register in an etcd, to which they cannot log in."""
    runs_setup_script: ClassVar[bool] = False
    overrides_image_env: ClassVar[bool] = True
    """The recipe's `environment` overrides the image's variables. If False, the frontend only inherits it."""
    lists_every_server: ClassVar[bool] = False
    """A benchmark is told of each server of a worker, and not only of its leader."""
    generated_flags: ClassVar[tuple[str, ...]] = ()
    """The flags that follow from the topology, and that `frontend.args` must not have."""
    service_type: ClassVar[str | None] = None
    """The type of the recipe's service that configures its `service` companions."""
    port_flag: ClassVar[str] = "port"
    supports_replicas: ClassVar[bool] = False
    """Several processes can run behind nginx."""
    supports_slow_down: ClassVar[bool] = False
    """Its decode workers answer `POST /slow_down`."""
    can_skip_prefill: ClassVar[bool] = False
    """It may answer from a decode worker alone, so readiness needs proof that prefill took part."""
    probe_fields: ClassVar[Mapping[str, Any]] = frozendict()
    """Added to the body of a readiness completion."""

    def supports_engine(self, engine: EnginePlugin) -> bool:
        return engine.name in self.engine_names

    def has_process(self, recipe: Recipe) -> bool:
        """False if the only worker's own server takes the public port."""
        return False

    def build_worker_requirements(
        self, deployment: DeploymentContext, node: int, discovery_env: Mapping[str, str]
    ) -> WorkerRequirements:
        """Called once, before the workers are planned. `node` is the first frontend's."""
        return WorkerRequirements()

    def check_settings(self, context: FrontendContext) -> None:
        """Raise PlanError for settings that are wrong whatever the workers are. `context` has no endpoints."""

    def check_deployment(self, context: FrontendContext) -> None:
        """Raise PlanError for workers that the frontend cannot serve with its settings."""

    def allows_replicas(self, context: FrontendContext) -> bool:
        """Whether several processes can serve these workers."""
        return self.supports_replicas

    def build_process(
        self, context: FrontendContext, placement: FrontendPlacement, execution: ExecutionContext
    ) -> FrontendSpec:
        """Called for each replica, if `has_process` is true."""
        raise NotImplementedError

    def format_arguments(self, flags: Flags, args: Mapping[str, Any]) -> list[str]:
        """Return the command-line arguments for `FrontendSpec.flags` and for `frontend.args`."""
        return format_flags(flags | omit_flags(args, *flags), spread_lists=False)

    def count_instances(self, context: FrontendContext) -> Counter[str] | None:
        """Return `ProbeContext.expected_instances`. None means the sum of the workers' `instances`."""
        return None

    def list_fatal_log_patterns(self, context: FrontendContext) -> tuple[str, ...]:
        """Return regular expressions for log lines after which a running frontend must not be measured."""
        return ()

    def is_stateful(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        """Whether routing depends on earlier requests. `step_env` holds the frontend step's variables."""
        return False

    def has_conditional_prefill(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        """Whether it is configured to send some requests to decode alone."""
        return False

    async def check_readiness(self, context: ProbeContext) -> PendingCondition | None:
        """Return None once the frontend can reach all workers."""
        url = f"{context.url}/health"
        response = await context.fetch_response(url, timeout_s=30)
        return None if response is not None and response.status_code == 200 else PendingCondition(url)

    def has_used_prefill(self, completion: Mapping[str, Any]) -> bool:
        """Whether the response to a readiness completion shows that a prefill worker took part."""
        return False
