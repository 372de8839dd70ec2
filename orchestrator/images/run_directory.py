"""The directory through which a waiting process and an importer process communicate."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from orchestrator.images.errors import SerializedImageError
from orchestrator.images.records import ImportRequest
from orchestrator.images.store import CacheStore
from orchestrator.model.codec import SHARED_FORMAT


class ImportOutcome(Struct, frozen=True, kw_only=True):
    format: int = SHARED_FORMAT
    fault: SerializedImageError | None = None


class ImportRunDirectory(Struct, frozen=True):
    path: Path

    @classmethod
    def for_request(cls, request: ImportRequest, name: str) -> ImportRunDirectory:
        return cls(Path(request.root, "runs", name))

    @property
    def request_file(self) -> Path:
        """Written by the waiting process. The importer writes the other files."""
        return self.path / "work.json"

    @property
    def progress_file(self) -> Path:
        return self.path / "progress"

    @property
    def log_file(self) -> Path:
        return self.path / "log"

    @property
    def outcome_file(self) -> Path:
        return self.path / "outcome.json"


def create_run_directory(request: ImportRequest, env: Mapping[str, str]) -> str:
    """Create a run directory with mode 0700 that holds `request`, and return its name."""
    store = CacheStore(Path(request.root))
    run_directory = ImportRunDirectory.for_request(request, f"{request.task.key}.{os.urandom(4).hex()}")
    store.make_directory(run_directory.path.parent)
    run_directory.path.mkdir(0o700)
    store.write_json(run_directory.request_file, request)
    return run_directory.path.name
