"""Converts a schema 1 recipe to the layout of schema 2.

Moving keys is separate from applying schema 1's defaults, because early schema 2 files mix both layouts.
"""

from itertools import product
from typing import Any

from orchestrator.config.edits import RecipeEdits
from orchestrator.config.frontend import DEFAULT_FRONTEND, FRONTEND_TYPES, FrontendSchema
from orchestrator.config.problems import ConfigProblem, suggest_choice
from orchestrator.config.roles import DEFAULT_ENGINE, ENGINE_TYPES, EngineSchema
from orchestrator.config.yaml_tree import (
    KeyPath,
    SourceLocation,
    YamlMap,
    format_key_path,
    get_nested,
    to_plain,
    to_text,
)

_ROLE_LONG_NAMES = {"prefill": "prefill", "decode": "decode", "agg": "aggregated"}

_KEY_MOVES: dict[tuple[str, str], tuple[str, ...]] = {
    **{
        ("resources", f"{role}_{key}"): ("roles", role, key)
        for role in _ROLE_LONG_NAMES
        for key in ("nodes", "workers")
    },
    **{("resources", f"gpus_per_{role}"): ("roles", role, "gpus") for role in _ROLE_LONG_NAMES},
    **{("backend", f"{long_name}_environment"): ("roles", role, "env") for role, long_name in _ROLE_LONG_NAMES.items()},
    **{
        ("backend", f"{long_name}_extra_args"): ("roles", role, "extra_args")
        for role, long_name in _ROLE_LONG_NAMES.items()
    },
    ("backend", "set_cuda_visible_devices"): ("backend", "set_visible_devices"),
    ("frontend", "orchestrator_placement"): ("frontend", "placement", "node"),
    ("benchmark", "client_placement"): ("benchmark", "placement", "node"),
    ("dynamo", "version"): ("dynamo", "source", "pypi"),
    ("dynamo", "wheel"): ("dynamo", "source", "wheel"),
    ("dynamo", "hash"): ("dynamo", "source", "rev"),
    ("dynamo", "cargo_patches"): ("dynamo", "source", "patches"),
}
_DEDICATED_NODE_KEYS = {"frontend": "dedicated_node", "benchmark": "client_dedicated_node"}
_MOONCAKE_KEY_MOVES = {
    "container": ("container",),
    "master_extra_args": ("args",),
    "store_config": ("options", "store_config"),
}
_INFRA_KEYS = ("etcd_nats_dedicated_node", "nats_max_payload_mb")


def _list_moved_keys(block: str) -> tuple[str, ...]:
    return tuple(key for owner, key in _KEY_MOVES if owner == block)


SCHEMA_1_KEYS: dict[KeyPath, tuple[str, ...]] = {
    (): ("backend", "infra"),
    ("resources",): _list_moved_keys("resources"),
    ("engine",): (
        *_list_moved_keys("backend"),
        *(f"{engine}_config" for engine in ENGINE_TYPES),
        "kv_events_config",
        "mooncake_kv_store",
    ),
    ("frontend",): (*_list_moved_keys("frontend"), _DEDICATED_NODE_KEYS["frontend"]),
    ("benchmark",): (*_list_moved_keys("benchmark"), _DEDICATED_NODE_KEYS["benchmark"]),
    ("dynamo",): _list_moved_keys("dynamo"),
    ("telemetry",): ("default_frequency",),
    ("observability",): ("scrape_metrics", "scrape_interval_seconds"),
}
"""The keys that only schema 1 has, by the schema 2 block in which a misspelling of one ends up."""


def upgrade_recipe(tree: YamlMap, schema: int, edits: RecipeEdits | None = None) -> tuple[YamlMap, list[ConfigProblem]]:
    """Return the recipe in schema 2 layout. Unrecognized keys are kept, for validation to report."""
    upgrader = _SchemaUpgrader(tree)
    if schema == 1:
        upgrader.drop_overridden_dynamo_version()
    upgrader.move_keys()
    if edits:
        # This lets --unset use schema 2 names on any file, as --set does.
        upgrader.tree = edits.reapply_unsets(upgrader.tree)
    if schema == 1:
        upgrader.apply_schema_1_defaults()
    upgrader.resolve_router_type(always=schema == 1)
    return upgrader.tree, upgrader.problems


def _parse_number(value: Any) -> float | None:
    try:
        return float(to_text(value))
    except TypeError, ValueError:
        return None


