"""The results that one planning phase passes to the next."""

from msgspec import Struct, field

from orchestrator.engines.ports import format_url
from orchestrator.frontends.context import WorkerEndpoint
from orchestrator.model.plan import ServingPlan, WorkerPlan


class MooncakeMaster(Struct, frozen=True):
    host: str
    port: str
    metadata_port: str

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def env(self) -> dict[str, str]:
        metadata_url = f"http://{self.host}:{self.metadata_port}/metadata"
        return {"MOONCAKE_MASTER": self.address, "MOONCAKE_TE_META_DATA_SERVER": metadata_url}


class Prerequisites(Struct, frozen=True, kw_only=True):
    """What the earlier phases of a deployment provide to the next one."""

    setup_steps: tuple[str, ...]
    """The `host_setup` steps, which every other step waits for."""
    after: tuple[str, ...]
    """The steps that the next phase waits for."""
    discovery_env: dict[str, str] = field(default_factory=dict)
    """The variables that point a Dynamo process to etcd and NATS."""
    mooncake: MooncakeMaster | None = None
    endpoints: tuple[WorkerEndpoint, ...] = ()


class DeploymentPlan(Struct, frozen=True, kw_only=True):
    """A planned deployment, as benchmarks and instruments see it."""

    setup_steps: tuple[str, ...]
    model_name: str
    public_node: int
    public_port: str
    workers: tuple[WorkerPlan, ...] = ()
    endpoints: tuple[WorkerEndpoint, ...] = ()
    serving: ServingPlan | None = None
    """None when the recipe has only services."""

    @property
    def public_url(self) -> str:
        return format_url(self.public_node, self.public_port)

    def list_endpoints(self, role: str) -> list[WorkerEndpoint]:
        return [endpoint for endpoint in self.endpoints if endpoint.placement.role == role]
