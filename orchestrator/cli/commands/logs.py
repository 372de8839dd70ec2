from contextlib import suppress

import click

from orchestrator.cli.connection import connect_to_daemon, job_argument
from orchestrator.cli.output import json_option, print_output
from orchestrator.cli.views.text import format_styled_table, format_timestamp
from orchestrator.model.errors import UsageError
lazy from orchestrator.cli.log_printer import print_logs
lazy from orchestrator.cli.log_search import print_matches


@click.command()
@job_argument
@click.argument("step", required=False)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new output until the job ends.")
@click.option("-n", "--tail", type=click.IntRange(0), metavar="LINES", help="Print only the last LINES of each log.")
@click.option(
    "--attempt", type=click.IntRange(1), help="Attempt number. [default: the latest, and with -f all later attempts]"
)
@click.option("-l", "--list", "listing", is_flag=True, help="List the logs and result files.")
@click.option(
    "--grep",
    "pattern",
    metavar="REGEX",
    help="Print the matching lines of all attempts with their numbers, and exit with 1 if there is none.",
)
@click.option("-i", "--ignore-case", is_flag=True, help="With --grep, ignore letter case.")
@json_option
def command(
    ref: str,
    step: str | None,
    follow: bool,
    tail: int | None,
    attempt: int | None,
    listing: bool,
    pattern: str | None,
    ignore_case: bool,
    as_json: bool,
) -> None:
    """Print a job's logs, with secrets masked.

    STEP is a step (decode-0), a role (decode), `supervisor` or a file from --list. Without it, all steps
    are printed. Unless STEP names one log, each line is prefixed with its step.

    \b
    Examples:
      slurmserve logs k3f9 -f
      slurmserve logs k3f9 decode-0 -n 50
      slurmserve logs k3f9 --grep 'WARN|Traceback'
    """
    if pattern is not None and (not pattern or follow or listing or tail is not None):
        raise UsageError("--grep needs a pattern, and cannot be combined with --follow, --tail or --list")
    if ignore_case and pattern is None:
        raise UsageError("--ignore-case needs --grep")
    client = connect_to_daemon()
    job = client.job(ref)
    if listing:
        files = client.logs(job.job, attempt=attempt) if job.attempts else []
        rows = [(file.step, f"{file.size:,}", format_timestamp(file.modified_at), file.name) for file in files]
        print_output(files, format_styled_table(("STEP", "BYTES", "WRITTEN", "FILE"), rows), as_json)
        return
    if pattern is not None:
        has_match = print_matches(client, job, step, pattern, attempt=attempt, ignore_case=ignore_case, as_json=as_json)
        raise SystemExit(int(not has_match))
    with suppress(KeyboardInterrupt):
        print_logs(client, job, step, attempt=attempt, tail=tail, follow=follow, as_json=as_json)
