"""Receives OpenTelemetry traces and logs over OTLP/gRPC, and appends them to files.

The files have the `proto` format of the OpenTelemetry Collector's file exporter: each export request in Protobuf, after
its size in four big-endian bytes. Decoding the requests here would take a CPU from the frontend that shares the node.
"""

import asyncio
import contextlib
import gzip
import json
import os
import shutil
from pathlib import Path

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError

_SIGNALS_BY_METHOD = {
    "/opentelemetry.proto.collector.trace.v1.TraceService/Export": "traces",
    "/opentelemetry.proto.collector.logs.v1.LogsService/Export": "logs",
}
_GRPC_HEADER_BYTES = 5
_GRPC_OK, _GRPC_UNIMPLEMENTED = "0", "12"
_READ_BYTES = 1 << 16


def run_collector(port: int, directory: Path, binary: str | None) -> None:
    """Become the OpenTelemetry Collector at `binary`, which writes JSON lines, or else serve until terminated."""
    directory.mkdir(parents=True, exist_ok=True)
    if binary and (executable := shutil.which(binary)):
        config_path = directory / "collector.yaml"
        config_path.write_text(json.dumps(_build_collector_config(port, directory)))
        # It may have been downloaded for another architecture.
        with contextlib.suppress(OSError):
            os.execv(executable, [executable, "--config", str(config_path)])
    asyncio.run(_serve_connections(port, directory))


def _build_collector_config(port: int, directory: Path) -> dict[str, object]:
    signals = _SIGNALS_BY_METHOD.values()
    return {
        "receivers": {"otlp": {"protocols": {"grpc": {"endpoint": f"0.0.0.0:{port}"}}}},
        "exporters": {f"file/{name}": {"path": f"{directory}/{name}.jsonl", "append": True} for name in signals},
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {name: {"receivers": ["otlp"], "exporters": [f"file/{name}"]} for name in signals},
        },
    }


async def _serve_connections(port: int, directory: Path) -> None:
    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = _GrpcConnection(directory)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, ProtocolError):
            while data := await reader.read(_READ_BYTES):
                writer.write(connection.receive_data(data))

    await (await asyncio.start_server(serve_connection, "0.0.0.0", port)).serve_forever()


class _GrpcConnection:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._http = H2Connection(H2Configuration(client_side=False))
        self._http.initiate_connection()
        self._requests: dict[int, tuple[str, bytearray]] = {}

    def receive_data(self, data: bytes) -> bytes:
        """Return the bytes to send to the client."""
        for event in self._http.receive_data(data):
            match event:
                case events.RequestReceived():
                    self._requests[event.stream_id] = dict(event.headers)[b":path"].decode(), bytearray()
                case events.DataReceived():
                    self._requests[event.stream_id][1].extend(event.data)
                    self._http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                case events.StreamEnded():
                    self._handle_request(event.stream_id, *self._requests.pop(event.stream_id))
                case events.StreamReset():
                    self._requests.pop(event.stream_id, None)
        return self._http.data_to_send()

    def _handle_request(self, stream_id: int, method: str, body: bytearray) -> None:
        self._http.send_headers(stream_id, [(":status", "200"), ("content-type", "application/grpc")])
        if signal := _SIGNALS_BY_METHOD.get(method):
            message = bytes(body[_GRPC_HEADER_BYTES:])
            message = gzip.decompress(message) if body[:1] == b"\1" else message
            with (self._directory / f"{signal}.pb").open("ab") as file:
                file.write(len(message).to_bytes(4) + message)
            # An empty response message means that all of the request was accepted.
            self._http.send_data(stream_id, bytes(_GRPC_HEADER_BYTES))
        status = _GRPC_OK if signal else _GRPC_UNIMPLEMENTED
        self._http.send_headers(stream_id, [("grpc-status", status)], end_stream=True)
