"""Validates a submission, builds its jobs, and passes them to the dispatcher."""

import asyncio
import math
import os
import weakref
from itertools import filterfalse
from urllib.parse import urlsplit

from orchestrator.daemon.dispatch.job_dispatcher import JobDispatcher
from orchestrator.daemon.lifecycle.job_coordinator import JobCoordinator
from orchestrator.daemon.queries.views import build_job_view
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_store import translate_storage_errors
from orchestrator.daemon.submission.canary_setup import load_baseline, plan_canary
from orchestrator.daemon.submission.cluster_registry import ClusterRegistry
from orchestrator.daemon.submission.job_builder import JobBuilder
from orchestrator.model.errors import UsageError
from orchestrator.model.job import Submission, Submitted

_MAX_PRIORITY = 1_000_000
_STATES_BEFORE_SBATCH = ("queued", "preparing", "submitting")


class SubmissionService:
    def __init__(
        self, clusters: ClusterRegistry, registry: JobRegistry, dispatcher: JobDispatcher, coordinator: JobCoordinator
    ) -> None:
        self._clusters = clusters
        self._registry = registry
        self._dispatcher = dispatcher
        self._coordinator = coordinator
        self._locks: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()

    async def submit_jobs(self, submission: Submission) -> Submitted:
        _validate_submission(submission)
        webhook_url = _parse_webhook_url(submission)
        context = await self._clusters.open_cluster(submission.cluster, submission.cwd, submission.env)
        baseline = await load_baseline(submission, self._registry, context.cwd)
        builder = JobBuilder(submission, context, self._registry, webhook_url)
        # Requests that could create the same job are serialized.
        lock_key = "resume" if submission.resume else (submission.idempotency_key or builder,)
        async with self._locks.setdefault(lock_key, asyncio.Lock()):
            try:
                with translate_storage_errors(context.store.path):
                    await builder.build_jobs()
                    gated_jobs = [*builder.created_jobs, *filterfalse(_has_running_canary, builder.skipped_jobs)]
                    canary = await plan_canary(submission, gated_jobs, baseline) if baseline and gated_jobs else None
            finally:
                # The jobs are queued together, so that priorities order the whole submission.
                self._dispatcher.enqueue_jobs(builder.created_jobs)
        for job in builder.skipped_jobs:
            job.join_sweeps(builder.sweeps)
            if job.record.state == "held":
                self._coordinator.retry_job(job)
        if canary:
            self._dispatcher.start_canary(gated_jobs, canary)
        if builder.sweep_id and builder.refusals and (members := [*builder.jobs, *builder.skipped_jobs]):
            newest_job = max(members, key=lambda job: job.record.created_at)
            newest_job.record_sweep_refusals(builder.sweep_id, builder.refusals)
        if submission.outputs is not None and not submission.for_launcher:
            await self._registry.wait_until(
                lambda: not any(job.record.state in _STATES_BEFORE_SBATCH for job in builder.jobs), math.inf
            )
        return Submitted(
            sweep=builder.sweep_id if builder.jobs or builder.skipped_jobs else None,
            jobs=tuple(map(build_job_view, builder.jobs)),
            skipped=tuple(map(build_job_view, builder.skipped_jobs)),
            refused=tuple(builder.refusals),
        )


def _has_running_canary(job: TrackedJob) -> bool:
    """Such a job keeps its canary, since other jobs may wait for that verdict."""
    return job.record.canary is not None and job.record.canary.verdict == "running"


def _validate_submission(submission: Submission) -> None:
    if bool(submission.recipes) == (submission.text is not None):
        raise UsageError("give either `recipes` or `text`")
    if any(not name or "=" in name for name in submission.env):
        raise UsageError("`env` has a variable name that is empty or contains `=`")
    if submission.outputs is not None and not os.path.isabs(submission.outputs):
        raise UsageError(f"`outputs` must be an absolute path, got {submission.outputs!r}")
    if abs(submission.priority or 0) > _MAX_PRIORITY:
        raise UsageError(f"priority must be between {-_MAX_PRIORITY} and {_MAX_PRIORITY}, got {submission.priority}")


def _parse_webhook_url(submission: Submission) -> str | None:
    url = submission.webhook or submission.env.get("SLURMSERVE_WEBHOOK")
    try:
        is_valid = not url or ((parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname)
    except ValueError:
        is_valid = False
    if not is_valid:
        # The message omits the URL, which for most chat services is the credential.
        raise UsageError("the webhook is not an http:// or https:// URL")
    return url or None
