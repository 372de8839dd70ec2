"""Measures page cache residency and the memory for it, and keeps it out of GPU memory."""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_NUMA_DIRECTORY = "sys/devices/system/node"
_SET_MEMPOLICY_SYSCALLS = {"x86_64": 238, "aarch64": 237}
_MPOL_BIND = 2
_MAX_NUMA_NODES = 1024
_MAP_FAILED = ctypes.c_void_p(-1).value
# For the engine's own processes and staging buffers.
_MARGIN_FRACTION = 0.1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def count_resident_bytes(descriptor: int, start: int, end: int) -> int | None:
    """Return how many of the file's bytes from `start` to `end` are cached, or None if the kernel does not tell."""
    # For a file that the caller neither owns nor may write, mincore reports every page as resident, even
    # one past the end.
    past_end = os.fstat(descriptor).st_size + (1 << 30)
    if _count_missing_pages(descriptor, past_end, past_end + 1) != 1:
        return None
    missing_count = _count_missing_pages(descriptor, start, end)
    return None if missing_count is None else max(end - start - missing_count * mmap.PAGESIZE, 0)


def _count_missing_pages(descriptor: int, start: int, end: int) -> int | None:
    start -= start % mmap.PAGESIZE
    address = _libc.mmap(None, end - start, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
    if address == _MAP_FAILED:
        return None
    flags = ctypes.create_string_buffer(-((start - end) // mmap.PAGESIZE))
    has_failed = _libc.mincore(address, end - start, flags)
    _libc.munmap(address, end - start)
    return None if has_failed else flags.raw.count(0)


def find_host_numa_nodes(root: Path = _ROOT) -> set[int] | None:
    """Return the NUMA nodes that have CPUs, or None if no other node has memory, as a Grace system's GPUs do."""
    try:
        with_cpus, with_memory = (
            _parse_node_list((root / _NUMA_DIRECTORY / name).read_text()) for name in ("has_cpu", "has_memory")
        )
    except FileNotFoundError:
        return None
    return with_cpus & with_memory if with_memory - with_cpus else None


def _parse_node_list(text: str) -> set[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {node for first, last in ranges for node in range(int(first), int(last or first) + 1)}


def bind_thread_memory(numa_nodes: set[int]) -> None:
    """Allocate the calling thread's memory, page cache included, only on `numa_nodes`. Raises OSError."""
    mask = sum(1 << node for node in numa_nodes).to_bytes(_MAX_NUMA_NODES // 8, "little")
    number = _SET_MEMPOLICY_SYSCALLS.get(os.uname().machine, -1)
    if _libc.syscall(ctypes.c_long(number), ctypes.c_long(_MPOL_BIND), mask, ctypes.c_ulong(_MAX_NUMA_NODES)):
        raise OSError(f"set_mempolicy failed: {os.strerror(ctypes.get_errno())}")


def measure_cacheable_bytes(root: Path = _ROOT) -> int:
    """Return the host memory that the job can use for page cache now, less a margin."""
    if numa_nodes := find_host_numa_nodes(root):
        tables = [_read_meminfo(root / _NUMA_DIRECTORY / f"node{node}/meminfo") for node in numa_nodes]
        total = sum(table["MemTotal"] for table in tables)
        available = sum(table[key] for table in tables for key in ("MemFree", "Active(file)", "Inactive(file)"))
    else:
        table = _read_meminfo(root / "proc/meminfo")
        total, available = table["MemTotal"], table["MemAvailable"]
    limits = [(total, available), *_iterate_cgroup_limits(root)]
    return int(min(available - total * _MARGIN_FRACTION for total, available in limits))


def _read_meminfo(path: Path) -> dict[str, int]:
    return {key: int(kib) << 10 for key, kib in re.findall(r"(\S+): +(\d+) kB", path.read_text())}


def _iterate_cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield each enclosing memory cgroup's limit, and the part of it that is free or reclaimable."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = root / "sys/fs/cgroup" / controllers / ancestor
            with contextlib.suppress(OSError, ValueError):  # no limit is written as `max`
                limit = int((directory / limit_name).read_text())
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                keys = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")
                yield limit, limit - sum(int(statistics.get(key, 0)) for key in keys)
