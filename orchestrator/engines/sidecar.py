"""Dynamo's sidecar: a process without GPUs that registers a native server with Dynamo, and calls it over gRPC."""

import math

from orchestrator.config.roles import ENGINE_TYPES, uses_sidecar
from orchestrator.engines.arguments import format_flags
from orchestrator.engines.errors import PlanError
from orchestrator.engines.specs import SidecarSpec
from orchestrator.model import placeholders
lazy from orchestrator.engines.context import DeploymentContext, WorkerContext


def format_sidecar_name(engine_step_name: str) -> str:
    return f"{engine_step_name}-sidecar"


def check_sidecar_settings(deployment: DeploymentContext) -> None:
    """Raise PlanError if the recipe asks for sidecars that cannot run."""
    recipe = deployment.recipe
    if not uses_sidecar(recipe):
        return
    roles = recipe.roles.get_present()
    at = next((("roles", name, "sidecar") for name, role in roles.items() if role.sidecar), ("dynamo", "sidecar"))
    if recipe.frontend.type != "dynamo":
        message = f"a sidecar registers with the dynamo frontend, and the frontend is {recipe.frontend.type}"
        raise PlanError(message, at=at, hint="Remove `sidecar`.")
    if not (deployment.dynamo.has_sidecars or recipe.dynamo.sidecar_binary):
        message = f"Dynamo {deployment.dynamo_version} has no sidecars"
        raise PlanError(message, at=at, hint="Pin Dynamo 1.5 or later in `dynamo.source`, or 1.7 for TRT-LLM.")
    for name, role in roles.items():
        if role.sidecar is False:
            message = f"{name} has `sidecar: false`, but the job runs with sidecars"
            raise PlanError(message, at=("roles", name, "sidecar"), hint="Give every role the same value.")
        if not ENGINE_TYPES[engine_type := recipe.get_engine(role).type].has_sidecar:
            raise PlanError(f"Dynamo has no sidecar for {engine_type}", at=at, hint="Remove `sidecar`.")


def build_sidecar_command(context: WorkerContext, sidecar: SidecarSpec) -> tuple[str, ...]:
    settings = context.deployment.recipe.dynamo
    module = f"dynamo.{context.settings.type}.sidecar"
    program = (settings.sidecar_binary,) if settings.sidecar_binary else ("python3", "-m", module)
    flags = {"grpc-endpoint": f"127.0.0.1:{sidecar.grpc_port}"} | sidecar.flags
    return (*program, *format_flags(flags), *settings.sidecar_args)


def build_sidecar_preamble(context: WorkerContext, sidecar: SidecarSpec, nodes: tuple[int, ...]) -> tuple[str, ...]:
    """Return shell commands that wait for the engine, since a sidecar's own timeout is shorter than a model's load."""
    commands = []
    if len(nodes) > 1 and not sidecar.runs_on_followers:
        # srun ends a step when one of its tasks exits.
        leader = placeholders.format_host(nodes[0])
        commands.append(f'[ "$SLURMD_NODENAME" = {leader} ] || exec sleep infinity')
    # A test connection could get the port as its own source port, which would make the engine's bind fail.
    pattern = f"^ *[0-9]+: [0-9A-F]+:$(printf %04X {sidecar.grpc_port}) [0-9A-F]+:0000 0A "
    body = "sleep 0.5"
    if timeout_s := context.deployment.recipe.dynamo.sidecar_startup_timeout:
        message = f"error: the engine did not open gRPC port {sidecar.grpc_port} within sidecar_startup_timeout"
        body = f'[ "$SECONDS" -lt {math.ceil(timeout_s)} ] || {{ echo "{message}" >&2; exit 1; }}; {body}'
    return (*commands, f'until grep -qsE "{pattern}" /proc/net/tcp /proc/net/tcp6; do {body}; done')
