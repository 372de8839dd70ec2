"""Controls one machine of the lab: an init process and all its descendants."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.lab import init_process
from orchestrator.model.errors import SlurmserveError


class LabError(SlurmserveError):
    code = "lab"


def poll_until(condition: Callable[[], object], timeout_s: float) -> bool:
    """Return whether `condition` became true within `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.03)
    return True


@dataclass(frozen=True)
class LabMachine:
    name: str
    directory: Path

    @property
    def log_file(self) -> Path:
        return self.directory / "logs" / f"{self.name}.log"

    @property
    def _pid_file(self) -> Path:
        return self.directory / "run" / f"{self.name}.id"

    @property
    def pid(self) -> int | None:
        """The PID of the init process, or None if it has exited. The recorded start time detects a reused PID."""
        try:
            pid, _, start_time = self._pid_file.read_text().partition(" ")
        except FileNotFoundError:
            return None
        return int(pid) if pid and _get_start_time(int(pid)) == start_time else None

    def power_on(
        self, command: Sequence[str], env: Mapping[str, str], *, hosts: Path | None, pass_fds: Sequence[int] = ()
    ) -> int:
        """Start the init process, in namespaces if `hosts` is given, and return its PID. It holds `pass_fds` open."""
        isolation = (self.name, str(hosts)) if hosts else ("", "")
        with self.log_file.open("ab") as log:
            output = subprocess.run(
                [sys.executable, "-I", "-S", init_process.__file__, *isolation, *command],
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=pass_fds,
                start_new_session=True,
            ).stdout
        if not output:
            raise self.build_error("did not start")
        self._pid_file.write_text(f"{int(output)} {_get_start_time(int(output))}")
        return int(output)

    def start_service(self) -> None:
        with self.log_file.open("a") as log:
            log.write("keeper: asked to start the command\n")
        self._send_signal(signal.SIGUSR1)

    def stop_service(self) -> None:
        self._send_signal(signal.SIGUSR2)

    def wait_for_service(self, is_listening: Callable[[], bool]) -> None:
        def is_ready() -> bool:
            self.check_service()
            return is_listening()

        if not poll_until(is_ready, 120):
            raise self.build_error("does not listen")

    def check_service(self) -> None:
        """Raise LabError, with the end of the log, if the service has exited."""
        if self._read_log_tail()[-1:] == [init_process.EXIT_MESSAGE]:
            raise self.build_error("did not start")

    def list_processes(self) -> list[int]:
        """Return the PIDs of the init process's live descendants."""
        return _find_descendants([pid]) if (pid := self.pid) else []

    def build_error(self, what: str) -> LabError:
        log_tail = self._read_log_tail()
        return LabError("\n    ".join([f"{self.name} {what}", *log_tail]), hint=f"Its log is {self.log_file}.")

    def _read_log_tail(self) -> list[str]:
        return self.log_file.read_text(errors="replace").splitlines()[-5:]

    def _send_signal(self, signal_number: int) -> None:
        if (pid := self.pid) is None:
            raise LabError(f"{self.name} is off", hint="Start it with `slurmserve lab up`.")
        os.kill(pid, signal_number)


def kill_machines(machines: Iterable[LabMachine]) -> None:
    """Kill every process of the machines, and wait until they are gone."""
    init_pids = {machine: pid for machine in machines if (pid := machine.pid)}

    def kill_descendants() -> bool:
        # Stop all before killing any, so that no process can report the exit of another.
        descendants = _find_descendants(init_pids.values())
        _signal_processes(signal.SIGSTOP, descendants)
        _signal_processes(signal.SIGKILL, descendants)
        return not descendants

    # Kill the init processes last, because orphans can be found only as their descendants.
    are_descendants_dead = poll_until(kill_descendants, 60)
    _signal_processes(signal.SIGKILL, init_pids.values())
    if not (are_descendants_dead and poll_until(lambda: not any(machine.pid for machine in init_pids), 60)):
        raise LabError("some of the lab's processes survive SIGKILL", hint="Look for a hung filesystem.")


def _signal_processes(signal_number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def _read_process_stat(pid: int | str) -> list[bytes] | None:
    """Return the fields of /proc/PID/stat starting at the state, or None if the process has exited."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b") ")[2].split()
    except OSError:
        return None
    # The first thread of a dying process is a zombie while the others still hold its ports and children.
    return fields if fields and (fields[0] != b"Z" or int(fields[17]) > 1) else None


def _get_start_time(pid: int) -> str | None:
    status = _read_process_stat(pid)
    return f"{int(status[19])} {Path('/proc/sys/kernel/random/boot_id').read_text()}" if status else None


def _find_descendants(roots: Iterable[int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if status := _read_process_stat(name):
            children.setdefault(int(status[1]), []).append(int(name))
    descendants = [child for root in roots for child in children.get(root, ())]
    for pid in descendants:
        descendants.extend(children.get(pid, ()))
    return descendants
