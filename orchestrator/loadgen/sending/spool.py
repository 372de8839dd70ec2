"""A file of a sender's finished requests, written as each ends so that only open streams use memory."""

import struct
from collections.abc import Iterator
from pathlib import Path

import msgspec

from orchestrator.loadgen.sending.streamed_reply import StreamedReply, TokenUsage

_SIZE_PREFIX = struct.Struct("<I")


class RequestRecord(msgspec.Struct, array_like=True, gc=False):
    index: int
    started: float
    times: bytes
    """Doubles: when each chunk arrived, on the machine's monotonic clock."""
    text_ends: bytes
    """Unsigned ints: the length of `text` after each chunk."""
    text: bytes
    usage: TokenUsage
    hit_length: bool
    error: str
    client_delay_s: float = 0.0
    """How much of the TTFT may be due to lags of the sender's event loop."""


def pack_record(index: int, started: float, reply: StreamedReply, client_delay_s: float = 0.0) -> bytes:
    hit_length = reply.finish_reason == "length"
    chunks = (reply.times.tobytes(), reply.text_ends.tobytes(), bytes(reply.text))
    record = RequestRecord(index, started, *chunks, reply.usage, hit_length, reply.error, client_delay_s)
    data = msgspec.msgpack.encode(record)
    return _SIZE_PREFIX.pack(len(data)) + data


def read_records(path: Path) -> Iterator[RequestRecord]:
    decoder = msgspec.msgpack.Decoder(RequestRecord)
    with path.open("rb") as file:
        while size := file.read(_SIZE_PREFIX.size):
            yield decoder.decode(file.read(*_SIZE_PREFIX.unpack(size)))
