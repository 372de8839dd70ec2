import sys

import click

from orchestrator.cli.connection import connect_to_daemon, jobs_argument
from orchestrator.cli.follow import follow_jobs
from orchestrator.cli.output import json_option


@click.command()
@jobs_argument
@click.option("--ready", is_flag=True, help="Wait only until the deployment serves, and print its endpoint.")
@json_option
def command(refs: tuple[str, ...], ready: bool, as_json: bool) -> None:
    """Follow jobs until they end, and show their results or root cause.

    The exit status is 0 when all have succeeded, else 1. Ctrl-C leaves them running.

    \b
    Examples:
      slurmserve wait k3f9
      slurmserve wait sw-7c2e --json
    """
    sys.exit(follow_jobs(connect_to_daemon(), refs, as_json=as_json, until_ready=ready))
