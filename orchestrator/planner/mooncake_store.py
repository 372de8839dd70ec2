"""The `mooncake-store` service, which lends a node's memory to the pool."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from orchestrator.engines.errors import PlanError
from orchestrator.model import placeholders
from orchestrator.model.containers import RUNTIME_MOUNT
from orchestrator.model.plan import ReadinessProbe
from orchestrator.model.records import replace
from orchestrator.planner.mooncake import find_master
from orchestrator.planner.service_context import ServiceContext, ServiceProgram
lazy from orchestrator.in_image.mooncake_egm_store import READY_MESSAGE

# Mooncake mounts an EGM segment only over NVLink, and such a store registers by a peer-to-peer handshake.
_STORE_COMMAND = ("python", "-m", "mooncake.mooncake_store_service")
_EGM_CLIENT_CONFIG = {"protocol": "nvlink", "metadata_server": "P2PHANDSHAKE"}
_EGM_TIMEOUT_S = 600
# The script's timeout expires this much before the probe's, because its message names the sockets.
_PROBE_MARGIN_S = 60


class _EgmOptions(Struct, frozen=True, forbid_unknown_fields=True):
    lend_gib_per_socket: Annotated[int, Meta(gt=0)]
    reserve_gib_per_socket: Annotated[int, Meta(ge=0)] = 64
    min_lend_gib: Annotated[int, Meta(gt=0)] = 32
    sockets: Literal["auto"] | Annotated[frozenset[Annotated[int, Meta(ge=0)]], Meta(min_length=1)] = "auto"
    reclaim_page_cache: bool = True
    local_buffer_size: Annotated[int, Meta(ge=0)] = 16 << 20


def configure_mooncake_store(context: ServiceContext) -> ServiceProgram:
    master = context.prerequisites.mooncake
    if not master and context.builder.collector.errors and find_master(context.builder.inputs.recipe):
        return ServiceProgram(command=_STORE_COMMAND)  # The master has an error of its own.
    if not master:
        raise PlanError(
            f"service {context.service.name} has no master", at=context.at, hint="Add a mooncake-master service."
        )
    program = ServiceProgram(
        command=_STORE_COMMAND,
        default_env={"MOONCAKE_LOCAL_HOSTNAME": placeholders.format_ip(context.node)},
        generated_env=master.env,
    )
    if context.service.options.get("egm") is None:
        return program
    options, readiness = _parse_egm_options(context), context.service.readiness
    timeout_s = max(int(readiness.timeout_seconds) - _PROBE_MARGIN_S, 1) if readiness else _EGM_TIMEOUT_S
    command = (
        "python3",
        f"{RUNTIME_MOUNT}/mooncake_egm_store.py",
        "supervise",
        f"--lend-gib-per-socket={options.lend_gib_per_socket}",
        f"--reserve-gib-per-socket={options.reserve_gib_per_socket}",
        f"--min-lend-gib={options.min_lend_gib}",
        f"--sockets={options.sockets if options.sockets == 'auto' else ','.join(map(str, sorted(options.sockets)))}",
        f"--local-buffer-size={options.local_buffer_size}",
        f"--startup-timeout={timeout_s}",
        *(() if options.reclaim_page_cache else ("--no-reclaim-page-cache",)),
    )
    return replace(
        program,
        command=command,
        generated_env=master.env | {"MOONCAKE_TE_META_DATA_SERVER": _EGM_CLIENT_CONFIG["metadata_server"]},
        ready=(ReadinessProbe(kind="log", target=READY_MESSAGE, timeout_s=timeout_s + _PROBE_MARGIN_S),),
    )


def _parse_egm_options(context: ServiceContext) -> _EgmOptions:
    service, at = context.service, (*context.at, "options", "egm")

    def make_error(message: str, hint: str) -> PlanError:
        return PlanError(f"service {service.name}: egm: {message}", at=at, hint=hint)

    try:
        options = msgspec.convert(service.options["egm"], _EgmOptions)
    except msgspec.ValidationError as error:
        raise make_error(str(error), f"Its keys are {', '.join(_EgmOptions.__struct_fields__)}.") from None
    if options.lend_gib_per_socket < options.min_lend_gib:
        raise make_error(f"lend_gib_per_socket is below min_lend_gib, {options.min_lend_gib}", "Raise it.")
    if service.command or service.args or context.worker or not context.execution.container:
        raise make_error(
            "it runs its own command in a container, once on each node", "Remove `command`, `args` and `per`."
        )
    master = find_master(context.builder.inputs.recipe)
    client_config = (master.options.get("store_config") if master else None) or {}
    for key, value in _EGM_CLIENT_CONFIG.items():
        if client_config.get(key) != value:
            hint = f"Set `{key}: {value}` in the `store_config` of the mooncake-master service."
            raise make_error("the workers could not reach its segments", hint)
    return options
