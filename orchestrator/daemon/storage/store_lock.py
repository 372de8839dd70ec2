"""Ensures that one daemon serves each job store, across login nodes.

`flock` resolves a race, but it is unavailable over SSH, and on some filesystems it is local to a node. So the
holder also writes a periodic heartbeat to `daemon.json`, and other daemons respect a recent heartbeat.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import socket
import time
from pathlib import Path

from msgspec import Struct, field

from orchestrator.host.base import Host
from orchestrator.model.codec import SHARED_FORMAT, FormatError, decode_json, encode_json
from orchestrator.model.errors import ConflictError

HEARTBEAT_INTERVAL_S = 20.0
_HEARTBEAT_TIMEOUT_S = 90.0
_HOLDER_FILE = "daemon.json"


class LockHolder(Struct, frozen=True, kw_only=True):
    format: int = SHARED_FORMAT
    host: str
    home: str
    pid: int
    heartbeat_at: float = field(name="signed_at")

    def is_alive(self) -> bool:
        if time.time() - self.heartbeat_at > _HEARTBEAT_TIMEOUT_S:
            return False
        return self.host != socket.gethostname() or Path(f"/proc/{self.pid}").exists()


async def read_holder(host: Host, directory: Path) -> LockHolder | None:
    with contextlib.suppress(FileNotFoundError, FormatError):
        return decode_json(await host.read_file(directory / _HOLDER_FILE), LockHolder)
    return None


def create_conflict_error(directory: Path, holder: LockHolder | None) -> ConflictError:
    location = f"on {holder.host} (pid {holder.pid}, state in {holder.home})" if holder else "elsewhere"
    return ConflictError(
        f"another daemon, {location}, serves this jobs directory",
        where=str(directory),
        hint="Use slurmserve there, or run `slurmserve daemon stop` there first: running jobs carry on. "
        f"If that machine is down, try again in {_HEARTBEAT_TIMEOUT_S:.0f} s.",
    )


class StoreLock:
    def __init__(self, host: Host, directory: Path, home: Path) -> None:
        self._host = host
        self._directory = directory
        self._file = directory / _HOLDER_FILE
        self._identity = (socket.gethostname(), str(home))
        self._descriptor: int | None = None

    async def acquire_or_renew(self) -> bool:
        """Return whether this daemon was also the previous holder.

        Raises ConflictError while another daemon holds the lock.
        """
        holder = await read_holder(self._host, self._directory)
        was_last_holder = holder is not None and (holder.host, holder.home) == self._identity
        if not was_last_holder:
            # If the directory was deleted and recreated, the descriptor refers to a deleted file.
            self._release_flock()
        if (holder and not was_last_holder and holder.is_alive()) or not await asyncio.to_thread(self._acquire_flock):
            raise create_conflict_error(self._directory, holder)
        try:
            await self._write_heartbeat(time.time())
        except OSError as error:
            # A full disk must not stop a daemon from monitoring and cancelling its jobs.
            if not was_last_holder or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        return was_last_holder

    async def release(self) -> None:
        try:
            await self._write_heartbeat(0.0)
        finally:
            self._release_flock()

    async def _write_heartbeat(self, timestamp: float) -> None:
        host, home = self._identity
        await self._host.write_file(
            self._file, encode_json(LockHolder(host=host, home=home, pid=os.getpid(), heartbeat_at=timestamp))
        )

    def _acquire_flock(self) -> bool:
        if self._descriptor is not None or not self._host.is_local:
            return True
        self._descriptor = os.open(self._directory / "daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._release_flock()
            return False
        except OSError as error:
            # Lustre mounted with `noflock`, or NFS without its lock service: only the heartbeat applies.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK):
                raise
        return True

    def _release_flock(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
