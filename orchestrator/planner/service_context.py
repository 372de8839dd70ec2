"""What a type of service receives from the planner, and what it returns."""

from collections.abc import Callable

from msgspec import Struct, field

from orchestrator.config.services import ServiceConfig
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.context import ExecutionContext, WorkerPlacement
from orchestrator.engines.errors import PlanError
from orchestrator.model.plan import ReadinessProbe
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.phases import Prerequisites

SERVICE_MASK_VARIABLE = "CUDA_VISIBLE_DEVICES"
"""A service's GPU mask on every cluster, as in srt-slurm. HIP reads it too, and Ray refuses ROCR_VISIBLE_DEVICES."""


class ServiceContext(Struct, frozen=True, kw_only=True):
    """One instance of a service."""

    builder: PlanBuilder
    service: ServiceConfig
    """Its placeholders are expanded."""
    at: KeyPath
    prerequisites: Prerequisites
    execution: ExecutionContext
    step_name: str
    index: int
    node: int
    nodes: tuple[int, ...]
    """The nodes of all instances."""
    worker: WorkerPlacement | None
    """With `placement.per: worker`, the worker that the instance accompanies."""

    def reserve_port(self, port: int) -> str:
        """Raise PlanError if another step listens on `port` of the instance's node."""
        return self.builder.ports.reserve_port(self.node, port, self.step_name, at=self.at)

    def get_integer_option(self, name: str, default: int) -> int:
        """Raise PlanError unless the option is a positive integer."""
        text = str(self.service.options.get(name, default))
        if not text.isdecimal() or not int(text):
            raise PlanError(
                f"the option {name} of service {self.service.name} is {text!r}",
                at=(*self.at, "options", name),
                hint="Write a whole number above 0.",
            )
        return int(text)


class ServiceProgram(Struct, frozen=True, kw_only=True):
    """The defaults that a type gives to one instance."""

    command: tuple[str, ...] = ()
    """The service's own `command` replaces it. Its `args` follow either."""
    default_env: dict[str, str] = field(default_factory=dict)
    generated_env: dict[str, str] = field(default_factory=dict)
    """Overrides the service's `env`."""
    ready: tuple[ReadinessProbe, ...] = ()
    """The service's own `readiness` replaces these."""


class ServiceType(Struct, frozen=True, kw_only=True):
    """The defaults of one `services[].type`."""

    placement: str
    start: str
    critical: bool
    per: str = "node"
    options: tuple[str, ...] = ()
    """The keys that `options` accepts."""
    configure: Callable[[ServiceContext], ServiceProgram] = lambda _: ServiceProgram()
    is_instrument: bool = False
    """Without a `command`, it is planned with the instruments, after the deployment."""
    is_companion: bool = False
    """The frontend plans its instances, once the workers' ports are known."""
    starts_leader_first: bool = False
    """The other instances wait until the first is ready."""
    image_from: str | None = None
    """The type of the service whose `container` is this one's default."""
