"""Reads checkpoints into the node's page cache, in parallel and in the loader's order."""

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.supervisor.agent.bring_up import page_cache
from orchestrator.supervisor.agent.bring_up.checkpoint_ranges import ByteRange, iterate_checkpoint_ranges

_CHUNK_BYTES = 32 << 20
# Lustre turns much larger reads into direct I/O, which bypasses the page cache.
_READ_BYTES = 1 << 20
_MEMORY_CHECK_INTERVAL_S = 0.5
# This many chunks that are absent straight after they were read, and none present, show a filesystem with
# its own cache, such as GPFS.
_MAX_UNCACHED_CHUNKS = 4


class WeightReader:
    """One pass over `sources`, which have the fields of `WeightSource`. No method raises."""

    def __init__(self, sources: Sequence[Mapping[str, Any]], reserved_bytes: int, thread_count: int) -> None:
        self._sources = sources
        self._reserved_bytes = reserved_bytes
        self._thread_count = thread_count
        self._lock = threading.Lock()
        self._state = "reading"
        self._error = ""
        self._chunks: Iterator[ByteRange] = iter(())
        self._total_bytes = self._claimed_bytes = self._read_bytes = 0
        self._resident_bytes: int | None = 0
        self._cached_count = self._uncached_count = 0
        self._budget_bytes = 0
        self._started_at = self._memory_checked_at = time.monotonic()
        self._ended_at: float | None = None

    def run(self) -> None:
        """Return when all reads have ended."""
        try:
            numa_nodes = page_cache.find_host_numa_nodes()
            if numa_nodes:
                # The reading threads inherit the policy.
                page_cache.bind_thread_memory(numa_nodes)
            self._budget_bytes = page_cache.measure_cacheable_bytes() - self._reserved_bytes
            ranges = dict.fromkeys(each for source in self._sources for each in iterate_checkpoint_ranges(source))
            self._total_bytes = sum(each.end - each.start for each in ranges)
            self._chunks = (
                ByteRange(path, offset, min(offset + _CHUNK_BYTES, end))
                for path, start, end in ranges
                for offset in range(start, end, _CHUNK_BYTES)
            )
            threads = [threading.Thread(target=self._read_chunks, daemon=True) for _ in range(self._thread_count)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except Exception as error:
            self._finish_reading("failed", f"{type(error).__name__}: {error}")
        self._finish_reading("complete" if self._claimed_bytes == self._total_bytes else "memory_limit")
        self._ended_at = time.monotonic()

    def stop(self) -> None:
        """Start no further read."""
        self._finish_reading("stopped")

    def get_status(self) -> dict[str, Any]:
        """Return the fields of `WeightPrefetchStatus`, except `node`."""
        return {
            "state": self._state,
            "total_bytes": self._total_bytes,
            "resident_bytes": self._resident_bytes,
            "read_bytes": self._read_bytes,
            "duration_s": (self._ended_at or time.monotonic()) - self._started_at,
            "error": self._error,
        }

    def _finish_reading(self, state: str, error: str = "") -> None:
        with self._lock:
            if self._state == "reading":
                self._state, self._error = state, error

    def _claim_chunk(self) -> ByteRange | None:
        with self._lock:
            if self._state != "reading" or not (chunk := next(self._chunks, None)):
                return None
            # Pools that the plan does not know of are allocated while this runs.
            if time.monotonic() - self._memory_checked_at > _MEMORY_CHECK_INTERVAL_S:
                self._budget_bytes = min(self._budget_bytes, page_cache.measure_cacheable_bytes())
                self._memory_checked_at = time.monotonic()
            # Reading beyond the budget would evict the files that the loader needs first.
            if self._claimed_bytes + chunk.end - chunk.start > self._budget_bytes:
                self._chunks = iter(())
                return None
            self._claimed_bytes += chunk.end - chunk.start
            return chunk

    def _read_chunks(self) -> None:
        try:
            chunk, buffer = self._claim_chunk(), memoryview(bytearray(_READ_BYTES))
            while chunk:
                # Read-ahead state belongs to the open file, so each thread has its own.
                path: Path = chunk.path
                with path.open("rb", buffering=0) as file:
                    while chunk and chunk.path == path:
                        self._read_chunk(file.fileno(), chunk, buffer)
                        chunk = self._claim_chunk()
        except Exception as error:
            self._finish_reading("failed", f"{type(error).__name__}: {error}")

    def _read_chunk(self, descriptor: int, chunk: ByteRange, buffer: memoryview) -> None:
        size = chunk.end - chunk.start
        resident_bytes = page_cache.count_resident_bytes(descriptor, chunk.start, chunk.end)
        position = chunk.start
        while resident_bytes != size and position < chunk.end and self._state == "reading":
            if not (byte_count := os.preadv(descriptor, [buffer[: chunk.end - position]], position)):
                raise EOFError(f"{chunk.path} ends at byte {position}, before {chunk.end}")
            position += byte_count
        is_checked = position == chunk.end and resident_bytes == 0 and not self._cached_count
        is_cached = is_checked and page_cache.count_resident_bytes(descriptor, chunk.start, chunk.end) != 0
        with self._lock:
            self._read_bytes += max(position - chunk.start - (resident_bytes or 0), 0)
            if resident_bytes is None or self._resident_bytes is None:
                self._resident_bytes = None
            else:
                self._resident_bytes += resident_bytes
            self._cached_count += is_cached
            self._uncached_count += is_checked and not is_cached
        if self._uncached_count >= _MAX_UNCACHED_CHUNKS and not self._cached_count:
            self._finish_reading("not_cached")
