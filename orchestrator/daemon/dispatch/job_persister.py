"""Saves the jobs that have no runner, adds them to the history, updates their image pins, and posts their webhooks."""

import asyncio
import contextlib

import structlog

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.daemon.dispatch.webhook_sender import WebhookSender
from orchestrator.daemon.history.history_recorder import HistoryRecorder
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.tasks import BackgroundTaskSet
from orchestrator.images import pins
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.job import FINAL_STATES

log = structlog.get_logger()

_MAX_CONCURRENT_JOBS = 4


class JobPersister:
    def __init__(self, registry: JobRegistry, tasks: BackgroundTaskSet, history: HistoryRecorder) -> None:
        self.webhooks = WebhookSender(registry)
        self._registry = registry
        self._tasks = tasks
        self._history = history
        self._needs_pass: dict[TrackedJob, bool] = {}
        """The jobs that have a task, each with whether it has changed since that task's last pass began."""
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_JOBS)

    def persist_soon(self, job: TrackedJob) -> None:
        if job not in self._needs_pass:
            self._tasks.create_task(self._persist_job(job))
        self._needs_pass[job] = True

    def retry_incomplete(self) -> None:
        """Repeat the writes that have failed."""
        for job in self._registry.active_jobs.values():
            if not job.is_saved or job.record.state in FINAL_STATES:
                self.persist_soon(job)

    async def _persist_job(self, job: TrackedJob) -> None:
        try:
            while self._needs_pass[job]:
                async with self._slots:
                    self._needs_pass[job] = False
                    await job.try_save()
                    if job.record.state in FINAL_STATES or job.needs_pin:
                        await _update_pin(job)
                    await self._history.try_record_job(job)
                if job.record.pending_webhooks:
                    await self.webhooks.deliver_next(job)
                    self._needs_pass[job] = True
        except Exception:
            log.exception("job_not_persisted", job=job.id)
        finally:
            del self._needs_pass[job]
        self._registry.deactivate_if_complete(job)


async def _update_pin(job: TrackedJob) -> None:
    with contextlib.suppress(OSError, SlurmserveError):
        spec = await job.files.read_spec()
        cluster, job.needs_pin = ClusterConfig.from_data(spec.cluster), False
        if job.record.state in FINAL_STATES:
            await pins.unpin_images(job.id, cluster, host=job.host)
        else:
            await pins.pin_images(job.id, spec.plan, cluster, host=job.host)
