"""What a frontend asks of its workers, and what it learns about their servers."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field

from orchestrator.model import placeholders


class ServerSpec(Struct, frozen=True, kw_only=True):
    """One listener of a worker, to which a router sends requests."""

    node: int
    port: str
    scheme: Literal["http", "grpc", "tcp"] = "http"
    """With `tcp` the router listens on `node` and `port`, and the engine connects to it over ZMQ."""
    bootstrap_port: str | None = None
    """A prefill server's KV bootstrap port, or the control port of a TileRT decode server."""
    gpus: tuple[int, ...] = ()
    """The GPU indices of its process."""
    dp_rank: int = 0
    """The first data-parallel rank that it serves."""
    dp_size: int = 1
    """The number of data-parallel ranks that it serves."""
    handshake_port: str | None = None
    """That of vLLM's NIXL side channel or MoRI-IO connector, or of ATOM's Mooncake connector."""
    notify_port: str | None = None
    """MoRI-IO's."""
    is_read_mode: bool = True
    """MoRI-IO: decode reads the KV cache. If false, prefill writes it."""

    @property
    def host(self) -> str:
        return placeholders.format_ip(self.node)

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.address}"


class ServerLauncher(Struct, frozen=True, kw_only=True):
    """A Python module that starts the engine's own server, and takes the same flags after `args`."""

    module: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    """The recipe's variables override these."""


class WorkerRequirements(Struct, frozen=True, kw_only=True):
    """The defaults ask for one server for each worker, or for each rank with vLLM's external load balancing."""

    expands_local_dp: bool = False
    """vLLM: each node of a data-parallel worker serves its own ranks, with hybrid load balancing."""
    moriio_routing: Literal["discovery", "static"] | None = None
    """How the router finds vLLM's MoRI-IO peers. None refuses that connector."""
    discovery_address: tuple[str, str] | None = None
    """The host and the port at which MoRI-IO workers register, with `discovery`."""
    has_mooncake_bootstrap: bool = False
    """The router passes the prefill's bootstrap address to decode. False refuses vLLM's MooncakeConnector."""
    handshake_node: int | None = None
    """TokenSpeed: the router's node, on which a ZMQ port is allocated for each worker."""
    bootstrap_port: int | None = None
    """SGLang: the bootstrap port of the first prefill worker on each node, unless the role names one."""
    uses_native_grpc: bool = False
    """SGLang: the frontend connects to the gRPC listeners that a Dynamo sidecar would use."""
    build_kv_event_fields: Callable[[str, ServerSpec], dict[str, str]] | None = None
    """vLLM: takes a role and one of its servers. Returns the `endpoint` and `topic` of `--kv-events-config`."""
    build_launcher: Callable[[str, int], ServerLauncher] | None = None
    """SGLang: takes a role and a node. Returns what replaces `sglang.launch_server` there."""
