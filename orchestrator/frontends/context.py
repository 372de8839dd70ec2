"""The inputs that the planner gives to a frontend."""

from collections.abc import Mapping

from msgspec import Struct

from orchestrator.config.frontend import FrontendConfig
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.arguments import EngineArgs, Flags, normalize_flag_name, normalize_flags
from orchestrator.engines.context import DeploymentContext, WorkerPlacement
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import format_url
from orchestrator.engines.registry import ENGINES
from orchestrator.engines.requirements import ServerSpec
from orchestrator.model import placeholders


class WorkerEndpoint(Struct, frozen=True, kw_only=True):
    """The server of a worker's leader process, whose step is named like the worker."""

    placement: WorkerPlacement
    port: str
    """Dynamo's system port, or the port of the engine's own server."""
    scheme: str = "http"
    servers: tuple[ServerSpec, ...] = ()
    """Each listener that a router may address, the leader's first. Empty for workers that register with Dynamo."""
    connectors: tuple[str, ...] = ()
    """The classes of vLLM's KV connectors, with those inside a MultiConnector."""
    steps: tuple[str, ...] = ()
    metrics_urls: tuple[str, ...] = ()
    """The engine's metrics: the leader's, and those of each follower that has data-parallel ranks of its own."""

    @property
    def address(self) -> str:
        return f"{placeholders.format_ip(self.placement.leader_node)}:{self.port}"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.address}"


class FrontendPlacement(Struct, frozen=True):
    """The node and the port of one frontend process."""

    index: int
    node: int
    port: str

    @property
    def name(self) -> str:
        return f"frontend-{self.index}"

    @property
    def url(self) -> str:
        return format_url(self.node, self.port)


class FrontendContext(Struct, frozen=True, kw_only=True):
    deployment: DeploymentContext
    settings: FrontendConfig
    endpoints: tuple[WorkerEndpoint, ...]
    startup_timeout_s: int = 1800
    """The product of `health_check.max_attempts` and `interval_seconds`."""
    discovery_env: Mapping[str, str] = frozendict()
    """The addresses of etcd and NATS, if they run."""

    @property
    def flags(self) -> Flags:
        """`frontend.args` under their command-line names, without the false and null ones."""
        return normalize_flags({key.lstrip("-"): value for key, value in self.settings.args.items()})

    @property
    def is_disaggregated(self) -> bool:
        return self.deployment.recipe.roles.agg is None

    @property
    def unpinned_hub_id(self) -> str | None:
        """The repository of an `hf:` model, unless the recipe names one of its snapshots."""
        return None if self.deployment.recipe.model.hf_snapshot_path else self.deployment.hub_id

    def get_engine_name(self, role: str) -> str:
        recipe = self.deployment.recipe
        return recipe.get_engine(recipe.roles.get_present()[role]).type

    def list_engine_names(self) -> list[str]:
        """Return each engine once, the prefill role's first."""
        return list(dict.fromkeys(map(self.get_engine_name, self.deployment.recipe.roles.get_present())))

    def parse_role_args(self, role: str) -> EngineArgs:
        return ENGINES[self.get_engine_name(role)].parse_args(self.deployment.recipe.roles.get_present()[role].args)

    def list_servers(self, *roles: str) -> list[ServerSpec]:
        """Return the servers of `roles`, or of all workers."""
        endpoints = (each for each in self.endpoints if not roles or each.placement.role in roles)
        return [server for endpoint in endpoints for server in endpoint.servers]

    def make_error(self, message: str, hint: str, at: KeyPath = ("frontend", "type")) -> PlanError:
        return PlanError(f"{self.settings.type}: {message}", at=at, hint=hint)

    def locate_flag(self, flag: str) -> KeyPath:
        """Return the recipe key of `flag`, as the recipe spells it."""
        return "frontend", "args", next((key for key in self.settings.args if normalize_flag_name(key) == flag), flag)

    def require_http_workers(self) -> None:
        if endpoint := next((each for each in self.endpoints if each.scheme != "http"), None):
            role = endpoint.placement.role
            message = f"it reaches workers over HTTP, and {role} serves {endpoint.scheme}"
            raise self.make_error(message, "Remove the role's gRPC flag.", ("roles", role, "args"))

    def require_single_engine(self) -> str:
        """Return the engine of all roles. Raise PlanError if they differ."""
        engine_name, *other_names = self.list_engine_names()
        if other_names:
            message = f"prefill runs {engine_name} and decode runs {other_names[0]}"
            raise self.make_error(message, "Use one engine for both roles.", ("roles", "decode", "engine"))
        return engine_name

    def list_endpoints(self, role: str) -> list[WorkerEndpoint]:
        return [endpoint for endpoint in self.endpoints if endpoint.placement.role == role]
