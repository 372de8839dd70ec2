import sys
from pathlib import Path
from typing import Any
lazy from tempfile import TemporaryFile

import click
from msgspec import to_builtins

from orchestrator.cli.canary import await_canary, print_canary_points
from orchestrator.cli.connection import capture_submitter_context, connect_to_daemon
from orchestrator.cli.follow import EXIT_INTERRUPTED, follow_jobs
from orchestrator.cli.options import cluster_option, recipes_argument, set_option, unset_option
from orchestrator.cli.output import json_option, print_json, print_json_lines
from orchestrator.cli.submission import submit_or_collect_refusals
from orchestrator.cli.views.cause import format_cause
from orchestrator.cli.views.jobs import format_job_heading, format_job_title
from orchestrator.cli.views.text import format_count, indent_lines
from orchestrator.host import paths
from orchestrator.model.errors import SlurmserveError, UsageError
from orchestrator.model.job import Submission, Submitted
lazy from orchestrator.cli.srtctl.interruption import defer_signals
lazy from orchestrator.cli.srtctl.launcher_jobs import match_recipes, run_launcher_jobs
lazy from orchestrator.cli.srtctl.outputs import read_recipe_file, require_local_cluster
lazy from orchestrator.config.cluster_loader import find_cluster_file, load_cluster
lazy from orchestrator.config.recipes import RecipeVariant, load_recipes


@click.command()
@recipes_argument
@cluster_option
@set_option
@unset_option
@click.option("-w", "--wait", is_flag=True, help="Follow the jobs, and exit with their outcome.")
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="DIRECTORY",
    help="With --wait: stream the sweep log, and leave `apply`'s layout here. A signal cancels the jobs.",
)
@click.option("--no-preflight", is_flag=True, help="Do not check that the model and the image exist.")
@click.option("--rehearse", is_flag=True, help="Run the real topology with mockers and a short workload.")
@click.option("--serve-only", is_flag=True, help="Run no benchmark: print the endpoint once it is ready.")
@click.option("--resume", is_flag=True, help="Run only the points without a valid result for the same inputs.")
@click.option("--no-reuse", is_flag=True, help="Do not reuse a deployment between jobs.")
@click.option(
    "--baseline",
    metavar="REF",
    help="Run a few cheap points first, and hold the rest if they regress against this job, sweep or directory.",
)
@click.option("--max-regression", type=float, metavar="PERCENT", help="With --baseline: the loss that is accepted.")
@click.option("--priority", type=int, help="Jobs with a higher priority leave the queue first.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Tag for `status --tag`.")
@click.option("--waive", multiple=True, metavar="RULE", help="Waive a check. The results record it.")
@click.option("--setup-script", metavar="NAME", help="A script in /configs that each container runs first.")
@click.option("--webhook", metavar="URL", help="URL to notify when each job ends. [default: $SLURMSERVE_WEBHOOK]")
@click.option("--idempotency-key", metavar="KEY", help="Repeating a submission with this key adds no job.")
@json_option
def command(wait: bool, output: Path | None, no_preflight: bool, no_reuse: bool, as_json: bool, **options: Any) -> None:
    """Check recipes and queue a job for each variant.

    Jobs run with this shell's environment and working directory. Several jobs form a sweep.

    \b
    Examples:
      slurmserve submit recipe.yaml --wait
      slurmserve submit recipe.yaml --wait --output outputs
      slurmserve submit recipes/ --resume --cluster srtslurm.yaml
      slurmserve submit recipes/ --baseline sw-7c2e --max-regression 5
      slurmserve submit recipe.yaml --rehearse --wait
      slurmserve submit recipe.yaml --serve-only
    """
    cwd, env = capture_submitter_context()
    submission = Submission(
        cwd=cwd, env=env, reuse=not no_reuse, preflight=not no_preflight, for_launcher=output is not None, **options
    )
    _check_lab_is_up(submission)
    if output is not None:
        if not wait:
            raise UsageError("--output needs --wait", hint="Add --wait: the directory is written when a job ends.")
        sys.exit(_run_for_launcher(submission, output.resolve(), as_json=as_json))
    client = connect_to_daemon()
    try:
        submitted = submit_or_collect_refusals(client, submission)
    except KeyboardInterrupt:
        click.echo("\nDetached; the daemon may still queue the jobs. See `slurmserve status`.", err=True)
        sys.exit(EXIT_INTERRUPTED)
    jobs = (*submitted.jobs, *submitted.skipped)
    is_following = bool(jobs) and (wait or submission.serve_only)
    _print_warnings(submitted)
    if not as_json or is_following:
        _print_submitted(submitted, is_following=is_following)
    if as_json:
        print_json_lines(submitted.refused if is_following else (*jobs, *submitted.refused))
    exit_status = 0
    gated_jobs = jobs if submission.baseline else ()
    print_canary_points(gated_jobs)
    if is_following:
        refs = [submitted.sweep] if submitted.sweep else [job.job for job in jobs]
        exit_status = follow_jobs(client, refs, as_json=as_json, until_ready=not wait)
    if exit_status != EXIT_INTERRUPTED:
        exit_status = await_canary(client, gated_jobs) or exit_status
    if submitted.refused and jobs:
        click.echo(f"error: refused {format_count(len(submitted.refused), 'variant')}", err=True)
    sys.exit(exit_status or int(bool(submitted.refused)))


