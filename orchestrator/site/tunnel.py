"""Forwards a local port to a server that the login node can reach."""

import asyncio
import contextlib
from collections.abc import Callable

from orchestrator.host.base import ByteReader, ByteWriter, Host, HostUnreachableError
from orchestrator.model.errors import ConflictError


async def open_tunnel(
    host: Host, address: str, port: int, *, local_port: int | None, warn: Callable[[str], None]
) -> asyncio.Server:
    """Listen on loopback only. Each client gets its own connection, so the tunnel survives an SSH reconnect."""

    async def forward_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                remote_reader, remote_writer = await host.open_connection(address, port)
            except (OSError, HostUnreachableError) as error:
                warn(f"{address}:{port} cannot be reached: {error}")
                return
            with contextlib.closing(remote_writer):
                upstream = asyncio.create_task(_copy_stream(reader, remote_writer))
                try:
                    await _copy_stream(remote_reader, writer)
                finally:
                    upstream.cancel()

    if local_port is None:
        with contextlib.suppress(OSError):
            return await asyncio.start_server(forward_connection, "127.0.0.1", port)
    try:
        return await asyncio.start_server(forward_connection, "127.0.0.1", local_port or 0)
    except OSError as error:
        raise ConflictError(
            f"port {local_port} cannot be opened here", hint="Choose another with --port; 0 takes any free one."
        ) from error


async def _copy_stream(reader: ByteReader, writer: ByteWriter) -> None:
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except Exception:  # asyncio and asyncssh raise different types for a disconnected peer
        writer.close()
