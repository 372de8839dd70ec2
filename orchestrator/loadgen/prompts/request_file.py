"""A request file holds every request of one pass, encoded for sending. All senders read the same file.

The layout is: the prompts, a fixed-size row per request, the first row index of each session, and the request
and session counts. A sender reads only what it sends, so its memory does not grow with the pass.
"""

import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self


class RequestSpec(NamedTuple):
    prompt_len: int
    output_len: int
    wait_s: float
    """For a first turn, the arrival time at one session per second. For a later turn, the think time."""
    key: int
    """Equal for two prompts that start with the same text after their shared prefix."""
    shared_fraction: float
    """The fraction of the prompt that it shares with other prompts by design."""
    turn: int = 0
    includes_history: bool = False
    """Whether the session's earlier messages and replies are sent before the prompt."""
    salt_start: int = 0
    salt_end: int = 0
    """The byte range of the encoded prompt that a PromptSalt replaces. With an empty range, the salt is inserted."""
    salt_words: int = 0


RequestEntry = tuple[RequestSpec, bytes]
"""A request and its prompt: a JSON string, or chat messages as JSON with commas between them."""

REQUEST_FILE_FORMAT = 2
_ROW = struct.Struct("<QIIIdqfI?IIB")
_PAIR = struct.Struct("<II")


def write_request_file(file: BinaryIO, entries: Iterable[RequestEntry]) -> None:
    rows, session_starts, offset = bytearray(), [], 0
    for request, prompt in entries:
        if request.turn == 0:
            session_starts.append(len(rows) // _ROW.size)
        rows += _ROW.pack(offset, len(prompt), *request)
        offset += file.write(prompt)
    count = len(rows) // _ROW.size
    file.write(
        rows
        + struct.pack(f"<{len(session_starts) + 1}I", *session_starts, count)
        + _PAIR.pack(count, len(session_starts))
    )


class RequestFile:
    """A context manager that owns the open file."""

    def __init__(self, path: Path | str) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        end = os.fstat(self._fd).st_size - _PAIR.size
        self.request_count: int
        self.session_count: int
        self.request_count, self.session_count = _PAIR.unpack(os.pread(self._fd, _PAIR.size, end))
        self._session_table_offset = end - 4 * (self.session_count + 1)
        self._request_table_offset = self._session_table_offset - _ROW.size * self.request_count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def read_session(self, index: int) -> range:
        """Return the request indices of session `index`."""
        return range(*_PAIR.unpack(os.pread(self._fd, _PAIR.size, self._session_table_offset + 4 * index)))

    def read_request(self, index: int) -> RequestSpec:
        return RequestSpec(*self._read_row(index)[2:])

    def read_prompt(self, index: int) -> bytes:
        offset, size = self._read_row(index)[:2]
        return os.pread(self._fd, size, offset)

    def read_all_requests(self) -> list[RequestSpec]:
        rows = os.pread(self._fd, _ROW.size * self.request_count, self._request_table_offset)
        return [RequestSpec(*row[2:]) for row in _ROW.iter_unpack(rows)]

    def _read_row(self, index: int) -> tuple[Any, ...]:
        return _ROW.unpack(os.pread(self._fd, _ROW.size, self._request_table_offset + _ROW.size * index))
