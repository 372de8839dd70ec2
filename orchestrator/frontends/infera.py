"""Infera's router. Its launcher starts each SGLang server, and registers that server in etcd."""

from collections.abc import Mapping
from typing import override

from orchestrator.engines.arguments import Flags, format_flags
from orchestrator.engines.requirements import ServerLauncher, WorkerRequirements
from orchestrator.frontends.base import FrontendPlugin, FrontendSpec, PendingCondition, ProbeContext
from orchestrator.frontends.static_router import compare_instances
from orchestrator.model import placeholders
from orchestrator.model.plan import ReadinessProbe
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.engines.context import DeploymentContext, ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement

_VERSION_VARIABLE = "INFERA_VERSION"


def _build_transport_flags(discovery_env: Mapping[str, str]) -> Flags:
    return {
        "discovery-backend": "etcd",
        "etcd-endpoint": discovery_env.get("ETCD_ENDPOINTS"),
        "request-transport": "http",
        "kv-event-transport": "zmq",
    }


class InferaFrontend(FrontendPlugin):
    name = "infera"
    engine_names = ("sglang",)
    generated_flags = ("router-backend", *_build_transport_flags({}))
    uses_etcd = True
    runs_setup_script = True
    supports_replicas = True

    @override
    def has_process(self, recipe: Recipe) -> bool:
        return True

    @override
    def build_worker_requirements(
        self, deployment: DeploymentContext, node: int, discovery_env: Mapping[str, str]
    ) -> WorkerRequirements:
        def build_launcher(role: str, worker_node: int) -> ServerLauncher:
            flags = _build_transport_flags(discovery_env) | {
                "advertise-host": placeholders.format_ip(worker_node),
                # The router reads SGLang's events. This flag is about a second stream, of Infera's own.
                "kv-events": "off",
                "no-enable-kv-events": not deployment.recipe.roles.get_present()[role].kv_events,
            }
            # By default the launcher binds a fixed port, and changes the KV cache's type to FP8.
            env = {"INFERA_READINESS_PORT": deployment.ports.allocate_port(worker_node), "INFERA_DEFAULT_KV_FP8": "0"}
            return ServerLauncher(module="infera.engine.sglang", args=tuple(format_flags(flags)), env=env)

        return WorkerRequirements(build_launcher=build_launcher)

    @override
    def check_deployment(self, context: FrontendContext) -> None:
        context.require_http_workers()
        recipe, flags = context.deployment.recipe, context.flags
        roles = recipe.roles.get_present().values()
        frontend_env = recipe.environment | context.settings.env
        demand_mode = flags.get("decode-input-demand", frontend_env.get("INFERA_DECODE_INPUT_DEMAND"))
        needs_events = flags.get("router-policy", "kv-aware") == "kv-aware" and demand_mode not in ("on", "shadow")
        if needs_events and not any(role.kv_events for role in roles):
            hint = "Set `kv_events: true` on the prefill or the agg role, or another `router-policy`."
            raise context.make_error("its kv-aware policy needs KV events, and no role publishes them", hint)
        envs = (recipe.environment, context.settings.env, *(role.env for role in roles))
        if len(versions := {env[_VERSION_VARIABLE] for env in envs if _VERSION_VARIABLE in env}) > 1:
            message = f"{_VERSION_VARIABLE} has the values {', '.join(sorted(versions))}"
            raise context.make_error(message, "Set it once, in `environment`.")

    @override
    def build_process(
        self, context: FrontendContext, placement: FrontendPlacement, execution: ExecutionContext
    ) -> FrontendSpec:
        flags = {"router-backend": "rust", "host": "0.0.0.0", "port": placement.port}
        tokenizer = context.flags.get("router-tokenizer-path", execution.model_directory)
        return FrontendSpec(
            command=("python3", "-m", "infera.server"),
            flags=flags | _build_transport_flags(context.discovery_env) | {"router-tokenizer-path": tokenizer},
            log_name=f"infera_router_{placement.index}",
            ready=ReadinessProbe(kind="http", target=f"{placement.url}/v1/workers"),
            metrics_url=f"{placement.url}/metrics",
        )

    @override
    def is_stateful(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        return True

    @override
    async def check_readiness(self, context: ProbeContext) -> PendingCondition | None:
        workers = (await context.fetch_json(f"{context.url}/v1/workers")).get("workers") or ()
        return compare_instances(
            context, (each.get("disagg_mode") for each in workers if each.get("status") == "active")
        )
