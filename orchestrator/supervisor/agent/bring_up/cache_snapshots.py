"""Restores a node's working copy of a compile cache from a snapshot, and publishes new snapshots.

Engines write only to the working copy, on the node's own disk. A snapshot is one immutable zip file with
the whole working copy of a node whose deployment became ready. It appears by a rename, and is never merged
with another.
"""

import contextlib
import json
import os
import re
import shutil
import stat
import time
import zipfile
from pathlib import Path
from typing import Any

_MANIFEST_NAME = ".slurmserve-manifest.json"
_MIN_FREE_BYTES = 8 << 30
_MAX_SNAPSHOT_BYTES = 8 << 30
# A snapshot of other settings passes its files on to the next, so this bounds their growth.
_MAX_INHERITED_BYTES = 2 << 30
_MAX_STORE_BYTES = 32 << 30
_ABANDONED_AFTER_S = 3600
# Lock files, logs, facts about one node's hardware, and data that is not compiled.
_EXCLUDED_PATH = re.compile(r"(^|[/.])lock$|\.log$|gpu_p2p_access_cache|^vllm/(assets|startup_plan)/")

type _FileTable = dict[str, tuple[int, int, int]]
"""Each file's mode, size and mtime in nanoseconds, by relative path. ninja rebuilds a file whose mtime differs."""


class WorkingCopy:
    def __init__(self, directory: str, store: str, name: str) -> None:
        """`name` is that of this node's snapshot in the directory `store`. Similar settings share a prefix."""
        self.directory = Path(directory)
        self._store = Path(store)
        self._snapshot = self._store / f"{name}.zip"
        self._source: Path | None = None
        self._restored: _FileTable = {}

    def restore_snapshot(self, *, is_cold: bool) -> dict[str, Any]:
        """Create the working copy, and return fields of `CompileCacheStatus`. Raises OSError if it is unusable."""
        self.directory.mkdir(parents=True)
        if os.statvfs(self.directory).f_flag & os.ST_NOEXEC:
            raise OSError(f"{self.directory} is mounted noexec")
        if shutil.disk_usage(self.directory).free < _MIN_FREE_BYTES:
            raise OSError(f"{self.directory} has less than {_MIN_FREE_BYTES >> 30} GiB free")
        try:
            source = None if is_cold else self._select_snapshot()
            if source:
                self._extract_snapshot(source)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            shutil.rmtree(self.directory)
            self.directory.mkdir()
            return {"state": "cold", "reason": f"a snapshot could not be restored: {error}"}
        if not source:
            return {"state": "cold"}
        self._source, self._restored = source, self._list_files()
        return {"state": "warm", "snapshot": source.stem, "restored_files": len(self._restored)}

    def publish_snapshot(self, description: dict[str, str], suspect_names: list[str]) -> int:
        """Save the working copy, and return the number of new or changed files. Raises OSError.

        `suspect_names` are snapshots with which the deployment failed, and they are removed.
        """
        for name in suspect_names:
            (self._store / f"{name}.zip").unlink(missing_ok=True)
        files = self._list_files()
        new_count = sum(self._restored.get(name) != entry for name, entry in files.items())
        if not files:
            return 0
        if sum(size for _, size, _ in files.values()) > _MAX_SNAPSHOT_BYTES:
            raise OSError(f"it holds more than {_MAX_SNAPSHOT_BYTES >> 30} GiB")
        if new_count or self._source != self._snapshot:
            self._write_snapshot(files, description)
            self._evict_snapshots()
        return new_count

    def _select_snapshot(self) -> Path | None:
        """Return this node's snapshot, or else the most recently used of those with the most similar name."""
        own_parts = self._snapshot.stem.split("-")
        prefixes = ["-".join(own_parts[: index + 1]) for index in range(len(own_parts))]
        candidates = [
            (sum(map(path.stem.startswith, prefixes)), status.st_mtime, path)
            for path, status in self._list_store("[!.]*.zip")
            if path == self._snapshot or status.st_size <= _MAX_INHERITED_BYTES
        ]
        return max(candidates)[2] if candidates else None

    def _extract_snapshot(self, source: Path) -> None:
        """The zip format's checksums detect a damaged snapshot."""
        with zipfile.ZipFile(source) as archive:
            for name, (mode, _, modified_ns) in json.loads(archive.read(_MANIFEST_NAME)).items():
                path = archive.extract(name, self.directory)
                os.chmod(path, mode)
                os.utime(path, ns=(modified_ns, modified_ns))
        with contextlib.suppress(OSError):
            os.utime(source)

    def _list_files(self) -> _FileTable:
        """Symbolic links are omitted: they lead into the image, and are created again at each launch."""
        files = {}
        for directory, _, names in os.walk(self.directory):
            for path in (os.path.join(directory, name) for name in names):
                name = os.path.relpath(path, self.directory)
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(path)
                    if stat.S_ISREG(status.st_mode) and not _EXCLUDED_PATH.search(name):
                        files[name] = (stat.S_IMODE(status.st_mode), status.st_size, status.st_mtime_ns)
        return files

    def _write_snapshot(self, files: _FileTable, description: dict[str, str]) -> None:
        self._store.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary = self._store / f".{self._snapshot.name}.{os.urandom(4).hex()}"
        try:
            with zipfile.ZipFile(temporary, "w", strict_timestamps=False) as archive:
                archive.comment = json.dumps(description).encode()
                archive.writestr(_MANIFEST_NAME, json.dumps(files))
                for name in files:
                    archive.write(self.directory / name, name)
            if self._list_files() != files:
                raise OSError("an engine changed it while it was being saved")
            temporary.replace(self._snapshot)
        finally:
            temporary.unlink(missing_ok=True)

    def _evict_snapshots(self) -> None:
        """Remove the least recently used snapshots beyond the store's limit, and killed jobs' temporary files."""
        kept_bytes = 0
        for path, status in sorted(self._list_store("[!.]*.zip"), key=lambda entry: -entry[1].st_mtime):
            kept_bytes += status.st_size
            if kept_bytes > _MAX_STORE_BYTES:
                path.unlink(missing_ok=True)
        for path, status in self._list_store(".*.zip.*"):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_S:
                path.unlink(missing_ok=True)

    def _list_store(self, pattern: str) -> list[tuple[Path, os.stat_result]]:
        entries = []
        for path in self._store.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                # A snapshot holds code that the workers run, and the parent directory may be shared.
                if (status := path.stat()).st_uid == os.getuid():
                    entries.append((path, status))
        return entries
