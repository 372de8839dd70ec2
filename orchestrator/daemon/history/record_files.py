"""The history's files in a jobs directory: `.history/RUN.json`, written only by the daemon that serves it."""

from pathlib import Path

from msgspec import Struct

from orchestrator.daemon.storage.job_store import JobStore
from orchestrator.host.base import FileEntry
from orchestrator.model.codec import FORMAT, decode_json, encode_json
from orchestrator.model.history import RecordedRun

_DIRECTORY_NAME = ".history"
_SUFFIX = ".json"


class _RecordFile(Struct, kw_only=True):
    format: int = FORMAT
    run: RecordedRun


def get_record_path(store: JobStore, run_id: str) -> Path:
    return store.path / _DIRECTORY_NAME / f"{run_id}{_SUFFIX}"


async def list_record_versions(store: JobStore) -> dict[str, str]:
    """Return a string for each run id that changes whenever its file does."""
    try:
        entries = await store.host.list_dir(store.path / _DIRECTORY_NAME)
    except FileNotFoundError:
        return {}
    return {
        entry.name.removesuffix(_SUFFIX): _format_version(entry)
        for entry in entries
        if entry.name.endswith(_SUFFIX) and not entry.name.startswith(".")
    }


async def read_record_version(store: JobStore, run_id: str) -> str:
    entry = await store.host.stat_path(get_record_path(store, run_id))
    return _format_version(entry) if entry else ""


async def read_record(store: JobStore, run_id: str) -> RecordedRun | None:
    """Return None if there is no such file. Raises FormatError if it is damaged or has a newer format."""
    path = get_record_path(store, run_id)
    try:
        return decode_json(await store.host.read_file(path), _RecordFile, where=str(path)).run
    except FileNotFoundError:
        return None


async def write_record(store: JobStore, run_id: str, record: RecordedRun) -> None:
    path = get_record_path(store, run_id)
    await store.host.make_dir(path.parent)
    await store.host.write_file(path, encode_json(_RecordFile(run=record)))


def _format_version(entry: FileEntry) -> str:
    return f"{entry.size} {entry.modified_at}"
