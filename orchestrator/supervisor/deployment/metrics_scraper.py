"""Scrapes the servers' Prometheus metrics, under names that do not depend on the engine."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from orchestrator.engines.dynamo import DYNAMO_WORKER_METRICS
from orchestrator.engines.registry import ENGINES
from orchestrator.engines.specs import MetricNames, MetricSelector
from orchestrator.frontends.registry import FRONTENDS
from orchestrator.model.plan import Plan, Step
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool


@dataclass(frozen=True, kw_only=True)
class ServerCounters:
    """The servers' totals since they started. A field is None if they do not export its series."""

    requests: float | None = None
    """Finished at the frontends, including failed ones."""
    failed: float | None = None
    output_tokens: float | None = None
    in_flight: float | None = None
    prefill_requests: float | None = None
    """Received by the prefill workers."""
    prompt_tokens: float | None = None
    """Looked up in the prefix caches of the workers that prefill."""
    cached_tokens: float | None = None
    """Found in those caches."""


class FrontendActivity(NamedTuple):
    in_flight: float | None
    output_tokens: float | None


def _merge_with_engine_metrics(metrics: MetricNames) -> MetricNames:
    """Return `metrics`, with every engine's series as fallbacks. Their names do not overlap."""
    sources = [structs.asdict(each) for each in (metrics, *(engine.metrics for engine in ENGINES.values()))]
    return MetricNames(**{key: sum((source[key] for source in sources), ()) for key in sources[0]})


def _sum_series(text: str, selectors: Iterable[MetricSelector]) -> float | None:
    """Sum the samples of the first series that `text` has. Return None if it has none of them."""
    for selector in selectors:
        if samples := re.findall(rf"^{selector.name}(\{{.*\}})? (\S+)", text, re.MULTILINE):
            return sum(float(value) for labels, value in samples if re.search(selector.label_pattern, labels))
    return None


@dataclass(frozen=True)
class WorkerPage:
    """One scrape of a worker step. `text` is empty if the scrape failed."""

    text: str
    metric_names: MetricNames

    def sum_series(self, selectors: Iterable[MetricSelector]) -> float | None:
        return _sum_series(self.text, selectors)

    @property
    def in_flight(self) -> float | None:
        return self.sum_series(self.metric_names.in_flight)

    @property
    def work_total(self) -> float:
        """A sum that changes whenever the step makes progress."""
        selectors = (*self.metric_names.progress, *self.metric_names.output_tokens)
        return sum(self.sum_series([selector]) or 0 for selector in selectors)


class MetricsScraper:
    def __init__(self, clients: HttpClientPool, plan: Plan) -> None:
        self._clients = clients
        workers = [step for step in plan.steps if step.worker is not None and step.metrics_url]
        self._worker_names = [f"{step.role}-{step.worker}" for step in workers]
        self._worker_steps = workers
        self._worker_urls = [step.metrics_url for step in workers]
        self._prefill_urls = [step.metrics_url for step in workers if step.role == "prefill"]
        self._counts_all_prefill = not any(worker.has_gateway and worker.role == "prefill" for worker in plan.workers)
        serving = plan.serving
        frontend_metrics = FRONTENDS[serving.frontend].metrics if serving else None
        self._client_metrics = _merge_with_engine_metrics(frontend_metrics or MetricNames())
        self._worker_metrics = _merge_with_engine_metrics(DYNAMO_WORKER_METRICS)
        if serving and frontend_metrics:
            self._frontend_urls: list[str | None] = [f"{url}/metrics" for url in serving.frontend_urls]
        else:
            self._frontend_urls = [step.metrics_url for step in workers if step.role != "prefill"]

    async def read_counters(self) -> ServerCounters:
        frontend_text, prefill_text = await asyncio.gather(
            self._scrape_all(self._frontend_urls), self._scrape_all(self._prefill_urls or self._worker_urls)
        )
        prompt_tokens = _sum_series(prefill_text, self._worker_metrics.prompt_tokens)
        return ServerCounters(
            requests=_sum_series(frontend_text, self._client_metrics.requests),
            failed=_sum_series(frontend_text, self._client_metrics.failed_requests),
            output_tokens=_sum_series(frontend_text, self._client_metrics.output_tokens),
            in_flight=_sum_series(frontend_text, self._client_metrics.in_flight),
            prefill_requests=_sum_series(prefill_text, self._worker_metrics.requests)
            if self._prefill_urls and self._counts_all_prefill
            else None,
            prompt_tokens=prompt_tokens,
            # SGLang exports this series only after its first hit.
            cached_tokens=None
            if prompt_tokens is None
            else _sum_series(prefill_text, self._worker_metrics.cached_tokens) or 0,
        )

    async def read_prefill_requests(self) -> float | None:
        return _sum_series(await self._scrape_all(self._prefill_urls), self._worker_metrics.requests)

    async def get_request_counts(self) -> dict[str, float]:
        """Return the requests received, by `Worker.name`. A page that fails or lacks the series adds 0."""
        counts = dict.fromkeys(self._worker_names, 0.0)
        for name, page in zip(self._worker_names, await self._scrape_each_worker(), strict=True):
            counts[name] += page.sum_series(self._worker_metrics.requests) or 0
        return counts

    async def read_frontend_activity(self) -> FrontendActivity:
        """Read the requests in flight and the output tokens, without scraping a prefill worker."""
        text = await self._scrape_all(self._frontend_urls)
        return FrontendActivity(
            _sum_series(text, self._client_metrics.in_flight), _sum_series(text, self._client_metrics.output_tokens)
        )

    async def read_work_total(self) -> float:
        """Return a sum that changes whenever any worker makes progress."""
        return sum(page.work_total for page in await self._scrape_each_worker())

    async def has_worker_series(self, selectors: Iterable[MetricSelector]) -> bool:
        """Return whether there are workers with metrics, and each exports one of `selectors`."""
        pages = await self._scrape_each_worker()
        return bool(pages) and all(page.sum_series(selectors) is not None for page in pages)

    async def list_busy_steps(self) -> list[str]:
        """Return the names of the worker steps that have requests in flight."""
        pages = zip(self._worker_steps, await self._scrape_each_worker(), strict=True)
        return [step.name for step, page in pages if page.in_flight]

    async def read_cached_tokens(self) -> float | None:
        """Return the prefix cache hits of all workers in tokens, or None if any worker's scrape fails."""
        text = await self._scrape_all(self._worker_urls)
        return _sum_series(text, self._worker_metrics.cached_tokens) or 0.0 if text else None

    async def read_worker_page(self, step: Step) -> WorkerPage:
        return WorkerPage(await self._scrape_all([step.metrics_url]), self._worker_metrics)

    async def _scrape_each_worker(self) -> list[WorkerPage]:
        return await asyncio.gather(*map(self.read_worker_page, self._worker_steps))

    async def _scrape_all(self, urls: Iterable[str | None]) -> str:
        """Return all pages joined, or "" if any fails: a partial sum would look like a counter that decreased."""
        responses = await asyncio.gather(*(self._clients.request(url) for url in urls if url))
        pages = [response.text for response in responses if response is not None and response.is_success]
        return "\n".join(pages) if len(pages) == len(responses) else ""
