import sys

import click

from orchestrator.cli.connection import connect_to_daemon, jobs_argument
from orchestrator.cli.follow import follow_jobs
from orchestrator.cli.output import json_option, print_output
from orchestrator.cli.views.jobs import format_jobs


@click.command()
@jobs_argument
@click.option("-w", "--wait", is_flag=True, help="Follow the jobs, and exit with their outcome.")
@json_option
def command(refs: tuple[str, ...], wait: bool, as_json: bool) -> None:
    """Run the unfinished points of failed or cancelled jobs, and release held ones.

    \b
    Examples:
      slurmserve retry k3f9 --wait
      slurmserve retry sw-7c2e
    """
    client = connect_to_daemon()
    jobs = client.retry(refs)
    if wait:
        sys.exit(follow_jobs(client, refs, as_json=as_json))
    print_output(jobs, format_jobs(jobs), as_json)
