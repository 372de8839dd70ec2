"""Reads byte ranges of one log file, with its secrets masked."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

lazy import numpy as np

from orchestrator.daemon.queries.escape_codes import mask_colored_bytes
from orchestrator.host.base import Host
from orchestrator.model.masking import encode_secrets, mask_json_bytes
from orchestrator.model.secrets import SecretRedactor

BLOCK_BYTES = 4 << 20
MAX_JSON_BYTES = 512 << 20
MAX_LINE_BYTES = 4000
_MIN_NUMPY_BYTES = 2 << 20
_JSON_SUFFIXES = (".json", ".jsonl")
# Escape codes lengthen a secret and its name.
_ESCAPE_CODE_MARGIN_BYTES = 1024


@dataclass(frozen=True, kw_only=True)
class OpenLog:
    """A log up to `size`, its size when it was opened."""

    host: Host
    path: Path
    size: int
    redactor: SecretRedactor
    attempt: int
    has_ended: bool

    @property
    def margin_bytes(self) -> int:
        """The number of bytes to read around a range, so that a secret that crosses its edge is masked too."""
        return self.redactor.max_secret_bytes + _ESCAPE_CODE_MARGIN_BYTES

    async def read_unmasked(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        return await self.host.read_file(self.path, offset=start, limit=end - start) if end > start else b""

    async def read_masked(self, start: int, end: int) -> bytes:
        if end <= start:
            return b""
        margin_start = max(0, start - self.margin_bytes)
        data = await self.host.read_file(self.path, offset=margin_start, limit=end - margin_start + self.margin_bytes)
        is_json = self.path.suffix in _JSON_SUFFIXES and end <= MAX_JSON_BYTES
        if is_json and any(secret in data for secret in encode_secrets(self.redactor)):
            # Only the preceding bytes tell whether a match is inside a string.
            data = await self.host.read_file(self.path, limit=min(end + BLOCK_BYTES, MAX_JSON_BYTES))
            return (await asyncio.to_thread(mask_json_bytes, data, self.redactor))[start:end]
        masked = await asyncio.to_thread(mask_colored_bytes, data, self.redactor)
        return masked[start - margin_start : end - margin_start]

    async def iterate_masked_blocks(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size, BLOCK_BYTES):
            yield await self.read_masked(start, min(self.size, start + BLOCK_BYTES))


def count_newlines(data: bytes, start: int = 0, end: int | None = None) -> int:
    """NumPy counts ten times as fast as `bytes.count`. It is imported only once a log is large."""
    view = memoryview(data)[start:end]
    if len(view) < _MIN_NUMPY_BYTES:
        return data.count(b"\n", start, end)
    return int(np.count_nonzero(np.frombuffer(view, np.uint8) == ord("\n")))


def decode_line(line: bytes) -> str:
    """Return `line` as text, truncated to MAX_LINE_BYTES."""
    return line[:MAX_LINE_BYTES].decode(errors="replace") + "…" * (len(line) > MAX_LINE_BYTES)
