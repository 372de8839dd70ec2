"""`slurmserve history`: a recipe's points over time."""

import os
from collections import Counter
from itertools import batched

import click

from orchestrator.cli.connection import attach_cluster, capture_submitter_context, complete_job, connect_to_daemon
from orchestrator.cli.options import cluster_option, failed_share_option
from orchestrator.cli.output import json_option, print_output, print_stderr, print_warnings
from orchestrator.cli.views.history import format_series, format_series_list
from orchestrator.cli.views.text import format_count, sanitize_text
from orchestrator.model.errors import NotFoundError, UsageError
from orchestrator.model.history import DEFAULT_RUN_LIMIT, MAX_RUN_LIMIT, HistoryImport, SeriesPage
from orchestrator.model.records import replace
lazy from orchestrator.cli.runs import load_target_runs
lazy from orchestrator.client.client import Client
lazy from orchestrator.report.history.records import build_record

_MAX_RECIPE_COUNT = 1000
_RUNS_PER_REQUEST = 10


class _DefaultCommandGroup(click.Group):
    """Passes the arguments to `show`, unless they start with a subcommand."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        return super().resolve_command(ctx, args if args[0] in self.commands else ["show", *args])


@click.group(cls=_DefaultCommandGroup, invoke_without_command=True, context_settings={"ignore_unknown_options": True})
@click.pass_context
def command(ctx: click.Context) -> None:
    """Show a recipe's points over time, and the runs at which they moved. `show` is the default command.

    \b
    Examples:
      slurmserve history
      slurmserve history glm5-disagg --metric p99_ttft_ms
      slurmserve history import outputs/
    """
    if ctx.invoked_subcommand is None:
        # `ctx.invoke` would ignore $SLURMSERVE_CLUSTER.
        with show_history.make_context("show", [], parent=ctx) as show_context:
            show_history.invoke(show_context)


@command.command("show")
@click.argument("target", required=False, metavar="[NAME|RUN]", shell_complete=complete_job)
@click.option("--metric", metavar="NAME", help="Metric to show, such as p99_ttft_ms. [default: output_per_gpu]")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, MAX_RUN_LIMIT),
    default=20,
    show_default=True,
    help="Number of recipes to list, or of runs in a recipe's table.",
)
@cluster_option
@json_option
def show_history(target: str | None, metric: str | None, limit: int, cluster: str | None, as_json: bool) -> None:
    """List the recipes, or show one. NAME is a recipe's name or a part of it, and RUN is the id of any of its runs."""
    client = connect_to_daemon()
    if cluster:
        attach_cluster(client, cluster)
    page = _read_complete_page(client, target or "", _MAX_RECIPE_COUNT if target else min(limit, _MAX_RECIPE_COUNT))
    print_warnings(sanitize_text(f"{file.path} {file.problem}. {file.hint}") for file in page.damaged_files)
    matches = [summary for summary in page.series if summary.name == target] or page.series
    if target and len(matches) <= 1:
        run = matches[0].latest_run if matches else target
        if not run.replace("-", "").isalnum():
            raise NotFoundError(f"the history has no recipe {run!r}", hint="`slurmserve history` lists the recipes.")
        # A short table must not shorten the baseline.
        view = client.get_series(run, measure=metric, limit=max(limit, DEFAULT_RUN_LIMIT))
        print_output([view], format_series(view, limit), as_json)
    else:
        print_output(matches, format_series_list(matches, page.total if page.next_cursor else None), as_json)


@command.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True), metavar="DIRECTORY...")
@click.option("--name", help="Recipe name for all the runs, such as the name of the series that they belong to.")
@cluster_option
@failed_share_option
@json_option
def import_history(
    paths: tuple[str, ...], name: str | None, cluster: str | None, max_failed_share: float, as_json: bool
) -> None:
    """Add the results under each DIRECTORY, including srt-slurm's. A result that is already there counts once."""
    if name is not None and not name.strip():
        raise UsageError("--name is empty")
    records = [
        build_record(replace(run, name=name or run.name), os.path.abspath(run.id))
        for run in load_target_runs(paths, max_failed_share)
        if run.points
    ]
    undated = [record.source for record in records if not record.measured_at]
    print_warnings(sanitize_text(f"{source}: It is skipped, since no file records its date.") for source in undated)
    if len(undated) == len(records):
        raise NotFoundError("has no dated results", where=", ".join(paths), hint="`slurmserve report` shows them.")
    client, (cwd, env), counts = connect_to_daemon(), capture_submitter_context(), Counter[str]()
    for batch in batched((record for record in records if record.measured_at), _RUNS_PER_REQUEST, strict=False):
        counts.update(vars(client.import_history(batch, cluster=cluster, cwd=cwd, env=env)))
    total = HistoryImport(**counts)
    text = f"Added {format_count(total.added, 'run')}; {total.updated} updated, {total.unchanged} already there."
    print_output([total], text, as_json)


def _read_complete_page(client: Client, search: str, limit: int) -> SeriesPage:
    page = client.list_history(search=search, limit=limit)
    if not page.is_complete:
        print_stderr("Updating the history...")
    # The daemon delays each incomplete response.
    while not page.is_complete:
        page = client.list_history(search=search, limit=limit)
    return page
