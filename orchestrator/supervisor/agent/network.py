"""Resolves a node's addresses, and claims ports so that no other job on the node chooses them."""

import contextlib
import errno
import fcntl
import ipaddress
import os
import socket
import struct

# Below Linux's ephemeral range, where engines and clients get their own ports, and clear of the
# defaults of Slurm, etcd, NATS, exporters and torch.distributed (29500).
_FIRST_PORT, _END_PORT = 10_240, 28_928
_PAGE_SIZE = 64
_SIOCGIFADDR = 0x8915
_TCP_LISTEN_STATE = "0A"


def get_interface_address(interface: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()[:15]))
        except OSError:
            return None
    return socket.inet_ntoa(reply[20:24])


def list_own_addresses() -> list[str]:
    """Return the host name and each interface's IPv4 address, since an engine may advertise any of them."""
    addresses = (get_interface_address(name) for _, name in socket.if_nameindex())
    return [socket.gethostname(), *filter(None, addresses)]


def resolve_slurm_address(node_addr: str) -> str:
    """Return the IP address at which Slurm reaches this node."""
    try:
        address = socket.gethostbyname(node_addr)
        if address == node_addr or not ipaddress.ip_address(address).is_loopback:
            return address
    except OSError:
        pass
    # Many nodes map their own name to loopback. Connecting a datagram socket sends nothing.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["SLURM_LAUNCH_NODE_IPADDR"], 9))
        return str(probe.getsockname()[0])


def is_port_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def find_listening_sockets(port: int) -> set[str]:
    """Return the sockets that listen on `port`, named like the link targets in /proc/PID/fd."""
    sockets: set[str] = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), open(table) as lines:
            for row in map(str.split, lines):
                if row[3] == _TCP_LISTEN_STATE and row[1].endswith(f":{port:04X}"):
                    sockets.add(f"socket:[{row[9]}]")
    return sockets


class PortClaims:
    """Ports that this job will bind later, reserved against other jobs until the agent exits.

    A claim is an abstract Unix socket: it has the same network namespace as the ports, works across accounts,
    and is released when its process exits.
    """

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []

    def release_claims(self, keep_count: int = 0) -> None:
        while len(self._sockets) > keep_count:
            self._sockets.pop().close()

    def claim_port(self, port: int) -> bool:
        return is_port_free(port) and self._bind_claim(f"port-{port}")

    def is_claimed_by_other_job(self, port: int) -> bool:
        """Whether another job's claim is the reason why `claim_port` refused `port`."""
        held_count = len(self._sockets)
        is_unclaimed = self._bind_claim(f"port-{port}")
        self.release_claims(held_count)
        return not is_unclaimed

    def claim_range(self, count: int, excluded: set[int], *, is_repeatable: bool = False) -> int:
        """Claim `count` consecutive free ports and return the first. Raises OSError if there is no such range.

        With `is_repeatable`, it is the lowest free range.
        """
        page_count = -(-count // _PAGE_SIZE)
        starts = list(range(_FIRST_PORT, _END_PORT - page_count * _PAGE_SIZE + 1, _PAGE_SIZE))
        # A random offset keeps a new bring-up away from the ports that made the previous one fail.
        offset = 0 if is_repeatable else int.from_bytes(os.urandom(2)) % len(starts)
        for first in starts[offset:] + starts[:offset]:
            held_count = len(self._sockets)
            if all(self._bind_claim(f"page-{first + page * _PAGE_SIZE}") for page in range(page_count)) and all(
                port not in excluded and is_port_free(port) for port in range(first, first + count)
            ):
                return first
            self.release_claims(held_count)
        raise OSError(errno.EADDRINUSE, f"no {count} consecutive ports are free from {_FIRST_PORT} to {_END_PORT}")

    def _bind_claim(self, name: str) -> bool:
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0slurmserve-{name}")
        except OSError:
            claim.close()
            return False
        self._sockets.append(claim)
        return True
