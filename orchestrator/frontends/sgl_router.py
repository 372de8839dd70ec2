"""SGLang's Rust router. It gets one list of URLs, and asks each worker for its role."""

import re
from typing import Any, override

from orchestrator.engines.arguments import Flags
from orchestrator.frontends.base import FrontendSpec, PendingCondition, ProbeContext
from orchestrator.frontends.static_router import StaticRouter, compare_instances
from orchestrator.model.plan import ReadinessProbe
from orchestrator.model.records import replace
lazy from orchestrator.engines.context import ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement


class SglRouterFrontend(StaticRouter):
    name = "sgl-router"
    engine_names = ("sglang",)
    command = ("sgl-router",)
    metrics_host = None
    default_policy = "round_robin"

    @override
    def check_deployment(self, context: FrontendContext) -> None:
        context.require_http_workers()

    @override
    def build_worker_arguments(self, context: FrontendContext, placement: FrontendPlacement) -> list[str]:
        return ["--worker-urls", *(server.url for server in context.list_servers())]

    @override
    def build_default_flags(self, context: FrontendContext, execution: ExecutionContext) -> Flags:
        # The router takes a file or a repository's id, and no directory.
        tokenizer = context.unpinned_hub_id or f"{execution.model_directory}/tokenizer.json"
        return {
            "model-id": context.deployment.model_name,
            "tokenizer-path": None if "no-tokenizer" in context.flags else tokenizer,
        }

    @override
    def build_process(
        self, context: FrontendContext, placement: FrontendPlacement, execution: ExecutionContext
    ) -> FrontendSpec:
        # The router's own image has no shell, so sites put its binary beside their setup scripts.
        uses_model_image = execution.container is not None and not context.settings.container_image
        return replace(
            super().build_process(context, placement, execution),
            preamble=('export PATH="/configs:$PATH"',) if uses_model_image else (),
            ready=ReadinessProbe(kind="tcp", target=placement.url),
            metrics_url=f"{placement.url}/metrics",
        )

    @override
    async def check_readiness(self, context: ProbeContext) -> PendingCondition | None:
        response = await context.fetch_response(f"{context.url}/workers", headers=context.headers)
        if response is not None and response.status_code == 404:
            return compare_instances(context, await _read_roles_from_metrics(context))
        try:
            workers: list[dict[str, Any]] = response.json() if response is not None and response.is_success else []
        except ValueError:
            workers = []
        states = [worker.get("runtime") or {} for worker in workers if isinstance(worker, dict)]
        usable = [each for each in states if all(map(each.get, ("registered", "healthy", "resolved_model_ids")))]
        return compare_instances(context, (state.get("mode", "plain") for state in usable))


async def _read_roles_from_metrics(context: ProbeContext) -> list[str]:
    """For a build without `/workers`. Return no role until the router is ready and every worker is healthy."""
    responses = [await context.fetch_response(f"{context.url}/{path}") for path in ("readyz", "metrics")]
    if not all(response is not None and response.is_success for response in responses):
        return []
    text = responses[1].text
    health_values = re.findall(r"^sgl_router_worker_health\{.*\} (\S+)", text, re.MULTILINE)
    if not health_values or min(map(float, health_values)) < 1:
        return []
    pools = re.findall(r'^sgl_router_workers\{.*mode="(\w+)".*\} (\S+)', text, re.MULTILINE)
    return [role for role, count in pools for _ in range(int(float(count)))]
