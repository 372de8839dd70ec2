"""`slurmserve plan`."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import click

from orchestrator.cli.garbage_collection import defer_garbage_collection
from orchestrator.cli.options import cluster_option, recipes_argument, set_option, unset_option
from orchestrator.cli.output import format_table, json_option, print_json, print_warnings
lazy from orchestrator.cli.views import plans
lazy from orchestrator.config.cluster_loader import load_cluster
lazy from orchestrator.config.recipes import Rejected, load_recipes
lazy from orchestrator.daemon.queries.estimates import estimate_cost
lazy from orchestrator.host.paths import get_home_directory
lazy from orchestrator.model.plan import Plan
lazy from orchestrator.planner.planning import build_plans
lazy from orchestrator.planner.preview import build_preview, describe_plan
lazy from orchestrator.planner.request import PlanRequest


@click.command()
@recipes_argument
@cluster_option
@set_option
@unset_option
@click.option("--rehearse", is_flag=True, help="Plan a rehearsal: the real topology, with mockers as engines.")
@click.option("--serve-only", is_flag=True, help="Plan the deployment without its benchmark.")
@click.option("--setup-script", metavar="NAME", help="Replace the recipe's setup script.")
@click.option("--no-reuse", is_flag=True, help="Estimate without deployment reuse.")
@click.option("-v", "--verbose", is_flag=True, help="Show all commands, variables and files of each variant.")
@json_option
@defer_garbage_collection()
def command(
    recipes: tuple[str, ...],
    cluster: str | None,
    sets: tuple[str, ...],
    unsets: tuple[str, ...],
    rehearse: bool,
    serve_only: bool,
    setup_script: str | None,
    no_reuse: bool,
    verbose: bool,
    as_json: bool,
) -> None:
    """Show the execution plan of recipes. Requires no daemon, Slurm, model or image.

    Node names, addresses and port numbers are examples: the real ones are known only in the allocation.

    \b
    Examples:
      slurmserve plan recipe.yaml --cluster srtslurm.yaml
      slurmserve plan recipes/ --set benchmark.concurrencies=8x64
      slurmserve plan family.yaml:override_maxtpt --json
    """
    cwd, env = Path.cwd(), dict(os.environ)
    cluster_config = load_cluster(cluster, cwd=cwd, env=env)
    print_warnings(cluster_config.warnings)
    request = PlanRequest(env=env, cwd=str(cwd), rehearse=rehearse, serve_only=serve_only, setup_script=setup_script)
    results = build_plans(load_recipes(recipes, sets=sets, unsets=unsets, cwd=cwd), cluster_config, request)
    first_results = list(islice(results, 2))
    failures, rows = [], []

    def print_plans() -> Iterator[Plan]:
        """Print and yield one plan at a time, so that memory use does not grow with the recipe count."""
        for result in chain(first_results, results):
            if isinstance(result, Rejected):
                failures.append(result.path)
                if as_json:
                    print_json({"recipe": result.path, "variant": result.variant, "error": str(result.error)})
                else:
                    click.echo(f"error: {result.error}", err=True)
                continue
            if as_json or verbose or len(first_results) == 1:
                preview = build_preview(result, env)
                if as_json:
                    print_json(describe_plan(preview))
                else:
                    click.echo(f"{plans.format_plan(preview, verbose=verbose)}\n")
            else:
                rows.append(plans.build_plan_row(result))
            yield result

    if as_json or len(first_results) == 1:
        for _ in print_plans():
            pass
    else:
        cost = estimate_cost(print_plans(), env=env, home=get_home_directory(), reuse=not no_reuse)
        if rows:
            click.echo(f"{format_table(plans.PLAN_TABLE_HEADER, rows)}\n")
        if cost.jobs:
            click.echo(plans.format_estimate(cost))
    if failures:
        raise SystemExit(1)
