"""vLLM's KV connectors: the value of `--kv-transfer-config`, and the listeners that it needs."""

import json
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from msgspec import Struct

from orchestrator.engines.arguments import format_compact_json, format_value, normalize_flags
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import LMCACHE_PORT
from orchestrator.engines.requirements import ServerSpec
from orchestrator.engines.tilert import TILERT_CONNECTORS, build_handoff_fields, has_tilert_handoff
from orchestrator.model.records import replace
lazy from orchestrator.engines.context import WorkerContext

_EXTRA_KEY = "kv_connector_extra_config"
_MORIIO, _MOONCAKE = "MoRIIOConnector", "MooncakeConnector"
# Without a `kv_role`, prefill produces and decode consumes.
_PRESETS: dict[str, dict[str, Any]] = {
    "nixl": {"kv_connector": "NixlConnector", "kv_role": "kv_both"},
    "mooncake": {"kv_connector": _MOONCAKE},
    "moriio": {"kv_connector": _MORIIO},
    "lmcache": {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"},
    "lmcache-mp": {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        _EXTRA_KEY: {"lmcache.mp.host": "tcp://localhost", "lmcache.mp.port": LMCACHE_PORT},
    },
    "kvbm": {
        "kv_connector": "DynamoConnector",
        "kv_connector_module_path": "kvbm.vllm_integration.connector",
        "kv_role": "kv_both",
    },
}
# These only move blocks from prefill to decode. Any other connector may keep them in another tier.
_TRANSFER_CLASSES = frozenset(("NixlConnector", _MOONCAKE, _MORIIO))
# vLLM requires a port even when it has no router to register with.
_UNUSED_DISCOVERY_ADDRESS = ("", "36367")


class KvConnector(Struct, frozen=True, kw_only=True):
    text: str | None = None
    """The value of `--kv-transfer-config`, as the recipe wrote it."""
    config: dict[str, Any] = {}
    """Empty if `text` is not a JSON object."""
    is_moriio: bool = False
    """The recipe names `moriio`, so `config` is a template that gets each process's addresses."""

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(str(entry["kv_connector"]) for entry in _walk_connectors(self.config) if "kv_connector" in entry)

    @property
    def may_store_blocks(self) -> bool:
        return self.text is not None and not (self.classes and _TRANSFER_CLASSES.issuperset(self.classes))


def resolve_connector(context: WorkerContext) -> KvConnector:
    """A role's `kv-transfer-config` overrides its `connector`, which overrides the engine's.

    The engine's is for the transfer from prefill to decode, so an aggregated `vllm serve` does not get it.
    """
    flags = normalize_flags(context.role.args)
    uses_default = context.launch_mode != "native" or context.placement.role != "agg"
    name = format_value(flags.get("connector") or (uses_default and context.settings.connector) or "none")
    text = format_value(flags.get("kv-transfer-config", name))
    if text.lower() in ("none", "null"):
        return KvConnector()
    if preset := _PRESETS.get(text.lower()):
        text = json.dumps(preset | {"kv_role": preset.get("kv_role", _get_kv_role(context))})
    try:
        config = json.loads(text)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        if "kv-transfer-config" not in flags:
            message = f"the connector `{text[:60]}` is neither a known name nor a JSON object"
            raise _make_error(context, message, f"Use {', '.join(_PRESETS)} or none.")
        # The checks report it, and a check can be waived.
        config = {}
    connector = KvConnector(text=text, config=config, is_moriio=name.lower() == "moriio")
    requirements = context.deployment.requirements
    if connector.is_moriio and requirements.moriio_routing is None:
        raise _make_error(context, "this frontend cannot pair MoRI-IO workers", "Use vllm-router or atomesh.")
    if name.lower() == "mooncake" and _MOONCAKE in connector.classes and not requirements.has_mooncake_bootstrap:
        raise _make_error(context, "this frontend cannot pair Mooncake workers", "Use vllm-router or atomesh.")
    return connector


def bind_connector(
    context: WorkerContext, connector: KvConnector, server: ServerSpec
) -> tuple[ServerSpec, str | None, dict[str, str]]:
    """Allocate one process's listeners. Return `server` with them, its `--kv-transfer-config` and its variables."""
    ports, placement = context.deployment.ports, context.placement
    # Each rank adds its index to the ports that it is given.
    server = replace(server, handshake_port=ports.allocate_port(server.node, placement.gpu_count))
    if connector.is_moriio:
        server = replace(server, notify_port=ports.allocate_port(server.node, placement.gpu_count))
        config, is_read_mode = _bind_moriio(context, connector, server)
        return replace(server, is_read_mode=is_read_mode), json.dumps(config), {}
    env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": server.host, "VLLM_NIXL_SIDE_CHANNEL_PORT": server.handshake_port or ""}
    has_bootstrap = _MOONCAKE in connector.classes and context.deployment.requirements.has_mooncake_bootstrap
    if has_bootstrap and placement.role == "prefill":
        # The leader runs the bootstrap server for all ranks, except with external load balancing.
        if "data-parallel-external-lb" in normalize_flags(context.role.args):
            port = ports.allocate_port(server.node)
        else:
            port = ports.get_named_port(placement.leader_node, f"{placement.name}-bootstrap")
        server, env["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = replace(server, bootstrap_port=port), port
    return server, _bind_tilert(context, connector) if has_tilert_handoff(context) else connector.text, env


def _bind_moriio(context: WorkerContext, connector: KvConnector, server: ServerSpec) -> tuple[dict[str, Any], bool]:
    """Return the configuration, and its `read_mode`."""
    config = deepcopy(connector.config)
    entry = _find_only_entry(context, config, (_MORIIO,))
    if entry.setdefault("kv_role", role := _get_kv_role(context)) != role:
        raise _make_error(context, f"{_MORIIO} has the kv_role {entry['kv_role']}", f"Use {role}, or remove it.")
    requirements = context.deployment.requirements
    address = requirements.discovery_address if requirements.moriio_routing == "discovery" else None
    proxy_ip, proxy_port = address or _UNUSED_DISCOVERY_ADDRESS
    fields = {
        "proxy_ip": proxy_ip,
        "proxy_ping_port": proxy_port,
        "http_port": server.port,
        # vLLM's own guess may be another interface.
        "host_ip": server.host,
        "handshake_port": server.handshake_port,
        "notify_port": server.notify_port,
    }
    extra = _add_fields(context, entry, fields)
    if not isinstance(extra.setdefault("read_mode", True), bool):
        raise _make_error(context, f"read_mode is {extra['read_mode']!r}", "Write true or false, without quotes.")
    return config, extra["read_mode"]


def _bind_tilert(context: WorkerContext, connector: KvConnector) -> str:
    config = deepcopy(connector.config)
    _add_fields(context, _find_only_entry(context, config, TILERT_CONNECTORS), build_handoff_fields(context))
    return format_compact_json(config)


def _add_fields(context: WorkerContext, entry: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Add `fields` to the extra configuration of `entry`, and return that configuration."""
    extra = entry.get(_EXTRA_KEY) or {}
    if not isinstance(extra, dict):
        raise _make_error(context, f"{_EXTRA_KEY} is not a JSON object", "Write its keys and values.")
    # A port is allocated in any case, and nothing else in a recipe depends on its number.
    if conflicts := [key for key in fields if not key.endswith("_port") and extra.get(key, fields[key]) != fields[key]]:
        raise _make_error(context, f"the connector's {conflicts[0]} follows from the topology", "Remove it.")
    entry[_EXTRA_KEY] = extra = extra | fields
    return extra


def _find_only_entry(context: WorkerContext, config: dict[str, Any], classes: tuple[str, ...]) -> dict[str, Any]:
    entries = [entry for entry in _walk_connectors(config) if entry.get("kv_connector") in classes]
    if len(entries) != 1:
        message = f"kv-transfer-config has {len(entries)} connectors of the class {' or '.join(classes)}"
        raise _make_error(context, message, "Give exactly one, alone or in a MultiConnector.")
    return entries[0]


def _walk_connectors(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `config`, and then the connectors inside it."""
    yield config
    extra = config.get(_EXTRA_KEY)
    children = extra.get("connectors") if isinstance(extra, dict) else None
    for child in children if isinstance(children, list) else ():
        if isinstance(child, dict):
            yield from _walk_connectors(child)


def _get_kv_role(context: WorkerContext) -> str:
    return "kv_producer" if context.placement.role == "prefill" else "kv_consumer"


def _make_error(context: WorkerContext, message: str, hint: str) -> PlanError:
    flags = normalize_flags(context.role.args)
    if flag := next((name for name in ("kv-transfer-config", "connector") if name in flags), None):
        return context.make_flag_error(flag, message, hint)
    return context.make_setting_error("connector", message, hint)
