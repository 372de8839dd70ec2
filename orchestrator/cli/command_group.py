"""The `slurmserve` command. Each subcommand is the `command` of one module in `commands/`."""

import importlib
import sys
from pathlib import Path
from typing import Any
lazy from difflib import get_close_matches

import click

from orchestrator import __version__
from orchestrator.model.errors import SlurmserveError, UsageError
lazy from orchestrator.host.source_commit import get_source_commit

_COMMANDS_DIRECTORY = Path(__file__).parent / "commands"


class _LazyCommandGroup(click.Group):
    """Imports only the subcommand that runs, to keep start-up fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(path.stem.replace("_", "-") for path in _COMMANDS_DIRECTORY.glob("[!_]*.py"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"orchestrator.cli.commands.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Suggest a similar name. Click's own suggestions cover only registered commands."""
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing:
            for suggestion in get_close_matches(args[0], names, n=1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {suggestion!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands with their full summaries, which Click would truncate."""
        commands = ((name, self.get_command(ctx, name)) for name in self.list_commands(ctx))
        with formatter.section("Commands"):
            formatter.write_dl(
                [(name, command.get_short_help_str(sys.maxsize)) for name, command in commands if command]
            )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SlurmserveError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


def _print_version(context: click.Context, _option: click.Parameter, is_requested: bool) -> None:
    if is_requested:
        click.echo(f"slurmserve, version {__version__}\ncommit {get_source_commit() or 'unknown'}")
        context.exit()


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version and the commit.",
)
def slurmserve() -> None:
    """Benchmark disaggregated LLM serving on Slurm.

    \b
    Examples:
      slurmserve plan recipe.yaml --cluster srtslurm.yaml
      slurmserve submit recipe.yaml --wait
      slurmserve status --watch
    """
