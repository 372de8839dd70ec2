"""Dynamo's frontend with `--direct`. It connects to SGLang's gRPC listeners, and needs neither etcd nor sidecars."""

from collections import Counter
from collections.abc import Mapping
from typing import override

from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.requirements import WorkerRequirements
from orchestrator.frontends.base import FrontendSpec
from orchestrator.frontends.dynamo import DynamoFrontend
from orchestrator.frontends.static_router import count_servers
from orchestrator.model.records import replace
lazy from orchestrator.engines.context import DeploymentContext, ExecutionContext
lazy from orchestrator.frontends.context import FrontendContext, FrontendPlacement


class DynamoDirectFrontend(DynamoFrontend):
    name = "dynamo-direct"
    engine_names = ("sglang",)
    uses_dynamo = False
    generated_flags = ("direct", "direct-backend", "engine-url")

    @override
    def supports_engine(self, engine: EnginePlugin) -> bool:
        return engine.name in self.engine_names

    @override
    def build_worker_requirements(
        self, deployment: DeploymentContext, node: int, discovery_env: Mapping[str, str]
    ) -> WorkerRequirements:
        return WorkerRequirements(uses_native_grpc=True)

    @override
    def check_settings(self, context: FrontendContext) -> None:
        super().check_settings(context)
        profiling = context.deployment.recipe.profiling
        if profiling and profiling.type not in ("none", "nsys-time"):
            message = "its workers have no route that starts a profiler"
            raise context.make_error(message, "Use `nsys-time`.", ("profiling", "type"))

    @override
    def build_process(
        self, context: FrontendContext, placement: FrontendPlacement, execution: ExecutionContext
    ) -> FrontendSpec:
        spec = super().build_process(context, placement, execution)
        command = [*spec.command, "--direct", "--direct-backend", context.list_engine_names()[0]]
        for server in context.list_servers():
            command += ["--engine-url", server.url]
        return replace(spec, command=tuple(command), waits_for_workers=True)

    @override
    def count_instances(self, context: FrontendContext) -> Counter[str]:
        return count_servers(context)
