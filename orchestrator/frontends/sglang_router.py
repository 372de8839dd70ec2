"""SGLang's Model Gateway."""

from typing import override

from orchestrator.engines.arguments import Flags
from orchestrator.engines.specs import InspectionSpec, ProgramSpec
from orchestrator.frontends.static_router import StaticRouter
lazy from orchestrator.engines.context import ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext


class SglangRouterFrontend(StaticRouter):
    name = "sglang-router"
    engine_names = ("sglang",)
    command = ("python3", "-m", "sglang_router.launch_router")
    inspection = InspectionSpec(
        package="sglang_router",
        distribution="sglang-router",
        recorded_distributions=("sglang-router",),
        programs=(
            ProgramSpec(
                name="sglang_router.launch_router", parser_functions=("sglang_router.launch_router:parse_router_args",)
            ),
        ),
    )
    sets_process_title = True
    runs_setup_script = False
    supports_slow_down = True

    @override
    def build_default_flags(self, context: FrontendContext, execution: ExecutionContext) -> Flags:
        # Older releases bind the metrics listener to loopback.
        return {"prometheus-host": self.metrics_host}
