"""Lends each socket's DRAM to a Mooncake pool as extended GPU memory (EGM), which clients reach over NVLink.

Mooncake's packaged store service cannot pass the EGM keys. This script runs one store process for each socket,
prints READY_MESSAGE once all have mounted their segments, and exits with 1 if any of them exits.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

READY_MESSAGE = "Mooncake EGM store ready"
NODE_DIRECTORY = Path("/sys/devices/system/node")
GIB = 1 << 30
SEGMENT_ALIGNMENT = 16 << 20
TOUCH_MEMORY = (
    "import mmap, sys; mmap.mmap(-1, int(sys.argv[1]), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)"
)


def read_cpus(socket: int) -> set[int]:
    """Return the CPUs of a NUMA node. A node of GPU memory has none."""
    ranges = [part.split("-") for part in (NODE_DIRECTORY / f"node{socket}/cpulist").read_text().strip().split(",")]
    return {cpu for bounds in ranges if bounds[0] for cpu in range(int(bounds[0]), int(bounds[-1]) + 1)}


def read_memory(socket: int) -> dict[str, int]:
    """Return the fields of a NUMA node's meminfo, in bytes."""
    rows = [line.split() for line in (NODE_DIRECTORY / f"node{socket}/meminfo").read_text().splitlines()]
    return {row[2].rstrip(":"): int(row[3]) * 1024 for row in rows if len(row) > 3}


def compute_segment_bytes(socket: int, options: argparse.Namespace) -> int:
    memory = read_memory(socket)
    # Page cache can be reclaimed, except for shared memory, which it includes.
    available_gib = (memory["FilePages"] - memory["Shmem"] + memory["MemFree"]) // GIB
    size_gib: int = min(options.lend_gib_per_socket, available_gib - options.reserve_gib_per_socket)
    if size_gib < options.min_lend_gib:
        sys.exit(
            f"error: socket {socket} has {available_gib} GiB available, which leaves less than min_lend_gib"
            f" ({options.min_lend_gib}) after reserve_gib_per_socket ({options.reserve_gib_per_socket})"
        )
    return size_gib * GIB


def evict_page_cache(socket: int, segment_bytes: int, options: argparse.Namespace) -> None:
    """cuMemCreate does not evict page cache, so touch and free slightly more than the segment's size first."""
    size = segment_bytes + min(segment_bytes * 3 // 100, options.reserve_gib_per_socket * GIB // 2)
    subprocess.run(["numactl", f"--membind={socket}", sys.executable, "-c", TOUCH_MEMORY, str(size)], check=True)


def mount_segment(socket: int, segment_bytes: int, options: argparse.Namespace) -> Any:
    """Return the store. If the mount fails, try once more with at most 80% of the socket's free memory."""
    store_class = importlib.import_module("mooncake.store").MooncakeDistributedStore
    # `setup` ignores keys that it does not know, so an older release would mount ordinary host memory.
    if "enable_egm_store_pool" not in (store_class.setup.__doc__ or ""):
        sys.exit("error: this image's Mooncake has no enable_egm_store_pool; use a newer one")
    for _ in range(2):
        store = store_class()
        status = store.setup(
            {
                "local_hostname": os.environ["MOONCAKE_LOCAL_HOSTNAME"],
                "master_server_addr": os.environ["MOONCAKE_MASTER"],
                "metadata_server": os.environ["MOONCAKE_TE_META_DATA_SERVER"],
                "protocol": "nvlink",
                "rdma_devices": "",
                "global_segment_size": str(segment_bytes),
                "local_buffer_size": str(options.local_buffer_size),
                "enable_egm_store_pool": "true",
                "egm_numa_nodes": str(socket),
            }
        )
        print(f"socket {socket}: mounting {segment_bytes / GIB:.1f} GiB returned {status}", flush=True)
        if status == 0:
            return store
        free_bytes = read_memory(socket)["MemFree"] * 4 // 5
        segment_bytes = min(segment_bytes, free_bytes - free_bytes % SEGMENT_ALIGNMENT)
        if segment_bytes < options.min_lend_gib * GIB:
            break
    sys.exit(f"error: socket {socket} could not mount its EGM segment")


def serve_socket(socket: int, segment_bytes: int, options: argparse.Namespace, pipe: Any) -> None:
    os.sched_setaffinity(0, read_cpus(socket))
    if not options.no_reclaim_page_cache:
        evict_page_cache(socket, segment_bytes, options)
    store = mount_segment(socket, segment_bytes, options)
    try:
        pipe.send(socket)
        signal.pause()
    finally:
        store.close()


def supervise_stores(options: argparse.Namespace) -> None:
    if options.sockets == "auto":
        nodes = sorted(int(path.name[4:]) for path in NODE_DIRECTORY.glob("node[0-9]*"))
        sockets = [node for node in nodes if read_cpus(node)]
    else:
        sockets = [int(socket) for socket in options.sockets.split(",")]
    sizes = {socket: compute_segment_bytes(socket, options) for socket in sockets}
    # The stores inherit the handler, and close their segments. As daemons, they are terminated when this one exits.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    sockets_by_sentinel = {}
    for socket, size in sizes.items():
        process = context.Process(target=serve_socket, args=(socket, size, options, sender), daemon=True)
        process.start()
        sockets_by_sentinel[process.sentinel] = socket
    pending, deadline = set(sockets), time.monotonic() + options.startup_timeout
    while True:
        ready = wait([receiver, *sockets_by_sentinel], max(deadline - time.monotonic(), 0) if pending else None)
        if exited := [socket for sentinel, socket in sockets_by_sentinel.items() if sentinel in ready]:
            sys.exit(f"error: the store of socket {exited[0]} has exited")
        if not ready:
            sys.exit(f"error: sockets {sorted(pending)} did not mount within {options.startup_timeout} s")
        pending.remove(receiver.recv())
        if not pending:
            print(f"{READY_MESSAGE}: sockets {sockets}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["supervise"])
    for name in (
        "lend-gib-per-socket",
        "reserve-gib-per-socket",
        "min-lend-gib",
        "local-buffer-size",
        "startup-timeout",
    ):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--sockets", default="auto")
    parser.add_argument("--no-reclaim-page-cache", action="store_true")
    supervise_stores(parser.parse_args())


if __name__ == "__main__":
    main()
