"""Resets a used deployment, and verifies that it will measure like a new one."""

import asyncio
from collections.abc import Sequence

from orchestrator.model.backoff import Backoff
from orchestrator.model.plan import Plan
from orchestrator.supervisor.deployment.deployment import RunningDeployment
from orchestrator.supervisor.deployment.readiness_checker import ReadinessError, generate_unique_prompt

# SGLang refreshes the gauges of an idle scheduler only every 30 s.
_DRAIN_TIMEOUT_S = 60.0
_REQUEST_TIMEOUT_S = 60.0
_RESTART_TIMEOUT_S = 300.0
# An engine refuses to flush while it holds KV blocks, as it briefly does after a transfer.
_FLUSH_BACKOFF = Backoff(0, 0.2, 1, 4)
_MARKER_WORD_COUNT = 128
# Two markers share a start token, and may share a few digits.
_MIN_HIT_TOKENS = 32


class DeploymentReuseError(Exception):
    """The deployment cannot be shown to measure like a new one. The message gives the reason."""


def find_reset_obstacle(plan: Plan) -> str | None:
    """Return the reason why a deployment of `plan` can never be reset, or None."""
    if plan.serving is None:
        return "it serves no model"
    if unflushable := [worker.name for worker in plan.workers if worker.flush_urls is None]:
        return f"the caches of {unflushable[0]} cannot be flushed"
    return None


async def reset_deployment(deployment: RunningDeployment) -> None:
    """Drain, verify and flush a deployment whose plan has no reset obstacle. Raises DeploymentReuseError on failure."""
    if deployment.steps.disturbances:
        raise DeploymentReuseError("a worker has left or restarted")
    try:
        async with asyncio.timeout(_DRAIN_TIMEOUT_S):
            await _drain_requests(deployment)
            await deployment.verify_health(0)
        # A router that follows the caches sends a marker to the worker that has it, so it is restarted last.
        await _flush_and_verify_caches(deployment)
        if deployment.plan.serving and deployment.plan.serving.router_keeps_state:
            async with asyncio.timeout(_RESTART_TIMEOUT_S):
                await deployment.restart_frontends()
    except TimeoutError:
        raise DeploymentReuseError("it did not drain and respond in time") from None


async def _drain_requests(deployment: RunningDeployment) -> None:
    while in_flight := (await deployment.metrics.read_frontend_activity()).in_flight:
        await asyncio.sleep(0.05)
    if in_flight is None and deployment.was_interrupted:
        raise DeploymentReuseError("nothing shows that the cancelled job's requests have ended")
    deployment.was_interrupted = False


async def _flush_and_verify_caches(deployment: RunningDeployment) -> None:
    """Cache marker prompts, flush, and check that they are gone: an engine may confirm a flush without doing it."""
    workers = deployment.plan.workers
    urls = {url: worker.flush_body for worker in workers for url in worker.flush_urls or ()}
    # No role has more caches than GPUs. With round-robin routing, the markers reach every cache, and each
    # marker reaches the same cache every time.
    gpu_count = sum(worker.gpus for worker in workers if worker.flush_urls)
    markers = [generate_unique_prompt(_MARKER_WORD_COUNT) for _ in range(max(gpu_count, 1))]
    await _is_any_cached(deployment, markers)
    if urls:
        if not await _is_any_cached(deployment, markers):
            raise DeploymentReuseError("it reports no cache hits, so a flush cannot be verified")
        flushed = await asyncio.gather(*(_request_flush(deployment, url, body) for url, body in urls.items()))
        if not all(flushed):
            raise DeploymentReuseError(f"{list(urls)[flushed.index(False)]} did not confirm the flush")
    if await _is_any_cached(deployment, markers):
        raise DeploymentReuseError("a prompt was still cached after the flush" if urls else "it caches prompts")


async def _is_any_cached(deployment: RunningDeployment, prompts: Sequence[str]) -> bool:
    """Whether any of `prompts` hits a cache. The counters are read too, since replies omit hits by default."""
    serving, readiness, metrics = deployment.plan.serving, deployment.readiness, deployment.metrics
    assert serving and readiness
    max_hit_tokens, cached_tokens = 0.0, await metrics.read_cached_tokens()
    for prompt in prompts:
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT_S):
                reply = await readiness.request_completion(serving.frontend_urls[0], prompt)
        except ReadinessError as error:
            raise DeploymentReuseError(f"it failed to give {error}") from None
        details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
        before, cached_tokens = cached_tokens, await metrics.read_cached_tokens()
        if (before is None) != (cached_tokens is None):
            raise DeploymentReuseError("its workers' counters could not be read")
        max_hit_tokens = max(max_hit_tokens, details.get("cached_tokens") or 0, (cached_tokens or 0) - (before or 0))
    return max_hit_tokens >= _MIN_HIT_TOKENS


async def _request_flush(deployment: RunningDeployment, url: str, body: dict[str, str]) -> bool:
    for delay_s in _FLUSH_BACKOFF:
        await asyncio.sleep(delay_s)
        response = await deployment.clients.request(url, body=body, timeout_s=_REQUEST_TIMEOUT_S)
        if response is None or response.status_code == 404:
            return False
        # Dynamo and vLLM report a refusal inside a 200.
        text = response.text.replace(" ", "")
        if response.status_code == 200 and '"status":"error"' not in text and '"success":false' not in text:
            return True
    return False
