import click

from orchestrator.cli.connection import connect_to_daemon
from orchestrator.cli.output import json_option, print_output
from orchestrator.cli.views.jobs import format_counts, format_measuring_share
from orchestrator.cli.views.text import format_styled_table, format_timestamp


@click.command()
@click.option(
    "-n", "--limit", type=click.IntRange(1, 1000), default=20, show_default=True, help="Number of sweeps to list."
)
@json_option
def command(limit: int, as_json: bool) -> None:
    """List sweeps. `status`, `wait`, `results`, `cancel` and `retry` take their ids.

    \b
    Examples:
      slurmserve sweeps
    """
    sweeps = connect_to_daemon().sweeps(limit=limit).sweeps
    rows = [
        (
            sweep.sweep,
            sweep.name,
            sweep.state,
            format_timestamp(sweep.created_at),
            format_measuring_share(sweep.account),
            format_counts(sweep.counts) + (f", {len(sweep.refused)} refused" if sweep.refused else ""),
        )
        for sweep in sweeps
    ]
    header = ("SWEEP", "NAME", "STATE", "SUBMITTED", "MEASURING", "JOBS")
    print_output(sweeps, format_styled_table(header, rows) if rows else "No sweeps.", as_json)
