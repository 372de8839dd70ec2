"""`srtctl dry-run`, for launcher scripts that were written for srt-slurm."""

import sys
from pathlib import Path

import click

from orchestrator.cli.connection import capture_submitter_context
from orchestrator.cli.srtctl.options import srtctl_options
lazy from orchestrator.cli.srtctl.outputs import render_sbatch_header
lazy from orchestrator.cli.views.plans import format_plan
lazy from orchestrator.config.cluster_loader import load_cluster
lazy from orchestrator.config.recipes import Rejected, load_recipes
lazy from orchestrator.planner.planning import build_plans
lazy from orchestrator.planner.preview import build_preview
lazy from orchestrator.planner.request import PlanRequest


@click.command()
@srtctl_options
def command(
    target: str,
    output: str | None,
    setup_script: str | None,
    serve_only: bool,
    sets: tuple[str, ...],
    unsets: tuple[str, ...],
    cluster: str | None,
) -> None:
    """Show what `apply` would submit, like srt-slurm's `srtctl dry-run`.

    \b
    Examples:
      srtctl dry-run -f recipe.yaml
      srtctl dry-run -f 'recipe.yaml:zip_override_tp[0]'
    """
    cwd, env = capture_submitter_context()
    cluster_config = load_cluster(cluster, cwd=Path(cwd), env=env)
    request = PlanRequest(env=env, cwd=cwd, setup_script=setup_script, serve_only=serve_only, srtctl=True)
    exit_status = 0
    variants = load_recipes([target], sets=sets, unsets=unsets, cwd=Path(cwd))
    for result in build_plans(variants, cluster_config, request):
        if isinstance(result, Rejected):
            click.echo(f"error: {result.error}", err=True)
            exit_status = 1
            continue
        plan = build_preview(result, env)
        click.echo(f"DRY-RUN: {plan.name}\n\n{render_sbatch_header(plan)}\n\n{format_plan(plan, verbose=True)}\n")
    sys.exit(exit_status)
