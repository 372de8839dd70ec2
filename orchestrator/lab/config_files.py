"""The files that describe a running lab: Slurm's configuration, the hosts file and the cluster profile."""

import os
import platform
import pwd
import socket
import sys
from pathlib import Path

from msgspec import Struct, field
lazy import yaml
lazy from packaging.version import Version

from orchestrator.host.files import replace_file
from orchestrator.host.paths import get_shipped_directory
from orchestrator.lab import programs
from orchestrator.lab.engines import LAB_ENGINES
from orchestrator.lab.network import LabNetwork
from orchestrator.model.codec import FORMAT
from orchestrator.model.versions import parse_release

CONTROLLER = "controller"
GPUS_PER_NODE = 8


class LabTopology(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    nodes: int
    network: LabNetwork
    short_path: str = field(name="short")
    """A path to the lab's directory that is short enough for a Unix socket and needs no quoting."""
    engine: str | None = None
    """The real engine that steps can run, as a key of ENGINES."""

    @property
    def node_numbers(self) -> dict[str, int]:
        return {f"n{number:02}": number for number in range(1, self.nodes + 1)}


def write_slurm_files(topology: LabTopology, *, extra_conf: str, plugstack: str) -> None:
    directory, network = Path(topology.short_path), topology.network
    hostname = socket.gethostname()
    short_name = hostname.partition(".")[0]
    user = pwd.getpwuid(os.getuid()).pw_name
    settings = {
        "ClusterName": "lab",
        "SlurmctldHost": f"{CONTROLLER if network.link else short_name}({network.controller_address})",
        "SlurmctldPort": network.port,
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthType": "auth/munge",
        "CredType": "cred/munge",
        "AuthInfo": f"socket={directory}/run/munge.sock",
        "StateSaveLocation": directory / "state",
        "SlurmdSpoolDir": directory / "run/%n",
        # The nodes share /tmp, where PMIx would create the same directory for each.
        "TmpFS": directory / "run/%n",
        "SlurmctldPidFile": directory / "run/slurmctld.pid",
        "SlurmdPidFile": directory / "run/%n.pid",
        # In the foreground the daemons log to stderr, which is each machine's log.
        "SlurmctldLogFile": "/dev/null",
        "SlurmdLogFile": directory / "logs/%n.steps.log",
        "PlugStackConfig": directory / "plugstack.conf",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "JobAcctGatherType": "jobacct_gather/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        # Only the backfill scheduler starts heterogeneous jobs, and by default it runs every 30 s.
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
        "GresTypes": "gpu",
        # Lets a node declare hardware that it lacks.
        "SlurmdParameters": "config_overrides",
        "SlurmdTimeout": 20,
        "ReturnToService": 2,
        "KillWait": 5,
        "MinJobAge": 1800,
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    hosts = ["127.0.0.1 localhost", f"{network.host_address} {hostname} {short_name}"]
    hosts.append(f"{network.controller_address} {CONTROLLER}")
    for name, number in topology.node_numbers.items():
        address = network.get_node_address(number)
        hosts.append(f"{address} {name}")
        # As large as real nodes, so that a recipe's own CPU and memory directives are met.
        lines.append(
            f"NodeName={name} NodeHostname={name if network.link else address} NodeAddr={address} "
            f"Port={network.get_node_port(number)} CPUs=256 RealMemory=2097152 Gres=gpu:{GPUS_PER_NODE}"
        )
    lines += ["PartitionName=lab Nodes=ALL Default=YES MaxTime=INFINITE State=UP", extra_conf]
    for gpu in range(GPUS_PER_NODE):
        (directory / "run" / f"gpu{gpu}").symlink_to("/dev/null")
    files = {
        "slurm.conf": lines,
        "gres.conf": [f"Name=gpu File={directory}/run/gpu[0-{GPUS_PER_NODE - 1}]"],
        "cgroup.conf": _build_cgroup_settings(),
        "plugstack.conf": [plugstack],
        "hosts": hosts,
    }
    for name, content in files.items():
        (directory / name).write_text("\n".join(content) + "\n")


def _build_cgroup_settings() -> list[str]:
    """Keep slurmd from requesting a systemd scope, which it does on cgroup v2 even if cgroups are unused.

    A release before 24.05 cannot disable the plug-in. It gets the v1 plug-in, which does nothing until it is
    used.
    """
    version = parse_release(programs.run_program("slurmd", "-V").stdout.split()[-1])
    can_disable = version is None or version >= Version("24.05")
    return [f"CgroupPlugin={'disabled' if can_disable else 'cgroup/v1'}"]


def write_profile(topology: LabTopology, path: Path, programs_directory: Path) -> None:
    """Write the shipped lab profile to `path`, with the paths and variables of this lab added."""
    directory = path.parent
    tools = [
        str(programs_directory / "python3"),
        sys.executable,
        *map(programs.find_program, ("etcd", "nats-server", "nginx", "apptainer")),
    ]
    rootless = topology.network.link is None
    engine_variables = LAB_ENGINES[topology.engine].get_variables(rootless=rootless) if topology.engine else {}
    profile = yaml.safe_load((get_shipped_directory("clusters") / "lab.yaml").read_bytes()) | {
        "jobs_dir": str(directory / "jobs"),
        "images_dir": str(directory / "images"),
        "cache_dir": str(directory / "cache"),
        "configs_dir": str(directory / "configs"),
        "architecture": platform.machine(),
        "python": sys.executable,
        "path": list(dict.fromkeys(os.path.dirname(tool) for tool in tools if tool)),
        # Without its tokenizer cache, Dynamo's frontend keeps no state from one job to the next.
        "env": {"SLURM_CONF": f"{topology.short_path}/slurm.conf", "DYN_TOKENIZER_CACHE": "0"} | engine_variables,
        "shared_ports": rootless,
        "fake_gpus": True,
    }
    (directory / "configs").mkdir(exist_ok=True)
    replace_file(path, yaml.safe_dump(profile, sort_keys=False).encode())
