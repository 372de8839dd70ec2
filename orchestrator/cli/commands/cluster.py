"""`slurmserve cluster`: creates, sets up and checks cluster profiles."""

import os
from pathlib import Path

import click

from orchestrator.cli.options import cluster_option, load_selected_cluster
from orchestrator.cli.output import format_table, json_option, print_json, print_output, print_stderr, print_warnings
from orchestrator.host.factory import run_with_host
from orchestrator.model.errors import SlurmserveError, UsageError
lazy from orchestrator.config.cluster_loader import find_cluster_file
lazy from orchestrator.site import bundle, profiles
lazy from orchestrator.site.check import SiteCheck
lazy from orchestrator.site.discovery import discover_site
lazy from orchestrator.site.setup import set_up_site
lazy from orchestrator.slurm.client import SlurmClient

mirror_option = click.option(
    "--mirror",
    default="https://github.com",
    metavar="URL",
    help="Base URL of a mirror of GitHub's release downloads, to use instead of https://github.com.",
)


@click.group()
def command() -> None:
    """Create a cluster profile, install the tools on the cluster, and test it.

    \b
    Examples:
      slurmserve cluster init mysite --root /lustre/me/slurmserve
      slurmserve cluster setup --cluster mysite
      slurmserve cluster check --cluster mysite --image ubuntu:24.04
    """


@command.command()
@click.argument("name")
@click.option("--root", metavar="DIRECTORY", help="Directory on the shared filesystem for jobs, images and tools.")
@click.option("--ssh", metavar="[USER@]HOST[:PORT]", help="Login node, if this machine is not one.")
@click.option(
    "--partition",
    help="Slurm partition. [default: the default partition if it has GPUs, else the one with the most GPUs]",
)
@click.option("--account", help="Slurm account. [default: your default account]")
@click.option("--force", is_flag=True, help="Replace a saved profile of that name.")
@json_option
def init(
    name: str, root: str | None, ssh: str | None, partition: str | None, account: str | None, force: bool, as_json: bool
) -> None:
    """Query the Slurm configuration, and save a cluster profile as NAME."""
    file = profiles.get_new_profile_file(name, os.environ, replace=force)
    root_directory = _resolve_cluster_path("--root", root, ssh)
    discovered = run_with_host(
        ssh, lambda host: discover_site(host, name, ssh=ssh, root=root_directory, partition=partition, account=account)
    )
    profiles.write_profile(file, discovered.keys)
    if as_json:
        print_json(
            {
                "file": str(file),
                "slurm": discovered.slurm_version,
                "profile": discovered.keys,
                "notes": discovered.notes,
            }
        )
        return
    click.echo(f"Read Slurm {discovered.slurm_version}, and wrote {file}:\n\n{file.read_text()}")
    for note in discovered.notes:
        click.echo(f"note: {note}")
    click.echo(f"Next: slurmserve cluster setup --cluster {name}")


@command.command()
@cluster_option
@click.option(
    "--from",
    "source",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Install from this output directory of `cluster fetch` instead of downloading.",
)
@mirror_option
@click.option(
    "--configs", metavar="DIRECTORY", help="Directory to use as /configs, or an srt-slurm checkout that has one."
)
@json_option
def setup(cluster: str | None, source: Path | None, mirror: str, configs: str | None, as_json: bool) -> None:
    """Stage Python, slurmserve, etcd and nats-server for the compute nodes. Run it again after an upgrade."""
    profile = load_selected_cluster(cluster)
    source_file = find_cluster_file(cluster, cwd=Path.cwd(), env=os.environ)
    file = profiles.get_editable_profile_file(source_file, profile, os.environ)
    configs_directory = _resolve_cluster_path("--configs", configs, profile.ssh)
    keys = run_with_host(
        profile.ssh,
        lambda host: set_up_site(
            host, profile, source=source, mirror=mirror, configs=configs_directory, progress=print_stderr
        ),
    )
    profiles.update_profile(file, profile, keys)
    if as_json:
        print_json({"file": str(file), **keys})
        return
    name = file.stem if profiles.list_profiles(os.environ).get(file.stem) == file else file
    if file != source_file:
        click.echo(f"{source_file} is unchanged. From now on, use its copy: export SLURMSERVE_CLUSTER={name}")
    click.echo(f"Set {', '.join(keys)} in {file}.\nNext: slurmserve cluster check --cluster {name}")


@command.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--architecture",
    "architectures",
    type=click.Choice(["x86_64", "aarch64"]),
    multiple=True,
    required=True,
    help="CPU architecture of the compute nodes. With `ssh`, also pass that of the login node.",
)
@mirror_option
def fetch(directory: Path, architectures: tuple[str, ...], mirror: str) -> None:
    """Download into DIRECTORY the files that `setup --from` needs on a cluster without internet access."""
    for architecture in architectures:
        bundle.fetch_bundle(directory, architecture, mirror=mirror, progress=print_stderr)
    click.echo(f"Copy {directory} to the site, and run there: slurmserve cluster setup --from DIRECTORY")


@command.command()
@cluster_option
@click.option("--image", help="Also import this image, and start a container from it.")
@click.option("--dynamo", metavar="VERSION", help="Oldest Dynamo version that your recipes use.")
@click.option(
    "--wait-minutes", type=click.FloatRange(min=0), default=30, show_default=True, help="Timeout for the job to start."
)
@json_option
def check(cluster: str | None, image: str | None, dynamo: str | None, wait_minutes: float, as_json: bool) -> None:
    """Test the cluster with a small two-node job. Exits with 1 when a check fails."""
    profile = load_selected_cluster(cluster)
    results = run_with_host(
        profile.ssh,
        lambda host: SiteCheck(
            cluster=profile,
            host=host,
            slurm=SlurmClient(host, profile.env),
            env=os.environ,
            image=image,
            dynamo=dynamo,
            wait_s=wait_minutes * 60,
            progress=print_stderr,
        ).run_checks(),
    )
    rows: list[tuple[str, ...]] = []
    for result in results:
        rows.append((result.check, result.status, ",".join(result.nodes) or "-", result.detail))
        rows += [("", "", "", result.remedy)] if result.remedy else []
    print_output(results, format_table(("CHECK", "RESULT", "NODES", "DETAIL"), rows), as_json)
    if any(result.status == "failed" for result in results):
        raise SystemExit(1)


@command.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the cluster names that --cluster accepts."""
    columns = ("default_partition", "gpus_per_node", "default_gpu_type", "architecture", "runtime", "ssh")
    rows = []
    for name, file in profiles.list_profiles(os.environ).items():
        try:
            profile = load_selected_cluster(name)
        except SlurmserveError as error:
            print_warnings([error])
            continue
        rows.append({"cluster": name, **{key: getattr(profile, key) for key in columns}, "file": str(file)})
    header = ("NAME", "PARTITION", "GPUS", "GPU TYPE", "ARCH", "RUNTIME", "SSH", "FILE")
    print_output(rows, format_table(header, (list(row.values()) for row in rows)), as_json)


def _resolve_cluster_path(option: str, path: str | None, ssh: str | None) -> str | None:
    if path and ssh and not path.startswith("/"):
        raise UsageError(f"with ssh, {option} is a path on the login node, got {path!r}", hint="Make it absolute.")
    return path and os.path.abspath(path)
