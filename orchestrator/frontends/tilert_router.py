"""TileRT's router, which pairs vLLM prefill workers with TileRT decode workers."""

from collections.abc import Mapping
from typing import Any, override

from orchestrator.engines.arguments import Flags, normalize_flag_name
from orchestrator.frontends.base import FrontendSpec, PendingCondition, ProbeContext
from orchestrator.frontends.static_router import StaticRouter
from orchestrator.model.records import replace
lazy from orchestrator.engines.context import ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement

# This key of `frontend.args` is no flag. It runs the router behind TileRT's Rust proxy.
_RUST_FRONT_KEY = "rust-front"
_RUST_FRONT_COMMAND = ("python", "-m", "tilert.pd_vllm.rs_front_sup")


def _join_prefill_urls(context: FrontendContext) -> str:
    return ",".join(server.url for server in context.list_servers("prefill"))


class TilertRouterFrontend(StaticRouter):
    name = "tilert-router"
    engine_names = ("tilert", "vllm")
    command = ("python", "-m", "tilert.pd_vllm.pd_router")
    generated_flags = ("vllm-url", "decode")
    metrics_host = None
    log_label = "tilert-router"
    supports_replicas = False
    # The router rejects this field for a model whose decode runtime does not implement it.
    probe_fields = frozendict({"ignore_eos": False})

    @override
    def check_deployment(self, context: FrontendContext) -> None:
        if context.list_engine_names() != ["vllm", "tilert"]:
            hint = "Set `roles.prefill.engine: vllm` and `roles.decode.engine: tilert`."
            raise context.make_error("it needs vLLM prefill workers and TileRT decode workers", hint)
        context.require_http_workers()
        benchmark = context.deployment.recipe.benchmark
        if benchmark.type == "sa-bench" and benchmark.endpoint != "chat":
            hint = "Set `benchmark.endpoint: chat`."
            raise context.make_error("it streams only chat completions", hint, ("benchmark", "endpoint"))
        if "model-path" not in context.flags:
            message = "without `model-path` the router's replies have no text, which fails the `model-output` check"
            context.deployment.add_warning(message, ("frontend", "args"))
        if (value := context.flags.get(_RUST_FRONT_KEY, True)) is not True:
            at = context.locate_flag(_RUST_FRONT_KEY)
            raise context.make_error(f"{_RUST_FRONT_KEY} is {value!r}", "Write true or false.", at)

    @override
    def build_worker_arguments(self, context: FrontendContext, placement: FrontendPlacement) -> list[str]:
        decode_servers = [f"{each.host}:{each.bootstrap_port}:{each.port}" for each in context.list_servers("decode")]
        return ["--vllm-url", _join_prefill_urls(context), "--decode", *decode_servers]

    @override
    def build_process(
        self, context: FrontendContext, placement: FrontendPlacement, execution: ExecutionContext
    ) -> FrontendSpec:
        spec = super().build_process(context, placement, execution)
        return replace(
            spec,
            command=(*_RUST_FRONT_COMMAND, *spec.command) if _RUST_FRONT_KEY in context.flags else spec.command,
            # TileRT 0.2 and later read the list from this variable.
            env={"TILERT_ROUTER_P_URLS": _join_prefill_urls(context)},
        )

    @override
    def format_arguments(self, flags: Flags, args: Mapping[str, Any]) -> list[str]:
        router_args = {key: value for key, value in args.items() if normalize_flag_name(key) != _RUST_FRONT_KEY}
        return super().format_arguments(flags, router_args)

    @override
    def list_fatal_log_patterns(self, context: FrontendContext) -> tuple[str, ...]:
        """If the Rust proxy fails, its supervisor relays to the Python router, which is not what the recipe asks."""
        return (r"\brs_front_sup FALLBACK: ",) if _RUST_FRONT_KEY in context.flags else ()

    @override
    def is_stateful(self, context: FrontendContext, step_env: Mapping[str, str]) -> bool:
        """It caches the tokens of prompts."""
        return True

    @override
    async def check_readiness(self, context: ProbeContext) -> PendingCondition | None:
        """The router lists no prefill workers. It starts once all workers have passed their own probes."""
        url = f"{context.url}/health"
        return None if (await context.fetch_json(url)).get("status") == "ok" else PendingCondition(url)
