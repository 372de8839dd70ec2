from collections.abc import Sequence

import click

from orchestrator.cli.connection import capture_submitter_context, connect_to_daemon
from orchestrator.cli.duration import timespan
from orchestrator.cli.options import cluster_option
from orchestrator.cli.output import json_option, print_output
from orchestrator.cli.views.text import format_count, format_styled_table, format_timestamp
from orchestrator.model.errors import UsageError
from orchestrator.model.job import Quarantined


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def command(ctx: click.Context, as_json: bool) -> None:
    """List, add and clear quarantined nodes, which are excluded from later jobs.

    \b
    Examples:
      slurmserve nodes
      slurmserve nodes add 'gpu[03-04]' --reason 'Xid 79' --for 2d
      slurmserve nodes clear gpu03
    """
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_nodes, as_json=as_json)


@command.command("list")
@json_option
def list_nodes(as_json: bool) -> None:
    """List the quarantined nodes."""
    _print_nodes(connect_to_daemon().nodes(), as_json)


@command.command()
@click.argument("nodes", nargs=-1, required=True)
@click.option("--reason", default="added by hand", help="Reason to show in the list.")
@click.option("--for", "for_s", type=timespan, help="Duration, such as 12h or 7d.")
@cluster_option
@json_option
def add(nodes: tuple[str, ...], reason: str, for_s: float | None, cluster: str | None, as_json: bool) -> None:
    """Quarantine nodes, given by name or as host lists."""
    cwd, env = capture_submitter_context()
    added = connect_to_daemon().quarantine(nodes, reason=reason, for_s=for_s, cluster=cluster, cwd=cwd, env=env)
    _print_nodes(added, as_json)


@command.command()
@click.argument("nodes", nargs=-1)
@click.option("-a", "--all", "select_all", is_flag=True, help="Clear all nodes, or all nodes of --cluster.")
@cluster_option
@json_option
def clear(nodes: tuple[str, ...], select_all: bool, cluster: str | None, as_json: bool) -> None:
    """End the quarantine of nodes. A name that exists in several clusters requires --cluster."""
    if bool(nodes) == select_all:
        raise UsageError("pass either node names or --all")
    cwd, env = capture_submitter_context()
    cleared = connect_to_daemon().clear_nodes(nodes, cluster=cluster, cwd=cwd, env=env)
    print_output(cleared, f"Cleared {format_count(len(cleared), 'node')}.", as_json)


def _print_nodes(nodes: Sequence[Quarantined], as_json: bool) -> None:
    rows = [(node.node, node.cluster, format_timestamp(node.until), node.job, node.reason) for node in nodes]
    table = format_styled_table(("NODE", "CLUSTER", "UNTIL", "JOB", "REASON"), rows)
    print_output(nodes, table if nodes else "No node is quarantined.", as_json)
