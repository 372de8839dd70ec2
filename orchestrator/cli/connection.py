"""Connects commands to the daemon, and captures the submitter's environment for it."""

import os

import click
lazy from click.shell_completion import CompletionItem

from orchestrator.host.imports import import_with_lazy_dependencies
from orchestrator.model.errors import SlurmserveError
lazy from orchestrator.cli.views.text import sanitize_text
lazy from orchestrator.client.client import Client
lazy from orchestrator.host import paths
lazy from orchestrator.host.service_directory import ServiceDirectory


def connect_to_daemon(*, start: bool = True) -> Client:
    """Return a client of this account's daemon. With `start`, it starts the daemon if none is running."""
    import_with_lazy_dependencies("httpx")
    return Client.local(start=start)


def open_service_directory() -> ServiceDirectory:
    return ServiceDirectory(paths.get_home_directory())


def capture_submitter_context() -> tuple[str, dict[str, str]]:
    """Return the working directory and the environment for a job. The umask is passed as SLURM_UMASK."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError as error:
        raise SlurmserveError(
            "the working directory no longer exists", hint="Change to an existing directory."
        ) from error
    env = {}
    for name, value in os.environ.items():
        try:
            (name + value).encode()
        except UnicodeEncodeError:
            click.echo(f"warning: the variable {name!r} is not UTF-8, so jobs run without it", err=True)
        else:
            env[name] = value
    umask = os.umask(0o077)
    os.umask(umask)
    # sbatch and srun apply this variable instead of their own umask, which would be the daemon's.
    return cwd, {"SLURM_UMASK": f"0{umask:03o}"} | env


def is_sweep(ref: str) -> bool:
    return ref.lower().startswith("sw-")


def complete_job(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[object]:
    """Return shell completions for job and sweep ids. Never starts the daemon."""
    try:
        if open_service_directory().get_daemon_pid() is None:
            return []
        client = connect_to_daemon(start=False)
        candidates = [(job.job, f"{job.name}, {job.state}") for job in client.jobs(search=incomplete or None).jobs]
        candidates += [(sweep.sweep, f"{sweep.name}, {sweep.state}") for sweep in client.sweeps(limit=20).sweeps]
    except SlurmserveError:
        return []
    return [CompletionItem(ref, help=sanitize_text(text)) for ref, text in candidates if ref.startswith(incomplete)]


job_argument = click.argument("ref", metavar="JOB", shell_complete=complete_job)
jobs_argument = click.argument("refs", nargs=-1, required=True, metavar="JOB|SWEEP...", shell_complete=complete_job)


def attach_cluster(client: Client, cluster: str) -> None:
    """Register the cluster's jobs directory. $SLURMSERVE_CLUSTER does so only while the daemon has no jobs."""
    source = click.get_current_context().get_parameter_source("cluster")
    if source is click.core.ParameterSource.COMMANDLINE or not client.jobs(limit=1).total:
        cwd, env = capture_submitter_context()
        client.attach(cluster, cwd=cwd, env=env)
