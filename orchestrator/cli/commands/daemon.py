import os
import sys
import time
from collections.abc import Callable
from typing import Any

import click

from orchestrator.cli.connection import connect_to_daemon, open_service_directory
from orchestrator.cli.output import json_option, print_json, print_output
from orchestrator.cli.views.jobs import format_counts, warn_about_damaged_files
from orchestrator.cli.views.text import format_duration, format_fields
from orchestrator.client.install import (
    install_cron,
    install_unit,
    render_cron_lines,
    render_unit,
    uninstall_cron,
    uninstall_unit,
)
from orchestrator.client.launch import start_daemon, stop_daemon
from orchestrator.model.codec import to_builtins
from orchestrator.model.errors import UsageError
from orchestrator.model.rest import DaemonInfo, Listener
lazy from orchestrator.api.process import run_daemon

_PEM = click.Path(exists=True, dir_okay=False)
_cron_option = click.option("--cron", is_flag=True, help="Use your crontab, for sites with no user systemd.")


def _add_tls_options[F: Callable[..., Any]](function: F) -> F:
    function = click.option("--tls-key", type=_PEM, help="PEM private key of the certificate.")(function)
    return click.option("--tls-cert", type=_PEM, help="PEM certificate. Required for a non-loopback address.")(function)


@click.group()
def command() -> None:
    """Run and manage this account's daemon. Other commands start it on demand.

    Stopping, restarting or upgrading it does not affect a job that has an allocation.

    \b
    Examples:
      slurmserve daemon status
      slurmserve daemon install
      slurmserve daemon listen 8642
    """


@command.command()
@click.option("--listen", metavar="[HOST:]PORT", help="Open this TCP port instead of the saved one.")
@_add_tls_options
@click.option("--detach", is_flag=True, hidden=True)
def run(listen: str | None, tls_cert: str | None, tls_key: str | None, detach: bool) -> None:
    """Run the daemon in the foreground."""
    listener = _build_listener(listen, tls_cert, tls_key)
    service_directory = open_service_directory()
    # After this fork, the launching process has no child to reap.
    if detach and os.fork():
        os._exit(0)
    run_daemon(service_directory, listener if listen else None, detached=detach)


@command.command()
def start() -> None:
    """Start the daemon in the background, unless it is running."""
    connect_to_daemon().info()


@command.command()
def stop() -> None:
    """Stop the daemon. Jobs already in Slurm continue; the others wait for the next daemon."""
    pid = stop_daemon(open_service_directory())
    click.echo("No daemon runs." if pid is None else f"Stopped the daemon, process {pid}.")


@command.command()
def restart() -> None:
    """Stop the daemon and start it again."""
    service_directory = open_service_directory()
    stop_daemon(service_directory)
    start_daemon(service_directory)


@command.command()
@json_option
def status(as_json: bool) -> None:
    """Show the daemon's status. Exits with 1 if it is not running."""
    if open_service_directory().get_daemon_pid() is not None:
        _print_info(connect_to_daemon().info(), as_json)
        return
    print_output([{"running": False}], "No daemon runs.", as_json)
    sys.exit(1)


@command.command()
@click.argument("address", metavar="[HOST:]PORT|off")
@_add_tls_options
@json_option
def listen(address: str, tls_cert: str | None, tls_key: str | None, as_json: bool) -> None:
    """Open or close the TCP port, and save that setting across restarts.

    HOST is 127.0.0.1 by default, and port 0 selects a free port. Requests need a `slurmserve token`.
    """
    listener = _build_listener(None if address == "off" else address, tls_cert, tls_key)
    _print_info(connect_to_daemon().listen(listener), as_json)


@command.command()
@_cron_option
@click.option("--print", "only_print", is_flag=True, help="Only print the unit or the crontab lines.")
def install(cron: bool, only_print: bool) -> None:
    """Install a systemd user unit that restarts the daemon after crashes and reboots."""
    service_directory = open_service_directory()
    if only_print:
        click.echo(render_cron_lines(service_directory) if cron else render_unit(service_directory), nl=False)
    else:
        click.echo(install_cron(service_directory) if cron else install_unit(service_directory))


@command.command()
@_cron_option
def uninstall(cron: bool) -> None:
    """Undo `install`."""
    service_directory = open_service_directory()
    click.echo(uninstall_cron(service_directory) if cron else uninstall_unit(service_directory))


def _build_listener(address: str | None, tls_cert: str | None, tls_key: str | None) -> Listener:
    if address is None and (tls_cert or tls_key):
        raise UsageError("--tls-cert and --tls-key require an address to listen on")
    cert, key = (file and os.path.abspath(file) for file in (tls_cert, tls_key))
    return Listener(address=address, tls_cert=cert, tls_key=key)


def _print_info(info: DaemonInfo, as_json: bool) -> None:
    if as_json:
        print_json({"running": True, **to_builtins(info)})
        return
    uptime = format_duration(time.time() - info.started_at)
    click.echo(f"slurmserve {info.version} runs on {info.host} as process {info.pid}, for {uptime}")
    labelled_values = [
        ("socket", info.socket),
        ("TCP", info.url or info.listen_error or "closed"),
        ("log", info.log),
        ("jobs", format_counts(info.stats.jobs) or "none"),
        *(("directory", f"{root}: {condition}") for root, condition in info.stats.roots.items()),
    ]
    click.echo(format_fields(labelled_values))
    warn_about_damaged_files(info.damaged_files)
