"""Posts the end of a job or a sweep to a URL. Pending posts are in the job's record, so a restart loses none."""

import asyncio
import hashlib
import hmac

lazy import httpx

from orchestrator.daemon.queries.views import build_job_view, build_sweep_view
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import SWEEP_PREFIX
from orchestrator.model.backoff import Backoff
from orchestrator.model.codec import encode_json

_BACKOFF = Backoff(0, 1, 5, 30, 120)
_TIMEOUT_S = 10.0
_MAX_CONCURRENT_POSTS = 4


class _WebhookError(Exception):
    def __init__(self, message: str, *, is_transient: bool) -> None:
        super().__init__(message)
        self.is_transient = is_transient


class WebhookSender:
    def __init__(self, registry: JobRegistry) -> None:
        self._registry = registry
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_POSTS)
        self.failure_count = 0

    async def deliver_next(self, job: TrackedJob) -> None:
        """Post the first pending webhook of `job`. A post that fails on every try is recorded as an event."""
        subject_id = job.record.pending_webhooks[0]
        url, body = (await job.files.read_spec()).webhook or "", self._build_body(job, subject_id)
        headers = {"Content-Type": "application/json"}
        if secret := (await job.files.read_environment()).get("SLURMSERVE_WEBHOOK_SECRET"):
            signature = hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
            headers["X-Slurmserve-Signature"] = f"sha256={signature}"
        try:
            await self._post_with_retries(url, body, headers)
        except _WebhookError as error:
            self.failure_count += 1
            job.add_event("webhook", f"the webhook for {subject_id} was not delivered: {error}")
        job.complete_webhook()

    async def _post_with_retries(self, url: str, body: bytes, headers: dict[str, str]) -> None:
        for delay_s in _BACKOFF:
            await asyncio.sleep(delay_s)
            try:
                async with self._slots:
                    return await _post_once(url, body, headers)
            except _WebhookError as error:
                last_error = error
                if not error.is_transient:
                    break
        raise last_error

    def _build_body(self, job: TrackedJob, subject_id: str) -> bytes:
        if subject_id.startswith(SWEEP_PREFIX):
            sweep = build_sweep_view(self._registry, subject_id)
            counts = ", ".join(f"{count} {state}" for state, count in sweep.counts.items())
            return encode_json(
                {"event": "sweep.ended", "text": f"Sweep {subject_id} has ended: {counts}", "sweep": sweep}
            )
        view = build_job_view(job)
        return encode_json({"event": "job.ended", "text": f"Job {view.job} has ended: {view.state}", "job": view})


async def _post_once(url: str, body: bytes, headers: dict[str, str]) -> None:
    try:
        async with (
            asyncio.timeout(_TIMEOUT_S),
            httpx.AsyncClient(timeout=_TIMEOUT_S) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            status = response.status_code
    except (httpx.HTTPError, TimeoutError) as error:
        raise _WebhookError(type(error).__name__, is_transient=True) from None
    except httpx.InvalidURL, UnicodeError:
        raise _WebhookError("its URL is not valid", is_transient=False) from None
    if not response.is_success:
        raise _WebhookError(f"status {status}", is_transient=status >= 500 or status in (408, 429))
