"""`slurmserve compare`: compares two runs or sweeps."""

import math

import click

from orchestrator.cli.connection import complete_job
from orchestrator.cli.garbage_collection import defer_garbage_collection
from orchestrator.cli.options import failed_share_option
from orchestrator.cli.output import json_option, print_output, print_warnings
from orchestrator.cli.views.comparison import format_comparison, list_shown_keys
from orchestrator.cli.views.text import sanitize_text
from orchestrator.model.errors import UsageError
from orchestrator.report.compare import DEFAULT_GATED_KEYS, compare_runs
from orchestrator.report.measures import MEASURES
lazy from orchestrator.cli.runs import load_target_runs


@click.command()
@click.argument("a", shell_complete=complete_job)
@click.argument("b", shell_complete=complete_job)
@click.option(
    "--max-regression",
    type=click.FloatRange(min=0),
    metavar="PERCENT",
    help="Exit with 1 if B is worse than A by more than this at any point, or if any point is unmatched, "
    "invalid or ambiguous, or has another model, GPU type or workload.",
)
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    type=click.Choice(list(MEASURES)),
    metavar="NAME",
    help=f"Metric to show and check, such as p99_ttft_ms. May be repeated. [default: {', '.join(DEFAULT_GATED_KEYS)}]",
)
@click.option(
    "--allow-incomparable",
    is_flag=True,
    help="Let --max-regression pass runs whose models, GPU types or workload settings differ.",
)
@failed_share_option
@json_option
@defer_garbage_collection()
def command(
    a: str,
    b: str,
    max_regression: float | None,
    metrics: tuple[str, ...],
    allow_incomparable: bool,
    max_failed_share: float,
    as_json: bool,
) -> None:
    """Compare B with A: the change at each matched point, and the settings and versions that differ.

    Each of A and B is a job, a sweep or a result directory, including srt-slurm's.

    \b
    Examples:
      slurmserve compare k3f9 m8q2
      slurmserve compare baseline/ sw-7c2e --max-regression 3
    """
    if max_regression is not None and math.isnan(max_regression):
        raise UsageError("--max-regression is not a number")
    runs_a, runs_b = load_target_runs([a], max_failed_share), load_target_runs([b], max_failed_share)
    shown = () if as_json else list_shown_keys(metrics)
    comparison = compare_runs(
        runs_a, runs_b, limit=max_regression, gated=metrics, allow_incomparable=allow_incomparable, shown=shown
    )
    print_warnings(map(sanitize_text, comparison.warnings))
    print_output([comparison], format_comparison(comparison, metrics, max_regression), as_json)
    if comparison.failures:
        raise SystemExit(1)
