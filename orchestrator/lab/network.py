"""Reserves a lab's addresses and ports, so that labs that start concurrently never share any.

With namespaces, the nodes connect to a bridge in the controller's namespace, where this machine's firewall
rules do not apply. This machine has one veth link to that bridge.
"""

import ipaddress
import json
import os
import socket
from dataclasses import dataclass

from orchestrator.lab import programs
from orchestrator.lab.machine import LabError

MAX_NODES = 200
# Below the kernel's ephemeral ports and the ports of the lab's jobs.
_PORT_BLOCKS = range(11000, 19000, MAX_NODES + 2)
_SUBNETS = [f"{prefix}.{third}" for prefix in ("10.214", "172.29", "198.19") for third in range(250)]


@dataclass(frozen=True, kw_only=True)
class LabNetwork:
    prefix: str
    """The first three octets of every address."""
    port: int
    """The port of slurmctld."""
    link: str | None
    """The name of this machine's interface to the lab. None in a rootless lab, which uses loopback."""

    @property
    def host_address(self) -> str:
        """The address at which the nodes reach this machine."""
        return f"{self.prefix}.1"

    @property
    def controller_address(self) -> str:
        return f"{self.prefix}.2" if self.link else self.host_address

    def get_node_address(self, number: int) -> str:
        return f"{self.prefix}.{10 + number}"

    def get_node_port(self, number: int) -> int:
        return self.port + (1 if self.link else number)


def can_make_namespaces() -> bool:
    """Test by creating them, because root in a container often lacks the capability."""
    if os.geteuid() != 0:
        return False
    probe = (*programs.require_programs("ip"), "link", "add", "probe", "type", "veth")
    return programs.run_program("unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", *probe).returncode == 0


def reserve_ports(node_count: int) -> tuple[LabNetwork, socket.socket]:
    """Reserve a block of ports for as long as the returned socket, bound to the first port, is open."""
    for first in _PORT_BLOCKS:
        reservation = socket.socket()
        try:
            reservation.bind(("127.0.0.1", first))
            for port in range(first + 1, first + node_count + 2):
                socket.create_server(("", port)).close()
        except OSError:
            reservation.close()
        else:
            return LabNetwork(prefix="127.0.0", port=first + 1, link=None), reservation
    raise LabError(f"no block of ports from {_PORT_BLOCKS.start} to {_PORT_BLOCKS.stop} is free")


def reserve_subnet(controller_pid: int) -> LabNetwork:
    """Link this machine to the controller. The interface name reserves the subnet, because it is unique."""
    routes = json.loads(programs.run_program("ip", "-4", "-json", "route", "show", "table", "all").stdout or "[]")
    routed = [ipaddress.ip_network(route["dst"], strict=False) for route in routes if route["dst"] != "default"]
    for slot, prefix in enumerate(_SUBNETS):
        if any(map(ipaddress.ip_network(f"{prefix}.0/24").overlaps, routed)):
            continue
        network = LabNetwork(prefix=prefix, port=6817, link=f"slurmserve{slot}")
        try:
            _run_ip_commands(None, f"link add {network.link} type veth peer name uplink netns {controller_pid}")
        except LabError as error:
            if "File exists" in error.what:
                continue
            raise
        _run_ip_commands(None, f"addr add {network.host_address}/24 dev {network.link}", f"link set {network.link} up")
        _run_ip_commands(
            controller_pid,
            "link set lo up",
            "link add switch address 02:00:00:00:00:02 type bridge",
            f"addr add {network.controller_address}/24 dev switch",
            "link set uplink master switch up",
            "link set switch up",
        )
        return network
    raise LabError("every subnet that the lab may use is routed elsewhere", hint="Use `lab up --rootless`.")


def release_subnet(controller_pid: int) -> None:
    """Delete the link now. The kernel would delete it with its namespace, but asynchronously."""
    programs.run_program(
        "nsenter", f"--target={controller_pid}", "--net", *programs.require_programs("ip"), "link", "del", "uplink"
    )


def attach_node(network: LabNetwork, controller_pid: int, number: int, node_pid: int) -> None:
    # The veth name is new for each boot, because a destroyed namespace's links are deleted asynchronously.
    _run_ip_commands(
        controller_pid,
        f"link add {_get_veth_name(node_pid)} type veth peer name eth0 netns {node_pid}",
        f"link set {_get_veth_name(node_pid)} master switch up",
    )
    _run_ip_commands(
        node_pid,
        "link set lo up",
        # The same MAC address after a reboot keeps the other nodes' ARP caches valid.
        f"link set eth0 address 02:00:00:00:01:{number:02x} up",
        f"addr add {network.get_node_address(number)}/24 dev eth0",
        # This gateway does not exist. Without a default route, Dynamo advertises 127.0.0.1.
        f"route add default via {network.prefix}.254",
    )


def set_connected(controller_pid: int, node_pid: int, connected: bool) -> None:
    """Off the bridge, a node's link stays up and its packets are dropped, as in a real partition."""
    _run_ip_commands(
        controller_pid, f"link set {_get_veth_name(node_pid)} {'master switch' if connected else 'nomaster'}"
    )


def _get_veth_name(node_pid: int) -> str:
    return f"node{node_pid}"


def _run_ip_commands(namespace_pid: int | None, *commands: str) -> None:
    enter = ("nsenter", f"--target={namespace_pid}", "--net") if namespace_pid else ()
    result = programs.run_program(*enter, *programs.require_programs("ip"), "-batch", "-", stdin="\n".join(commands))
    if result.returncode:
        raise LabError(
            f"the lab's network cannot be set up: {' '.join(result.stderr.split())}",
            hint="Use `slurmserve lab up --rootless`.",
        )
