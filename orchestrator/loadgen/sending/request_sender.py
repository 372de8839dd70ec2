"""Sends requests to an OpenAI-compatible server."""

import asyncio
import contextlib
import errno
import os
import socket
import ssl
from collections.abc import Iterator
from itertools import cycle
from time import monotonic
from urllib.parse import quote, urlsplit

import msgspec

from orchestrator.loadgen.sending.http_connection import POLL_INTERVALS_S, HttpConnection, TrafficCounters
from orchestrator.loadgen.sending.socket_poller import SocketPoller
from orchestrator.loadgen.sending.streamed_reply import StreamedReply

_PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
# sa-bench also sends `best_of: 1`, which is the default. smg rejects that field in a streamed request.
_BODIES = {"completions": b'"prompt":%b,"logprobs":null', "chat": b'"messages":[%b]'}
_BODY_END = b',"temperature":0.0,"stream":true,"stream_options":{"include_usage":true},"ignore_eos":true}'
# Dynamo's router, nginx and aiperf's users each identify a session by one of these headers.
_SESSION_HEADERS = ("X-Session-ID", "X-Dynamo-Session-ID", "X-Correlation-ID")
_MAX_PORT_ATTEMPTS = 4096


class RequestTarget(msgspec.Struct, frozen=True):
    url: str
    address: str
    """The IP address of the URL's host, looked up once."""
    model: str
    endpoint: str
    keep_connections: bool


def get_url_port(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme == "https" else 80)


def build_session_headers(session: str) -> bytes:
    return "".join(f"{name}: {session}\r\n" for name in _SESSION_HEADERS).encode()


class RequestSender:
    """Owns its pollers and connections until `close`. With `ports`, it connects from those local ports."""

    def __init__(self, target: RequestTarget, counters: TrafficCounters, ports: range | None = None) -> None:
        url = urlsplit(target.url)
        self._counters = counters
        self._keep_alive = target.keep_connections
        self._address = (target.address, get_url_port(target.url))
        self._family = socket.AF_INET6 if ":" in target.address else socket.AF_INET
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._tls_name = url.hostname if self._tls else None
        self._ports: Iterator[int] | None = cycle(ports) if ports else None
        self._idle_connections: list[HttpConnection] = []
        self._pollers = [SocketPoller(interval_s) for interval_s in POLL_INTERVALS_S]
        base = url.path.rstrip("/").removesuffix(_PATHS[target.endpoint]).removesuffix("/v1")
        key = "".join(os.environ.get("OPENAI_API_KEY", "").split())
        lines = [
            f"POST {quote(base, safe='/%')}{_PATHS[target.endpoint]} HTTP/1.1",
            f"Host: {url.netloc}",
            "Content-Type: application/json",
            "Accept: */*",
            *([f"Authorization: Bearer {key}"] if key else []),
            *([] if self._keep_alive else ["Connection: close"]),
        ]
        self._head = "".join(f"{line}\r\n" for line in lines).encode()
        self._model = msgspec.json.encode(target.model)
        self._body = b'{"model":%b,' + _BODIES[target.endpoint] + b',"max_tokens":%d' + _BODY_END

    def close(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().abort()
        for poller in self._pollers:
            poller.close()

    def build_payload(self, prompt: bytes, output_len: int, headers: bytes = b"") -> bytes:
        body = self._body % (self._model, prompt, output_len)
        return b"%b%bContent-Length: %d\r\n\r\n%b" % (self._head, headers, len(body), body)

    async def send_request(self, payload: bytes, max_tokens: int = 0) -> tuple[float, StreamedReply]:
        """Return the monotonic start time and the reply. A failure sets `reply.error` and is never raised."""
        started = monotonic()
        self._counters.in_flight += 1
        try:
            while True:
                reply, idle = StreamedReply(max_tokens), self._take_idle_connection()
                connection = idle or HttpConnection(self._counters, self._pollers, keep_alive=self._keep_alive)
                connection.expect_reply(reply)
                try:
                    if not idle:
                        await self._open_connection(connection)
                    connection.write(payload)
                    if not idle:
                        # Thousands of open streams must not each hold their prompt.
                        payload = b""
                    await connection.finished
                except OSError as error:
                    reply.error = ""
                    reply.set_error(f"connection failed: {error.strerror or error}")
                    connection.abort()
                except asyncio.CancelledError:
                    connection.abort()
                    raise
                if connection.is_reusable:
                    self._idle_connections.append(connection)
                # A server may close an idle connection just as it is reused. Retry the request in that case.
                if connection.status or not idle:
                    return started, reply
        finally:
            self._counters.in_flight -= 1

    def _take_idle_connection(self) -> HttpConnection | None:
        while self._idle_connections:
            if (connection := self._idle_connections.pop()).is_reusable:
                return connection
        return None

    async def _open_connection(self, connection: HttpConnection) -> None:
        """Without TLS it does not yield, so a request's latency excludes the time spent starting other requests."""
        sock = self._open_socket()
        try:
            if self._tls:
                await asyncio.get_running_loop().create_connection(
                    lambda: connection, sock=sock, ssl=self._tls, server_hostname=self._tls_name
                )
            else:
                connection.attach_socket(sock)
        except BaseException:
            sock.close()
            raise

    def _open_socket(self) -> socket.socket:
        for _ in range(_MAX_PORT_ATTEMPTS if self._ports else 1):
            sock = socket.socket(self._family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._ports:
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    sock.bind(("", next(self._ports)))
                with contextlib.suppress(BlockingIOError):
                    sock.connect(self._address)
                return sock
            except OSError as error:
                sock.close()
                if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                    raise
        raise OSError(errno.EADDRNOTAVAIL, "the client has no local port left")
