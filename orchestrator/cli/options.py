"""Options that several commands share."""

import os
from pathlib import Path

import click

lazy from orchestrator.config.cluster_loader import load_cluster
lazy from orchestrator.config.cluster_model import ClusterConfig

cluster_option = click.option(
    "--cluster",
    envvar="SLURMSERVE_CLUSTER",
    metavar="NAME|FILE",
    help="Name of a shipped or saved cluster, or a cluster file such as srtslurm.yaml.",
)
set_option = click.option(
    "--set", "sets", multiple=True, metavar="KEY=VALUE", help="Override a recipe key, such as benchmark.isl=1024."
)
unset_option = click.option("--unset", "unsets", multiple=True, metavar="KEY", help="Remove a recipe key.")
recipes_argument = click.argument("recipes", nargs=-1, required=True, metavar="RECIPE[:SELECTOR]...")
failed_share_option = click.option(
    "--max-failed-share",
    type=click.FloatRange(0, 1),
    default=0.0,
    metavar="SHARE",
    help="Fraction of requests that may fail in results without a verdict, such as srt-slurm's.",
)


def load_selected_cluster(cluster: str | None) -> ClusterConfig:
    """Load the cluster that the value of --cluster selects, or the default cluster if it is None."""
    return load_cluster(cluster, cwd=Path.cwd(), env=os.environ)
