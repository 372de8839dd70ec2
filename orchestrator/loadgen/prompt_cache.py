"""Generates the request file of a pass, and caches it by tokenizer and workload."""

import contextlib
import hashlib
import os
import tempfile
import time
import zlib
from pathlib import Path

from orchestrator import __version__
from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.loadgen.prompts.request_file import REQUEST_FILE_FORMAT, write_request_file
from orchestrator.loadgen.prompts.token_vocabulary import TokenVocabulary
from orchestrator.loadgen.workloads import agentic, dataset, random
from orchestrator.model.codec import encode_json
from orchestrator.model.load import LoadSpec
from orchestrator.model.records import replace

_WORKLOADS = {
    "random": random.generate_entries,
    "dataset": dataset.generate_entries,
    "agentic": agentic.generate_entries,
}
_MAX_CACHE_BYTES = 32 * 2**30
# Longer than a job runs, so that a file in use is never pruned.
_MIN_PRUNE_AGE_S = 3 * 24 * 3600


def build_pass_spec(load: LoadSpec, *, warm_up: bool) -> LoadSpec:
    """Return `load` reduced to the fields that determine the prompts of its warm-up or measured pass."""
    seed = load.seed
    if load.workload == "agentic":
        # The cache hit rate is the result of this workload, so each pass needs distinct sessions.
        seed = zlib.crc32(encode_json((seed, load.concurrency, load.requests, warm_up)))
    return replace(
        load,
        requests=load.warmup_requests if warm_up else load.requests,
        seed=seed,
        concurrency=0,
        warmup_requests=0,
        rate=None,
        slow_down=None,
        reuse_connections=False,
    )


def list_warm_up_flags(load: LoadSpec) -> tuple[bool, ...]:
    """Return, for each pass of `load`, whether it is the warm-up."""
    return (True, False) if load.warmup_requests else (False,)


class PromptCache:
    """The methods block on tokenization and disk I/O, so call them from a thread."""

    def __init__(
        self, cache_directory: Path, scratch_directory: Path, writer_id: str = "tmp", max_bytes: int = _MAX_CACHE_BYTES
    ) -> None:
        self._max_bytes = max_bytes
        self._writer_id = writer_id
        self._cache_directory = cache_directory
        self._scratch_directory = scratch_directory
        self._vocabularies: dict[object, TokenVocabulary] = {}

    def get_vocabulary(self, load: LoadSpec) -> TokenVocabulary:
        key = (load.tokenizer, load.custom_tokenizer, load.chat_frame)
        if key not in self._vocabularies:
            self._vocabularies[key] = TokenVocabulary(load)
        return self._vocabularies[key]

    def get_request_file(self, load: LoadSpec) -> Path:
        """Return the request file for `load`, which comes from `build_pass_spec`. Raises WorkloadError."""
        try:
            source = os.stat(load.dataset_path) if load.dataset_path else None
            version = (source.st_size, source.st_mtime_ns) if source else None
            fingerprint = self.get_vocabulary(load).fingerprint
            key = (__version__, REQUEST_FILE_FORMAT, fingerprint, replace(load, tokenizer=""), version)
            name = f"{hashlib.sha256(encode_json(key)).hexdigest()[:32]}.script"
            with contextlib.suppress(OSError):
                return self._get_or_create_file(self._cache_directory / name, load)
            # A full or read-only cache must not fail the job.
            return self._get_or_create_file(self._scratch_directory / name, load)
        except OSError as error:
            raise WorkloadError(str(error.strerror), where=str(error.filename or self._scratch_directory)) from error

    def _get_or_create_file(self, path: Path, load: LoadSpec) -> Path:
        if path.exists():
            os.utime(path)
            _load_into_page_cache(path)
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        _prune_cache(path.parent, self._max_bytes)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=self._writer_id, suffix=".part")
        try:
            with open(descriptor, "wb") as file:
                write_request_file(file, _WORKLOADS[load.workload](load, self.get_vocabulary(load)))
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        return path


def _load_into_page_cache(path: Path) -> None:
    """Read `path` now, because a sender that blocks on a shared filesystem distorts its timings."""
    buffer = bytearray(2**20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _prune_cache(directory: Path, max_bytes: int) -> None:
    """Remove the least recently used files beyond `max_bytes`, except those that may be in use."""
    # A missing file means that another job is pruning, and that job completes the work.
    with contextlib.suppress(FileNotFoundError):
        files = [(path.stat(), path) for path in directory.iterdir() if path.suffix in (".script", ".part")]
        total_bytes = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total_bytes += status.st_size
            if total_bytes > max_bytes and time.time() - status.st_mtime > _MIN_PRUNE_AGE_S:
                path.unlink()
