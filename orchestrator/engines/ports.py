"""Allocates each node's ports without duplicates."""

import re

from orchestrator.engines.errors import PlanError
from orchestrator.model import placeholders
from orchestrator.model.plan import FixedPort

DEFAULT_PUBLIC_PORT = 8000
LMCACHE_PORT = 8750
"""Where connectors expect the LMCache server of their own node."""
_MAX_PORT = 65535


class PortAllocator:
    """Returns ports as text: a placeholder that is bound in the allocation, or a fixed number."""

    def __init__(self, node_count: int, *, is_shared: bool) -> None:
        """`is_shared` means that all nodes have one port space, as in a lab on a single host."""
        self.counts = [0] * node_count
        self._is_shared = is_shared
        self._fixed_ports: dict[tuple[int, int], FixedPort] = {}
        self._named_ports: dict[tuple[int, str], str] = {}

    @property
    def fixed_ports(self) -> tuple[FixedPort, ...]:
        return tuple(self._fixed_ports.values())

    def allocate_port(self, node: int, count: int = 1) -> str:
        """Return the first of `count` consecutive ports, for a program that derives the others from it."""
        offset = self.counts[node]
        self.counts[node] += count
        return placeholders.format_port(node, offset)

    def get_named_port(self, node: int, name: str, count: int = 1) -> str:
        """Return the port that several steps know by `name`. The first call allocates it."""
        if (node, name) not in self._named_ports:
            self._named_ports[node, name] = self.allocate_port(node, count)
        return self._named_ports[node, name]

    def prefer_port(self, node: int, requested: object, step: str, count: int = 1) -> str:
        """Return the `requested` port if it is valid and unused, and otherwise allocate `count` ports.

        A role requests one port for all of its workers, so only the first worker on each node gets it.
        """
        port = int(str(requested)) if re.fullmatch(r"[0-9]{1,5}", str(requested)) else 0
        is_valid = 0 < port <= _MAX_PORT and port != DEFAULT_PUBLIC_PORT
        if not is_valid or self._is_shared or (node, port) in self._fixed_ports:
            return self.allocate_port(node, count)
        return self.reserve_port(node, port, step, at=())

    def reserve_port(self, node: int, port: int, step: str, *, at: tuple[str | int, ...]) -> str:
        """Reserve a port that the recipe's own command binds. Raise PlanError if another step has it."""
        key = (0 if self._is_shared else node, port)
        owner = self._fixed_ports.setdefault(key, FixedPort(node=node, port=port, step=step))
        if owner.step != step:
            location = "nodes that share their ports" if self._is_shared else f"node {node}"
            raise PlanError(
                f"{owner.step} and {step} both listen on port {port} of {location}",
                at=at,
                hint="Give one of them another port or another node.",
            )
        return str(port)

    def check_public_port(self, node: int) -> None:
        """Raise PlanError if a service has reserved the public port on `node`."""
        if owner := self._fixed_ports.get((node, DEFAULT_PUBLIC_PORT)):
            raise PlanError(
                f"{owner.step} listens on port {DEFAULT_PUBLIC_PORT} of node {node}, which is the public port",
                at=("services",),
                hint="Give it another port.",
            )


def format_url(node: int, port: str) -> str:
    return f"http://{placeholders.format_ip(node)}:{port}"
