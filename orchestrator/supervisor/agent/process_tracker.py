"""Finds the processes of this job's steps on this node, wherever they have moved in the process tree."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from orchestrator.gpu.registry import GPU_VENDORS
from orchestrator.supervisor.agent import STEP_VARIABLE

# The processes that an engine starts to compile its kernels.
_COMPILERS = {b"cc1plus", *(name.encode() for v in GPU_VENDORS.values() for name in v.compiler_names)}
# Pyxis holds a container's namespaces with this shell, which stays stopped under `use_squashfuse`.
_PYXIS_HELPER = b"\0kill -STOP $$ ; exit 0\0"
_LOAD_SAMPLE_COUNT = 10
_ACTIVITY_FIELDS = ("cpu_ticks", "io_bytes", "stopped", "compilers", "page_faults")


class TrackedProcess(NamedTuple):
    pid: int
    step: str
    state: str
    cpu_ticks: int
    is_compiler: bool
    page_faults: int


def read_proc(pid: int, name: str) -> bytes:
    """Return the content of /proc/`pid`/`name`, or b"" if the process has exited or is another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _read_stat(pid: int) -> tuple[bytes, list[bytes]]:
    """Return the command name, which may contain spaces and parentheses, and the fields after it."""
    head, _, fields = read_proc(pid, "stat").rpartition(b")")
    return head.partition(b"(")[2], fields.split()


def read_state(pid: int) -> str:
    """Return the main thread's state letter, from a file whose cost does not grow with the thread count."""
    return read_proc(pid, f"task/{pid}/stat").rpartition(b") ")[2][:1].decode()


def _waits_for_cpu_or_io(pid: int) -> bool:
    """Whether any thread is runnable or blocked on I/O, since it may hold the GIL. Lustre's waits have state I."""
    with contextlib.suppress(OSError):
        return any(read_state(int(thread)) in ("R", "D", "I") for thread in os.listdir(f"/proc/{pid}/task"))
    return False


def is_stopped(pid: int, state: str) -> bool:
    return state == "T" and not read_proc(pid, "cmdline").endswith(_PYXIS_HELPER)


def _holds_socket(pid: int, sockets: Collection[str]) -> bool:
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") in sockets:
                    return True
    return False


class ProcessTracker:
    def __init__(self, tag: str, node: str) -> None:
        self._step_marker = f"\0{STEP_VARIABLE}={tag}/".encode()
        self._node_marker = f"\0SLURMD_NODENAME={node}\0".encode()
        self._known: dict[int, tuple[bytes, str]] = {}
        self._foreign_pids: set[int] = set()
        self._lock = threading.Lock()

    def scan_processes(self, *, rescan_foreign: bool = False) -> list[TrackedProcess]:
        """Return the job's live processes. Pids known to be foreign are skipped unless `rescan_foreign` is set."""
        with self._lock:
            pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
            self._foreign_pids = set() if rescan_foreign else self._foreign_pids & pids
            self._known = {pid: known for pid, known in self._known.items() if pid in pids}
            return list(self._iter_job_processes(sorted(pids - self._foreign_pids)))

    def list_known(self) -> list[tuple[int, str]]:
        """Return the pid and step name of each process that the last scan found, without taking the lock."""
        return [(pid, step) for pid, (_, step) in self._known.copy().items()]

    def measure_activity(self) -> dict[str, dict[str, int]]:
        """Return each step's CPU ticks, bytes read, page faults, and counts of stopped and compiler processes."""
        steps: dict[str, dict[str, int]] = {}
        for process in self.scan_processes():
            total = steps.setdefault(process.step, dict.fromkeys(_ACTIVITY_FIELDS, 0))
            total["cpu_ticks"] += process.cpu_ticks
            total["stopped"] += is_stopped(process.pid, process.state)
            total["page_faults"] += process.page_faults
            total["compilers"] += process.is_compiler
            io = dict(line.split(b": ") for line in read_proc(process.pid, "io").splitlines())
            total["io_bytes"] += int(io.get(b"rchar", 0)) + int(io.get(b"read_bytes", 0))
        return steps

    def measure_listener_load(self, step: str, sockets: Collection[str], duration_s: float) -> dict[str, float]:
        """Sample the step's processes that hold `sockets`, for `duration_s`.

        Returns the number of cores that they use, and the share of samples with one that waits for a CPU or I/O.
        """
        before = {p.pid: p.cpu_ticks for p in self.scan_processes() if p.step == step and _holds_socket(p.pid, sockets)}
        waiting_count = 0
        for _ in range(_LOAD_SAMPLE_COUNT):
            time.sleep(duration_s / _LOAD_SAMPLE_COUNT)
            waiting_count += any(map(_waits_for_cpu_or_io, before))
        ticks = sum(p.cpu_ticks - before[p.pid] for p in self.scan_processes() if p.pid in before)
        cores = ticks / os.sysconf("SC_CLK_TCK") / duration_s
        return {"cores": cores, "waiting_share": waiting_count / _LOAD_SAMPLE_COUNT}

    def kill_steps(self, steps: Collection[str] | None = None) -> None:
        """Send SIGKILL to the processes of `steps` (by default, of all steps) and to any that they fork meanwhile."""
        killed: set[int] = set()
        while (
            pids := {p.pid for p in self.scan_processes(rescan_foreign=True) if steps is None or p.step in steps}
            - killed
        ):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            killed |= pids

    def _iter_job_processes(self, pids: list[int]) -> Iterator[TrackedProcess]:
        for pid in pids:
            name, fields = _read_stat(pid)
            if not fields or fields[0] == b"Z":
                continue
            start_time = fields[19]
            known_start_time, step = self._known.get(pid, (b"", ""))
            if known_start_time != start_time:
                # setproctitle, which the engines use, overwrites a process's environment block.
                step = self._read_step_name(pid) or self._known.get(int(fields[1]), (b"", ""))[1]
            if step:
                self._known[pid] = (start_time, step)
                cpu_ticks, page_faults = sum(map(int, fields[11:15])), int(fields[7]) + int(fields[9])
                yield TrackedProcess(pid, step, fields[0].decode(), cpu_ticks, name in _COMPILERS, page_faults)
            elif not name.startswith(b"slurmstepd"):
                # A task is a fork of slurmstepd until it executes the step's command.
                self._foreign_pids.add(pid)

    def _read_step_name(self, pid: int) -> str:
        block = b"\0" + read_proc(pid, "environ")
        # `srun` carries the marker too, but is not inside a step.
        if self._node_marker not in block or b"\0SLURM_STEP_ID=" not in block:
            return ""
        return block.partition(self._step_marker)[2].partition(b"\0")[0].decode()
