"""`trtllm-serve disaggregated`. An aggregated worker needs no router, and takes the public port itself."""

from collections.abc import Mapping
from typing import Any, override

lazy import yaml

from orchestrator.frontends.base import FrontendPlugin, FrontendSpec
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.engines.context import ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement

_STATELESS_ROUTERS = ("round_robin", "load_balancing")
_CONFIG_FILE = "ser.yaml"


class TrtllmServeFrontend(FrontendPlugin):
    name = "trtllm_serve"
    engine_names = ("trtllm",)
    overrides_image_env = False

    @override
    def has_process(self, recipe: Recipe) -> bool:
        return recipe.roles.agg is None

    @override
    def build_process(
        self, context: FrontendContext, placement: FrontendPlacement, execution: ExecutionContext
    ) -> FrontendSpec:
        settings = context.settings
        config = {
            "context_servers": _describe_servers(context, "prefill", settings.ctx_router),
            "generation_servers": _describe_servers(context, "decode", settings.gen_router),
            "hostname": "0.0.0.0",
        } | settings.server_config_extra
        config.pop("port", None)
        return FrontendSpec(
            command=("trtllm-serve", "disaggregated"),
            flags={"config": f"{execution.log_directory}/{_CONFIG_FILE}"},
            # The port is appended as text: YAML would quote its placeholder, which makes the number a string.
            files={_CONFIG_FILE: f"{yaml.safe_dump(config, sort_keys=False)}port: {placement.port}\n"},
            log_name=f"frontend_{placement.index}",
            # The router exits if its workers are not up within a few minutes.
            waits_for_workers=True,
            uses_mpi=True,
        )

    @override
    def is_stateful(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        routers = filter(None, (context.settings.ctx_router, context.settings.gen_router))
        return bool(context.settings.server_config_extra) or any(
            router.get("type", "round_robin") not in _STATELESS_ROUTERS for router in routers
        )


def _describe_servers(context: FrontendContext, role: str, router: dict[str, Any] | None) -> dict[str, Any]:
    urls = [endpoint.address for endpoint in context.list_endpoints(role)]
    return {"num_instances": len(urls), "urls": urls} | ({"router": router} if router else {})
