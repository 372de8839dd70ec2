"""ATOM's router, in front of ATOM workers or of vLLM workers with the Mooncake or the MoRI-IO connector."""

from collections.abc import Mapping
from typing import override

from orchestrator.engines.arguments import Flags, format_compact_json, format_json_port
from orchestrator.engines.requirements import WorkerRequirements
from orchestrator.frontends import vllm_connectors
from orchestrator.frontends.static_router import StaticRouter
from orchestrator.frontends.vllm_connectors import MOONCAKE, MORIIO, is_read_mode, uses_connector
lazy from orchestrator.engines.context import DeploymentContext, ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext

# With these the router requests /server_info and /kv_event_sources, which only ATOM serves.
_ATOM_ONLY_FLAGS = ("dp-aware", "dp-aware-prefill-only", "kv-events")


class AtomeshFrontend(StaticRouter):
    name = "atomesh"
    engine_names = ("atom", "vllm")
    command = ("atomesh", "launch")
    generated_flags = ("backend", "vllm-kv-connector", "vllm-moriio-peers")
    log_label = "atomesh"

    @override
    def build_worker_requirements(
        self, deployment: DeploymentContext, node: int, discovery_env: Mapping[str, str]
    ) -> WorkerRequirements:
        return WorkerRequirements(moriio_routing="static", has_mooncake_bootstrap=True)

    @override
    def check_deployment(self, context: FrontendContext) -> None:
        if context.require_single_engine() == "vllm":
            _check_vllm_workers(context)
        elif len({server.scheme for server in context.list_servers()}) > 1:
            message = "it uses gRPC for all workers or for none, and only one role serves it"
            raise context.make_error(message, "Set `grpc-mode` in both roles, or in neither.", ("roles",))

    @override
    def allows_replicas(self, context: FrontendContext) -> bool:
        return context.list_engine_names() == ["atom"]

    @override
    def build_default_flags(self, context: FrontendContext, execution: ExecutionContext) -> Flags:
        engine_name = context.list_engine_names()[0]
        flags: Flags = {"backend": engine_name}
        if uses_connector(context, MORIIO):
            flags["vllm-kv-connector"] = "moriio-read" if is_read_mode(context) else "moriio-write"
            flags["vllm-moriio-peers"] = None if is_read_mode(context) else _format_peers(context)
        # Without a path the router would download the tokenizer of the name that a worker serves.
        if engine_name == "vllm" and "tokenizer-path" not in context.flags:
            flags["model-path"] = execution.model_directory
        return flags


def _format_peers(context: FrontendContext) -> str:
    peers = [
        {
            "url": server.url,
            "host": server.host,
            "handshake_port": format_json_port(server.handshake_port or "null"),
            "notify_port": format_json_port(server.notify_port or "null"),
            "tp_size": context.parse_role_args(role).get_size("tp"),
            "dp_size": context.parse_role_args(role).get_size("dp"),
        }
        for role in ("prefill", "decode")
        for server in context.list_servers(role)
    ]
    return format_compact_json(peers)


def _check_vllm_workers(context: FrontendContext) -> None:
    if flag := next((flag for flag in _ATOM_ONLY_FLAGS if flag in context.flags), None):
        raise context.make_error(f"--{flag} needs ATOM workers", "Remove it.", context.locate_flag(flag))
    for name, role in context.deployment.recipe.roles.get_present().items():
        if role.kv_events:
            raise context.make_error("it cannot read vLLM's KV events", "Remove it.", ("roles", name, "kv_events"))
    if uses_connector(context, MORIIO):
        _check_moriio_workers(context)
    elif uses_connector(context, MOONCAKE):
        vllm_connectors.check_mooncake(context, allows_rank_servers=True)
        _require_one_decode_server(context)
    else:
        hint = "Set `engine.connector` to `mooncake` or `moriio`, or use the vllm-router frontend."
        raise context.make_error(f"its vLLM workers need {MOONCAKE} or {MORIIO}", hint)


def _require_one_decode_server(context: FrontendContext) -> None:
    if context.parse_role_args("decode").is_enabled("data-parallel-external-lb"):
        message = "a vLLM decode worker must balance its own data-parallel ranks"
        raise context.make_error(message, "Remove `data-parallel-external-lb`.", ("roles", "decode", "args"))


def _check_moriio_workers(context: FrontendContext) -> None:
    vllm_connectors.check_moriio(context)
    for role in ("prefill", "decode"):
        vllm_connectors.reject_restart(context, role, "the router's list of MoRI-IO peers is static")
    prefill, decode = map(context.parse_role_args, ("prefill", "decode"))
    requirements = {
        "the same `tensor-parallel-size` in both roles": prefill.get_size("tp") == decode.get_size("tp"),
        "a `data-parallel-size` of 1 in prefill": prefill.get_size("dp") == 1,
    }
    if is_read_mode(context):
        requirements["a `data-parallel-size` of 1 in decode"] = decode.get_size("dp") == 1
    else:
        _require_one_decode_server(context)
        requirements["a `pipeline-parallel-size` of 1 in decode"] = decode.get_size("pp") == 1
        requirements["each worker on one node"] = all(len(each.placement.nodes) == 1 for each in context.endpoints)
    if unmet := [text for text, is_met in requirements.items() if not is_met]:
        message = f"MoRI-IO's {'read' if is_read_mode(context) else 'write'} mode needs {' and '.join(unmet)}"
        raise context.make_error(message, "Change the roles, or use the vllm-router frontend.", ("roles",))
