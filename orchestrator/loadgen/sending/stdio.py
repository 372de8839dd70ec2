"""JSON lines over this process's standard input and output."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from orchestrator.model.codec import encode_json


async def read_messages(message_type: Any) -> AsyncIterator[Any]:
    """Yield each line of stdin as a `message_type`, until the other side closes the pipe or exits."""
    reader = asyncio.StreamReader(limit=256 * 2**20)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    decoder = msgspec.json.Decoder(message_type)
    async for line in reader:
        yield decoder.decode(line)


def write_message(message: object) -> None:
    with open(1, "wb", closefd=False) as output:
        output.write(encode_json(message))