def _run_for_launcher(submission: Submission, output: Path, *, as_json: bool) -> int:
    """Return the exit status: 0 if every variant succeeded, or 128 plus the number of a cancelling signal."""
    cwd = Path(submission.cwd)
    require_local_cluster(load_cluster(submission.cluster, cwd=cwd, env=submission.env), "`submit --output`")
    _require_writable(output)
    loaded = load_recipes(submission.recipes, sets=submission.sets, unsets=submission.unsets, cwd=cwd)
    recipes = [read_recipe_file(each) for each in loaded if isinstance(each, RecipeVariant)]
    client = connect_to_daemon()
    with defer_signals() as interruption:
        submitted = submit_or_collect_refusals(client, submission)
        _print_warnings(submitted)
        _print_submitted(submitted, is_following=True)
        jobs = (*submitted.jobs, *submitted.skipped)
        gated_jobs = jobs if submission.baseline else ()
        print_canary_points(gated_jobs)
        ended = run_launcher_jobs(
            client, jobs, match_recipes(submitted, recipes), output, interruption, as_json=as_json
        )
    for job, directory in ended:
        if as_json:
            print_json(to_builtins(job) | {"output_dir": directory and str(directory)})
        lines = (format_job_heading(job), job.cause and format_cause(job.cause), directory and f"Output: {directory}")
        click.echo("\n".join(map(str, filter(None, lines))), err=True)
    if as_json:
        print_json_lines(submitted.refused)
    if interruption.signal_number:
        return 128 + interruption.signal_number
    has_failure = bool(submitted.refused) or any(job.state != "succeeded" for job, _ in ended)
    return await_canary(client, gated_jobs) or int(has_failure)


def _require_writable(output: Path) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=output).close()
    except OSError as error:
        raise UsageError(f"--output {output} cannot be written: {error.strerror}") from None


def _check_lab_is_up(submission: Submission) -> None:
    """Reject the shipped `lab` profile, which is for planning: its jobs would go to this machine's own Slurm."""
    if submission.cluster != "lab" or paths.get_lab_cluster_file().exists():
        return
    cluster_file = find_cluster_file("lab", cwd=Path(submission.cwd), env=submission.env)
    if cluster_file == paths.get_shipped_directory("clusters") / "lab.yaml":
        raise SlurmserveError(
            f"no lab is up in {paths.get_home_directory()}", hint="Start one with `slurmserve lab up`."
        )


def _print_warnings(submitted: Submitted) -> None:
    lines = []
    for job in submitted.jobs:
        lines += [str(finding) for finding in job.findings]
        lines += [f"warning: {warning}" for warning in job.warnings]
        lines += [f"not checked yet: {subject}" for subject in job.unchecked]
    for refusal in submitted.refused:
        lines += [str(finding) for finding in refusal.findings] or [f"error: {refusal.error}"]
    # The variants of one file repeat its warnings.
    for line in dict.fromkeys(lines):
        click.echo(indent_lines(line, ""), err=True)


def _print_submitted(submitted: Submitted, *, is_following: bool) -> None:
    lines = [f"Submitted {job.job}  {format_job_title(job)}" for job in submitted.jobs]
    lines += [f"Kept {job.job}  {format_job_title(job)}  {job.state}" for job in submitted.skipped]
    if submitted.sweep:
        lines.append(f"Sweep {submitted.sweep}: {format_count(len(lines), 'job')}")
    if submitted.jobs and not is_following:
        lines.append(f"Follow it with: slurmserve wait {submitted.sweep or submitted.jobs[0].job}")
    if lines:
        click.echo("\n".join(lines), err=is_following)
