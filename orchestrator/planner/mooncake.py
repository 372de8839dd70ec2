"""Mooncake's master, and how workers and stores find it."""

import json
import os
import re

from orchestrator.config.recipe import Recipe
from orchestrator.config.services import ServiceConfig
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.context import WorkerContext
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import PortAllocator
from orchestrator.engines.registry import ENGINES
from orchestrator.engines.specs import ProcessSpec
from orchestrator.model import placeholders
from orchestrator.model.plan import ReadinessProbe
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.phases import MooncakeMaster

DEFAULT_PORTS = ("8700", "8701")
"""The RPC port and the metadata port of a master whose command slurmserve does not build."""

_READY_TIMEOUT_S = 120.0
_PORT_FLAGS = ("port", "http_metadata_server_port", "metrics_port")
_MASTER_PROGRAM = "mooncake_master"
_MASTER_FLAGS = (
    "--enable_http_metadata_server=true",
    "--eviction_high_watermark_ratio=0.9",
    "--default_kv_lease_ttl=10000",
    "--rpc_thread_num=16",
    "--enable_metric_reporting=true",
)


def parse_external_master(address: str) -> MooncakeMaster:
    host, _, port = re.sub(r"^\w+://", "", address).partition(":")
    return MooncakeMaster(host, port or DEFAULT_PORTS[0], DEFAULT_PORTS[1])


def allocate_master(
    allocator: PortAllocator, service: ServiceConfig, node: int, at: KeyPath
) -> tuple[MooncakeMaster, tuple[str, ...]]:
    """Return the master's addresses and its command. A port that the service's own arguments name is kept.

    A `command` is complete, and gets no further flags, unless it is only the path of the master's executable.
    Like srt-slurm's own master, it listens on port 8700 unless it names another.
    """
    user_ports = _find_port_flags((*service.command, *service.args))
    is_executable = [os.path.basename(word) for word in service.command] == [_MASTER_PROGRAM]
    if service.command and ("port" in user_ports or not is_executable):
        if "port" not in user_ports:
            user_ports = dict(zip(_PORT_FLAGS, map(int, DEFAULT_PORTS), strict=False)) | user_ports
        ports = {flag: allocator.reserve_port(node, port, "mooncake", at=at) for flag, port in user_ports.items()}
        # Such a master may run no metadata server, and then has only its RPC port to probe.
        metadata_port = ports.get("http_metadata_server_port", ports["port"])
        return MooncakeMaster(placeholders.format_ip(node), ports["port"], metadata_port), ()
    ports = {
        flag: allocator.reserve_port(node, user_ports[flag], "mooncake", at=at)
        if flag in user_ports
        else allocator.allocate_port(node)
        for flag in _PORT_FLAGS
    }
    master = MooncakeMaster(placeholders.format_ip(node), ports["port"], ports["http_metadata_server_port"])
    return master, (_MASTER_PROGRAM, *(f"--{flag}={port}" for flag, port in ports.items()), *_MASTER_FLAGS)


def _find_port_flags(argv: tuple[str, ...]) -> dict[str, int]:
    """`rpc_port` is the newer name of `port`."""
    matches = re.findall(r"--(?:rpc_)?(\w*port)[= ](\d{1,5})\b", " ".join(argv))
    return {flag: int(port) for flag, port in matches}


def build_probes(master: MooncakeMaster) -> tuple[ReadinessProbe, ...]:
    return tuple(
        ReadinessProbe(kind="tcp", target=f"{master.host}:{port}", timeout_s=_READY_TIMEOUT_S)
        for port in dict.fromkeys((master.port, master.metadata_port))
    )


def configure_client(
    builder: PlanBuilder, context: WorkerContext, process: ProcessSpec, master: MooncakeMaster
) -> dict[str, str]:
    """Return the variables that point one process to `master`, and add the file that its engine reads."""
    service = find_master(builder.inputs.recipe)
    options, role = service.options if service else {}, context.role
    engine = ENGINES[context.settings.type]
    file = engine.build_store_config(context, options.get("store_config") or {})
    if file is None:
        if role.mooncake_store_config and engine.mooncake_pool_keys:
            raise _make_role_error(context, "the role has no Mooncake Store connector", "Add one, or remove the key.")
        return master.env
    values = file.values | role.mooncake_store_config | {"master_server_address": master.address}
    if file.needs_metadata_server:
        values.setdefault("metadata_server", master.env["MOONCAKE_TE_META_DATA_SERVER"])
    name, role_suffix = file.name, f"_{context.placement.role}"
    if role.mooncake_store_config:
        name = name.removesuffix(role_suffix) + role_suffix
    if devices := options.get("device_names_by_gpu"):
        if "device_name" in role.mooncake_store_config:
            raise _make_role_error(context, "device_name conflicts with device_names_by_gpu", "Keep one of them.")
        values["device_name"] = ",".join(dict.fromkeys(devices[gpu] for gpu in process.gpus))
        name += f"_gpu{'-'.join(map(str, process.gpus))}"
    builder.files[f"{name}.json"] = json.dumps(values, indent=2)
    return master.env | {file.variable: f"{context.execution.log_directory}/{name}.json"}


def find_master(recipe: Recipe) -> ServiceConfig | None:
    return next((service for service in recipe.services if service.enabled and service.type == "mooncake-master"), None)


def check_role_config(context: WorkerContext) -> None:
    """Raise PlanError if the role's `mooncake_store_config` cannot take effect."""
    config, engine = context.role.mooncake_store_config, ENGINES[context.settings.type]
    if not config:
        return
    if not engine.mooncake_pool_keys:
        raise _make_role_error(context, f"{engine.display_name} does not read it", "Use the role's `env`.")
    if find_master(context.deployment.recipe) is None:
        raise _make_role_error(context, "the recipe has no Mooncake master", "Add a mooncake-master service.")
    if keys := [key for key in engine.mooncake_pool_keys if key in config]:
        hint = "Set it in the `store_config` of the mooncake-master service."
        raise _make_role_error(context, f"{keys[0]} must be the same for every client", hint)


def _make_role_error(context: WorkerContext, message: str, hint: str) -> PlanError:
    at = ("roles", context.placement.role, "mooncake_store_config")
    return PlanError(f"{context.placement.role}: mooncake_store_config: {message}", at=at, hint=hint)


def check_master_options(builder: PlanBuilder, service: ServiceConfig, at: KeyPath) -> None:
    if not isinstance(service.options.get("store_config") or {}, dict):
        raise PlanError("store_config is not a map", at=(*at, "options"), hint="Write its keys and values.")
    devices, gpu_count = service.options.get("device_names_by_gpu"), builder.inputs.layout.gpus_per_node
    are_names = isinstance(devices, list) and all(isinstance(n, str) and re.fullmatch(r"[^\s,]+", n) for n in devices)
    if devices and not (are_names and len(devices) == gpu_count):
        raise PlanError(
            f"device_names_by_gpu is not a list of {gpu_count} device names",
            at=(*at, "options", "device_names_by_gpu"),
            hint="Name one RDMA device for each GPU of a node.",
        )
