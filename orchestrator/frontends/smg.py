"""Shepherd Model Gateway. It connects to HTTP and gRPC workers, and TokenSpeed's workers connect to it over ZMQ."""

from collections import Counter
from collections.abc import Mapping
from typing import override

from orchestrator.engines.arguments import Flags
from orchestrator.engines.requirements import ServerSpec, WorkerRequirements
from orchestrator.engines.specs import InspectionSpec, ProgramSpec
from orchestrator.frontends.static_router import StaticRouter, count_servers
lazy from orchestrator.engines.context import DeploymentContext, ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext


def _uses_zmq(context: FrontendContext) -> bool:
    return any(server.scheme == "tcp" for server in context.list_servers())


class SmgFrontend(StaticRouter):
    name = "smg"
    engine_names = ("sglang", "vllm", "trtllm", "tokenspeed", "atom")
    command = ("smg", "launch")
    log_label = "smg"
    sets_process_title = True
    has_native_build = True
    inspection = InspectionSpec(
        package="smg",
        distribution="smg",
        recorded_distributions=("smg",),
        programs=(ProgramSpec(name="smg launch", parser_functions=("smg.launch_router:parse_router_args",)),),
    )

    @override
    def build_worker_requirements(
        self, deployment: DeploymentContext, node: int, discovery_env: Mapping[str, str]
    ) -> WorkerRequirements:
        return WorkerRequirements(handshake_node=node)

    @override
    def check_deployment(self, context: FrontendContext) -> None:
        engine_name = context.require_single_engine()
        if _uses_zmq(context) and (backend := context.flags.get("backend", engine_name)) != engine_name:
            message = f"--backend is {backend}, and the workers run {engine_name}"
            raise context.make_error(message, "Remove it.", context.locate_flag("backend"))
        if not context.is_disaggregated:
            return
        if engine_name == "trtllm":
            raise context.make_error("it cannot disaggregate TRT-LLM", "Use the trtllm_serve or the dynamo frontend.")
        if engine_name == "vllm" and any(server.scheme != "grpc" for server in context.list_servers()):
            hint = "Set `grpc: true` in both roles' `args`, or use the vllm-router frontend."
            raise context.make_error("it disaggregates vLLM only over gRPC", hint)

    @override
    def allows_replicas(self, context: FrontendContext) -> bool:
        return not _uses_zmq(context)

    @override
    def waits_for_workers(self, context: FrontendContext) -> bool:
        """A ZMQ worker finishes its start only after its handshake with the gateway."""
        return not _uses_zmq(context)

    @override
    def get_bootstrap_port(self, server: ServerSpec) -> str | None:
        """A ZMQ worker reports its port in the handshake."""
        return None if server.scheme == "tcp" else server.bootstrap_port

    @override
    def build_default_flags(self, context: FrontendContext, execution: ExecutionContext) -> Flags:
        """With ZMQ workers the gateway tokenizes, so it needs the model."""
        if not _uses_zmq(context):
            return {}
        model = context.flags.get("model", context.unpinned_hub_id or execution.model_directory)
        model_name = context.deployment.model_name
        roles = context.deployment.recipe.roles.get_present()
        tokenizers = (context.parse_role_args(role).get_value("tokenizer") for role in roles)
        return {
            "backend": context.list_engine_names()[0],
            "model": model,
            "tokenizer-path": next(filter(None, tokenizers), None),
            "model-alias": None if model == model_name else f"{model_name}={model}",
        }

    @override
    def count_instances(self, context: FrontendContext) -> Counter[str]:
        """Each data-parallel rank of a disaggregated ZMQ worker is listed, unless `--ROLE-dp-aware` is `false`."""
        counts = count_servers(context)
        if _uses_zmq(context) and context.is_disaggregated:
            for role in ("prefill", "decode"):
                if context.flags.get(f"{role}-dp-aware") != "false":
                    counts[role] = sum(server.dp_size for server in context.list_servers(role))
        return counts
