"""Dynamo's frontend. It discovers its workers in etcd, so it starts at the same time as they do."""

import posixpath
from collections import Counter
from collections.abc import Mapping
from typing import Any, override
lazy from urllib.parse import quote

lazy import yaml

from orchestrator.engines.arguments import Flags, normalize_flags
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.dynamo import DYNAMO_INSPECTION
from orchestrator.engines.registry import ENGINES
from orchestrator.engines.specs import MetricNames, ProgramSpec, select_metrics
from orchestrator.frontends.base import FrontendPlugin, FrontendSpec, PendingCondition, ProbeContext
from orchestrator.model.records import replace
lazy from orchestrator.config.frontend import FrontendConfig
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.engines.context import ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement

_STATELESS_MODES = ("round-robin", "random", "power-of-two", "least-loaded")
# By default the frontend caches the tokens of prefixes, and nothing empties that cache.
_TOKENIZER_CACHE_VARIABLE = "DYN_TOKENIZER_CACHE"
_POLICY_FLAG = "router-policy-config"
_POLICY_FILE = "router_policy_config.yaml"


def find_component_role(component: str | None) -> str | None:
    """Return the role, prefill or decode, of a worker's Dynamo component. None for any other component."""
    if component == "prefill":
        return "prefill"
    return "decode" if any(component in engine.dynamo_components for engine in ENGINES.values()) else None


def _get_router_policy(settings: FrontendConfig) -> dict[str, Any] | str | None:
    if settings.worker_selection is not None:
        return {"worker_selection": settings.worker_selection}
    return settings.router_policy_config


class DynamoFrontend(FrontendPlugin):
    name = "dynamo"
    inspection = replace(
        DYNAMO_INSPECTION,
        programs=(
            ProgramSpec(
                name="dynamo.frontend", parser_functions=("dynamo.frontend.main:parse_args",), rejects_leftovers=True
            ),
        ),
    )
    metrics = MetricNames(
        requests=select_metrics("dynamo_frontend_requests_total"),
        # A client that reaches its duration cancels its open requests, which is not a server failure.
        failed_requests=select_metrics(
            "dynamo_frontend_requests_total", label_pattern='^(?!.*"cancelled").*status="error"'
        ),
        in_flight=select_metrics("dynamo_frontend_active_requests", "dynamo_frontend_inflight_requests"),
        output_tokens=select_metrics(
            "dynamo_frontend_output_tokens_total", "dynamo_frontend_output_sequence_tokens_sum"
        ),
    )
    uses_dynamo = True
    runs_dynamo = True
    runs_setup_script = True
    port_flag = "http-port"
    supports_replicas = True
    can_skip_prefill = True
    probe_fields = frozendict({"nvext": {"extra_fields": ["worker_id"]}})

    @override
    def supports_engine(self, engine: EnginePlugin) -> bool:
        return bool(engine.dynamo_components)

    @override
    def has_process(self, recipe: Recipe) -> bool:
        return True

    @override
    def check_settings(self, context: FrontendContext) -> None:
        settings = context.settings
        sources = (settings.router_policy_config, settings.worker_selection, context.flags.get(_POLICY_FLAG))
        if sum(source is not None for source in sources) > 1:
            raise context.make_error(
                "the recipe gives the router's policy more than once",
                f"Keep one of `router_policy_config`, `worker_selection` and `args.{_POLICY_FLAG}`.",
                ("frontend",),
            )

    @override
    def build_process(
        self, context: FrontendContext, placement: FrontendPlacement, execution: ExecutionContext
    ) -> FrontendSpec:
        flags: Flags = {"http-port": placement.port}
        files = {}
        policy = _get_router_policy(context.settings)
        if isinstance(policy, str):
            flags[_POLICY_FLAG] = posixpath.join("/configs", policy.strip())
        elif policy is not None:
            flags[_POLICY_FLAG] = f"{execution.log_directory}/{_POLICY_FILE}"
            files[_POLICY_FILE] = yaml.safe_dump(policy, sort_keys=False)
        return FrontendSpec(
            command=("python3", "-m", "dynamo.frontend"),
            flags=flags,
            files=files,
            log_name=f"frontend_{placement.index}",
            metrics_url=f"{placement.url}/metrics",
            # In an image whose Python loads MPI, the frontend aborts without a PMIx server.
            uses_mpi=execution.container is not None and not context.deployment.has_fake_gpus,
        )

    @override
    def is_stateful(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        flags, get_variable = normalize_flags(context.settings.args), context.deployment.get_variable
        mode = flags.get("router-mode") or get_variable("DYN_ROUTER_MODE", step_env) or "round-robin"
        return (
            mode not in _STATELESS_MODES
            or _POLICY_FLAG in flags
            or _get_router_policy(context.settings) is not None
            or "router-session-affinity-ttl-secs" in flags
            or bool(get_variable("DYN_ROUTER_SESSION_AFFINITY_TTL_SECS", step_env))
            or get_variable(_TOKENIZER_CACHE_VARIABLE, step_env) != "0"
        )

    @override
    def has_conditional_prefill(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        flags = normalize_flags(context.settings.args)
        if "no-router-conditional-disagg" in flags:
            return False
        value = context.deployment.get_variable("DYN_ROUTER_CONDITIONAL_DISAGG", step_env) or ""
        return "router-conditional-disagg" in flags or value.lower() in ("true", "1", "yes", "on")

    @override
    async def check_readiness(self, context: ProbeContext) -> PendingCondition | None:
        # Dynamo 1.7 and later list instances only on request. Earlier releases ignore the query.
        health = await context.fetch_json(f"{context.url}/health?instances=true")
        counts = Counter(
            role
            for instance in health.get("instances") or ()
            if instance.get("endpoint") == "generate" and (role := find_component_role(instance.get("component")))
        )
        if not counts >= context.minimum_instances:
            return PendingCondition(f"the frontend at {context.url}", (counts, context.minimum_instances))
        # Older releases have no such route and answer 404. Some report "not ready" with a 200.
        response = await context.fetch_response(f"{context.url}/v1/models/{quote(context.model_name, safe='')}/ready")
        if (
            response is None
            or response.status_code == 503
            or '"ready":false' in response.text.partition("namespaces")[0]
        ):
            return PendingCondition(f"the model to be ready at {context.url}")
        return None

    @override
    def has_used_prefill(self, completion: Mapping[str, Any]) -> bool:
        worker_ids = (completion.get("nvext") or {}).get("worker_id") or {}
        return worker_ids.get("prefill_worker_id") not in (None, worker_ids.get("decode_worker_id"))
