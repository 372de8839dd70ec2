"""Removes a terminal's escape codes from log text, and masks the secrets that they split."""

import re

lazy import numpy as np

from orchestrator.model.secrets import SecretRedactor

ESCAPE_BYTE = b"\x1b"
ESCAPE_CODE = re.compile(rb"\x1b\[[0-?]*[@-\x7f]?")
"""A control sequence: ESC, `[`, parameter bytes, and a final byte unless the sequence is truncated."""

_CAPTURED_CODE = re.compile(b"(%s)" % ESCAPE_CODE.pattern)
_MIN_NUMPY_BYTES = 1 << 20
# The temporary arrays of a chunk fit in the CPU's cache.
_CHUNK_BYTES = 64 << 10
_MAX_NUMPY_CODE_BYTES = 64


def strip_escape_codes(data: bytes) -> bytes:
    """NumPy is several times as fast as `re` on a coloured log. It is imported only once `data` is large."""
    if len(data) < _MIN_NUMPY_BYTES:
        return ESCAPE_CODE.sub(b"", data)
    chunks, start = [], 0
    while start < len(data):
        # A chunk ends before an escape byte, so no code crosses its end.
        end = data.find(ESCAPE_BYTE, start + _CHUNK_BYTES)
        end = len(data) if end < 0 else end
        chunks.append(_strip_chunk(memoryview(data)[start:end]))
        start = end
    return b"".join(chunks)


def mask_colored_bytes(data: bytes, redactor: SecretRedactor) -> bytes:
    """Like `redactor.mask_bytes`, also where codes split a secret or separate it from its name. The codes are kept."""
    data = redactor.mask_bytes(data)
    if ESCAPE_BYTE not in data or (masked := redactor.mask_bytes(text := strip_escape_codes(data))) == text:
        return data
    parts, end = _CAPTURED_CODE.split(data), 0
    for index in range(0, len(parts), 2):
        start, end = end, end + len(parts[index])
        parts[index] = masked[start:end]
    return b"".join(parts)


def _strip_chunk(chunk: memoryview) -> bytes:
    """Match ESCAPE_CODE at all offsets at once. Each iteration adds one byte to every code that has not ended."""
    # As signed bytes, those beyond ASCII are negative.
    values = np.frombuffer(chunk, np.int8)
    is_parameter_or_final, is_below_final = values >= ord("0"), values < ord("@")
    # Indexed by the offset of a code's first byte.
    is_open = (values[:-1] == ord(ESCAPE_BYTE)) & (values[1:] == ord("["))
    is_code = np.append(is_open, False)
    is_code[1:] |= is_open
    for length in range(2, _MAX_NUMPY_CODE_BYTES):
        if not is_open.any():
            return values[~is_code].tobytes()
        is_open = is_open[:-1]
        is_open &= is_parameter_or_final[length:]
        is_code[length:] |= is_open
        is_open &= is_below_final[length:]
    return ESCAPE_CODE.sub(b"", chunk)
