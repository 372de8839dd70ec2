"""Keys that srt-slurm documents and slurmserve does not implement.

A key that would change what runs or what is measured is an error. Any other key gets a warning.
"""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from orchestrator.config.problems import ConfigProblem, make_problem
from orchestrator.config.yaml_tree import KeyPath, YamlMap, format_key_path, get_nested, to_plain


class UnsupportedKey(Struct, frozen=True):
    path: str
    """A dotted key path. `*` matches any role, service or key."""
    action: Literal["refuse", "warn"]
    advice: str = ""
    values: tuple[str, ...] = ()
    """The affected values. If empty, every value is affected except null, false and empty ones."""
    is_in_model: bool = True
    """If False, the key is removed before validation, so that it is not also reported as unknown."""


_ENGINE_PATHS = ("engine", "roles.*.engine")
_SCRAPER_ADVICE = "slurmserve saves the engines' metrics itself, for each point."
_WEBHOOK_ADVICE = "The daemon has a webhook of its own."
_DOCKER_ADVICE = "Jobs run on Slurm. `slurmserve lab up` starts one on this machine."

RECIPE_KEYS = (
    *(
        UnsupportedKey(f"{path}.failover", "refuse", "A role's `restart` relaunches a worker that exits.")
        for path in _ENGINE_PATHS
    ),
    UnsupportedKey("services.*.type", "refuse", "It serves only `engine.failover`.", ("gms",)),
    UnsupportedKey("chaos", "refuse", "slurmserve measures serving, and injects no faults.", is_in_model=False),
    *(
        UnsupportedKey(f"profiling.{key}", "warn", "Run `nsys export` on the report.", is_in_model=False)
        for key in ("nsys_extract_tables", "nsys_extract_output_file")
    ),
    UnsupportedKey("output", "warn", "Logs go to the job's directory.", is_in_model=False),
    *(
        UnsupportedKey(f"{path}.gpu_type", "warn", "Set `resources.gpu_type`.", is_in_model=False)
        for path in _ENGINE_PATHS
    ),
    UnsupportedKey("benchmark.type", "refuse", "Run its client as a `custom` command.", ("agentperf",)),
    UnsupportedKey("benchmark.dataset_cache_dir", "warn", "Prompts are cached in the cluster's `cache_dir`."),
    UnsupportedKey("reporting", "warn", _WEBHOOK_ADVICE),
    UnsupportedKey("observability.nsys.*", "warn", "Use `profiling` for Nsight captures."),
    *(
        UnsupportedKey(f"observability.tachometer.{key}", "warn", _SCRAPER_ADVICE)
        for key in (
            "binary_path",
            "sync_interval_secs",
            "compaction_threads",
            "storage_subdir",
            "extra_metadata",
            "shutdown_grace_secs",
        )
    ),
    UnsupportedKey("profiling.detailed_trace_annotation", "warn", "Set the engine's own NVTX flags or variables."),
    *(
        UnsupportedKey(path, "warn", is_in_model=False)
        for path in (
            "enable_config_dump",
            "lock",
            "benchmark.sweep",
            "benchmark.export_node_metrics",
            "benchmark.tokenizer_mode",
            "benchmark.aiperf_server_metrics",
            "profiling.isl",
            "profiling.osl",
            "profiling.concurrency",
            "telemetry.provider",
            "observability.scrape_output",
            "observability.build_dashboard",
        )
    ),
)

CLUSTER_KEYS = (
    UnsupportedKey("launcher", "refuse", _DOCKER_ADVICE, ("docker", "local"), is_in_model=False),
    UnsupportedKey("docker_args", "warn", _DOCKER_ADVICE, is_in_model=False),
    UnsupportedKey("docker_gpus", "warn", _DOCKER_ADVICE, is_in_model=False),
    UnsupportedKey("port_bases", "warn", "Each job reserves ports that are free on its nodes.", is_in_model=False),
    UnsupportedKey(
        "release_nodes_before_postprocess", "warn", "A job ends as soon as its results are written.", is_in_model=False
    ),
    UnsupportedKey("reporting", "warn", _WEBHOOK_ADVICE),
    UnsupportedKey("cloud", "warn", is_in_model=False),
    UnsupportedKey("telemetry", "warn", is_in_model=False),
)


def check_unsupported_keys(tree: YamlMap, entries: tuple[UnsupportedKey, ...]) -> tuple[YamlMap, list[ConfigProblem]]:
    """Return `tree` without the keys that no model has, and a problem for each unsupported key that it sets."""
    problems, kept = [], tree.copy()
    for entry in entries:
        for keys, value in _match_path(tree, entry.path.split("."), ()):
            if not entry.is_in_model:
                parent = kept
                for key in keys[:-1]:
                    parent = parent.ensure_child(str(key))
                del parent[keys[-1]]
            value_text = str(to_plain(value)).lower()
            if not (value_text in entry.values if entry.values else to_plain(value) and value_text != "false"):
                continue
            # The keys of a disabled block have no effect.
            if to_plain(get_nested(tree, *keys[:-1], "enabled")) is False and entry.is_in_model:
                continue
            setting = f"{format_key_path(keys)}: {value_text}" if entry.values else format_key_path(keys)
            if entry.action == "refuse":
                problems.append(make_problem(tree, keys, "unsupported", f"`{setting}` is not supported", entry.advice))
            else:
                message = f"`{setting}` has no effect"
                problems.append(make_problem(tree, keys, "no-effect", message, entry.advice, fatal=False))
    return kept, problems


def _match_path(node: Any, path: list[str], keys: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if not path:
        yield keys, node
    elif path[0] == "*" and isinstance(node, YamlMap | list):
        for key, item in node.items() if isinstance(node, YamlMap) else enumerate(node):
            yield from _match_path(item, path[1:], (*keys, key))
    elif isinstance(node, YamlMap) and path[0] in node:
        yield from _match_path(node[path[0]], path[1:], (*keys, path[0]))
