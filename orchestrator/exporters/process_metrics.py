"""The CPU time, memory and threads of a job's processes, under the metric names of ncabatoff's process exporter."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from orchestrator.exporters.metrics_server import format_sample

_PREFIX = "namedprocess_namegroup"
_STEP_VARIABLE = re.compile(rb"(?:^|\0)SLURMSERVE_STEP=([^\0/]*)/([^\0]*)")

type _ProcessKey = tuple[str, str]
"""A process's id and start time."""


class ProcessGroups:
    """Groups processes as `<step>:<command name>`. A group's counters keep the time of processes that have exited."""

    def __init__(self) -> None:
        self._job_tag = os.environ.get("SLURMSERVE_STEP", "").partition("/")[0].encode()
        self._steps: dict[_ProcessKey, str | None] = {}
        self._ticks: dict[_ProcessKey, tuple[int, int]] = {}
        self._group_ticks: Counter[tuple[str, str]] = Counter()

    def read_metrics(self) -> Iterator[str]:
        gauges: Counter[tuple[str, str]] = Counter()
        processes = list(self._list_processes())
        self._steps = {key: self._find_step(key, fields[1]) for key, _, fields in processes}
        previous_ticks, self._ticks = self._ticks, {}
        for key, command, fields in processes:
            if step := self._steps[key]:
                group = f"{step}:{command}"
                ticks = self._ticks[key] = int(fields[11]), int(fields[12])
                for mode, now, before in zip(("user", "system"), ticks, previous_ticks.get(key, (0, 0)), strict=True):
                    self._group_ticks[group, mode] += now - before
                gauges["num_procs", group] += 1
                gauges["num_threads", group] += int(fields[17])
                gauges["memory_bytes", group] += int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
        for (group, mode), tick_count in self._group_ticks.items():
            seconds = tick_count / os.sysconf("SC_CLK_TCK")
            yield format_sample(f"{_PREFIX}_cpu_seconds_total", seconds, groupname=group, mode=mode)
        for (name, group), value in sorted(gauges.items()):
            labels = {"memtype": "resident"} if name == "memory_bytes" else {}
            yield format_sample(f"{_PREFIX}_{name}", value, groupname=group, **labels)

    def _list_processes(self) -> Iterator[tuple[_ProcessKey, str, list[str]]]:
        """Yield this user's processes, each with its command name and the later fields of its `stat` file."""
        for entry in os.scandir("/proc"):
            with contextlib.suppress(OSError):
                if entry.name.isdecimal() and entry.stat().st_uid == os.getuid():
                    head, _, tail = Path(entry.path, "stat").read_text(errors="replace").rpartition(") ")
                    if fields := tail.split():
                        yield (entry.name, fields[19]), head.partition("(")[2], fields

    def _find_step(self, key: _ProcessKey, parent_pid: str) -> str | None:
        """Reading `environ` locks the process's address space, so it is read only once."""
        if key in self._steps:
            return self._steps[key]
        # A process that has changed its title has overwritten its environment.
        for pid in (key[0], parent_pid):
            with contextlib.suppress(OSError):
                if match := _STEP_VARIABLE.search(Path(f"/proc/{pid}/environ").read_bytes()):
                    return match[2].decode(errors="replace") if match[1] == self._job_tag else None
        return next((step for (pid, _), step in self._steps.items() if pid == parent_pid), None)
