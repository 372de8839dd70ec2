"""Finds supported keys that have no effect because of the recipe's other settings."""

from collections.abc import Collection, Iterator, Mapping

from orchestrator.config.field_schema import differs_from_default
from orchestrator.config.fields import ConfigModel
from orchestrator.config.frontend import FRONTEND_TYPES
from orchestrator.config.problems import ConfigProblem, make_problem
from orchestrator.config.recipe import Recipe
from orchestrator.config.roles import DEFAULT_ENGINE, ENGINE_TYPES, uses_sidecar
from orchestrator.config.validation.consistency import BENCHMARK_KEYS
from orchestrator.config.yaml_tree import KeyPath, YamlMap, get_nested

UnusedKeys = Iterator[tuple[KeyPath, str]]
"""The path of each key, with the reason that it has no effect."""

_FRONTEND_PROCESS_KEYS = ("args", "env", "container_image", "numa_bind")
_SIDECAR_KEYS = ("sidecar_port", "sidecar_startup_timeout", "sidecar_args", "sidecar_binary", "sidecar_context_length")
_MANAGED_SERVICE_KEYS = {
    "etcd": ("readiness", "critical", "start"),
    "nats": ("readiness", "critical", "start"),
    "mooncake-master": ("readiness",),
}


def drop_unused_keys(tree: YamlMap, schema: int) -> list[ConfigProblem]:
    """Remove from `tree` the keys of other benchmark and engine types, and return a problem for each."""
    problems = _drop_keys_of_other_types(tree, ("benchmark",), BENCHMARK_KEYS, "manual", fatal=schema == 2)
    engine_keys = {name: engine.keys for name, engine in ENGINE_TYPES.items()}
    for keys in (("engine",), *(("roles", role, "engine") for role in ("prefill", "decode", "agg"))):
        problems += _drop_keys_of_other_types(tree, keys, engine_keys, DEFAULT_ENGINE, fatal=False)
    return problems


def _drop_keys_of_other_types(
    tree: YamlMap, keys: tuple[str, ...], keys_by_type: Mapping[str, Collection[str]], default_type: str, *, fatal: bool
) -> list[ConfigProblem]:
    block = get_nested(tree, *keys)
    kind = str(get_nested(block, "type") or default_type).lower()
    if not isinstance(block, YamlMap) or kind not in keys_by_type:
        return []
    problems = []
    other_keys = set().union(*keys_by_type.values()).difference(keys_by_type[kind])
    for key in [key for key in block if key in other_keys]:
        if block[key] is not None:
            message = f"the {kind} {keys[-1]} does not use `{key}`"
            problems.append(make_problem(tree, (*keys, key), "no-effect", message, "Remove it.", fatal=fatal))
        parent = tree
        for parent_key in keys:
            parent = parent.ensure_child(parent_key)
        del parent[key]
    return problems


def find_unused_keys(recipe: Recipe) -> UnusedKeys:
    for find in (_find_in_frontend, _find_in_engines, _find_in_services, _find_in_observability):
        yield from find(recipe)


def _find_non_default_keys(
    block: ConfigModel | None, parent_keys: KeyPath, names: tuple[str, ...], reason: str
) -> UnusedKeys:
    """Yield those of `names` that the file sets to a value other than the default."""
    for name in names:
        if block and name in block.given and differs_from_default(block, name):
            yield (*parent_keys, name), reason


def _find_in_frontend(recipe: Recipe) -> UnusedKeys:
    frontend, parent_keys = recipe.frontend, ("frontend",)
    has_process = FRONTEND_TYPES[frontend.type].has_process
    is_direct = has_process == "never" or (has_process == "if_disaggregated" and recipe.roles.agg)
    if is_direct:
        yield from _find_non_default_keys(frontend, parent_keys, _FRONTEND_PROCESS_KEYS, "no frontend runs")
    elif not FRONTEND_TYPES[frontend.type].has_own_image:
        reason = f"the {frontend.type} frontend runs in `model.container`"
        yield from _find_non_default_keys(frontend, parent_keys, ("container_image",), reason)
    handled_keys = set() if is_direct else set(FRONTEND_TYPES[frontend.type].keys)
    for name, schema in FRONTEND_TYPES.items():
        keys = tuple(key for key in schema.keys if key not in handled_keys)
        handled_keys.update(keys)
        reason = "no frontend runs" if is_direct else f"it is for the {name} frontend"
        yield from _find_non_default_keys(frontend, parent_keys, keys, reason)
    if not uses_sidecar(recipe):
        yield from _find_non_default_keys(recipe.dynamo, ("dynamo",), _SIDECAR_KEYS, "no sidecar runs")


def _find_in_engines(recipe: Recipe) -> UnusedKeys:
    for name, role in recipe.roles.get_present().items():
        engine = recipe.get_engine(role)
        parent_keys = ("roles", name, "engine") if role.engine else ("engine",)
        if role.kv_events and not ENGINE_TYPES[engine.type].publishes_kv_events:
            publishers = [other for other, schema in ENGINE_TYPES.items() if schema.publishes_kv_events]
            yield ("roles", name, "kv_events"), f"only {', '.join(publishers)} publish KV events"
        if FRONTEND_TYPES[recipe.frontend.type].uses_dynamo:
            yield from _find_non_default_keys(
                engine, parent_keys, ("vllm_serve_binary",), "Dynamo's worker runs the engine"
            )
        elif engine.type == "vllm":
            yield from _find_non_default_keys(engine, parent_keys, ("dp_launch_mode",), "it is for Dynamo's workers")
            if name == "agg" and engine.connector not in (None, "none"):
                reason = "an aggregated `vllm serve` takes only the `connector` in its role's `args`"
                yield from _find_non_default_keys(engine, parent_keys, ("connector",), reason)


def _find_in_services(recipe: Recipe) -> UnusedKeys:
    for index, service in enumerate(recipe.services):
        if not service.enabled:
            continue
        parent_keys, readiness = ("services", index), service.readiness
        if service.type in _MANAGED_SERVICE_KEYS:
            # The built-in probe connects to the server's port, and takes `timeout_seconds`.
            has_own_probe = readiness and (readiness.http or readiness.log or readiness.file)
            is_set = {"readiness": has_own_probe, "critical": service.critical is False}
            is_set["start"] = service.start not in (None, "infra")
            for key in (key for key in _MANAGED_SERVICE_KEYS[service.type] if is_set[key]):
                yield ((*parent_keys, key), f"the workers require {service.type}, which has a built-in readiness probe")
        elif readiness and not (readiness.port or readiness.tcp or readiness.http or readiness.log or readiness.file):
            yield (*parent_keys, "readiness"), "it names no `port`, `tcp`, `http`, `log` or `file`"


def _find_in_observability(recipe: Recipe) -> UnusedKeys:
    if (profiling := recipe.profiling) and "type" not in profiling.given:
        keys = tuple(sorted(profiling.given))
        yield from _find_non_default_keys(profiling, ("profiling",), keys, "`profiling.type` is not set")
    if recipe.telemetry and (cpu_power := recipe.telemetry.cpu_power) and not cpu_power.enabled:
        keys = tuple(sorted(cpu_power.given - {"required"}))
        yield from _find_non_default_keys(cpu_power, ("telemetry", "cpu_power"), keys, "its `enabled` is not set")
    if (observability := recipe.observability) and observability.enable_otel and not observability.otel_endpoint:
        yield ("observability", "enable_otel"), "`otel_endpoint` is not set"
