"""`srtctl apply`, for launcher scripts that were written for srt-slurm."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.connection import capture_submitter_context, connect_to_daemon
from orchestrator.cli.output import json_option
from orchestrator.cli.srtctl.options import srtctl_options
from orchestrator.cli.submission import submit_or_collect_refusals
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.job import JobView, Submission
from orchestrator.model.secret_names import is_secret_name
from orchestrator.model.secrets import MASK, SecretRedactor
lazy from orchestrator.cli.srtctl import outputs, records
lazy from orchestrator.cli.srtctl.interruption import DeferredSignal, defer_signals
lazy from orchestrator.client.client import Client
lazy from orchestrator.config.cluster_loader import load_cluster
lazy from orchestrator.config.recipes import RecipeVariant, Rejected, load_recipes

_STATES_BEFORE_SBATCH = ("queued", "preparing", "submitting")
_POLL_TIMEOUT_S = 1.0


@click.command()
@srtctl_options
@click.option("--tags", default="", metavar="A,B", help="Comma-separated tags for the job.")
@click.option("--no-preflight", is_flag=True, help="Do not check that the model and the image exist.")
@click.option("--failures-file", type=Path, metavar="PATH", help="Append each error record to this file, as JSON.")
@json_option
def command(
    target: str,
    output: str | None,
    tags: str,
    no_preflight: bool,
    failures_file: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Submit like srt-slurm's `srtctl apply`, with the same output and directory layout.

    Returns after sbatch does. Each job is one Slurm job, never retried or shared, which ends COMPLETED
    only on success. To run a launcher script unchanged, symlink `srtctl` to `slurmserve`.

    Exits with 1 for a failure without a job, 2 for a bad invocation, and 3 for a failure after Slurm accepted a job.

    \b
    Examples:
      srtctl apply -f recipe.yaml --tags nightly,gb300
      srtctl apply --json --yes --file recipe.yaml:override_maxtpt
    """
    labels = tuple(filter(None, (tag.strip() for tag in tags.split(","))))
    writer = records.RecordWriter(as_json=as_json, failures_file=failures_file)
    try:
        for record in _submit_variants(target, output, tags=labels, preflight=not no_preflight, **options):
            writer.write_record(record)
    except (SlurmserveError, OSError) as error:
        writer.write_record(records.describe_error(error))
    sys.exit(writer.compute_exit_status())


def _find_outputs_directory(cluster_name: str | None, output: str | None, cwd: Path, env: dict[str, str]) -> Path:
    try:
        cluster = load_cluster(cluster_name, cwd=cwd, env=env)
        outputs.require_local_cluster(cluster, "`apply`")
    except SlurmserveError as error:
        raise records.ApplyError("setup_incomplete", error) from error
    return Path(cwd, output or cluster.output_dir or Path(cluster.srtctl_root or "", "outputs")).resolve()


def _submit_variants(target: str, output: str | None, **options: Any) -> Iterator[records.Record]:
    """Submit `target`, and yield the records of each variant."""
    cwd, env = capture_submitter_context()
    parent = _find_outputs_directory(options["cluster"], output, Path(cwd), env)
    submission = Submission(recipes=(target,), cwd=cwd, env=env, outputs=str(parent), for_launcher=True, **options)
    loaded = load_recipes([target], sets=submission.sets, unsets=submission.unsets, cwd=Path(cwd))
    variants = {(each.path, each.variant): each for each in loaded}
    indexes = {key: index for index, key in enumerate(variants, 1)}

    def identify_variant(path: str, variant: str | None) -> records.Record:
        identity = {"submission_index": indexes.get((path, variant)), "recipe_path": path, "variant": variant}
        return {name: value for name, value in identity.items() if value is not None}

    client = connect_to_daemon()
    with defer_signals() as interruption:
        submitted = submit_or_collect_refusals(client, submission)
        for job in _wait_for_slurm_ids(client, submitted.jobs, interruption):
            variant = variants[job.recipe, job.variant]
            assert isinstance(variant, RecipeVariant)
            for record in _complete_submission(client, job, variant, submission):
                yield record | identify_variant(job.recipe, job.variant)
    for refusal in submitted.refused:
        rejected = variants.get((refusal.recipe, refusal.variant))
        record = records.describe_refusal(refusal, rejected.error if isinstance(rejected, Rejected) else None)
        yield record | identify_variant(refusal.recipe, refusal.variant)


def _wait_for_slurm_ids(client: Client, jobs: tuple[JobView, ...], interruption: DeferredSignal) -> Iterator[JobView]:
    """Yield each job once `sbatch` has returned or it has ended. A signal cancels the jobs not yet yielded."""
    is_cancelled = False
    for index, job in enumerate(jobs):
        printed_reason = ""
        while True:
            # The caller has no Slurm id for these jobs, so it could not cancel them itself.
            if interruption.signal_number and not is_cancelled:
                client.cancel([each.job for each in jobs[index:]])
                is_cancelled = True
            if job.state not in _STATES_BEFORE_SBATCH:
                break
            if job.reason not in ("", printed_reason):
                click.echo(printed_reason := job.reason, err=True)
            job = client.job(job.job, after=job.revision, wait_s=_POLL_TIMEOUT_S)
        yield job


def _complete_submission(
    client: Client, job: JobView, variant: RecipeVariant, submission: Submission
) -> Iterator[records.Record]:
    for warning in (*map(str, job.findings), *job.warnings):
        click.echo(warning, err=True)
    if job.slurm_job_id is None:
        yield records.describe_unsubmitted_job(job)
        return
    output_directory = Path(submission.outputs or "", job.slurm_job_id)
    accepted = {"slurm_job_id": job.slurm_job_id, "output_dir": str(output_directory), "job": job.job}
    job_name = submission.env.get("RUNNER_NAME") or job.name
    yield {"status": "accepted", "job_name": job_name} | accepted
    try:
        plan = client.plan(job.job)
        recipe_file = outputs.read_recipe_file(variant)
        metadata = outputs.write_outputs(output_directory, job, plan, recipe_file, slurm_job_id=job.slurm_job_id)
    except (SlurmserveError, OSError) as error:
        yield records.describe_error(error) | accepted
        return
    edits = [*submission.sets, *(f"unset {key}" for key in submission.unsets)]
    yield {
        "status": "submitted",
        **accepted,
        "job_name": outputs.get_slurm_job_name(plan),
        "metadata_path": str(metadata),
        "config_path": job.recipe,
        "tags": list(job.tags) or None,
    } | ({"applied_overrides": [_mask_override(edit) for edit in edits]} if edits else {})


def _mask_override(edit: str) -> str:
    key, equals, _ = edit.partition("=")
    return f"{key}={MASK}" if equals and is_secret_name(key.rpartition(".")[2]) else SecretRedactor(edit)(edit)
