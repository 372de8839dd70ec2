"""The base class of the routers that get their workers' URLs on the command line."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, override

from orchestrator.engines.arguments import Flags, format_flags, normalize_flag_name, omit_flags
from orchestrator.engines.ports import format_url
from orchestrator.engines.specs import KEEP_ENVIRONMENT_COMMAND
from orchestrator.frontends.base import FrontendPlugin, FrontendSpec, PendingCondition, ProbeContext
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.engines.context import ExecutionContext
lazy from orchestrator.engines.requirements import ServerSpec
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement

_STATELESS_POLICIES = ("round_robin", "random", "power_of_two", "passthrough")
_WILDCARD_HOSTS = ("0.0.0.0", "::")


def count_servers(context: FrontendContext) -> Counter[str]:
    """Return the number of servers of each role. An aggregated worker's count as `decode`."""
    return +Counter(prefill=len(context.list_servers("prefill")), decode=len(context.list_servers("decode", "agg")))


def compare_instances(context: ProbeContext, roles: Iterable[str]) -> PendingCondition | None:
    """`roles` has an item for each healthy worker that the router lists. All but `prefill` count as `decode`."""
    counts = Counter("prefill" if role == "prefill" else "decode" for role in roles)
    if counts >= context.expected_instances:
        return None
    return PendingCondition(f"the router at {context.url}", (counts, context.expected_instances))


class StaticRouter(FrontendPlugin):
    """The defaults describe SGLang's router, from which smg, vllm-router and atomesh are derived."""

    command: ClassVar[tuple[str, ...]]
    disaggregation_flag: ClassVar[str] = "--pd-disaggregation"
    metrics_host: ClassVar[str | None] = "0.0.0.0"
    """The default of `--prometheus-host`. None if the router has no listener of its own for metrics."""
    default_policy: ClassVar[str] = "cache_aware"
    sets_process_title: ClassVar[bool] = False
    log_label: ClassVar[str] = "router"
    runs_setup_script = True
    supports_replicas = True

    def build_worker_arguments(self, context: FrontendContext, placement: FrontendPlacement) -> list[str]:
        if servers := context.list_servers("agg"):
            return ["--worker-urls", *(server.url for server in servers)]
        arguments = [self.disaggregation_flag]
        for server in context.list_servers("prefill"):
            arguments += ["--prefill", server.url, *filter(None, [self.get_bootstrap_port(server)])]
        for server in context.list_servers("decode"):
            arguments += ["--decode", server.url]
        return arguments

    def get_bootstrap_port(self, server: ServerSpec) -> str | None:
        """Return the port that follows a prefill server's URL."""
        return server.bootstrap_port

    def build_default_flags(self, context: FrontendContext, execution: ExecutionContext) -> Flags:
        """Return the router's own flags. `frontend.args` overrides them."""
        return {}

    def waits_for_workers(self, context: FrontendContext) -> bool:
        """A router that started first would poll at long intervals, and drop a worker that loads past its timeout."""
        return True

    @override
    def has_process(self, recipe: Recipe) -> bool:
        return True

    @override
    def build_process(
        self, context: FrontendContext, placement: FrontendPlacement, execution: ExecutionContext
    ) -> FrontendSpec:
        user_flags = context.flags
        flags: Flags = {"host": user_flags.get("host", "0.0.0.0"), "port": placement.port}
        metrics_url = None
        if self.metrics_host:
            ports = context.deployment.ports
            metrics_port = ports.prefer_port(placement.node, user_flags.get("prometheus-port"), placement.name)
            flags["prometheus-port"] = metrics_port
            if user_flags.get("prometheus-host", self.metrics_host) in _WILDCARD_HOSTS:
                metrics_url = f"{format_url(placement.node, metrics_port)}/metrics"
        return FrontendSpec(
            command=(*self.command, *self.build_worker_arguments(context, placement)),
            flags=flags | omit_flags(self.build_default_flags(context, execution), *user_flags),
            log_name=f"{self.log_label}_{placement.index}",
            preamble=(KEEP_ENVIRONMENT_COMMAND,) if self.sets_process_title else (),
            waits_for_workers=self.waits_for_workers(context),
            metrics_url=metrics_url,
        )

    @override
    def format_arguments(self, flags: Flags, args: Mapping[str, Any]) -> list[str]:
        """A list in `args` repeats its flag."""
        arguments = format_flags(flags)
        for key, value in args.items():
            if (name := normalize_flag_name(key)) not in flags:
                for item in value if isinstance(value, list) else [value]:
                    arguments += format_flags({name: item}, spread_lists=False)
        return arguments

    @override
    def count_instances(self, context: FrontendContext) -> Counter[str] | None:
        return count_servers(context)

    @override
    def is_stateful(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        flags = context.flags
        if any(name.startswith(("tokenizer-cache-enable", "tokenizer-l1-cache")) for name in flags):
            return True
        for role in context.deployment.recipe.roles.get_present():
            policy = flags.get(f"{role}-policy", flags.get("policy", self.default_policy))
            has_choice = sum(server.dp_size for server in context.list_servers(role)) > 1 or "dp-aware" in flags
            if has_choice and policy not in _STATELESS_POLICIES:
                return True
        return False

    @override
    async def check_readiness(self, context: ProbeContext) -> PendingCondition | None:
        workers = (await context.fetch_json(f"{context.url}/workers", headers=context.headers)).get("workers") or ()
        return compare_instances(context, (each.get("worker_type") for each in workers if each.get("is_healthy", True)))
