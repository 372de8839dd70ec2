"""Prepares a job before it requests nodes: imports its images and model, and repeats the preflight checks."""

import asyncio
from dataclasses import dataclass

from orchestrator.checks.runner import run_checks
from orchestrator.checks.sweep_outliers import OUTLIER_RULE
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.recipes import RecipeVariant, Rejected, load_text
from orchestrator.daemon.lifecycle.input_tracking import record_inputs
from orchestrator.daemon.lifecycle.restaging import restore_cluster
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import JobSpec
from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.images.preparation import prepare_plan_artifacts
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.finding import Finding
from orchestrator.model.masking import mask_record
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.slurm.client import SlurmClient


class CheckFailedError(SlurmserveError):
    code = "check_failed"

    def __init__(self, findings: tuple[Finding, ...], errors: list[Finding]) -> None:
        first, suffix = errors[0], f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        super().__init__(
            f"{first.message} [{first.rule}]{suffix}",
            where=f"{first.recipe}:{first.line}" if first.line else first.recipe,
            hint=first.fix,
        )
        self.findings = findings
        self.first_error = first


@dataclass(frozen=True, kw_only=True)
class PreparedJob:
    spec: JobSpec
    cluster: ClusterConfig
    env: dict[str, str]
    artifacts: PreparedArtifacts


def require_no_errors(findings: tuple[Finding, ...]) -> None:
    """Raise CheckFailedError if `findings` has an error that is not waived."""
    if errors := [finding for finding in findings if finding.is_blocking]:
        raise CheckFailedError(findings, errors)


async def prepare_job(job: TrackedJob, slurm: SlurmClient, timeouts: DaemonTimeouts) -> PreparedJob:
    spec, env = await job.files.read_spec(), await job.files.read_environment()
    redactor = await job.files.get_redactor()
    cluster = await restore_cluster(job, spec, timeouts.staging_poll_s)
    artifacts = await prepare_plan_artifacts(
        spec.plan,
        cluster,
        host=job.host,
        slurm=slurm,
        env=env,
        progress=lambda text: job.set_reason(redactor(text)),
        job=job.id,
    )
    job.add_warnings(map(redactor, artifacts.notes))
    variant = await asyncio.to_thread(_load_variant, spec)
    result = await run_checks(variant, spec.plan, cluster, host=job.host, slurm=slurm, env=env, prepared=artifacts)
    # Only the submission saw the whole sweep, so its findings about outliers are kept.
    outliers = (finding for finding in job.record.findings if finding.rule == OUTLIER_RULE)
    findings = (*(mask_record(finding, redactor) for finding in result.findings), *outliers)
    job.record_checks(findings, tuple(map(redactor, result.unchecked)))
    require_no_errors(findings)
    # A job from `apply` has one attempt and shares no deployment, so its inputs are never compared.
    # A scoring script may be corrected before a retry, which must not discard the measurement.
    if job.record.is_managed and not job.record.scored_attempt:
        await record_inputs(job, spec, env, artifacts)
    return PreparedJob(spec=spec, cluster=cluster, env=env, artifacts=artifacts)


def _load_variant(spec: JobSpec) -> RecipeVariant:
    source, plan = spec.source, spec.plan
    variant = next(
        load_text(source.text, name=plan.recipe, selector=plan.variant, sets=source.sets, unsets=source.unsets)
    )
    if isinstance(variant, Rejected):
        raise variant.error
    return variant
