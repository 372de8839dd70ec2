"""The cache directory. A complete, validated entry is published by one rename and is then immutable."""

import hashlib
import os
import shutil
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from orchestrator.host.files import replace_file
from orchestrator.images.records import ImageRecord
from orchestrator.model.codec import FormatError, decode_json, encode_json
from orchestrator.model.records import replace
lazy from orchestrator.images.ownership import (
    ENTRY_FILE_NAMES,
    KEY_NAME,
    WORKSPACE_NAME,
    is_directory_named,
    list_foreign_files,
)

IMAGE_FILE = "image.sqsh"
RECORD_FILE = "record.json"
# A running importer touches its workspace every second. The margin allows for clock skew.
_ABANDONED_AFTER_S = 3600


def hash_values(*parts: object) -> str:
    return hashlib.sha256(encode_json(parts)).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def build_entry_key(architecture: str, digest: str) -> str:
    """Return the architecture and the first 128 bits of `digest`, as in `x86_64-1f0c...`."""
    return f"{architecture}-{digest.partition(':')[2][:32]}"


def read_cache_file[T](path: Path, value_type: type[T]) -> T | None:
    """Decode `path`, or return None if it is missing or damaged: every cache file can be recreated."""
    try:
        return decode_json(path.read_bytes(), value_type)
    except FileNotFoundError, NotADirectoryError, FormatError:
        return None


class CacheStore(Struct, frozen=True):
    root: Path

    def get_entry_directory(self, key: str) -> Path:
        return self.root / "entries" / key

    def get_tag_file(self, name: str, architecture: str) -> Path:
        return self.root / "tags" / f"{hash_values(name, architecture)[:32]}.json"

    def list_directory(self, directory: str) -> list[Path]:
        """Return the entries of a subdirectory, without hidden temporary files."""
        return sorted((self.root / directory).glob("[!.]*"))

    def find_keys(self) -> Iterator[str]:
        """Yield the keys of the entries that the cache created: those with a matching record or a lock file."""
        for path in self.list_directory("entries"):
            if is_directory_named(path, KEY_NAME):
                record = self.read_record(path.name)
                is_recorded = record is not None and build_entry_key(record.architecture, record.digest) == path.name
                if is_recorded or self.get_lock_file(path.name).exists():
                    yield path.name

    def get_lock_file(self, key: str) -> Path:
        return self.root / "locks" / f"{key}.lock"

    def make_directory(self, path: Path) -> Path:
        """Create `path` and its parents with the mode of `root`, so that a group-shared cache stays shared."""
        if path == self.root:
            path.mkdir(parents=True, exist_ok=True)
        elif not path.is_dir():
            self.make_directory(path.parent)
            with suppress(FileExistsError):
                path.mkdir()
                path.chmod(self.root.stat().st_mode & ~stat.S_ISVTX & 0o7777)
        return path

    def write_json(self, path: Path, value: object) -> None:
        self.make_directory(path.parent)
        replace_file(path, encode_json(value))
        path.chmod(0o644)

    def read_record(self, key: str) -> ImageRecord | None:
        return read_cache_file(self.get_entry_directory(key) / RECORD_FILE, ImageRecord)

    def get_image_file(self, key: str, record: ImageRecord) -> Path:
        return Path(record.file) if record.file else self.get_entry_directory(key) / IMAGE_FILE

    def find_valid_record(self, key: str) -> ImageRecord | None:
        """Return the record of `key` if the image's size and mtime still match it. The image is not read."""
        record = self.read_record(key)
        if record is None:
            return None
        try:
            status = self.get_image_file(key, record).stat()
        except FileNotFoundError:
            return None
        return record if (status.st_size, int(status.st_mtime)) == (record.size, record.modified_at) else None

    @contextmanager
    def open_workspace(self, key: str) -> Iterator[Path]:
        """Yield a directory in the store that is removed unless published. The caller holds the lock of `key`."""
        for abandoned_key, abandoned in self.find_abandoned_workspaces():
            if abandoned_key == key:
                shutil.rmtree(abandoned, ignore_errors=True)
        path = self.make_directory(self._build_workspace_path(key))
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def find_abandoned_workspaces(self) -> Iterator[tuple[str, Path]]:
        """Yield the key and path of each workspace that is unused if the key's lock is free.

        With node-local locks, a free lock does not rule out an importer on another node, so the workspace of
        another host must also be older than _ABANDONED_AFTER_S.
        """
        for path in self.list_directory("tmp"):
            if (name := WORKSPACE_NAME.fullmatch(path.name)) and path.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    is_local = name["host"] == socket.gethostname()
                    if is_local or time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                        yield name["key"], path

    def publish_entry(self, key: str, workspace: Path, record: ImageRecord) -> None:
        """Move `workspace` into the cache. A valid entry is never replaced, because a job may have it open."""
        self.write_json(workspace / RECORD_FILE, record)
        entry = self.get_entry_directory(key)
        self.make_directory(entry.parent)
        if entry.exists() and self.find_valid_record(key) is None:
            if list_foreign_files(entry, ENTRY_FILE_NAMES):
                # Keep the directory with its foreign files. The entry is invalid until the record is replaced,
                # last.
                for inspection in entry.glob("inspection-*.json"):
                    if ENTRY_FILE_NAMES.fullmatch(inspection.name):
                        inspection.unlink()
                for name in (RECORD_FILE,) if record.file else (IMAGE_FILE, RECORD_FILE):
                    (workspace / name).replace(entry / name)
                return
            shutil.rmtree(self.withdraw_entry(key), ignore_errors=True)
        try:
            workspace.rename(entry)
        except OSError:
            if self.find_valid_record(key) is None:
                raise

    def invalidate_entry(self, key: str) -> None:
        """Make `find_valid_record` return None for `key`. The image stays for the jobs that have it open."""
        if record := self.read_record(key):
            self.write_json(self.get_entry_directory(key) / RECORD_FILE, replace(record, modified_at=0))

    def withdraw_entry(self, key: str) -> Path:
        """Move an entry to the `tmp` directory, and return its new path."""
        path = self._build_workspace_path(key)
        self.make_directory(path.parent)
        return self.get_entry_directory(key).rename(path)

    def _build_workspace_path(self, key: str) -> Path:
        return self.root / "tmp" / f"{key}@{socket.gethostname()}@{os.urandom(4).hex()}"

    def mark_used(self, key: str) -> None:
        """Update the entry's mtime. Errors are ignored, so that a read-only cache is usable."""
        with suppress(OSError):
            os.utime(self.get_entry_directory(key))
