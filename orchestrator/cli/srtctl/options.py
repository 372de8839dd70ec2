"""The flags that srtctl's `apply` and `dry-run` share."""

from collections.abc import Callable

import click

from orchestrator.cli.options import cluster_option, set_option, unset_option

_OPTIONS = (
    click.option(
        "-f",
        "--file",
        "target",
        required=True,
        metavar="RECIPE[:SELECTOR]",
        help="A recipe, a directory of recipes, or one variant. If repeated, the last value applies.",
    ),
    click.option("-o", "--output", metavar="DIRECTORY", help="Parent of each job's `<Slurm id>/` directory."),
    click.option("--setup-script", metavar="NAME", help="Replace the recipe's setup script."),
    click.option("--serve-only", is_flag=True, help="Run no benchmark: serve until cancelled."),
    set_option,
    unset_option,
    cluster_option,
    click.option("--sweep", is_flag=True, expose_value=False, help="Ignored: a `sweep:` key is sufficient."),
    click.option("-y", "--yes", is_flag=True, expose_value=False, help="Ignored: there are no prompts."),
)


def srtctl_options[F: Callable[..., None]](command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
