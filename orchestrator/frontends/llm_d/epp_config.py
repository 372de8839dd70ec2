"""Checks `frontend.epp_config`, and completes it with the job's addresses."""

import copy
from typing import Any

from orchestrator.config.yaml_tree import get_nested
lazy from orchestrator.frontends.context import FrontendContext

type Plugin = dict[str, Any]

_KEY = ("frontend", "epp_config")
# A recipe's configuration may refer to this name, which srt-slurm gives the plug-in.
_DISCOVERY_PLUGIN = "srtctl-file-discovery"
_ALWAYS_DECIDER = "always-disagg-pd-decider"
_PREFIX_PRODUCER = "precise-prefix-cache-producer"
_TOKEN_PRODUCER = "token-producer"
# The weights of llm-d's guide for deployments without Kubernetes.
_LOAD_SCORERS = {"queue-scorer": 2, "kv-cache-utilization-scorer": 2}
_ALL_SCORERS = _LOAD_SCORERS | {"prefix-cache-scorer": 3, "no-hit-lru-scorer": 2}


def _build_default_config(is_disaggregated: bool) -> dict[str, Any]:
    profiles = {"prefill": _ALL_SCORERS, "decode": _LOAD_SCORERS} if is_disaggregated else {"default": _ALL_SCORERS}
    plugins: list[Plugin] = [{"type": scorer} for scorer in _ALL_SCORERS]
    if is_disaggregated:
        plugins += [{"type": name} for name in ("prefill-filter", "decode-filter", _ALWAYS_DECIDER)]
        plugins.append({"type": "disagg-profile-handler", "parameters": {"deciders": {"prefill": _ALWAYS_DECIDER}}})
    return {
        "plugins": plugins,
        "schedulingProfiles": [
            {
                "name": name,
                "plugins": [
                    *([{"pluginRef": f"{name}-filter"}] if is_disaggregated else []),
                    *({"pluginRef": scorer, "weight": weight} for scorer, weight in scorers.items()),
                ],
            }
            for name, scorers in profiles.items()
        ],
    }


def _get_config(context: FrontendContext) -> dict[str, Any]:
    config = context.settings.epp_config
    return _build_default_config(context.is_disaggregated) if config is None else config


def _list_plugins(config: dict[str, Any], plugin_type: str) -> list[Plugin]:
    return [plugin for plugin in config.get("plugins") or () if plugin.get("type") == plugin_type]


def _list_engine_tokenizers(config: dict[str, Any]) -> list[Plugin]:
    """Return the token producers that call a vLLM worker."""
    producers = _list_plugins(config, _TOKEN_PRODUCER)
    return [each for each in producers if {"estimate", "udsTokenizerConfig"}.isdisjoint(each.get("parameters") or ())]


def always_uses_prefill(context: FrontendContext) -> bool:
    plugins = _get_config(context).get("plugins") or ()
    return {plugin["type"] for plugin in plugins if plugin["type"].endswith("-pd-decider")} == {_ALWAYS_DECIDER}


def build_epp_config(context: FrontendContext, endpoints_path: str, event_port: str) -> dict[str, Any]:
    """`event_port` is where the EPP receives the workers' KV events."""
    config: dict[str, Any] = {"apiVersion": "llm-d.ai/v1alpha1", "kind": "EndpointPickerConfig"}
    config |= copy.deepcopy(_get_config(context))
    for plugin in _list_plugins(config, _PREFIX_PRODUCER):
        _merge_parameter(plugin, "kvEventsConfig", {"zmqEndpoint": f"tcp://*:{event_port}", "discoverPods": False})
    for plugin in _list_engine_tokenizers(config):
        plugin["parameters"] = {"modelName": context.deployment.model_name} | (plugin.get("parameters") or {})
        _merge_parameter(plugin, "vllm", {"url": context.list_servers()[0].url})
    parameters = {"path": endpoints_path, "watchFile": False}
    discovery = {"name": _DISCOVERY_PLUGIN, "type": "file-discovery", "parameters": parameters}
    config["plugins"] = [*(config.get("plugins") or ()), discovery]
    config["dataLayer"] = (config.get("dataLayer") or {}) | {"discovery": {"pluginRef": _DISCOVERY_PLUGIN}}
    return config


