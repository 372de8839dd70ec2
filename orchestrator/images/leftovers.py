"""Finds the workspaces and run directories that killed or failed imports leave in the cache."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator.images.locks import EntryLock
from orchestrator.images.ownership import RUN_FILE_NAMES, RUN_NAME, is_directory_named, list_foreign_files
from orchestrator.images.run_directory import ImportRunDirectory
from orchestrator.images.store import CacheStore

_RUN_RETENTION_S = 14 * 86400


def find_leftovers(store: CacheStore) -> Iterator[tuple[str, Path, str]]:
    """Yield the key, path and description of each leftover. Hold the key's lock to remove one."""
    for key, path in store.find_abandoned_workspaces():
        if not EntryLock(store, key).find_holder():
            yield key, path, "left by an import that was killed"
    for path in store.list_directory("runs"):
        # Another account's run directory is unreadable, and a waiting process may remove one at any time.
        with suppress(FileNotFoundError, PermissionError):
            if (
                is_directory_named(path, RUN_NAME)
                and time.time() - path.stat().st_mtime > _RUN_RETENTION_S
                and not list_foreign_files(path, RUN_FILE_NAMES)
                and ImportRunDirectory(path).request_file.exists()
            ):
                yield path.stem, path, "the log of an import"
