"""The private directory that holds the daemon's socket, lock, log and tokens."""

import fcntl
import grp
import os
import pwd
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from orchestrator.host.paths import create_home_directory
from orchestrator.model.errors import SlurmserveError

# sun_path holds 104 bytes on macOS and 108 on Linux.
_MAX_SOCKET_PATH_BYTES = 100


class UnsafeHomeError(SlurmserveError):
    code = "unsafe_home"


class AlreadyRunningError(SlurmserveError):
    code = "already_running"


class ServiceDirectory:
    """The constructor verifies owner and mode, since clients send their whole environment to the socket."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.path = root / "service"
        self.socket = self.path / "daemon.sock"
        self.log = self.path / "daemon.log"
        self.crash_log = self.path / "crash.log"
        self.listener = self.path / "listener.json"
        self.tokens = self.path / "tokens.json"
        self.unit = self.path / "unit"
        """Holds the name of the systemd unit that runs this home's daemon, where one is installed."""
        self._pid_file = self.path / "daemon.pid"
        _verify_directory(root, private=False)
        _verify_directory(self.path, private=True)

    @cached_property
    def socket_address(self) -> str:
        """A name for the socket that is short enough for `bind` and `connect` in this process."""
        if len(os.fsencode(self.socket)) <= _MAX_SOCKET_PATH_BYTES:
            return str(self.socket)
        return f"/proc/self/fd/{os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)}/{self.socket.name}"

    def acquire_daemon_lock(self) -> None:
        """Hold the lock until this process exits. Raises AlreadyRunningError if another daemon holds it."""
        # Locking the directory also stops systemd-tmpfiles from deleting old files in it.
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        # `get_daemon_pid` holds the lock briefly, so one failed attempt does not prove that a daemon runs.
        deadline = time.monotonic() + 1
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise AlreadyRunningError(
                    f"a daemon already runs here, as process {self.get_daemon_pid()}",
                    where=str(self.root),
                    hint="Stop it first with `slurmserve daemon stop`.",
                )
            time.sleep(0.02)
        self._pid_file.write_text(f"{os.getpid()}\n")

    def get_daemon_pid(self) -> int | None:
        """Return the pid of the daemon that holds the lock (starting, serving or stopping), or None."""
        while True:
            with _open_directory(self.path) as descriptor:
                if _try_lock(descriptor, fcntl.LOCK_SH):
                    # Remove a stale pid, which would otherwise be attributed to the next lock holder.
                    self._pid_file.unlink(missing_ok=True)
                    return None
            with suppress(FileNotFoundError, ValueError):
                return int(self._pid_file.read_text())
            time.sleep(0.01)

    @contextmanager
    def hold_lock(self, name: str) -> Iterator[None]:
        """Hold the exclusive inter-process lock `name`, blocking until it is free."""
        with open(self.path / f"{name}.lock", "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _verify_directory(directory: Path, *, private: bool) -> None:
    status = create_home_directory(directory).stat()
    if private:
        forbidden = stat.S_IRWXG | stat.S_IRWXO
    elif status.st_mode & stat.S_IWGRP and _is_own_group(status.st_gid):
        forbidden = stat.S_IWOTH
    else:
        forbidden = stat.S_IWGRP | stat.S_IWOTH
    if status.st_mode & forbidden:
        raise UnsafeHomeError(
            f"is open to other users (mode {stat.S_IMODE(status.st_mode):o})",
            where=str(directory),
            hint=f"Check its contents, then run: chmod 700 {directory}",
        )


def _is_own_group(gid: int) -> bool:
    """Ubuntu gives each user a group of their own, and a umask that lets that group write."""
    try:
        user, group = pwd.getpwuid(os.getuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
