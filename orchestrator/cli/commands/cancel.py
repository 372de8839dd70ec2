import click

from orchestrator.cli.connection import connect_to_daemon, jobs_argument
from orchestrator.cli.output import json_option, print_output
from orchestrator.cli.views.jobs import format_jobs


@click.command()
@jobs_argument
@json_option
def command(refs: tuple[str, ...], as_json: bool) -> None:
    """Cancel jobs, in any state. Finished points are kept.

    \b
    Examples:
      slurmserve cancel k3f9 481516
      slurmserve cancel sw-7c2e
    """
    jobs = connect_to_daemon().cancel(refs)
    print_output(jobs, format_jobs(jobs), as_json)
