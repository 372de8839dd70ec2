import click

from orchestrator.cli.connection import connect_to_daemon, jobs_argument
from orchestrator.cli.goal_options import goal_option, price_option
from orchestrator.cli.output import json_option, print_json, print_output
from orchestrator.cli.views.results import format_best, format_results
from orchestrator.model.codec import to_builtins
from orchestrator.model.errors import UsageError
lazy from orchestrator.model.frontier import FrontierView

_SIMULATED = ("mocker", "rehearsal")


@click.command()
@jobs_argument
@goal_option
@click.option(
    "--best",
    "objective",
    metavar="MEASURE",
    help="Name the point with the best value of MEASURE. [default with --goal: output_per_gpu]",
)
@price_option
@json_option
def command(
    refs: tuple[str, ...], goals: tuple[str, ...], objective: str | None, price: float | None, as_json: bool
) -> None:
    """Show each finished point with its verdict, or name the best one.

    With --goal or --best, it names the best point of each model and workload, and exits with 1 if one of
    them has none.

    \b
    Examples:
      slurmserve results k3f9
      slurmserve results sw-7c2e --goal 'output_per_user>=50' --goal 'p99_ttft_ms<=2000'
      slurmserve results sw-7c2e --json | jq 'select(.verdict == "valid") | .metrics.output_throughput'
    """
    selects_best = bool(goals or objective)
    if price is not None and not selects_best:
        raise UsageError("--price needs --goal or --best", hint="Add `--best cost_per_million_tokens`.")
    client = connect_to_daemon()
    jobs = client.select(refs)
    for job in jobs:
        if job.state != "succeeded":
            progress = f"{job.done_point_count} of {job.planned_points} points"
            click.echo(f"warning: {job.job} has {progress}, and its state is {job.state}", err=True)
    if selects_best:
        _print_best(client.get_frontier(refs, goals=goals, y=objective, price=price), as_json)
    elif as_json:
        for job in jobs:
            for point in job.points:
                print_json({"job": job.job, "name": job.name, **to_builtins(point)})
    else:
        click.echo(format_results(jobs) or "No point has finished.")


def _print_best(view: FrontierView, as_json: bool) -> None:
    """Raises SystemExit unless every chart has a best point. Beside a real engine, a mocker's chart needs none."""
    records = [
        {"title": chart.title, "summary": chart.summary, "best": chart.best, "caveats": chart.caveats}
        for chart in view.charts
    ]
    text = "\n".join(format_best(chart.title, chart.summary, chart.caveats) for chart in view.charts)
    print_output(records, text or "No point with a load has finished.", as_json)
    real_charts = [chart for chart in view.charts if not any(point.status in _SIMULATED for point in chart.points)]
    if not (view.charts and all(chart.best for chart in real_charts or view.charts)):
        raise SystemExit(1)