def _merge_parameter(plugin: Plugin, name: str, values: dict[str, Any]) -> None:
    parameters = plugin.get("parameters") or {}
    plugin["parameters"] = parameters | {name: (parameters.get(name) or {}) | values}


def _is_plugin(plugin: object) -> bool:
    if not isinstance(plugin, dict) or not isinstance(plugin.get("type"), str):
        return False
    parameters = plugin.get("parameters") or {}
    return isinstance(parameters, dict) and all(
        isinstance(parameters.get(name) or {}, dict) for name in ("vllm", "kvEventsConfig")
    )


def check_epp_config(context: FrontendContext) -> None:
    config = _get_config(context)
    plugins, data_layer = config.get("plugins") or [], config.get("dataLayer") or {}
    if not (isinstance(plugins, list) and all(map(_is_plugin, plugins)) and isinstance(data_layer, dict)):
        hint = "Write `plugins` as a list of maps, each with a `type`. `parameters` and `dataLayer` are maps."
        raise context.make_error("`epp_config` is not an EndpointPickerConfig", hint, _KEY)
    producers = _list_plugins(config, _PREFIX_PRODUCER)
    generated = {
        "dataLayer.discovery": "discovery" in data_layer,
        "the file-discovery plug-in": _list_plugins(config, "file-discovery"),
        f"vllm.url of {_TOKEN_PRODUCER}": any(
            get_nested(each, "parameters", "vllm", "url") for each in _list_engine_tokenizers(config)
        ),
    } | {
        f"kvEventsConfig.{key}": any(
            key in (get_nested(each, "parameters", "kvEventsConfig") or ()) for each in producers
        )
        for key in ("zmqEndpoint", "discoverPods", "podDiscoveryConfig")
    }
    if name := next((name for name, is_given in generated.items() if is_given), None):
        raise context.make_error(f"{name} follows from the topology", "Remove it from `epp_config`.", _KEY)
    if context.is_disaggregated and not config.get("schedulingProfiles"):
        hint = "Add a profile for each role and a `disagg-profile-handler`, or remove `epp_config`."
        raise context.make_error("`epp_config` has no `schedulingProfiles` for prefill and decode", hint, _KEY)
    _check_kv_events(context, has_producer=bool(producers), has_tokenizer=bool(_list_engine_tokenizers(config)))


def _check_kv_events(context: FrontendContext, *, has_producer: bool, has_tokenizer: bool) -> None:
    roles = context.deployment.recipe.roles.get_present()
    publishers = {name: role.kv_events for name, role in roles.items() if role.kv_events}
    if has_producer and not (publishers and has_tokenizer):
        hint = f"Set `kv_events` on the roles that it scores, and add a {_TOKEN_PRODUCER} plug-in."
        raise context.make_error(f"{_PREFIX_PRODUCER} needs the workers' KV events and token ids", hint, _KEY)
    for name, events in publishers.items():
        at = ("roles", name, "kv_events")
        if context.get_engine_name(name) != "vllm":
            raise context.make_error("it reads only vLLM's KV events", "Use approx-prefix-cache-producer.", at)
        if not has_producer:
            hint = f"Add a {_PREFIX_PRODUCER} plug-in to `epp_config`, or remove `kv_events`."
            raise context.make_error(f"nothing reads the KV events of {name}", hint, at)
        if isinstance(events, dict) and not {"endpoint", "topic"}.isdisjoint(events):
            raise context.make_error("the events' endpoint and topic follow from the topology", "Remove them.", at)
        if any(server.dp_size > 1 for server in context.list_servers(name)):
            message = f"each data-parallel rank of {name} publishes its own KV events, so each needs its own server"
            raise context.make_error(message, "Set `data-parallel-external-lb: true`.", at)