def _is_true(value: Any) -> bool:
    return str(to_plain(value)).lower() in ("true", "yes", "on", "1")


class _SchemaUpgrader:
    def __init__(self, tree: YamlMap) -> None:
        self.tree = tree.copy()
        self.problems: list[ConfigProblem] = []
        self._has_moved_roles = False

    def _pop_value(self, *keys: str) -> tuple[Any, SourceLocation | None]:
        parent = get_nested(self.tree, *keys[:-1])
        if not isinstance(parent, YamlMap) or keys[-1] not in parent:
            return None, None
        parent = self._ensure_block(keys[:-1])
        return parent.pop(keys[-1]), parent.locations[keys[-1]]

    def _ensure_block(
        self, keys: tuple[str, ...], location: SourceLocation | None = None, root: YamlMap | None = None
    ) -> YamlMap:
        block = self.tree if root is None else root
        for key in keys:
            if not isinstance(block.get(key), YamlMap | None):
                return YamlMap()  # Validation reports the value that is not a map.
            block = block.ensure_child(key, location)
        return block

    def _put_value(self, keys: tuple[str, ...], value: Any, location: SourceLocation | None) -> None:
        """Set a moved value. A value that `--set` gave under the schema 2 name takes precedence."""
        block, key = self._ensure_block(keys[:-1], location), keys[-1]
        if block.get(key) is None:
            block.set_item(key, value, location)
        elif isinstance(value, YamlMap) and isinstance(block[key], YamlMap):
            for inner, item in value.items():
                self._put_value((*keys, inner), item, value.locations[inner])
        elif block.locations[key].line is not None and location is not None:
            message = f"`{location.key}` and `{format_key_path(keys)}` set the same thing"
            self._add_problem(location, "schema-mix", message, "Keep one.")

    def _set_default(self, keys: tuple[str, ...], value: Any) -> None:
        block = self._ensure_block(keys[:-1])
        if block.get(keys[-1]) is None:
            block.set_item(keys[-1], value)

    def _add_problem(
        self, location: SourceLocation | None, rule: str, message: str, fix: str = "", fatal: bool = True
    ) -> None:
        self.problems.append(ConfigProblem(rule, message, fix, location.line if location else None, fatal))

    def _pop_map(self, *keys: str, known_keys: tuple[str, ...]) -> tuple[YamlMap, SourceLocation | None]:
        value, location = self._pop_value(*keys)
        if not isinstance(value, YamlMap):
            if value is not None:
                self._add_problem(location, "bad-value", f"`{format_key_path(keys)}` must be a map")
            return YamlMap(), None
        for key in value.keys() - known_keys:
            message = f"unknown key `{format_key_path((*keys, key))}`"
            self._add_problem(value.locations[key], "unknown-key", message, suggest_choice(str(key), known_keys))
        return value, location

    def _parse_boolean(self, value: Any, location: SourceLocation | None) -> bool:
        if str(to_plain(value)).lower() not in ("none", "false", "no", "off", "0") and not _is_true(value):
            self._add_problem(location, "bad-value", f"`{location.key if location else ''}` must be true or false")
        return _is_true(value)

    def _get_engine_name(self) -> Any:
        for keys in (("engine", "type"), ("backend", "type"), ("engine",)):
            if isinstance(engine := get_nested(self.tree, *keys), str):
                return engine.lower()
        return DEFAULT_ENGINE

    def _get_frontend_schema(self) -> FrontendSchema:
        """An unknown type, which validation reports, gets an empty schema."""
        name = str(get_nested(self.tree, "frontend", "type") or DEFAULT_FRONTEND)
        return FRONTEND_TYPES.get(name, FrontendSchema())

    def _list_roles(self) -> list[str]:
        return [role for role in _ROLE_LONG_NAMES if isinstance(get_nested(self.tree, "roles", role), YamlMap)]

    def _ensure_service(self, kind: str, location: SourceLocation | None) -> YamlMap:
        """Return a mutable copy of the service of type `kind`, after adding one if there is none."""
        services = self.tree.get("services") or []
        if not isinstance(services, list):
            return YamlMap()
        for index, old in enumerate(services):
            if get_nested(old, "type") == kind:
                service: YamlMap = old.copy()
                self.tree["services"] = [*services[:index], service, *services[index + 1 :]]
                return service
        service = YamlMap()
        service.set_item("name", kind, location)
        service.set_item("type", kind, location)
        self.tree.set_item("services", [*services, service], self.tree.locations.get("services", location))
        return service

    def drop_overridden_dynamo_version(self) -> None:
        if any(get_nested(self.tree, "dynamo", key) for key in ("hash", "wheel", "source")) or _is_true(
            get_nested(self.tree, "dynamo", "top_of_tree")
        ):
            self._pop_value("dynamo", "version")

    def move_keys(self) -> None:
        for source, target in _KEY_MOVES.items():
            value, location = self._pop_value(*source)
            if value is not None:
                self._has_moved_roles |= source[0] == "resources"
                self._put_value(target, value, location)
        for block, key in _DEDICATED_NODE_KEYS.items():
            value, location = self._pop_value(block, key)
            if self._parse_boolean(value, location):
                self._ensure_block((block, "placement"), location).set_item("node", "dedicated", location)
        self._move_engine_args()
        if self._has_moved_roles:
            self._normalize_roles()
        if "agg" in self._list_roles():
            self._set_default(("roles", "agg", "nodes"), 1)
        self._move_kv_events()
        self._move_mooncake()
        self._move_infra()
        self._move_intervals()
        backend, location = self._pop_value("backend")
        if backend is not None:
            if isinstance(short := self.tree.get("engine"), str):
                self.tree.ensure_child("engine").set_item("type", short, self.tree.locations["engine"])
            self._put_value(("engine",), backend, location)

    def _move_engine_args(self) -> None:
        for engine in ENGINE_TYPES:
            by_role, location = self._pop_map(
                "backend", f"{engine}_config", known_keys=tuple(_ROLE_LONG_NAMES.values())
            )
            if by_role and engine != self._get_engine_name() and self._get_engine_name() in ENGINE_TYPES:
                message = f"`{engine}_config` would be ignored, as the engine is {self._get_engine_name()}"
                self._add_problem(location, "bad-value", message, f"Set `backend.type: {engine}`.")
            for role, long_name in _ROLE_LONG_NAMES.items():
                if by_role.get(long_name) is not None:
                    self._put_value(("roles", role, "args"), by_role[long_name], by_role.locations[long_name])

    def _normalize_roles(self) -> None:
        for name in self._list_roles():
            role = self.tree["roles"][name]
            if all(role.get(key) is None or _parse_number(role[key]) == 0 for key in ("nodes", "workers")):
                _, location = self._pop_value("roles", name)
                if role.get("args") or role.get("env"):
                    message = f"the {_ROLE_LONG_NAMES[name]} settings have no effect, as there is no such worker"
                    self._add_problem(location, "no-effect", message, "Remove them.", fatal=False)
        if _parse_number(get_nested(self.tree, "roles", "decode", "nodes")) == 0 and "prefill" in self._list_roles():
            prefill = self.tree["roles"]["prefill"]
            nodes, workers = _parse_number(prefill.get("nodes")), _parse_number(prefill.get("workers"))
            per_node = _parse_number(get_nested(self.tree, "resources", "gpus_per_node")) or 4
            if nodes and workers and nodes * per_node < 1e9:
                self._set_default(("roles", "prefill", "gpus"), int(nodes * per_node // workers))
            self._set_default(("roles", "decode", "gpus"), get_nested(self.tree, "roles", "prefill", "gpus"))
            self._ensure_block(("roles", "decode"))["nodes"] = "colocate"

    def _move_kv_events(self) -> None:
        if isinstance(get_nested(self.tree, "backend", "kv_events_config"), YamlMap):
            by_role, location = self._pop_map(
                "backend", "kv_events_config", known_keys=tuple(_ROLE_LONG_NAMES.values())
            )
            events_by_role = {role: by_role.get(long_name) for role, long_name in _ROLE_LONG_NAMES.items()}
        else:
            value, location = self._pop_value("backend", "kv_events_config")
            events_by_role = dict.fromkeys(("prefill", "decode"), self._parse_boolean(value, location) or None)
            if events_by_role["prefill"] and self._list_roles() == ["agg"]:
                message = "`kv_events_config: true` has no effect, as it covers only prefill and decode"
                self._add_problem(location, "no-effect", message, "Write `{aggregated: true}`.", fatal=False)
        for role in self._list_roles():
            if events_by_role.get(role) is not None:
                self._put_value(("roles", role, "kv_events"), events_by_role[role], location)

    def _move_mooncake(self) -> None:
        store, location = self._pop_map("backend", "mooncake_kv_store", known_keys=(*_MOONCAKE_KEY_MOVES, "env"))
        if location is None:
            return
        service = self._ensure_service("mooncake-master", location)
        for key, (*parents, last) in _MOONCAKE_KEY_MOVES.items():
            if store.get(key) is not None:
                self._ensure_block(tuple(parents), location, service).set_item(last, store[key], store.locations[key])
        if not isinstance(env := store.get("env") or YamlMap(), YamlMap):
            self._add_problem(store.locations["env"], "bad-value", "`env` must be a map")
            return
        for role in self._list_roles():
            for name, value in env.items():
                self._ensure_block(("roles", role, "env"), location).set_item(name, value, env.locations[name])

    def _move_infra(self) -> None:
        infra, _ = self._pop_map("infra", known_keys=_INFRA_KEYS)
        dedicated, payload = _INFRA_KEYS
        uses_dynamo = self._get_frontend_schema().uses_dynamo
        if infra.get(payload) is not None and uses_dynamo:
            location = infra.locations[payload]
            self._ensure_service("nats", location).ensure_child("options", location).set_item(
                "max_payload_mb", infra[payload], location
            )
        if self._parse_boolean(infra.get(dedicated), infra.locations.get(dedicated)):
            location = infra.locations[dedicated]
            for kind in ("etcd", "nats") if uses_dynamo else ("etcd",):
                self._ensure_service(kind, location).ensure_child("placement", location).set_item(
                    "node", "dedicated", location
                )

    def _move_intervals(self) -> None:
        tachometer = ("observability", "tachometer")
        for source, block, is_rate in (
            (("telemetry", "default_frequency"), ("telemetry",), False),
            (("observability", "scrape_interval_seconds"), tachometer, False),
            ((*tachometer, "default_frequency"), tachometer, True),
        ):
            value, location = self._pop_value(*source)
            if (number := _parse_number(value)) and 1e-3 <= number < 1e6:
                value = round(1000 / number if is_rate else 1000 * number)
            if value is not None:
                self._ensure_block(block, location).set_item("collect_interval_ms", value, location)
        value, location = self._pop_value("observability", "scrape_metrics")
        if value is not None and not _is_true(get_nested(self.tree, *tachometer, "enabled")):
            self._ensure_block(tachometer, location).set_item("enabled", value, location)

    def apply_schema_1_defaults(self) -> None:
        """Set the keys whose schema 1 default differs from the schema 2 default."""
        frontend = self._get_frontend_schema()
        has_observability = _is_true(get_nested(self.tree, "observability", "enabled"))
        self._set_default(("resources", "gpus_per_node"), 4)
        self._set_default(("observability", "tachometer", "enabled"), has_observability)
        if has_observability:
            self._set_default(("observability", "nsys", "enabled"), False)
        if not any(get_nested(self.tree, "roles", role, "engine") for role in _ROLE_LONG_NAMES):
            self._set_default(("engine", "type"), DEFAULT_ENGINE)
        if frontend.uses_dynamo:
            self._ensure_service("nats", None)
        engine = ENGINE_TYPES.get(self._get_engine_name(), EngineSchema())
        for defaults in (engine.schema_1_defaults, frontend.schema_1_defaults):
            engine_keys = {**defaults.engine, **(defaults.engine_with_observability if has_observability else {})}
            for key, value in engine_keys.items():
                self._set_default(("engine", key), value)
            args = {**defaults.args, **({} if has_observability else defaults.args_without_observability)}
            for role, (key, value) in product(self._list_roles(), args.items()):
                role_args = self._ensure_block(("roles", role, "args"))
                if key not in role_args and key.replace("-", "_") not in role_args:
                    role_args.set_item(key, value)

    def resolve_router_type(self, *, always: bool) -> None:
        """Replace the frontend's type with its `router_type`, unless it can serve the only worker directly."""
        frontend = FRONTEND_TYPES.get(str(get_nested(self.tree, "frontend", "type")).lower())
        is_single_worker = (
            self._list_roles() == ["agg"] and _parse_number(get_nested(self.tree, "roles", "agg", "workers")) == 1
        )
        if frontend and frontend.router_type and (always or not is_single_worker):
            self.tree.ensure_child("frontend")["type"] = frontend.router_type
