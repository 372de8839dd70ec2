"""A node's CPU, memory, pressure and RDMA counters, under the metric names of Prometheus's node exporter."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.exporters.metrics_server import format_sample

_CPU_MODES = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
_STAT_METRICS = {
    "ctxt": "node_context_switches_total",
    "processes": "node_forks_total",
    "procs_running": "node_procs_running",
    "procs_blocked": "node_procs_blocked",
}
# Each file's metric and unit. The data counters count words of 4 bytes.
_RDMA_COUNTERS = {
    "port_rcv_data": ("port_data_received_bytes_total", 4),
    "port_xmit_data": ("port_data_transmitted_bytes_total", 4),
    "port_rcv_errors": ("port_errors_received_total", 1),
    "port_xmit_wait": ("port_transmit_wait_total", 1),
    "link_downed": ("link_downed_total", 1),
}


def _find_all(pattern: str, path: Path) -> list[tuple[str, ...]]:
    """A file that this kernel lacks has no matches."""
    try:
        return [match.groups() for match in re.finditer(pattern, path.read_text(), re.MULTILINE)]
    except OSError:
        return []


def read_node_metrics(procfs: Path, sysfs: Path) -> Iterator[str]:
    ticks_per_second = os.sysconf("SC_CLK_TCK")
    for key, text in _find_all(r"^(cpu\d+|ctxt|proc\w+) (.*)", procfs / "stat"):
        if key in _STAT_METRICS:
            yield format_sample(_STAT_METRICS[key], int(text))
        else:
            for mode, ticks in zip(_CPU_MODES, text.split(), strict=False):
                yield format_sample("node_cpu_seconds_total", int(ticks) / ticks_per_second, cpu=key[3:], mode=mode)
    for key, kib in _find_all(r"^(\w+): +(\d+) kB", procfs / "meminfo"):
        yield format_sample(f"node_memory_{key}_bytes", int(kib) * 1024)
    for path in sorted(sysfs.glob("devices/system/node/node*/meminfo")):
        for node, key, kib in _find_all(r"^Node (\d+) (MemTotal|MemFree|FilePages): +(\d+) kB", path):
            yield format_sample(f"node_memory_numa_{key}", int(kib) * 1024, node=node)
    for key, count in _find_all(r"^((?:oom_kill|pgpg|pswp|pgsteal|pg\w*fault)\w*) (\d+)", procfs / "vmstat"):
        yield format_sample(f"node_vmstat_{key}", int(count))
    for resource in ("cpu", "memory", "io"):
        for kind, microseconds in _find_all(r"^(some|full) .*total=(\d+)", procfs / "pressure" / resource):
            state = "waiting" if kind == "some" else "stalled"
            yield format_sample(f"node_pressure_{resource}_{state}_seconds_total", int(microseconds) / 1e6)
    for port in sorted(sysfs.glob("class/infiniband/*/ports/*")):
        for counter, (name, unit) in _RDMA_COUNTERS.items():
            for (count,) in _find_all(r"^(\d+)$", port / "counters" / counter):
                labels = {"device": port.parents[1].name, "port": port.name}
                yield format_sample(f"node_infiniband_{name}", int(count) * unit, **labels)
