import click

from orchestrator.cli.connection import connect_to_daemon
from orchestrator.cli.duration import timespan
from orchestrator.cli.output import json_option, print_json
from orchestrator.cli.views.text import format_count, sanitize_text


@click.command()
@click.option("--older-than", type=timespan, default="30d", show_default=True, help="Minimum time since the job ended.")
@click.option("--results", is_flag=True, help="Also remove the results and the job records.")
@click.option("--dry-run", is_flag=True, help="Only list the files that would be removed.")
@json_option
def command(older_than: float, results: bool, dry_run: bool, as_json: bool) -> None:
    """Remove the serving logs of old jobs.

    Results, and the output of benchmarks, services and your own commands, are kept unless --results is given.

    \b
    Examples:
      slurmserve gc --dry-run
      slurmserve gc --older-than 2w
    """
    collected = connect_to_daemon().gc(older_than_s=older_than, results=results, dry_run=dry_run)
    if as_json:
        print_json(collected)
        return
    for path in collected.paths if dry_run else ():
        click.echo(sanitize_text(path))
    for path in collected.kept_paths:
        click.echo(sanitize_text(f"kept, since slurmserve did not create it: {path}"), err=True)
    summary = f"{format_count(collected.files, 'file')} of {format_count(len(collected.jobs), 'job')}"
    click.echo(f"{'Would remove' if dry_run else 'Removed'} {summary}, {collected.freed_bytes / 1e6:,.1f} MB.")
