"""One `flock` per cache key, with a JSON file that describes the holder and its progress."""

import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field

from orchestrator.images.store import CacheStore, read_cache_file
from orchestrator.model.codec import SHARED_FORMAT

_RETRY_INTERVAL_S = 0.1


class EntryLockHolder(Struct, frozen=True, kw_only=True):
    format: int = SHARED_FORMAT
    process: str = field(name="who")
    name: str = ""
    """The name of the image or the model."""
    progress: str = field(name="doing")

    def __str__(self) -> str:
        return f"waiting for {self.process}: {self.progress}"


def describe_current_process() -> str:
    job = os.environ.get("SLURM_JOB_ID")
    identifier = f"Slurm job {job}" if job else f"process {os.getpid()}"
    return f"{os.environ.get('USER') or os.getuid()} on {socket.gethostname()} ({identifier})"


class EntryLock(Struct, frozen=True):
    """The kernel releases the lock when its process exits for any reason. The lock file is never removed."""

    store: CacheStore
    key: str

    @property
    def path(self) -> Path:
        return self.store.get_lock_file(self.key)

    @property
    def holder_file(self) -> Path:
        return self.path.with_suffix(".json")

    def find_holder(self) -> EntryLockHolder | None:
        try:
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return read_cache_file(self.holder_file, EntryLockHolder) or EntryLockHolder(
                process="another program", progress=f"holds {self.path}"
            )
        except OSError:
            pass
        return None

    @contextmanager
    def acquire(self, on_wait: Callable[[EntryLockHolder], None]) -> Iterator[None]:
        """Hold the lock. While another process has it, call `on_wait` repeatedly, which may raise to abort."""
        self.store.make_directory(self.path.parent)
        with self.path.open("ab") as file:
            with suppress(PermissionError):  # another user's file is already world-writable
                self.path.chmod(0o666)
            while not _try_lock(file.fileno()):
                if holder := self.find_holder():
                    on_wait(holder)
                time.sleep(_RETRY_INTERVAL_S)
            try:
                yield
            finally:
                self.holder_file.unlink(missing_ok=True)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        # Lustre without the flock mount option has no locks. Publishing by rename is safe without them.
        pass
    return True
