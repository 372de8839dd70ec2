"""Turns the processes that a frontend needs beside its workers into steps."""

from collections.abc import Sequence
lazy from importlib import resources

from orchestrator.config.services import ServiceConfig
from orchestrator.engines.errors import PlanError
from orchestrator.frontends.base import CompanionSpec
from orchestrator.model import placeholders
from orchestrator.model.containers import RUNTIME_MOUNT
from orchestrator.model.plan import Step
from orchestrator.model.records import replace
from orchestrator.planner import services
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.phases import Prerequisites
from orchestrator.planner.service_context import SERVICE_MASK_VARIABLE


def add_companion_services(
    builder: PlanBuilder, service_type: str, companions: Sequence[CompanionSpec], prerequisites: Prerequisites
) -> list[str]:
    """Add each `service` companion with the settings of the recipe's service of that type. Return the steps' names."""
    inputs = builder.inputs
    service = _find_service(builder, service_type, companions)
    execution = builder.containers.resolve_auxiliary(
        service.container or inputs.recipe.frontend.container_image, service.name
    )
    names: list[str] = []
    for companion in companions:
        node, expanded = companion.node, services.expand_singleton(inputs, service, companion.node, prerequisites)
        env = companion.env | expanded.env
        if 0 < len(companion.gpus) < inputs.layout.gpus_per_node:
            env[SERVICE_MASK_VARIABLE] = ",".join(map(str, companion.gpus))
        name = f"service-{service.name}.{len(names)}"
        log = f"service_{service.name}_{placeholders.format_host(node)}_{companion.name}.out"
        step = replace(
            services.build_service_step(expanded, name, "service", node, log, companion.argv),
            env=env,
            after=prerequisites.after,
            ready=(companion.ready,),
            critical=service.critical is not False,
        )
        names.append(builder.add_step(step, execution))
    return names


def _find_service(builder: PlanBuilder, service_type: str, companions: Sequence[CompanionSpec]) -> ServiceConfig:
    """Return the recipe's service, or a default one. Raise PlanError if it conflicts with `companions`."""
    inputs = builder.inputs
    declared = [service for service in inputs.recipe.services if service.type == service_type]
    if not declared:
        return ServiceConfig.from_data({"name": service_type, "type": service_type})
    enabled = [service for service in declared if service.enabled]
    if len(enabled) != 1:
        raise PlanError(
            f"the frontend needs one {service_type} service, and {len(enabled)} are enabled",
            at=services.locate_service(inputs, declared[-1]),
            hint="Keep one enabled, or remove them all to get the default one.",
        )
    service, at = enabled[0], services.locate_service(inputs, enabled[0])
    services.check_options(builder, service)
    if service.nodes or (service.placement and service.placement.node not in (None, "decode")):
        raise PlanError(
            f"service {service.name} runs beside each decode server",
            at=(*at, "placement"),
            hint="Remove its placement.",
        )
    generated_flags = {argument.partition("=")[0] for argument in companions[0].argv[1:]}
    for argument in (*service.command, *service.args):
        if (flag := argument.partition("=")[0]) in generated_flags:
            message = f"{flag} of service {service.name} follows from the topology"
            raise PlanError(message, at=(*at, "args"), hint="Remove it.")
    return service


def add_worker_proxy(builder: PlanBuilder, companion: CompanionSpec, prerequisites: Prerequisites) -> str:
    """Add a `worker_proxy` companion, and return its step's name."""
    execution = builder.containers.resolve_auxiliary(None, "router")
    script, *arguments = companion.argv
    if execution.container:
        path = f"{RUNTIME_MOUNT}/{script}"
    else:
        path = f"{execution.log_directory}/{script}"
        builder.files[script] = resources.read_text("orchestrator.in_image", script)
    step = Step(
        name=companion.name,
        role="service",
        nodes=(companion.node,),
        argv=("python3", path, *arguments),
        log=f"{placeholders.format_host(companion.node)}_{companion.name}.out",
        after=prerequisites.after,
        ready=(companion.ready,),
    )
    return builder.add_step(step, execution)
