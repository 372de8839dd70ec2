"""Starts and stops a private Slurm under one home directory, and injects faults into it."""

import contextlib
import fcntl
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from orchestrator.host.files import replace_file
from orchestrator.host.paths import create_home_directory
from orchestrator.lab import network, programs
from orchestrator.lab.config_files import CONTROLLER, LabTopology, write_profile, write_slurm_files
from orchestrator.lab.engines import install_programs
from orchestrator.lab.environments import ProgressCallback
from orchestrator.lab.machine import LabError, LabMachine, kill_machines, poll_until
from orchestrator.model.codec import decode_json, encode_json
from orchestrator.model.errors import ConflictError, NotFoundError, UsageError
from orchestrator.model.records import replace

DEFAULT_NODES = 4
# A step's socket path is up to 45 characters longer than this, and the kernel allows 107.
_SLURM_SAFE_PATH = re.compile(r"[\w./-]{1,60}", re.ASCII)
_START_TIMEOUT_S = 120


class LabCluster:
    """All state is in files, so any process can control a lab that another one started."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.directory = home / "lab"
        self.cluster_file = self.directory / "cluster.yaml"
        self._topology_file = self.directory / "run" / "shape.json"
        self._alias_file = self.directory / "run" / "alias"
        self._munge = LabMachine("munge", self.directory)
        self._controller = LabMachine(CONTROLLER, self.directory)

    @property
    def is_up(self) -> bool:
        return self.cluster_file.exists() and all(m.pid for m in (self._munge, self._controller))

    @property
    def topology(self) -> LabTopology:
        try:
            return decode_json(self._topology_file.read_bytes(), LabTopology, where=str(self._topology_file))
        except FileNotFoundError:
            raise LabError(f"no lab is up in {self.home}", hint="Start one with `slurmserve lab up`.") from None

    @property
    def nodes(self) -> list[str]:
        return list(self.topology.node_numbers)

    @property
    def is_rootless(self) -> bool:
        return self.topology.network.link is None

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that point slurmserve and Slurm's commands at this lab."""
        return {
            "SLURMSERVE_HOME": str(self.home),
            "SLURMSERVE_CLUSTER": "lab",
            "SLURM_CONF": f"{self.topology.short_path}/slurm.conf",
        }

    def get_node_address(self, node: str) -> str:
        return self.topology.network.get_node_address(self._get_node_number(node))

    def get_node_states(self) -> dict[str, str]:
        """Return each node's Slurm state. The result is empty while the controller does not respond."""
        return dict(line.split() for line in self._run_slurm_command("sinfo", "-h", "-N", "-o", "%N %T").splitlines())

    def list_node_processes(self, node: str) -> list[int]:
        """Return the PIDs, in this machine's namespace, of all processes on `node`, including slurmd."""
        return self._get_machine(node).list_processes()

    def start_cluster(
        self,
        nodes: int | None = None,
        *,
        rootless: bool | None = None,
        extra_conf: str = "",
        plugstack: str = "",
        engine: str | None = None,
        report_progress: ProgressCallback | None = None,
    ) -> bool:
        """Start the lab, with namespaces if possible. Return False if it was already running.

        On a running lab, `engine` applies to the jobs submitted from then on, and None keeps the current one.
        """
        if nodes is not None and not 1 <= nodes <= network.MAX_NODES:
            raise UsageError(f"a lab has 1 to {network.MAX_NODES} nodes, not {nodes}")
        programs.require_programs("munged", "slurmctld", "slurmd", "sbatch", "etcd", "nats-server")
        engine = engine or (self.topology.engine if self.is_up else None)
        programs_directory = install_programs(engine, report_progress)
        with self._hold_lock():
            if self.is_up:
                self._restart_stopped_services(nodes, rootless)
                self._publish_profile(engine, programs_directory)
                return False
            self._stop_machines()
            if rootless is None:
                rootless = not network.can_make_namespaces()
            try:
                self._start_machines(nodes or DEFAULT_NODES, rootless, extra_conf, plugstack)
                self._publish_profile(engine, programs_directory)
            except BaseException:
                self._stop_machines()
                raise
        return True

    def stop_cluster(self) -> bool:
        """Cancel all jobs and stop the lab, keeping results and logs. Return whether it was running."""
        if not self.directory.is_dir():
            return False
        with self._hold_lock():
            was_up = self.is_up
            if was_up and self._controller.list_processes():
                self._run_slurm_command("scancel", f"--user={os.getuid()}")
                # Give the supervisors time to record how their jobs ended.
                poll_until(self._have_jobs_stopped, 6)
                self.stop_controller()
            self._stop_machines()
        return was_up

    def power_off(self, node: str) -> None:
        """Kill all processes on `node`. As with a real node, Slurm detects that only after SlurmdTimeout."""
        kill_machines([self._get_machine(node)])

    def mark_down(self, node: str) -> None:
        """Set `node` to DOWN in Slurm immediately, which ends its jobs with NODE_FAIL."""
        self._run_slurm_command(
            "scontrol", "update", f"nodename={self._get_machine(node).name}", "state=down", "reason=lab"
        )

    def boot_node(self, node: str) -> None:
        """Start a node that is off, and wait until Slurm can use it."""
        if not self._get_machine(node).pid:
            # Slurm detects a real reboot by its duration. After a fast one, it would wait for the lost jobs.
            self.mark_down(node)
            self._power_on(node)
        self._wait_for_nodes([node])

    def isolate_node(self, node: str) -> None:
        """Drop all packets to and from `node`, whose processes keep running."""
        network.set_connected(*self._get_namespace_pids(node), connected=False)

    def reconnect_node(self, node: str) -> None:
        network.set_connected(*self._get_namespace_pids(node), connected=True)
        self._wait_for_nodes([node])

    def stop_controller(self) -> None:
        self._controller.stop_service()
        if not poll_until(lambda: not self._controller.list_processes(), _START_TIMEOUT_S):
            raise self._controller.build_error("does not stop")

    def start_controller(self) -> None:
        """Start slurmctld, which recovers its jobs from the saved state."""
        lab_network = self.topology.network
        self._controller.start_service()
        address = (lab_network.controller_address, lab_network.port)
        self._controller.wait_for_service(lambda: _accepts_connections(socket.AF_INET, address))

    def restart_controller(self) -> None:
        self.stop_controller()
        self.start_controller()

    def _have_jobs_stopped(self) -> bool:
        """Check both: Slurm keeps listing a job whose node is dead, and an orphan may outlive its job."""
        return not self._run_slurm_command("squeue", "-h") or all(
            len(self.list_node_processes(node)) <= 1 for node in self.nodes
        )

    def _restart_stopped_services(self, nodes: int | None, rootless: bool | None) -> None:
        if (nodes or 0) > self.topology.nodes or rootless not in (None, self.is_rootless):
            kind = "rootless " if self.is_rootless else ""
            raise ConflictError(
                f"a {kind}lab of {self.topology.nodes} nodes is already up in {self.home}",
                hint="Stop it with `slurmserve lab down`, or set SLURMSERVE_HOME for a second one.",
            )
        self.start_controller()
        for node in self.nodes:
            if not self._get_machine(node).pid:
                self.boot_node(node)

    def _start_machines(self, nodes: int, rootless: bool, extra_conf: str, plugstack: str) -> None:
        for name in ("run", "logs", "state"):
            (self.directory / name).mkdir(exist_ok=True)
        short_path = self._create_short_path()
        env = {"PATH": programs.get_search_path(), "SLURM_CONF": f"{short_path}/slurm.conf"}
        replace_file(self.directory / "run/munge.key", os.urandom(128), mode=0o600)
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munged = [*programs.require_programs("munged"), "--foreground", "--force"]
        munged += [f"--{option}={short_path}/run/munge.{suffix}" for option, suffix in files.items()]
        self._munge.power_on(munged, env, hosts=None)
        self._munge.start_service()

        # The saved state continues the previous lab's job ids, and -i ignores state that is incompatible.
        slurmctld = [*programs.require_programs("slurmctld"), "-D", "-i"]
        if rootless:
            lab_network, reservation = network.reserve_ports(nodes)
            with reservation:
                self._controller.power_on(slurmctld, env, hosts=None, pass_fds=[reservation.fileno()])
        else:
            (self.directory / "hosts").touch()
            lab_network = network.reserve_subnet(self._controller.power_on(slurmctld, env, hosts=short_path / "hosts"))
        topology = LabTopology(nodes=nodes, network=lab_network, short_path=str(short_path))
        replace_file(self._topology_file, encode_json(topology))
        write_slurm_files(topology, extra_conf=extra_conf, plugstack=plugstack)
        self._munge.wait_for_service(lambda: _accepts_connections(socket.AF_UNIX, f"{short_path}/run/munge.sock"))
        self.start_controller()
        for node in topology.node_numbers:
            self._power_on(node)
        self._wait_for_nodes(list(topology.node_numbers))

    def _publish_profile(self, engine: str | None, programs_directory: Path) -> None:
        topology = replace(self.topology, engine=engine)
        replace_file(self._topology_file, encode_json(topology))
        write_profile(topology, self.cluster_file, programs_directory)

    def _stop_machines(self) -> None:
        self.cluster_file.unlink(missing_ok=True)
        if self._topology_file.exists() and not self.is_rootless and (controller := self._controller.pid):
            network.release_subnet(controller)
        kill_machines(LabMachine(record.stem, self.directory) for record in self.directory.glob("run/*.id"))
        if self._alias_file.exists():
            shutil.rmtree(self._alias_file.read_text(), ignore_errors=True)
        shutil.rmtree(self.directory / "run", ignore_errors=True)
        # The next lab may have other nodes, or another release of Slurm.
        for saved in (*self.directory.glob("state/node_state*"), *self.directory.glob("state/clustername")):
            saved.unlink()

    def _create_short_path(self) -> Path:
        if _SLURM_SAFE_PATH.fullmatch(str(self.directory)):
            return self.directory
        # Not in TMPDIR, which may be as long.
        alias = Path(tempfile.mkdtemp(prefix="slurmserve-", dir="/tmp"))
        self._alias_file.write_text(str(alias))
        (alias / "lab").symlink_to(self.directory)
        return alias / "lab"

    def _power_on(self, node: str) -> None:
        topology, machine = self.topology, self._get_machine(node)
        (self.directory / "run" / node).mkdir(exist_ok=True)
        machine.power_on(
            [*programs.require_programs("slurmd"), "-D", "-c", "-N", node],
            {"PATH": programs.get_search_path(), "SLURM_CONF": self.variables["SLURM_CONF"]},
            hosts=Path(topology.short_path, "hosts") if topology.network.link else None,
        )
        if topology.network.link:
            controller, pid = self._get_namespace_pids(node)
            network.attach_node(topology.network, controller, self._get_node_number(node), pid)
        machine.start_service()

    def _wait_for_nodes(self, nodes: list[str]) -> None:
        waiting = nodes

        def are_all_usable() -> bool:
            nonlocal waiting
            states = self.get_node_states()
            waiting = [node for node in nodes if states.get(node) not in ("idle", "mixed", "allocated")]
            if down := [node for node in waiting if states.get(node, "").startswith("down")]:
                self._run_slurm_command("scontrol", "update", f"nodename={','.join(down)}", "state=resume")
            for node in waiting:
                self._get_machine(node).check_service()
            return not waiting

        if not poll_until(are_all_usable, _START_TIMEOUT_S):
            raise self._get_machine(waiting[0]).build_error("did not join the cluster")

    def _get_node_number(self, node: str) -> int:
        numbers = self.topology.node_numbers
        if node not in numbers:
            raise NotFoundError(f"the lab has no node {node}", hint=f"Its nodes are n01 to {list(numbers)[-1]}.")
        return numbers[node]

    def _get_machine(self, node: str) -> LabMachine:
        self._get_node_number(node)
        return LabMachine(node, self.directory)

    def _get_namespace_pids(self, node: str) -> tuple[int, int]:
        if self.is_rootless:
            raise LabError("the nodes of a rootless lab share one network", hint="Start the lab as root.")
        controller, pid = self._controller.pid, self._get_machine(node).pid
        if not (controller and pid):
            raise LabError(f"{node} is off", hint=f"Start it with `slurmserve lab boot {node}`.")
        return controller, pid

    def _run_slurm_command(self, *argv: str) -> str:
        return programs.run_program(*argv, env={"SLURM_CONF": self.variables["SLURM_CONF"]}, timeout_s=10).stdout

    @contextlib.contextmanager
    def _hold_lock(self) -> Iterator[None]:
        create_home_directory(self.home)
        self.directory.mkdir(exist_ok=True)
        self.directory.chmod(0o700)  # access to the munge socket gives access to the lab
        with open(self.directory / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _accepts_connections(family: socket.AddressFamily, address: str | tuple[str, int]) -> bool:
    with socket.socket(family) as probe:
        probe.settimeout(1)
        return probe.connect_ex(address) == 0
