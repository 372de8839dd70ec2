"""`slurmserve images`: the shared cache of container images."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import click

from orchestrator.cli.options import cluster_option, load_selected_cluster
from orchestrator.cli.output import format_table, json_option, print_output, print_stderr, print_warnings
from orchestrator.host.factory import run_with_host
from orchestrator.images import administration
from orchestrator.images.aliases import load_shipped_aliases, resolve_alias
from orchestrator.images.import_session import format_size
from orchestrator.images.maintenance import Listing, MaintenanceResult
from orchestrator.model.codec import to_builtins
from orchestrator.model.errors import SlurmserveError, UsageError
from orchestrator.model.plan import DynamoInstallSpec, ImageSpec
lazy from orchestrator.images.preparation import prepare_artifacts
lazy from orchestrator.images.remote_call import build_cache_settings
lazy from orchestrator.images.resolution import ArtifactRequirements
lazy from orchestrator.slurm.client import SlurmClient

_DEFAULT_UNUSED_DAYS = 30.0
names_argument = click.argument("names", nargs=-1, metavar="[IMAGE]...")


@click.group()
def command() -> None:
    """Import, list, verify and prune container images.

    \b
    Examples:
      slurmserve images import lmsysorg/sglang:v0.5.11-cu130 --dynamo 1.1.0
      slurmserve images list
      slurmserve images prune --unused-days 7
    """


@command.command("import")
@click.argument("names", nargs=-1, required=True, metavar="IMAGE...")
@click.option("--dynamo", metavar="VERSION", help="Also build a derived image with this Dynamo version.")
@cluster_option
@json_option
def import_(names: tuple[str, ...], dynamo: str | None, cluster: str | None, as_json: bool) -> None:
    """Import images ahead of a submission. Each IMAGE is an alias, a reference or a squash file."""
    profile = load_selected_cluster(cluster)
    source = DynamoInstallSpec(kind="pypi", value=dynamo) if dynamo else None
    images = {name: ImageSpec(reference=resolve_alias(name, profile.containers), dynamo=source) for name in names}
    for name, image in images.items():
        if image.reference == "none":
            raise UsageError("means no container on this cluster, so there is nothing to import", where=name)
    prepared = run_with_host(
        profile.ssh,
        lambda host: prepare_artifacts(
            ArtifactRequirements(settings=build_cache_settings(profile), images=images),
            profile,
            host=host,
            slurm=SlurmClient(host, profile.env),
            env=os.environ,
            progress=print_stderr,
            sbatch={},
        ),
    )
    print_warnings(prepared.notes)
    for name, cached in prepared.images.items():
        text = f"{name}\n  digest: {cached.digest} ({cached.architecture})\n  file:   {cached.path}"
        print_output([{"image": name, **to_builtins(cached), "notes": prepared.notes}], text, as_json)


@command.command("list")
@click.option("--aliases", is_flag=True, help="List the aliases that recipes may use instead of the cache.")
@cluster_option
@json_option
def list_(aliases: bool, cluster: str | None, as_json: bool) -> None:
    """List the cached images, running imports and compile caches, with the number of jobs that need each."""
    profile = load_selected_cluster(cluster)
    if aliases:
        names = sorted({*load_shipped_aliases(), *profile.containers})
        pairs = [(name, resolve_alias(name, profile.containers)) for name in names]
        _print_records([{"alias": name, "image": image} for name, image in pairs], ("ALIAS", "IMAGE"), pairs, as_json)
        return
    images = run_with_host(profile.ssh, lambda host: administration.list_images(profile, host=host))
    rows = [
        (
            *_describe_image(image),
            image.architecture or None,
            format_size(image.size) if image.size else None,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(image.used_at)) if image.used_at else None,
            len(image.jobs),
            f"{image.state}: {image.detail}" if image.detail else image.state,
        )
        for image in images
    ]
    _print_records(images, ("IMAGE", "DIGEST", "ARCH", "SIZE", "LAST USED", "JOBS", "STATE"), rows, as_json)


@command.command()
@names_argument
@cluster_option
@json_option
def verify(names: tuple[str, ...], cluster: str | None, as_json: bool) -> None:
    """Read images completely, and exit with 1 if one is damaged. The next job imports it again."""
    profile = load_selected_cluster(cluster)
    verdicts = run_with_host(
        profile.ssh, lambda host: administration.verify_images(names, profile, host=host, env=os.environ)
    )
    _print_verdicts(verdicts, as_json)
    if any(verdict.result == "damaged" for verdict in verdicts):
        raise SystemExit(1)


@command.command()
@names_argument
@click.option(
    "--unused-days",
    type=click.FloatRange(min=0),
    help=f"Keep images used within this many days. [default: {_DEFAULT_UNUSED_DAYS:g}, or 0 for named images]",
)
@click.option("--all", "select_all", is_flag=True, help="The same as --unused-days 0.")
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@cluster_option
@json_option
def prune(
    names: tuple[str, ...],
    unused_days: float | None,
    select_all: bool,
    dry_run: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Remove old and damaged images, and old compile caches. Images of unfinished jobs, and your files, are kept."""
    if select_all and unused_days is not None:
        raise UsageError("--all and --unused-days are mutually exclusive")
    default = 0 if select_all or names else _DEFAULT_UNUSED_DAYS
    days = default if unused_days is None else unused_days
    profile = load_selected_cluster(cluster)
    verdicts = run_with_host(
        profile.ssh,
        lambda host: administration.prune_images(names, profile, host=host, unused_days=days, dry_run=dry_run),
    )
    _print_verdicts(verdicts, as_json)
    if names and any(verdict.result == "kept" for verdict in verdicts):
        raise SlurmserveError("not all of these images were removed")


def _describe_image(image: Listing) -> tuple[str, str | None]:
    added = [image.script and Path(image.script).name, image.dynamo and f"dynamo {image.dynamo[:20]}"]
    suffix = " (compile cache)" * (image.state == "compile cache" and image.name != image.key)
    return " + ".join(filter(None, [image.name, *added])) + suffix, image.digest.partition(":")[2][:12] or None


def _print_records(
    values: Sequence[object], header: Sequence[str], rows: Sequence[Sequence[object]], as_json: bool
) -> None:
    print_output(values, format_table(header, rows) if rows else "The image cache is empty.", as_json)


def _print_verdicts(verdicts: Sequence[MaintenanceResult], as_json: bool) -> None:
    values = [{**to_builtins(each.image), "result": each.result, "reason": each.reason} for each in verdicts]
    rows = [(*_describe_image(each.image), each.result, each.reason) for each in verdicts]
    _print_records(values, ("IMAGE", "DIGEST", "RESULT", ""), rows, as_json)
