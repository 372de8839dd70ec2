"""`slurmserve report`: plots and tables of results."""

import os
from pathlib import Path

import click

from orchestrator.cli.connection import complete_job
from orchestrator.cli.garbage_collection import defer_garbage_collection
from orchestrator.cli.goal_options import goal_option, price_option
from orchestrator.cli.options import failed_share_option
from orchestrator.cli.output import json_option, print_json_lines, print_warnings
from orchestrator.cli.views.text import format_count, sanitize_text
from orchestrator.host.files import replace_file
from orchestrator.model.errors import SlurmserveError, UsageError
from orchestrator.report.formats import REPORT_FORMATS
lazy from orchestrator.cli.runs import load_target_runs
lazy from orchestrator.cli.views.results import format_best
lazy from orchestrator.report.charts import build_report
lazy from orchestrator.report.export import build_point_record
lazy from orchestrator.report.goals import parse_goal, select_best
lazy from orchestrator.report.measures import PER_GPU, TOTAL_PER_GPU


@click.command()
@click.argument("targets", nargs=-1, required=True, metavar="JOB|SWEEP|DIRECTORY...", shell_complete=complete_job)
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="A .html, .png, .csv or .json file to write. May be repeated.",
)
@click.option(
    "--tokens",
    type=click.Choice(["output", "total"]),
    default="output",
    show_default=True,
    help="Tokens to count in the throughput per GPU, for the plot and the frontier.",
)
@goal_option
@price_option
@failed_share_option
@json_option
@defer_garbage_collection()
def command(
    targets: tuple[str, ...],
    outputs: tuple[Path, ...],
    tokens: str,
    goals: tuple[str, ...],
    price: float | None,
    max_failed_share: float,
    as_json: bool,
) -> None:
    """Plot throughput per GPU against throughput per user, with latencies, energy and accuracy.

    The plot marks the Pareto frontier. DIRECTORY is an output directory, such as srt-slurm's outputs/<id>,
    or a parent of several. Reading a directory requires no daemon.

    \b
    Examples:
      slurmserve report sw-7c2e -o report.html
      slurmserve report k3f9 outputs/4100 -o pareto.png -o points.csv
    """
    if not outputs and not as_json:
        raise UsageError("no output was given", hint="Add `-o report.html`, or `--json`.")
    for path in outputs:
        if path.suffix[1:].lower() not in REPORT_FORMATS:
            raise UsageError(
                "has an unsupported extension", where=str(path), hint=f"Use .{', .'.join(REPORT_FORMATS)}."
            )
        if path.exists() and any(os.path.exists(target) and path.samefile(target) for target in targets):
            raise UsageError("is also an input of the report", where=str(path), hint="Pass another file to -o.")
    parsed_goals = [parse_goal(text) for text in goals]
    runs = load_target_runs(targets, max_failed_share, price)
    report = build_report(runs, PER_GPU if tokens == "output" else TOTAL_PER_GPU)
    print_warnings(sanitize_text(f"{chart.title}: {caveat}") for chart in report.charts for caveat in chart.caveats)
    for path in outputs:
        data = REPORT_FORMATS[path.suffix[1:].lower()].render_report(report, parsed_goals)
        try:
            replace_file(path, data)
        except OSError as error:
            raise SlurmserveError(f"cannot be written: {error.strerror}", where=str(path)) from error
        frontier_count = sum(row.on_frontier for row in report.rows)
        summary = f"{format_count(len(report.rows), 'point')} of {format_count(len(report.runs), 'run')}"
        mocker_count = sum(row.point.mocker for row in report.rows)
        mockers = f", {mocker_count} from mockers" if mocker_count else ""
        click.echo(f"Wrote {path}: {summary}, {frontier_count} on a frontier{mockers}.", err=as_json)
    for chart in report.charts if goals else ():
        outcome = select_best(chart, report.y_measure, parsed_goals)
        click.echo(format_best(chart.title, outcome.summary, outcome.caveats), err=as_json)
    if as_json:
        print_json_lines(map(build_point_record, report.rows))
