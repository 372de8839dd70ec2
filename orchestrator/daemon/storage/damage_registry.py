"""Stored files that cannot be read. Each is reported until it is repaired or removed, and none is lost."""

import asyncio
import contextlib
from collections.abc import Iterable
from pathlib import Path

import structlog

from orchestrator.daemon.storage.job_index import JobIndex
from orchestrator.daemon.storage.job_record import RECORD_FILE, SPEC_FILE, JobRecord, JobSpec, StoredEnvironment
from orchestrator.host.base import FileEntry, Host
from orchestrator.host.files import BACKUP_INFIX, get_backup_path
from orchestrator.model.attempt import AttemptStatus
from orchestrator.model.codec import FormatError, decode_json
from orchestrator.model.job import DamagedFile
from orchestrator.model.layout import JobDirectory

log = structlog.get_logger()

_BACKUP_HINT = "slurmserve has written a new file in its place. Delete this copy to end the warning."
_MASKING_HINT = "Repair or restore it. Until then the job cannot start, and its logs cannot be masked or shown."
_HINTS = {
    RECORD_FILE: "The job was recovered from the index or from its other files. Repair or restore this one.",
    SPEC_FILE: _MASKING_HINT,
    "environment.json": _MASKING_HINT,
    "report.json": "Repair or restore it. The points that the daemon had read from it are kept.",
    "quarantine.json": "The entries that could be read still hold. `slurmserve nodes` lists them.",
}
_TYPES: dict[str, type] = {
    RECORD_FILE: JobRecord,
    SPEC_FILE: JobSpec,
    "environment.json": StoredEnvironment,
    "report.json": AttemptStatus,
}
_MAX_VERIFIED_COUNT = 1000

READ_ERRORS = (FormatError, FileNotFoundError, PermissionError, IsADirectoryError)
"""The errors that concern one file, as opposed to its filesystem or its host."""


def describe_damage(path: Path, error: Exception, *, job: str | None = None, hint: str = "") -> DamagedFile:
    if isinstance(error, FormatError):
        problem, hint = error.what, error.hint or hint
    else:
        problem = f"cannot be read: {getattr(error, 'strerror', error)}"
    return DamagedFile(path=str(path), job=job, problem=problem, hint=hint or _HINTS.get(path.name, ""))


def list_local_backups(directory: Path) -> list[DamagedFile]:
    return [_describe_backup(path, None) for path in sorted(directory.glob(f"*{BACKUP_INFIX}*[0-9]"))]


def _describe_backup(path: Path, job: str | None) -> DamagedFile:
    return DamagedFile(path=str(path), job=job, problem="is the copy of a damaged file", hint=_BACKUP_HINT)


class DamageRegistry:
    """The damaged files of one job store. The index keeps the list across restarts."""

    def __init__(self, host: Host, index: JobIndex, store_key: str) -> None:
        self._host = host
        self._index = index
        self._store_key = store_key
        self._files = {Path(file.path): file for file in index.get_damaged_files(store_key)}
        self._verified: dict[Path, FileEntry] = {}

    def __contains__(self, path: Path) -> bool:
        return path in self._files

    def list_files(self, job: str | None = None) -> list[DamagedFile]:
        return [file for file in self._files.values() if job in (None, file.job)]

    def add_file(self, path: Path, error: Exception, job: str | None = None) -> None:
        file = describe_damage(path, error, job=job)
        if self._files.get(path) != file:
            log.warning("file_damaged", job=job, path=file.path, problem=file.problem)
            self._files[path] = file
            self._save_list()

    def discard_file(self, path: Path) -> None:
        if self._files.pop(path, None):
            self._save_list()

    async def back_up(self, path: Path) -> None:
        """Call before replacing `path`. If it is damaged, a copy is kept and reported in its place."""
        if file := self._files.get(path):
            backup = get_backup_path(path)
            with contextlib.suppress(FileNotFoundError):
                # A copy, so that a crash never leaves the directory without the file.
                await self._host.write_file(backup, await self._host.read_file(path), mode=0o600)
                self._files[backup] = _describe_backup(backup, file.job)
            self.discard_file(path)

    async def verify_job(self, record: JobRecord) -> None:
        directory = JobDirectory(record.path)
        paths = [directory.path / RECORD_FILE, directory.path / SPEC_FILE, directory.environment_file]
        paths += (directory.get_attempt(attempt.number).status_file for attempt in record.attempts[-1:])
        await self._verify_files((path, record.job) for path in paths)

    async def refresh_files(self) -> None:
        """Drop the entries of files that have been repaired or removed."""
        await self._verify_files([(path, file.job) for path, file in self._files.items()])

    async def _verify_files(self, files: Iterable[tuple[Path, str | None]]) -> None:
        await asyncio.gather(*(self._verify_file(path, job) for path, job in files))

    async def _verify_file(self, path: Path, job: str | None) -> None:
        entry, kind = await self._host.stat_path(path), _TYPES.get(path.name)
        is_optional = kind in (None, AttemptStatus)
        if entry is None and (is_optional or await self._host.stat_path(path.parent) is None):
            self.discard_file(path)
        elif kind and (entry is None or entry != self._verified.get(path)):
            try:
                decode_json(await self._host.read_file(path), kind)
            except READ_ERRORS as error:
                self.add_file(path, error, job)
                return
            self.discard_file(path)
            if len(self._verified) >= _MAX_VERIFIED_COUNT:
                self._verified.clear()
            if entry:
                self._verified[path] = entry

    def _save_list(self) -> None:
        self._index.put_damaged_files(self._store_key, self._files.values())
