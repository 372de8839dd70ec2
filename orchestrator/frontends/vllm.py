"""No router: one `vllm serve` takes the public port."""

from typing import override

from orchestrator.frontends.base import FrontendPlugin, PendingCondition, ProbeContext


class VllmFrontend(FrontendPlugin):
    name = "vllm"
    engine_names = ("vllm",)

    @override
    async def check_readiness(self, context: ProbeContext) -> PendingCondition | None:
        if pending := await super().check_readiness(context):
            return pending
        url = f"{context.url}/v1/models"
        models = await context.fetch_json(url, headers=context.headers)
        return None if models.get("data") else PendingCondition(f"a model at {url}")
