"""The configuration file of a TRT-LLM worker."""

from typing import Any

from orchestrator.config.yaml_tree import get_nested
from orchestrator.engines.errors import PlanError
lazy from orchestrator.engines.context import WorkerContext

_STATISTICS_KEYS = ("enable_iter_perf_stats", "return_perf_metrics")
_EVENT_CACHE_KEYS = ("use_kv_cache_manager_v2", "enable_block_reuse")
_EVENTS_VARIABLE = "DYN_TRTLLM_PUBLISH_KV_EVENTS"


def build_config(context: WorkerContext) -> tuple[dict[str, Any], str]:
    """Return the file's contents and its name. A role's workers share one file, unless they publish KV events."""
    deployment, placement = context.deployment, context.placement
    config, config_name = _add_statistics_defaults(context), f"trtllm_config_{placement.role}.yaml"
    _check_kv_events(context, config)
    if context.role.kv_events:
        # Each attention-DP rank adds its index to this port.
        event_port = deployment.ports.allocate_port(placement.leader_node, placement.gpu_count)
        config = _add_kv_events(context, config, event_port)
        config_name = f"trtllm_config_{placement.role}_w{placement.index}.yaml"
    return config, config_name


def _add_statistics_defaults(context: WorkerContext) -> dict[str, Any]:
    """A null removes one of the statistics defaults. Any other null is passed to the engine."""

    def drop_null_statistics(config: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in config.items() if v is not None or k not in _STATISTICS_KEYS}

    observability = context.deployment.recipe.observability
    if observability and observability.enabled:
        return dict.fromkeys(_STATISTICS_KEYS, True) | drop_null_statistics(context.role.args)
    # The legacy backend rejects this key.
    is_legacy = str(context.role.args.get("backend")).lower() in ("tensorrt", "trt")
    defaults = {} if is_legacy else {"enable_iter_perf_stats": False}
    if context.launch_mode != "dynamo_worker":
        defaults["return_perf_metrics"] = True
    return drop_null_statistics(defaults | context.role.args)


def _check_kv_events(context: WorkerContext, config: dict[str, Any]) -> None:
    role_name, events = context.placement.role, context.role.kv_events
    is_sidecar = context.launch_mode == "sidecar"
    if is_sidecar and context.env.get(_EVENTS_VARIABLE, "").lower() in ("true", "1", "yes"):
        raise PlanError(
            f"{role_name}: a sidecar ignores {_EVENTS_VARIABLE}, so no KV events would be published",
            at=("roles", role_name, "env", _EVENTS_VARIABLE),
            hint="Replace it with the role's `kv_events: true`.",
        )
    if not events:
        return
    at = ("roles", role_name, "kv_events")
    if not is_sidecar:
        raise PlanError(
            f"{role_name}: TRT-LLM publishes `kv_events` only to a sidecar",
            at=at,
            hint="Set `sidecar: true` on every role, or remove `kv_events`.",
        )
    if get_nested(config, "kv_cache_config", "kv_events_config") is not None:
        raise PlanError(f"{role_name}: kv_cache_config has a kv_events_config too", at=at, hint="Keep one of them.")
    for key in _EVENT_CACHE_KEYS:
        if get_nested(config, "kv_cache_config", key) is False:
            raise PlanError(f"{role_name}: `kv_events` needs kv_cache_config.{key}", at=at, hint="Set it to true.")


def _add_kv_events(context: WorkerContext, config: dict[str, Any], port: str) -> dict[str, Any]:
    fields = context.role.kv_events if isinstance(context.role.kv_events, dict) else {}
    events = {"enable_kv_cache_events": True, "publisher": "zmq", **fields, "endpoint": f"tcp://127.0.0.1:{port}"}
    cache_config = dict.fromkeys(_EVENT_CACHE_KEYS, True) | (config.get("kv_cache_config") or {})
    return config | {"kv_cache_config": cache_config | {"kv_events_config": events}}
