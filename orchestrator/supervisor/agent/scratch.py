"""Creates an allocation's scratch directory on the node's local disk, and removes those of killed jobs."""

import contextlib
import fcntl
import os
import shutil
from pathlib import Path

_MARKER = ".slurmserve-scratch"


def create_scratch(path: str) -> None:
    """Create the directory, and hold a shared lock on it until this process exits."""
    os.makedirs(path, mode=0o700, exist_ok=True)
    fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
    Path(path, _MARKER).touch()


def remove_stale_scratch(parent: str) -> None:
    """Remove this user's directories that `create_scratch` made and that no agent holds."""
    for marker in Path(parent).glob(f"slurmserve-*/{_MARKER}"):
        with contextlib.suppress(OSError):
            descriptor = os.open(marker.parent, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.getuid():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(marker.parent)
            finally:
                os.close(descriptor)
