"""Dynamo's request lifecycle spans, which a collector on the head node saves, as srt-slurm's jobs do by default."""

from orchestrator.config.services import ServiceConfig
from orchestrator.engines.context import ExecutionContext
from orchestrator.engines.ports import format_url
from orchestrator.frontends.registry import find_frontend
from orchestrator.model import placeholders
from orchestrator.model.instruments import EXPORTER_ROLE
from orchestrator.model.plan import Step
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.instruments import exporters
from orchestrator.planner.instruments.monitoring import has_default_monitoring
from orchestrator.planner.phases import DeploymentPlan

_COLLECTOR = "otel-collector"
# Where srt-slurm's `make setup` installs it.
_DEFAULT_BINARY = "otelcol-contrib"


def add_lifecycle_tracing(builder: PlanBuilder, deployment: DeploymentPlan) -> None:
    """Add the collector, and point Dynamo's steps in `builder` to it. Their own variables take precedence."""
    inputs, node = builder.inputs, builder.inputs.layout.head_node
    if (service := _find_collector(inputs)) is None:
        return
    if service.command:
        # The recipe runs it as an ordinary service, on OTLP's usual port unless it names another.
        port = str(service.options.get("port", 4317))
    else:
        port = builder.ports.prefer_port(node, service.options.get("port"), _COLLECTOR)
        builder.add_step(_build_collector_step(inputs, service, port, deployment), ExecutionContext())
    if not _runs_dynamo(inputs):
        return
    components = {name: worker.role for worker in deployment.workers if inputs.uses_dynamo for name in worker.steps}
    components |= {step.name: step.role for step in builder.steps.values() if step.role == "frontend"}
    for name, component in components.items():
        env = {
            "DYN_LIFECYCLE_TRACE_ENABLED": "1",
            "OTEL_EXPORT_ENABLED": "1",
            "OTEL_EXPORTER_OTLP_ENDPOINT": format_url(node, port),
            "OTEL_SERVICE_NAME": f"dynamo-{component}",
        }
        builder.steps[name] = replace(builder.steps[name], env=env | builder.steps[name].env)


def _runs_dynamo(inputs: PlanInputs) -> bool:
    frontend = find_frontend(inputs.recipe)
    return frontend is not None and frontend.runs_dynamo


def _find_collector(inputs: PlanInputs) -> ServiceConfig | None:
    """A declared service with the collector's name replaces the implied one."""
    declared = [service for service in inputs.recipe.services if _COLLECTOR in (service.name, service.type)]
    if not declared and _runs_dynamo(inputs) and inputs.layout.workers and has_default_monitoring(inputs):
        return ServiceConfig(name=_COLLECTOR, type="otel-collector")
    return next((service for service in declared if service.enabled and service.type == _COLLECTOR), None)


def _build_collector_step(inputs: PlanInputs, service: ServiceConfig, port: str, deployment: DeploymentPlan) -> Step:
    """Dynamo connects when it first has spans, and drops those that it cannot send, so no step waits for this one."""
    argv = [*exporters.BUILT_IN_PROGRAM, _COLLECTOR, "--port", port, "--directory", f"{placeholders.LOGS}/otel"]
    if binary := service.options.get("binary"):
        argv += ["--binary", exporters.resolve_binary(inputs, str(binary))]
    elif inputs.cluster.configs_dir:
        argv += ["--binary", f"{inputs.cluster.configs_dir}/{_DEFAULT_BINARY}"]
    return Step(
        name=_COLLECTOR,
        role=EXPORTER_ROLE,
        nodes=(inputs.layout.head_node,),
        argv=tuple(argv),
        env=service.env,
        log=f"service_{service.name}.out",
        after=deployment.setup_steps,
        critical=bool(service.critical),
    )
