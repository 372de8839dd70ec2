"""`slurmserve why`: finds the root cause of a failure, for a job or a log directory."""

import contextlib
import json
import os
from pathlib import Path

import click

from orchestrator.cli.connection import complete_job, connect_to_daemon
from orchestrator.cli.options import cluster_option, load_selected_cluster
from orchestrator.cli.output import json_option, print_json
from orchestrator.cli.views.cause import format_cause
from orchestrator.cli.views.text import sanitize_text
from orchestrator.host.outputs import read_owner_job_id
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.errors import NotFoundError
from orchestrator.model.layout import JobDirectory
lazy from orchestrator.diagnosis.explain import find_root_cause
lazy from orchestrator.model.masking import mask_record
lazy from orchestrator.model.secrets import SecretRedactor


@click.command()
@click.argument("target", metavar="JOB|DIRECTORY", shell_complete=complete_job)
@cluster_option
@click.option(
    "--rules",
    multiple=True,
    type=click.Path(exists=True, file_okay=False),
    metavar="DIRECTORY",
    help="For a log directory: also use the rules in DIRECTORY/diagnosis/*.yaml.",
)
@json_option
def command(target: str, cluster: str | None, rules: tuple[str, ...], as_json: bool) -> None:
    """Show the root cause of a failure: the log line, the fix, and whether a retry can help.

    DIRECTORY may contain any logs, including srt-slurm's, or be a single log file. It requires no daemon.

    \b
    Examples:
      slurmserve why 7f3k
      slurmserve why outputs/4100 --json
    """
    cause = _diagnose_logs(Path(target), cluster, rules) if os.path.exists(target) else _diagnose_job(target)
    if as_json:
        print_json(cause)
    elif cause.code == CauseCode.NO_FAILURE:
        click.echo(sanitize_text(cause.cause))
    else:
        click.echo(format_cause(cause))
        for title, quotes in (("Other candidates", cause.candidates), ("Set aside, in the other logs", cause.effects)):
            if quotes:
                click.echo(f"\n{title}:")
            for quote in quotes:
                click.echo(sanitize_text(f"  {Path(quote.file).name}:{quote.line}: {quote.text[:160]}"))


def _diagnose_logs(logs_path: Path, cluster: str | None, rules: tuple[str, ...]) -> Cause:
    profile = load_selected_cluster(cluster)
    cause = find_root_cause(logs_path.absolute(), rule_dirs=(*rules, *profile.build_site_settings().rule_dirs))
    return mask_record(cause, SecretRedactor(_read_job_variables(logs_path.resolve(), profile.jobs_dir)))


def _read_job_variables(path: Path, jobs_dir: str | None) -> object:
    """Return the submitter's variables if `path` is inside a job directory or an output directory of `apply`."""
    for directory in (path, *path.parents):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            job_id = read_owner_job_id(directory)
            job_directory = JobDirectory(Path(jobs_dir, job_id) if jobs_dir and job_id else directory)
            return json.loads(job_directory.environment_file.read_bytes())["variables"]
    return {}


def _diagnose_job(ref: str) -> Cause:
    if os.sep in ref or not ref:
        raise NotFoundError("no such directory", where=ref, hint="Pass a log directory or a job id.")
    client = connect_to_daemon()
    return client.why(ref) or Cause(
        code=CauseCode.NO_FAILURE, cause=f"No failure: the job's state is {client.job(ref).state}."
    )
