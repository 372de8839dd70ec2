"""Turns a submission into job directories: loads, plans, checks and writes each variant."""

import asyncio
import os
import time
from collections.abc import Iterator

from orchestrator.checks.runner import run_checks
from orchestrator.checks.sweep_outliers import find_outliers, summarize_variant
from orchestrator.config.recipes import RecipeVariant, Rejected, load_text, read_sources
from orchestrator.daemon.inputs.collection import write_inputs
from orchestrator.daemon.inputs.job_digests import can_share_deployment, compute_job_digests
from orchestrator.daemon.inputs.records import compute_digest
from orchestrator.daemon.lifecycle.preparation import CheckFailedError, require_no_errors
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_files import create_redactor
from orchestrator.daemon.storage.job_index import JobFilter
from orchestrator.daemon.storage.job_record import JobRecord, JobSpec, SubmittedRecipe, derive_job_id, derive_sweep_id
from orchestrator.daemon.submission.cluster_registry import ClusterContext
from orchestrator.daemon.submission.resume import ResumeFinder, ResumeMatch
from orchestrator.host.base import HostUnreachableError
from orchestrator.images import pins
from orchestrator.model.errors import ConflictError, SlurmserveError, UsageError
from orchestrator.model.finding import Finding
from orchestrator.model.job import Refusal, Submission
from orchestrator.model.masking import mask_record
from orchestrator.model.plan import Plan
from orchestrator.model.records import replace
from orchestrator.model.secrets import SecretRedactor
from orchestrator.planner.planning import build_plan
from orchestrator.planner.request import PlanRequest


