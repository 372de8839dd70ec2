"""`slurmserve migrate`."""

import contextlib
from pathlib import Path

import click

from orchestrator.cli.output import print_warnings
from orchestrator.host.files import replace_file
from orchestrator.model.errors import ConflictError, SlurmserveError, UsageError
lazy from orchestrator.config.migration import migrate_recipe
lazy from orchestrator.config.recipes import Rejected, read_sources


@click.command("migrate")
@click.argument("recipes", nargs=-1, metavar="RECIPE...")
@click.option(
    "-f", "--file", "files", multiple=True, metavar="RECIPE", help="Same as RECIPE, for compatibility with srtctl."
)
@click.option("--in-place", is_flag=True, help="Replace each file.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write a single recipe to this new file.")
def command(recipes: tuple[str, ...], files: tuple[str, ...], in_place: bool, output: Path | None) -> None:
    """Rewrite schema 1 recipes as schema 2, with the same plans.

    Comments and variants are kept, and YAML anchors are expanded. Schema 1 recipes also run without migration.

    \b
    Examples:
      slurmserve migrate old.yaml > new.yaml
      slurmserve migrate recipes/ --in-place
    """
    sources = list(read_sources([*recipes, *files], cwd=Path.cwd()))
    if not sources:
        raise UsageError("no recipe was given", hint="Pass a file, or a directory with --in-place.")
    if in_place and output:
        raise UsageError("--in-place and --output are mutually exclusive")
    if len(sources) > 1 and not in_place:
        raise UsageError(f"{len(sources)} recipes cannot be written to one output", hint="Add --in-place.")
    failed = False
    for source in sources:
        try:
            if isinstance(source, Rejected):
                raise source.error
            if source.selector:
                raise UsageError("a single variant cannot be migrated", where=source.path, hint="Omit the selector.")
            text, warnings = migrate_recipe(source.text, source.path)
            print_warnings(warnings)
            if output or (in_place and text != source.text):
                if output:
                    _check_overwrite(output, Path(source.path), text)
                _write_recipe(output or Path(source.path), text)
            elif not in_place:
                click.echo(text, nl=False)
        except SlurmserveError as error:
            click.echo(f"error: {error}", err=True)
            failed = True
    if failed:
        raise SystemExit(1)


def _check_overwrite(output: Path, source: Path, text: str) -> None:
    with contextlib.suppress(OSError):
        if output.is_file() and not output.samefile(source) and output.read_bytes() not in (b"", text.encode()):
            raise ConflictError(
                "exists with other content", where=str(output), hint="Remove it, or pass another --output."
            )


def _write_recipe(path: Path, text: str) -> None:
    try:
        target = path.resolve()
        replace_file(target, text.encode(), mode=target.stat().st_mode & 0o777 if target.exists() else 0o644)
    except OSError as error:
        raise SlurmserveError(f"cannot be written: {error.strerror}", where=str(path)) from error
    click.echo(f"wrote {path}", err=True)
