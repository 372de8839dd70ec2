"""The inputs that the planner gives to an engine or a frontend."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct

from orchestrator.config.recipe import Recipe
from orchestrator.config.roles import EngineConfig, RoleConfig, uses_sidecar
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.arguments import Flags, normalize_flag_name
from orchestrator.engines.dynamo import DynamoCapabilities
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import DEFAULT_PUBLIC_PORT, PortAllocator
from orchestrator.engines.requirements import WorkerRequirements
from orchestrator.model import placeholders
from orchestrator.model.plan import ContainerSpec


class WorkerPlacement(Struct, frozen=True):
    """The nodes and GPUs of one worker."""

    role: str
    index: int
    nodes: tuple[int, ...]
    """The first is the leader."""
    gpus: tuple[int, ...]
    """GPU indices on the leader, and on the other nodes unless `uneven_gpus` is set."""
    uneven_gpus: tuple[tuple[int, ...], ...] = ()
    """The GPU indices on each node, if they differ. Only an engine with `packs_ranks` gets such a placement."""

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"

    @property
    def leader_node(self) -> int:
        return self.nodes[0]

    @property
    def gpu_count(self) -> int:
        return sum(map(len, self.uneven_gpus)) or len(self.nodes) * len(self.gpus)

    @property
    def gpus_by_node(self) -> dict[int, tuple[int, ...]]:
        return dict(zip(self.nodes, self.uneven_gpus or [self.gpus] * len(self.nodes), strict=True))


class ExecutionContext(Struct, frozen=True, kw_only=True):
    """The container in which a step runs, and the job's paths as that step sees them."""

    container: ContainerSpec | None = None
    log_directory: str = placeholders.LOGS
    model_directory: str = placeholders.MODEL
    """For an `hf:` model, the snapshot of one commit."""
    preamble: tuple[str, ...] = ()

    @property
    def scratch_directory(self) -> str:
        """The job's scratch directory is not mounted in containers, whose /tmp is private."""
        return f"/tmp/slurmserve-{placeholders.SLURM_JOB_ID}" if self.container else placeholders.SCRATCH


class DeploymentContext(Struct, frozen=True, kw_only=True):
    """What all workers and frontends of a deployment share."""

    recipe: Recipe
    model_name: str
    """The name that clients use for the model."""
    hub_id: str | None = None
    """The repository of an `hf:` model."""
    gpus_per_node: int
    gpu_type: str
    has_fake_gpus: bool
    uses_dynamo: bool
    may_be_shared: bool = False
    """Other jobs may run on this bring-up, so its caches have to be flushable."""
    dynamo_version: str | None
    dynamo: DynamoCapabilities
    inherited_env: Mapping[str, str]
    """The submitter's variables, overridden by the cluster's."""
    ports: PortAllocator
    add_warning: Callable[[str, KeyPath], None]
    """Takes the message and the recipe key that it is about."""
    add_error: Callable[[PlanError], None]
    """For an error after which planning can continue."""
    requirements: WorkerRequirements = WorkerRequirements()
    """What the frontend asks of the workers."""

    def get_variable(self, name: str, step_env: Mapping[str, str]) -> str | None:
        """Return the value that a variable has in a step whose own variables are `step_env`."""
        return step_env.get(name, self.inherited_env.get(name))


class WorkerContext(Struct, frozen=True, kw_only=True):
    """One worker to build."""

    deployment: DeploymentContext
    placement: WorkerPlacement
    role: RoleConfig
    settings: EngineConfig
    execution: ExecutionContext
    image_reference: str
    env: dict[str, str]
    """The variables that the recipe sets for this worker."""
    is_public: bool
    """No frontend process runs, so the worker's own server takes the public port."""
    head_node: int
    placements: tuple[WorkerPlacement, ...]
    """Every worker of the deployment."""

    @property
    def launch_mode(self) -> Literal["dynamo_worker", "sidecar", "native"]:
        """`dynamo_worker` runs the engine in Dynamo's Python process. The others run the engine's own server."""
        if not self.deployment.uses_dynamo or self.deployment.requirements.uses_native_grpc:
            return "native"
        return "sidecar" if uses_sidecar(self.deployment.recipe) else "dynamo_worker"

    @property
    def role_flags(self) -> Flags:
        return {} if self.placement.role == "agg" else {"disaggregation-mode": self.placement.role}

    def get_variable(self, name: str) -> str | None:
        return self.deployment.get_variable(name, self.env)

    def build_dynamo_flags(self, rank: int) -> Flags:
        return {
            "request-plane": self.deployment.recipe.dynamo.request_plane,
            "dump-config-to": f"{self.execution.log_directory}/{self.placement.name}-r{rank}_config.json",
        }

    def build_kv_event_flags(self, port: str, **fields: Any) -> Flags:
        events = self.role.kv_events
        if events is None or events is False:
            return {}
        config = {"publisher": "zmq", "topic": "kv-events", **fields, **({} if events is True else events)}
        return {"kv-events-config": config | {"endpoint": f"tcp://*:{port}"}}

    def allocate_http_port(self, node: int, requested: object = None, count: int = 1) -> str:
        """Return the port of the engine's own server on `node`."""
        if self.is_public and node == self.placement.leader_node:
            if requested is not None and str(requested) != str(DEFAULT_PUBLIC_PORT):
                self.deployment.add_warning(
                    f"the worker takes the public port, {DEFAULT_PUBLIC_PORT}, and not the recipe's {requested}",
                    self.locate_flag("port"),
                )
            return placeholders.PUBLIC_PORT
        return self.deployment.ports.prefer_port(node, requested, self.placement.name, count)

    def allocate_grpc_port(self, node: int, count: int = 1) -> str:
        """Return the port on which a native server listens for its sidecar."""
        requested = self.deployment.recipe.dynamo.sidecar_port
        return self.deployment.ports.prefer_port(node, requested, self.placement.name, count)

    def find_first_worker(self, role: str) -> WorkerPlacement:
        return next(placement for placement in self.placements if placement.role == role)

    def reject_flags(self, *names: str) -> None:
        """Add an error for each of these flags that the role sets, because they follow from the topology."""
        for key, value in self.role.args.items():
            if (name := normalize_flag_name(key)) in names and value is not None:
                self.deployment.add_error(self.make_flag_error(name, f"{name} follows from the topology", "Remove it."))

    def parse_count(self, flags: Flags, name: str) -> int:
        """Return the flag's value, 1 by default. Raise PlanError unless it is a positive integer."""
        text = str(flags.get(name, 1))
        if not text.isdecimal() or not int(text):
            raise self.make_flag_error(name, f"{name} is {text!r}", "Write a whole number above 0.")
        return int(text)

    def make_flag_error(self, flag: str, message: str, hint: str) -> PlanError:
        return PlanError(f"{self.placement.role}: {message}", at=self.locate_flag(flag), hint=hint)

    def make_setting_error(self, key: str, message: str, hint: str) -> PlanError:
        """Return an error at `key` of the `engine` block that applies to this role."""
        if not self.role.engine:
            # Without the role's name, the roles that share the block give one error.
            return PlanError(message, at=("engine", key), hint=hint)
        role_name = self.placement.role
        return PlanError(f"{role_name}: {message}", at=("roles", role_name, "engine", key), hint=hint)

    def locate_flag(self, flag: str) -> KeyPath:
        """Return the recipe key of `flag`, as the recipe spells it."""
        key = next((key for key in self.role.args if key.replace("_", "-") == flag), flag)
        return "roles", self.placement.role, "args", key
