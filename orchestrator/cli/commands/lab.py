"""`slurmserve lab`: a private Slurm on this machine."""

import shlex
from typing import Any, get_args

import click

from orchestrator.cli.output import format_table, json_option, print_json, print_output, print_stderr
from orchestrator.host.paths import get_home_directory
from orchestrator.lab.cluster import DEFAULT_NODES, LabCluster
from orchestrator.lab.config_files import GPUS_PER_NODE
from orchestrator.lab.engines import LAB_ENGINES
from orchestrator.lab.machine import poll_until
from orchestrator.lab.network import MAX_NODES
lazy from orchestrator.cli.connection import connect_to_daemon
lazy from orchestrator.client.launch import stop_daemon
lazy from orchestrator.host.service_directory import ServiceDirectory
lazy from orchestrator.model.job import FINAL_STATES, State

_CANCEL_TIMEOUT_S = 15


@click.group()
def command() -> None:
    """Run a private Slurm on this machine, as the cluster `lab`.

    \b
    Examples:
      slurmserve lab up --nodes 4
      slurmserve lab up --engine sglang
      eval "$(slurmserve lab env)"; sinfo
      slurmserve lab down
    """


@command.command()
@click.option("--nodes", type=click.IntRange(1, MAX_NODES), help=f"Number of nodes. [default: {DEFAULT_NODES}]")
@click.option("--rootless", is_flag=True, help="Use no namespaces, even as root.")
@click.option(
    "--engine",
    type=click.Choice(list(LAB_ENGINES), case_sensitive=False),
    help="Run this real engine on the CPU. Its first use installs about 7 GB.",
)
@json_option
def up(nodes: int | None, rootless: bool, engine: str | None, as_json: bool) -> None:
    """Start the lab. A running lab keeps its jobs, and --engine applies to new jobs."""
    lab = LabCluster(get_home_directory())
    started = lab.start_cluster(nodes, rootless=rootless or None, engine=engine, report_progress=print_stderr)
    if as_json:
        print_json(_build_status_record(lab))
        return
    click.echo(f"The lab is {'up' if started else 'already up'}: {_format_summary(lab)}. Use it with --cluster lab.")


@command.command()
def down() -> None:
    """Cancel the lab's jobs, and stop the daemon and the lab. Results and logs are kept."""
    lab = LabCluster(get_home_directory())
    try:
        if lab.directory.is_dir():
            _cancel_jobs_and_stop_daemon(lab)
    finally:
        was_up = lab.stop_cluster()
    click.echo("The lab is down." if was_up else "No lab was up.")


@command.command()
@json_option
def status(as_json: bool) -> None:
    """Show the nodes. Exits with 1 when no lab is up."""
    lab = LabCluster(get_home_directory())
    if not lab.is_up:
        print_output([{"up": False, "home": str(lab.home)}], f"No lab is up in {lab.home}.", as_json)
        raise SystemExit(1)
    record = _build_status_record(lab)
    table = format_table(("NODE", "ADDRESS", "STATE"), (list(node.values()) for node in record["nodes"]))
    print_output([record], f"The lab in {lab.home} is up: {_format_summary(lab)}.\n{table}", as_json)


@command.command()
@json_option
def env(as_json: bool) -> None:
    """Print the shell exports that point slurmserve and Slurm's commands at the lab."""
    variables = LabCluster(get_home_directory()).variables
    exports = (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    print_output([variables], "\n".join(exports), as_json)


@command.command()
@click.argument("node")
def power_off(node: str) -> None:
    """Kill all processes of a node, to simulate a power failure."""
    LabCluster(get_home_directory()).power_off(node)


@command.command()
@click.argument("node")
def boot(node: str) -> None:
    """Start a node after `power-off`."""
    LabCluster(get_home_directory()).boot_node(node)


@command.command()
@click.argument("node")
def isolate(node: str) -> None:
    """Disconnect a node from the network. Not available in a rootless lab."""
    LabCluster(get_home_directory()).isolate_node(node)


@command.command()
@click.argument("node")
def heal(node: str) -> None:
    """Reconnect a node after `isolate`."""
    LabCluster(get_home_directory()).reconnect_node(node)


@command.command()
def restart_controller() -> None:
    """Restart slurmctld. Running jobs continue."""
    LabCluster(get_home_directory()).restart_controller()


def _cancel_jobs_and_stop_daemon(lab: LabCluster) -> None:
    """Cancel the lab's jobs through the daemon, so that the next daemon does not resubmit them."""
    service_directory = ServiceDirectory(lab.home)
    try:
        if lab.is_up and (service_directory.get_daemon_pid() or (lab.directory / "jobs").is_dir()):
            client = connect_to_daemon()

            def cancel_unfinished() -> bool:
                jobs = client.jobs(states=sorted(set(get_args(State)) - FINAL_STATES), cluster="lab").jobs
                return not (jobs and client.cancel([job.job for job in jobs]))

            poll_until(cancel_unfinished, _CANCEL_TIMEOUT_S)
    finally:
        stop_daemon(service_directory)


def _format_summary(lab: LabCluster) -> str:
    network = "sharing this machine's network" if lab.is_rootless else "each in its own network namespace"
    engine = f", running {LAB_ENGINES[name].environment.name} on the CPU" if (name := lab.topology.engine) else ""
    return f"{len(lab.nodes)} nodes with {GPUS_PER_NODE} fake GPUs, {network}{engine}"


def _build_status_record(lab: LabCluster) -> dict[str, Any]:
    states = lab.get_node_states()
    return {
        "up": True,
        "home": str(lab.home),
        "rootless": lab.is_rootless,
        "engine": lab.topology.engine,
        "cluster_file": str(lab.cluster_file),
        "env": lab.variables,
        "nodes": [
            {"name": node, "address": lab.get_node_address(node), "state": states.get(node)} for node in lab.nodes
        ],
    }