class JobBuilder:
    """Handles one submission. `build_jobs` fills the lists as it proceeds, so they are valid if it raises."""

    def __init__(
        self, submission: Submission, context: ClusterContext, registry: JobRegistry, webhook_url: str | None
    ) -> None:
        self.sweep_id: str | None = None
        self.jobs: list[TrackedJob] = []
        self.created_jobs: list[TrackedJob] = []
        """`jobs`, without those that an earlier request with the same idempotency key created."""
        self.skipped_jobs: list[TrackedJob] = []
        """Earlier jobs that `--resume` matched."""
        self.refusals: list[Refusal] = []
        self._submission = submission
        self._context = context
        self._registry = registry
        self._webhook_url = webhook_url
        self._cluster = context.cluster.with_changes(preflight=context.cluster.preflight and submission.preflight)
        self._request_digest = compute_digest(replace(submission, env={}))
        self._resume_finder = ResumeFinder(context, registry, has_canary=submission.baseline is not None)
        self._outlier_findings: dict[tuple[str, str | None], list[Finding]] = {}

    @property
    def sweeps(self) -> frozendict[str, str]:
        """The sweep's name by its id. It is empty for a single job."""
        name = " ".join(self._submission.recipes) or self._submission.name
        return frozendict({self.sweep_id: name[:200]} if self.sweep_id else {})

    async def build_jobs(self) -> None:
        submission = self._submission
        self._check_idempotency_key()
        # With a key, the ids depend only on the request, so a repeat finds the existing jobs and creates the rest.
        seed = f"{submission.idempotency_key}{self._request_digest}".encode()
        seed += b"" if submission.idempotency_key else os.urandom(16)
        variants = await asyncio.to_thread(lambda: list(self._load_variants()))
        if not variants:
            return
        if len(variants) > 1:
            self.sweep_id = derive_sweep_id(seed)
            await asyncio.to_thread(self._find_outliers, [variant for variant, _ in variants])
        request = PlanRequest(
            env=self._context.env,
            cwd=await self._resolve_job_cwd(),
            rehearse=submission.rehearse,
            serve_only=submission.serve_only,
            setup_script=submission.setup_script,
            segment=await self._context.slurm.has_segment(),
            srtctl=submission.outputs is not None,
            for_launcher=submission.for_launcher,
        )
        for index, (variant, source) in enumerate(variants):
            job_id = derive_job_id(seed + f"{index}:{variant.path}:{variant.variant}".encode())
            existing = self._registry.get_job(job_id)
            while existing and existing.record.request_digest != self._request_digest:
                job_id = derive_job_id(job_id.encode())
                existing = self._registry.get_job(job_id)
            if existing:
                self.jobs.append(existing)
            else:
                await self._build_job(job_id, variant, source, request)

    def _check_idempotency_key(self) -> None:
        key = self._submission.idempotency_key
        earlier = self._registry.find_jobs(JobFilter(labels=[("key", key)]), limit=1) if key else []
        if earlier and earlier[0].record.request_digest != self._request_digest:
            raise ConflictError(
                f"this idempotency key came with another request, which made job {earlier[0].id}",
                hint="Send the same request again, or use a new key.",
            )

    def _load_variants(self) -> Iterator[tuple[RecipeVariant, SubmittedRecipe]]:
        submission = self._submission
        texts = [] if submission.text is None else [(submission.name, submission.selector, submission.text)]
        for file in read_sources(submission.recipes, cwd=self._context.cwd):
            if isinstance(file, Rejected):
                self._add_refusal(file.path, file.variant, file.error)
            else:
                texts.append((file.path, file.selector, file.text))
        for path, selector, text in texts:
            source = SubmittedRecipe(text=text, sets=submission.sets, unsets=submission.unsets)
            for variant in load_text(text, name=path, selector=selector, sets=source.sets, unsets=source.unsets):
                if isinstance(variant, Rejected):
                    self._add_refusal(variant.path, variant.variant, variant.error)
                else:
                    yield variant, source

    def _find_outliers(self, variants: list[RecipeVariant]) -> None:
        waived = self._submission.waive
        for finding in find_outliers(
            summarize_variant(v, (*self._cluster.resolve_policy(v.recipe).waive, *waived)) for v in variants
        ):
            self._outlier_findings.setdefault((finding.recipe, finding.variant), []).append(finding)

    async def _resolve_job_cwd(self) -> str:
        cwd = self._context.cwd
        return str(cwd) if await self._context.store.host.stat_path(cwd) else self._context.env["HOME"]

    def _add_refusal(
        self, path: str, variant: str | None, error: SlurmserveError, redactor: SecretRedactor | None = None
    ) -> None:
        findings = error.findings if isinstance(error, CheckFailedError) else ()
        refusal = Refusal(recipe=path, variant=variant, code=error.code, error=str(error), findings=findings)
        self.refusals.append(mask_record(refusal, redactor or SecretRedactor(self._context.env)))

    async def _build_job(
        self, job_id: str, variant: RecipeVariant, source: SubmittedRecipe, request: PlanRequest
    ) -> None:
        context, redactor = self._context, None
        try:
            spec, record = await asyncio.to_thread(self._plan_job, job_id, variant, source, request)
            redactor = create_redactor(spec, context.env)
            match = await self._resume_finder.find_match(spec, record) if self._submission.resume else ResumeMatch()
            if match.job:
                if match.job not in self.skipped_jobs:
                    self.skipped_jobs.append(match.job)
                return
            findings, unchecked = await self._run_checks(variant, spec.plan, redactor)
            await pins.pin_images(job_id, spec.plan, self._cluster, host=context.store.host)
        except HostUnreachableError:
            raise
        except SlurmserveError as error:
            self._add_refusal(variant.path, variant.variant, error, redactor)
            return
        warnings = (*record.warnings, redactor(match.warning)) if match.warning else record.warnings
        record = replace(record, points=match.points, warnings=warnings, findings=findings, unchecked=unchecked)
        job = self._registry.load_job(record, context.store)
        await job.create_files(spec, context.env, redactor)
        self.jobs.append(job)
        self.created_jobs.append(job)
        if match.inputs:
            await write_inputs(job, match.inputs)

    async def _run_checks(
        self, variant: RecipeVariant, job_plan: Plan, redactor: SecretRedactor
    ) -> tuple[tuple[Finding, ...], tuple[str, ...]]:
        """Return the masked findings and skipped checks. Raises a SlurmserveError if the variant is refused."""
        context, max_nodes = self._context, self._cluster.limits.max_nodes
        if max_nodes is not None and job_plan.nodes > max_nodes and self._submission.outputs is None:
            raise UsageError(
                f"the job needs {job_plan.nodes} nodes, and the cluster's limits.max_nodes is {max_nodes}",
                hint="Raise the limit, or use fewer workers.",
            )
        result = await run_checks(
            variant,
            job_plan,
            self._cluster,
            host=context.store.host,
            slurm=context.slurm,
            env=context.env,
            prepared=None,
        )
        outliers = self._outlier_findings.get((variant.path, variant.variant), ())
        findings = tuple(mask_record(finding, redactor) for finding in (*result.findings, *outliers))
        require_no_errors(findings)
        return findings, tuple(map(redactor, result.unchecked))

    def _plan_job(
        self, job_id: str, variant: RecipeVariant, source: SubmittedRecipe, request: PlanRequest
    ) -> tuple[JobSpec, JobRecord]:
        submission, cluster = self._submission, self._cluster
        job_plan = build_plan(variant, cluster, request)
        waive = tuple(dict.fromkeys((*job_plan.policy.waive, *submission.waive)))
        job_plan = replace(job_plan, policy=replace(job_plan.policy, waive=waive))
        spec = JobSpec(
            plan=job_plan,
            source=source,
            resolved=variant.recipe.data(nulls=False),
            cluster=cluster.data(),
            cwd=request.cwd,
            outputs=submission.outputs,
            webhook=self._webhook_url,
        )
        now, policy, is_managed = time.time(), job_plan.policy, submission.outputs is None
        record = JobRecord(
            job=job_id,
            directory=str(self._context.store.path / job_id),
            name=job_plan.name,
            recipe=variant.path,
            variant=variant.variant,
            cluster=cluster.cluster,
            benchmark=job_plan.benchmark.type,
            nodes=job_plan.nodes,
            gpus=job_plan.nodes * job_plan.gpus_per_node,
            digests=compute_job_digests(job_plan, self._context.env, keeps_nodes=is_managed and submission.reuse),
            created_at=now,
            state_since=now,
            sweeps=self.sweeps,
            tags=submission.tags,
            priority=policy.priority if submission.priority is None else submission.priority,
            rehearsal=job_plan.rehearsal,
            planned_points=len(job_plan.benchmark.points) + bool(job_plan.benchmark.score_point),
            idempotency_key=submission.idempotency_key,
            request_digest=self._request_digest,
            is_managed=is_managed,
            can_share=is_managed and submission.reuse and can_share_deployment(job_plan),
            max_jobs=cluster.limits.max_jobs if is_managed else None,
            max_nodes=cluster.limits.max_nodes if is_managed else None,
            max_attempts=policy.max_attempts,
            retry_backoff_s=policy.retry_backoff_s,
            slurm_env=frozendict(self._context.slurm_env),
            warnings=cluster.warnings,
            has_webhook=spec.webhook is not None,
        )
        return spec, record
