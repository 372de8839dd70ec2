"""The sizes of the KV pools that workers keep in host memory."""

import re

from orchestrator.engines.arguments import EngineArgs, parse_number

_GIB = 1 << 30
# Flags that set a pool's size: the bytes per unit, and whether a replica's ranks share the pool.
_FIXED_POOLS = {
    "kv-offloading-size": (_GIB, True),
    "cpu-offload-gb": (_GIB, False),
    "kv-cache-config.host_cache_size": (1, False),
}
# Sizes in connectors' JSON and in variables, with the same two values.
_EMBEDDED_POOLS = {
    "cpu_bytes_to_use": (1, True),
    "cpu_bytes_to_use_per_rank": (1, False),
    "global_segment_size": (1, False),
    "dyn_kvbm_cpu_cache_gb": (_GIB, False),
    "lmcache_max_local_cpu_size": (_GIB, False),
}
_EMBEDDED_SIZE = re.compile(rf"({'|'.join(_EMBEDDED_POOLS)})\b[\\'\":= ]+(\d+(?:\.\d+)?)\s*([mgt](?=i?b))?")
# The most of a GPU that its KV cache takes beside a model whose loading time matters.
_MAX_CACHE_FRACTION = 0.6


def _count_replica_ranks(args: EngineArgs) -> int:
    return args.get_size("tp") * args.get_size("pp")


def find_fixed_pool(args: EngineArgs) -> tuple[str, float] | None:
    """Return the flag that sets a pool's size, and that size in bytes per GPU."""
    for flag, (unit, is_shared) in _FIXED_POOLS.items():
        if size := parse_number(args.get_value(flag)):
            return flag, size * unit / (_count_replica_ranks(args) if is_shared else 1)
    if args.is_enabled("enable-hierarchical-cache") and (size := parse_number(args.get_value("hicache-size"))):
        return "hicache-size", size * 1e9
    return None


def get_hicache_ratio(args: EngineArgs) -> float:
    """Return the size of SGLang's host pool relative to its GPU pool, or 0 if it has none."""
    return (parse_number(args.get_value("hicache-ratio")) or 2.0) * args.is_enabled("enable-hierarchical-cache")


def estimate_pool_bytes(args: EngineArgs, settings_text: str, gpu_memory_gib: float) -> float:
    """Return the host memory per GPU, erring high. `settings_text` holds the role's arguments and variables."""
    fixed_pool = find_fixed_pool(args)
    own_bytes = fixed_pool[1] if fixed_pool else get_hicache_ratio(args) * _MAX_CACHE_FRACTION * gpu_memory_gib * _GIB
    embedded_bytes = {}
    for name, size, suffix in _EMBEDDED_SIZE.findall(settings_text.lower()):
        unit, is_shared = _EMBEDDED_POOLS[name]
        unit = 1024 ** ("mgt".index(suffix) + 2) if suffix else unit
        embedded_bytes[name] = (parse_number(size) or 0) * unit / (_count_replica_ranks(args) if is_shared else 1)
    return own_bytes + sum(embedded_bytes.values())
