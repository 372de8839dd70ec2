"""Detects one worker whose requests make no progress while the other workers keep serving."""

import asyncio
import re
from dataclasses import dataclass

from orchestrator.engines.registry import ENGINES
from orchestrator.engines.specs import select_metrics
from orchestrator.model.plan import Plan, Step
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.deployment.deployment import RunningDeployment
from orchestrator.supervisor.deployment.metrics_scraper import WorkerPage

PAUSE_FACTOR = 4
"""A stall is at least this many times the longest pause from which progress has resumed."""
CHUNK_METRICS = select_metrics("sglang:realtime_tokens_total", "vllm:kv_cache_usage_perc")
"""These change after each chunk of a prefill, however long its prompt is."""
_SCRAPE_INTERVAL_S = 10.0
"""A worker that logs its batches more often is not scraped, which keeps a healthy point unperturbed."""
_VLLM_RUNNING = select_metrics("vllm:num_requests_running")
_SGLANG_RUNNING = select_metrics("sglang:num_running_reqs")
_SGLANG_HEARTBEAT = select_metrics("sglang:scheduler_process_cpu_seconds_total")
"""The scheduler adds to it in each iteration of its loop, even while it only waits for a KV transfer."""
_PIPELINE_PARALLEL = re.compile(r"--(?:pp|pipeline.parallel).size[ =](?!1\b)")
"""SGLang's pipeline-parallel loops skip the heartbeat while they wait for a KV transfer."""


@dataclass(kw_only=True)
class _WorkerPace:
    scraped_at: float
    counters: tuple[float, ...] | None = None
    """The counters at the last scrape, if the worker was running requests then."""
    progress_at: float = 0.0
    pause_s: float = 0.0
    longest_pause_s: float = 0.0


def _is_running_requests(step: Step, page: WorkerPage) -> bool:
    """Whether `step` has requests for which its counters must change, whatever the other workers do.

    vLLM does not count a request that waits for a KV transfer as running. SGLang keeps its last count during such
    a wait, so a disaggregated SGLang worker qualifies only if it has a heartbeat.
    """
    if not page.in_flight or page.sum_series(CHUNK_METRICS) is None:
        return False
    if page.sum_series(_VLLM_RUNNING) or (step.role == "agg" and page.sum_series(_SGLANG_RUNNING)):
        return True
    return bool(page.sum_series(_SGLANG_HEARTBEAT)) and not _PIPELINE_PARALLEL.search(" ".join(step.argv))


class WorkerStallDetector:
    """Tracks the pace of each worker during one point."""

    def __init__(self, plan: Plan, deployment: RunningDeployment) -> None:
        self._deployment = deployment
        steps = {step.name: step for step in plan.steps}
        # With one worker, the deployment's pace is that worker's.
        workers = plan.workers if len(plan.workers) > 1 else ()
        self._steps = {
            worker.name: [steps[name] for name in worker.steps]
            for worker in workers
            if ENGINES[worker.engine].metrics.in_flight
        }
        self._paces = {name: _WorkerPace(scraped_at=get_loop_time()) for name in self._steps}

    async def find_stalled_worker(self, min_timeout_s: float) -> tuple[str, float] | None:
        """Scrape the workers that are due. Return the leader step of a stalled one, and its pause in seconds."""
        await asyncio.gather(*map(self._update_pace, self._paces))
        for name, pace in self._paces.items():
            if pace.pause_s >= max(min_timeout_s, PAUSE_FACTOR * pace.longest_pause_s):
                return self._steps[name][0].name, pace.pause_s
        return None

    async def _update_pace(self, worker_name: str) -> None:
        pace, steps, health = self._paces[worker_name], self._steps[worker_name], self._deployment.health
        names = [step.name for step in steps]
        if get_loop_time() - max(pace.scraped_at, health.get_last_batch_time(names)) < _SCRAPE_INTERVAL_S:
            return
        pace.scraped_at = get_loop_time()
        steps = [step for step in steps if step.metrics_url]
        pages = await asyncio.gather(*map(self._deployment.metrics.read_worker_page, steps))
        counters = tuple(page.work_total + (page.sum_series(_SGLANG_HEARTBEAT) or 0) for page in pages)
        is_running = any(map(_is_running_requests, steps, pages, strict=True))
        if is_running and counters == pace.counters:
            active_at = max(
                pace.progress_at, health.get_last_compile_time(), health.get_last_memory_activity_time(names)
            )
            pace.pause_s = max(pace.scraped_at - active_at, 0.0)
            return
        pace.counters = counters if is_running else None
        pace.progress_at = pace.scraped_at
        pace.pause_s, pace.longest_pause_s = 0.0, max(pace.longest_pause_s, pace.pause_s)
