"""Checks that every frontend lists all workers, and that a request passes through the whole deployment."""

import contextlib
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from orchestrator.frontends.base import ProbeContext
from orchestrator.frontends.registry import FRONTENDS
from orchestrator.model.plan import Plan, ServingPlan
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool
from orchestrator.supervisor.deployment.metrics_scraper import MetricsScraper
from orchestrator.supervisor.deployment.registration_watcher import count_expected_instances


class ReadinessError(Exception):
    """A readiness condition does not hold. The message is a noun phrase for what is still awaited."""


def describe_counts(counts: Counter[str], expected: Counter[str]) -> str:
    return ", ".join(f"{counts[role]} of {expected[role]} {role}" for role in sorted(expected | counts, reverse=True))


def generate_unique_prompt(word_count: int) -> str:
    """Return text that is in no cache, and that no benchmark will send."""
    return " ".join(os.urandom(2).hex() for _ in range(word_count))


class ReadinessChecker:
    def __init__(
        self, clients: HttpClientPool, metrics: MetricsScraper, plan: Plan, serving: ServingPlan, env: Mapping[str, str]
    ) -> None:
        self._clients = clients
        self._metrics = metrics
        self._plan = plan
        self._serving = serving
        # A server with --api-key requires the same key from the probes as from the benchmark.
        api_key = plan.benchmark.params.get("env", {}).get("OPENAI_API_KEY") or env.get("OPENAI_API_KEY")
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else None
        self.verified_urls: set[str] = set()
        self._frontend = FRONTENDS[serving.frontend]

    async def check_workers(self) -> None:
        """Raise ReadinessError unless every frontend can reach all workers."""
        expected, minimum = (count_expected_instances(self._plan, is_minimum=each) for each in (False, True))
        if self._serving.router_instances is not None:
            expected = minimum = Counter(self._serving.router_instances)
        metrics_urls = {step.url: step.metrics_url for step in self._plan.steps if step.metrics_url}
        for url in self._serving.frontend_urls:
            context = ProbeContext(
                url=url,
                metrics_url=metrics_urls.get(url),
                model_name=self._serving.model_name,
                expected_instances=expected,
                minimum_instances=minimum,
                headers=self.headers,
                fetch_response=self._clients.request,
                fetch_json=self._clients.request_json,
            )
            if pending := await self._frontend.check_readiness(context):
                detail = f" ({describe_counts(*pending.instance_counts)})" if pending.instance_counts else ""
                raise ReadinessError(pending.description + detail)

    async def check_completion(self) -> None:
        """Raise ReadinessError unless each frontend, and the public URL, has served a completion."""
        for url in dict.fromkeys((*self._serving.frontend_urls, self._serving.url)):
            if url not in self.verified_urls:
                await self._check_prefill_completion(url)
                self.verified_urls.add(url)

    async def request_completion(self, url: str, prompt: str) -> dict[str, Any]:
        """Return the response to one completion request. Raise ReadinessError if it fails or has no tokens.

        The first request may compile kernels for minutes, so the timeout is that of the whole bring-up.
        """
        body: dict[str, Any] = {
            "model": self._serving.model_name,
            "prompt": prompt,
            "max_tokens": 4,
            "ignore_eos": True,
            **self._frontend.probe_fields,
        }
        response = await self._clients.request(
            f"{url}/v1/completions", body=body, timeout_s=self._serving.deadline_s, headers=self.headers
        )
        if response is None:
            raise ReadinessError(f"a completion from {url} (no response)")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            completion: dict[str, Any] = response.json()
            is_finished = completion["choices"][0]["finish_reason"] in ("length", "stop")
            if is_finished and (completion.get("usage") or {}).get("completion_tokens", 1) > 0:
                return completion
        raise ReadinessError(f"a completion from {url} (HTTP {response.status_code}: {response.text[:200].strip()})")

    async def _check_prefill_completion(self, url: str) -> None:
        has_prefill = count_expected_instances(self._plan)["prefill"] > 0
        must_verify_prefill = has_prefill and self._frontend.can_skip_prefill and not self._serving.conditional_prefill
        count_before = await self._metrics.read_prefill_requests() if must_verify_prefill else None
        # A KV transfer needs a prompt that fills a cache block.
        completion = await self.request_completion(url, generate_unique_prompt(32 if has_prefill else 2))
        if not must_verify_prefill or self._frontend.has_used_prefill(completion):
            return
        count_after = await self._metrics.read_prefill_requests()
        if count_before is None or count_after is None or count_after <= count_before:
            raise ReadinessError("a completion that goes through prefill (decode answers alone)")
