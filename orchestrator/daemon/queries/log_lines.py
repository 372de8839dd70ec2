"""Reads a log as whole, numbered lines."""

import asyncio
import math
import time
from bisect import bisect_left
from functools import lru_cache

from orchestrator.daemon.queries.escape_codes import strip_escape_codes
from orchestrator.daemon.queries.open_log import BLOCK_BYTES, OpenLog, count_newlines, decode_line
from orchestrator.model.logs import LogLines

_WINDOW_BYTES = 256 << 10
_SAMPLE_BYTES = 1024
# The end of a large log is shown without numbers until further requests have counted its lines.
_MAX_COUNTING_S = 0.4


class LineIndex:
    """The number of newlines before each multiple of BLOCK_BYTES in a file. It grows with the file."""

    def __init__(self) -> None:
        self._newline_counts = [0]
        self._sample = b""
        self._lock = asyncio.Lock()

    async def find_offset(self, log: OpenLog, line: int) -> int | None:
        """Return the byte offset of `line`, or None if the file has fewer lines."""
        if line == 1:
            return 0
        async with self._lock:
            await self._index_new_blocks(log, newline_count=line - 1)
            block_index = bisect_left(self._newline_counts, line - 1) - 1
            remaining = line - 1 - self._newline_counts[block_index]
        start = block_index * BLOCK_BYTES
        block = await log.read_unmasked(start, start + BLOCK_BYTES)
        parts = block.split(b"\n", min(remaining, BLOCK_BYTES))
        offset = start + len(block) - len(parts[-1])
        return offset if len(parts) > remaining and offset < log.size else None

    async def find_line(self, log: OpenLog, offset: int, timeout_s: float) -> int | None:
        """Return the number of the line at `offset`, or None if counting needs more than `timeout_s`."""
        block_index = offset // BLOCK_BYTES
        async with self._lock:
            await self._index_new_blocks(log, deadline=time.monotonic() + timeout_s)
            if block_index >= len(self._newline_counts):
                return None
            newline_count = self._newline_counts[block_index]
        return 1 + newline_count + (await log.read_unmasked(block_index * BLOCK_BYTES, offset)).count(b"\n")

    async def _index_new_blocks(
        self, log: OpenLog, *, newline_count: float = math.inf, deadline: float = math.inf
    ) -> None:
        counts = self._newline_counts
        end = (len(counts) - 1) * BLOCK_BYTES
        # A repeated bring-up replaces the file.
        if end and self._sample != await log.read_unmasked(end - _SAMPLE_BYTES, end):
            del counts[1:]
            end = 0
        while end + BLOCK_BYTES <= log.size and counts[-1] < newline_count and time.monotonic() < deadline:
            block = await log.read_unmasked(end, end + BLOCK_BYTES)
            counts.append(counts[-1] + await asyncio.to_thread(count_newlines, block))
            self._sample, end = block[-_SAMPLE_BYTES:], end + BLOCK_BYTES


class LineIndexCache:
    """`get_index(path)` returns the same index for the paths that were used most recently."""

    def __init__(self) -> None:
        self.get_index = lru_cache(maxsize=256)(lambda path: LineIndex())


async def read_lines(log: OpenLog, indexes: LineIndexCache, *, line: int | None, count: int) -> LogLines:
    """Return up to `count` lines from `line` on, or the last ones if `line` is None or beyond the end."""
    index = indexes.get_index(log.path)
    if line is not None and (offset := await index.find_offset(log, line)) is not None:
        lines, is_tail = await _read_lines_after(log, offset, count)
    else:
        lines, offset = await _read_last_lines(log, count)
        line, is_tail = await index.find_line(log, offset, _MAX_COUNTING_S), True
    return LogLines(
        attempt=log.attempt,
        first_line=line,
        lines=[decode_line(_get_visible_part(text)) for text in lines],
        is_tail=is_tail,
        size=log.size,
        has_ended=log.has_ended,
    )


async def _read_lines_after(log: OpenLog, offset: int, count: int) -> tuple[list[bytes], bool]:
    """Return the lines at `offset`, and whether they reach the end of the file."""
    for window_bytes in (_WINDOW_BYTES, BLOCK_BYTES):
        end = min(log.size, offset + window_bytes)
        lines = _split_lines(await log.read_masked(offset, end))
        if end == log.size or len(lines) > count:
            return lines[:count], end == log.size and len(lines) <= count
    # The last line is cut by the window. It is kept only if it fills the whole window.
    return lines[:-1] or lines, False


async def _read_last_lines(log: OpenLog, count: int) -> tuple[list[bytes], int]:
    """Return the last lines, and an offset within the first of them."""
    for window_bytes in (_WINDOW_BYTES, BLOCK_BYTES):
        start = max(0, log.size - window_bytes)
        lines = _split_lines(await log.read_masked(start, log.size))
        if start == 0 or len(lines) > count:
            break
    # The first line is cut by the window. It is kept only if it fills the whole window.
    skipped_count = max(len(lines) - count, int(start > 0 and len(lines) > 1))
    return lines[skipped_count:], start + sum(len(line) + 1 for line in lines[:skipped_count])


def _split_lines(data: bytes) -> list[bytes]:
    return data.removesuffix(b"\n").split(b"\n") if data else []


def _get_visible_part(line: bytes) -> bytes:
    """A progress bar redraws its line after each carriage return."""
    return strip_escape_codes(line).rstrip(b"\r").rpartition(b"\r")[2]
