"""Atomic file writes on this machine."""

import os
import time
from pathlib import Path

BACKUP_INFIX = ".damaged-"


def replace_file(path: Path, data: bytes, *, mode: int = 0o644) -> None:
    """Replace `path` with `data` atomically. A failure leaves the old content and no temporary file."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def get_backup_path(path: Path) -> Path:
    """Return the path for the backup of a corrupt file that is about to be replaced."""
    return path.with_name(f"{path.name}{BACKUP_INFIX}{time.time_ns() // 1_000_000}")
