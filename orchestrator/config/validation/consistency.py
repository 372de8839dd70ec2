"""Rules between the keys of a recipe. The planner checks whatever depends on the cluster or on capacity."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from orchestrator.config.frontend import FRONTEND_TYPES
from orchestrator.config.recipe import Recipe
from orchestrator.config.yaml_tree import KeyPath


class ConsistencyViolation(Struct, frozen=True):
    keys: KeyPath
    message: str
    fix: str = ""
    rule: str = "bad-value"


_COMMON_KEYS = "type placement colocate_with_frontend stream_output concurrencies aiperf_package aiperf_args"
_COMMON_KEYS += " target_service target_port"
_LOAD_KEYS = "isl osl req_rate random_range_ratio num_prompts_mult num_warmup_mult reuse_http_connections seed env"
_EVAL_KEYS = "num_examples max_tokens num_threads container_image env"
_REPLAY_KEYS = "ttft_threshold_ms itl_threshold_ms trace_file container_image env"

BENCHMARK_KEYS = {
    kind: frozenset(f"{_COMMON_KEYS} {keys}".split())
    for kind, keys in {
        "manual": "",
        "lm-eval": "",
        "custom": "command prepare_command score_command score_directives container_image env",
        "sglang-bench": "isl osl req_rate num_prompts_mult dataset_path seed container_image env",
        "sa-bench": f"{_LOAD_KEYS} dataset_name dataset_path custom_tokenizer use_chat_template endpoint "
        "slow_down_sleep_time slow_down_wait_time dataset_cache_dir",
        "agentic": f"{_LOAD_KEYS} trace_file turns prefix_tokens prefixes turn_tokens think_time_s",
        "mmlu": f"{_EVAL_KEYS} repeat",
        "gpqa": f"{_EVAL_KEYS} repeat",
        "gsm8k": f"{_EVAL_KEYS} repeat num_shots temperature top_p top_k dataset_path",
        "longbenchv2": f"{_EVAL_KEYS} max_context_length categories dataset_path",
        "router": "isl osl num_requests concurrency prefix_ratios prefixes seed",
        "mooncake-router": f"{_REPLAY_KEYS} mooncake_workload",
        "trace-replay": _REPLAY_KEYS,
        "agentperf": "agentperf_client_dir agentperf_config concurrency isl container_image env",
    }.items()
}
"""The keys that each benchmark type uses."""

_REQUIRED_BENCHMARK_KEYS = {
    "sa-bench": ("isl", "osl", "concurrencies"),
    "agentic": ("isl", "osl", "concurrencies"),
    "sglang-bench": ("isl", "osl", "concurrencies"),
    "custom": ("command",),
    "trace-replay": ("trace_file", "concurrencies"),
}
_EXTERNAL_SERVICE_TYPES = ("etcd", "nats", "mooncake-master")


def _check_topology(recipe: Recipe) -> Iterator[ConsistencyViolation]:
    roles = recipe.roles.get_present()
    if not FRONTEND_TYPES[recipe.frontend.type].serves_workers:
        if roles:
            yield ConsistencyViolation(
                ("frontend", "type"), f"frontend `{recipe.frontend.type}` cannot serve workers", "Choose a frontend."
            )
        return
    if list(roles) not in (["prefill", "decode"], ["agg"]):
        message = f"the recipe has {' and '.join(roles) or 'no'} workers"
        fix = "Give nodes and workers to both prefill and decode, or to agg alone."
        yield ConsistencyViolation(("roles",) if roles else ("resources",), message, fix, "topology")
        return
    for name, role in roles.items():
        for key in ("nodes", "workers"):
            if getattr(role, key) is None:
                yield ConsistencyViolation(
                    ("roles", name), f"the number of {name} {key} is missing", "Add it.", "topology"
                )
        if role.nodes == "colocate" and name != "decode":
            yield ConsistencyViolation(
                ("roles", name, "nodes"), "only decode can be `colocate`", "Give a number.", "topology"
            )
        elif role.nodes == "colocate" and not all(other.gpus for other in roles.values()):
            yield ConsistencyViolation(
                ("roles", name, "nodes"), "`colocate` needs `gpus` on both roles", "Add it.", "topology"
            )


def _check_gpu_indices(recipe: Recipe) -> Iterator[ConsistencyViolation]:
    roles = recipe.roles.get_present()
    for name, role in roles.items():
        if (slots := role.gpu_indices) is None:
            continue
        keys, indices = ("roles", name, "gpu_indices"), [index for slot in slots for index in slot]
        if not slots or not all(slots) or len(set(indices)) < len(indices):
            yield ConsistencyViolation(keys, "`gpu_indices` must name at least one GPU per worker, and none twice")
        elif sizes := {len(slot) for slot in slots} - {role.gpus or len(slots[0])}:
            message = (
                f"`gpu_indices` gives a worker {min(sizes)} GPUs, and {name} workers have {role.gpus or len(slots[0])}"
            )
            yield ConsistencyViolation(keys, message, "Give each list `gpus` entries.", "topology")
        elif any(other.nodes == "colocate" for other in roles.values()):
            message = "`gpu_indices` describes whole nodes, so decode cannot be `colocate`"
            yield ConsistencyViolation(keys, message, "Remove one of the two.", "topology")
        elif role.workers and role.nodes not in (None, node_count := -(-role.workers // len(slots))):
            message = f"`gpu_indices` places {len(slots)} of the {role.workers} {name} workers on each node"
            yield ConsistencyViolation(("roles", name, "nodes"), message, f"Set `nodes: {node_count}`.", "topology")


def _check_engines(recipe: Recipe) -> Iterator[ConsistencyViolation]:
    roles = recipe.roles.get_present()
    roles_with_engine = [name for name, role in roles.items() if role.engine]
    if roles_with_engine and (recipe.engine or len(roles_with_engine) < len(roles)):
        yield ConsistencyViolation(
            ("roles", roles_with_engine[0], "engine"), "set `engine` at the top level or on every role, not both"
        )


def _check_dynamo_source(recipe: Recipe) -> Iterator[ConsistencyViolation]:
    source = recipe.dynamo.source
    if source is None:
        return
    sources = [source.pypi, source.wheel, source.rev, recipe.dynamo.top_of_tree]
    if sum(map(bool, sources)) > 1:
        fix = "Keep one of the version, the wheel, the commit and `top_of_tree`."
        yield ConsistencyViolation(("dynamo", "source"), "Dynamo has more than one source", fix)
    elif (source.patches or source.git or source.sha) and not source.rev:
        yield ConsistencyViolation(
            ("dynamo", "source"), "patches or a repository need a commit to build", "Add the commit."
        )
    elif source.router_plugin_crate and not source.rev:
        keys = ("dynamo", "source", "router_plugin_crate")
        yield ConsistencyViolation(keys, "a router plug-in needs a build of Dynamo from source", "Set `rev`.")


def _check_benchmark(recipe: Recipe) -> Iterator[ConsistencyViolation]:
    benchmark = recipe.benchmark
    required_keys = dict.fromkeys(_REQUIRED_BENCHMARK_KEYS.get(benchmark.type, ()))
    if benchmark.dataset_name not in ("random", "custom"):
        yield ConsistencyViolation(("benchmark", "dataset_name"), "`dataset_name` must be `random` or `custom`")
    if benchmark.dataset_name == "custom":
        required_keys = {"dataset_path": None, "concurrencies": None}
    elif benchmark.type == "agentic" and benchmark.trace_file:
        required_keys = {"concurrencies": None}
    for key in required_keys:
        is_searched = key == "concurrencies" and recipe.policy.get("search")
        if not getattr(benchmark, key) and not is_searched:
            message = f"`benchmark.{key}` is missing, and `{benchmark.type}` needs it"
            yield ConsistencyViolation(("benchmark", key), message, "Add it.", "missing-key")


def _check_services(recipe: Recipe) -> Iterator[ConsistencyViolation]:
    names = [service.name for service in recipe.services]
    for index, service in enumerate(recipe.services):
        keys: KeyPath = ("services", index)
        if service.name in names[:index]:
            yield ConsistencyViolation((*keys, "name"), f"two services are named `{service.name}`", "Rename one.")
        if service.external and service.type not in _EXTERNAL_SERVICE_TYPES:
            yield ConsistencyViolation(
                (*keys, "external"), f"`external` is for the types {', '.join(_EXTERNAL_SERVICE_TYPES)}"
            )
        if (readiness := service.readiness) and sum(
            map(bool, (readiness.port, readiness.tcp, readiness.http, readiness.log, readiness.file))
        ) > 1:
            yield ConsistencyViolation(
                (*keys, "readiness"), "`readiness` takes one of `port`, `tcp`, `http`, `log` and `file`"
            )
        if service.type == "mooncake-master" and service.start == "after_frontend":
            yield ConsistencyViolation(
                (*keys, "start"), "the workers need Mooncake's master as they start", "Remove `start`."
            )
        if service.host_native and service.container:
            yield ConsistencyViolation(
                (*keys, "host_native"), "a `host_native` service has no `container`", "Remove one."
            )
        if service.build_command and not service.source:
            yield ConsistencyViolation((*keys, "build_command"), "`build_command` needs `source`", "Add it.")
        if service.type in _EXTERNAL_SERVICE_TYPES:
            for key in (key for key in ("source", "metrics", "host_native") if getattr(service, key)):
                yield ConsistencyViolation((*keys, key), f"a {service.type} service takes no `{key}`", "Remove it.")
        if service.type == "ray" and service.command:
            yield ConsistencyViolation(
                (*keys, "command"), "a ray service has its own command", "Use `args` or `options`."
            )
        if len({endpoint.name for endpoint in service.metrics}) < len(service.metrics):
            yield ConsistencyViolation((*keys, "metrics"), "two endpoints have the same `name`", "Name each one.")
        pool = service.enabled and service.placement and service.placement.pool
        if pool and not any(other.name == pool and other.enabled and other.nodes for other in recipe.services):
            fix = "Name a service that has `nodes`."
            yield ConsistencyViolation((*keys, "placement", "pool"), f"there is no pool `{pool}`", fix)
        if service.terminal and recipe.benchmark.type != "manual":
            yield ConsistencyViolation((*keys, "terminal"), "a terminal service needs the `manual` benchmark")


CONSISTENCY_RULES: dict[Callable[[Recipe], Iterator[ConsistencyViolation]], set[str]] = {
    _check_topology: {"roles", "frontend"},
    _check_gpu_indices: {"roles"},
    _check_engines: {"roles", "engine"},
    _check_dynamo_source: {"dynamo"},
    _check_benchmark: {"benchmark", "policy"},
    _check_services: {"services", "benchmark"},
}
"""Each rule, with the top-level keys that must be valid before it can run."""
