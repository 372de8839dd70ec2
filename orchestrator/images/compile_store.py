"""Names, lists and prunes the stored compile caches. Each is a directory of snapshots, which node agents write."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import zipfile

from orchestrator.images.ownership import is_directory_named
from orchestrator.images.store import hash_values

_KEY_NAME = re.compile(r"compile-[0-9a-f]{32}")
# A snapshot, or the temporary file of one that is being written.
_SNAPSHOT_NAME = re.compile(r"\.?[0-9a-f]{12}(-[0-9a-f]{12}){2}\.zip(\.[0-9a-f]{8})?")


class StoredCache(NamedTuple):
    directory: Path
    snapshots: dict[Path, os.stat_result]
    description: dict[str, str]
    """`image`, `digest` and `gpu_type`. Empty if no snapshot can be read."""


def get_compile_directory(cache_dir: str) -> str:
    """Each user has a directory, because a snapshot holds code that the workers run."""
    return f"{cache_dir}/compile-{os.getuid()}"


def build_cache_key(gpu_type: str, *image_identity: object) -> str:
    return f"compile-{hash_values(gpu_type, *image_identity)[:32]}"


def iterate_stored_caches(cache_dir: str) -> Iterator[StoredCache]:
    for directory in sorted(Path(get_compile_directory(cache_dir)).glob("compile-*")):
        snapshots = {}
        description: dict[str, str] = {}
        for path in directory.glob("*") if is_directory_named(directory, _KEY_NAME) else ():
            with suppress(OSError, ValueError, zipfile.BadZipFile):
                if _SNAPSHOT_NAME.fullmatch(path.name):
                    snapshots[path] = path.stat()
                    if not description:
                        with zipfile.ZipFile(path) as archive:
                            description = json.loads(archive.comment)
        if snapshots:
            yield StoredCache(directory, snapshots, description)


def remove_stored_cache(cache: StoredCache) -> None:
    """Remove the snapshots, and no other file. A running job is unaffected, since it has its own copy."""
    for path in cache.snapshots:
        path.unlink(missing_ok=True)
    with suppress(OSError):
        cache.directory.rmdir()
