"""One HTTP/1.1 connection that carries requests sequentially. httptools parses the responses."""

import asyncio
import socket
from collections.abc import Sequence
from itertools import pairwise
from time import monotonic
from typing import cast

import httptools

from orchestrator.loadgen.sending.polled_transport import PolledTransport
from orchestrator.loadgen.sending.socket_poller import SocketPoller
from orchestrator.loadgen.sending.streamed_reply import StreamedReply

_MAX_ERROR_BODY_BYTES = 1000
_CLOSE_TIMEOUT_S = 2.0
POLL_INTERVALS_S = (0.0, 0.002, 0.004)
# This many chunks are read as soon as they arrive before batching starts. They give the stream's chunk gap.
_UNBATCHED_CHUNK_COUNT = 16
# Chunks that arrive between two polls get one timestamp, so each gap must span several polls.
_MIN_POLLS_PER_GAP = 2
# With fewer, a timer costs more CPU time than the wake-ups that it replaces.
_MIN_CHUNKS_PER_POLL = 8


class TrafficCounters:
    """Totals over all connections of a process. Only response headers and tokens increase `received`."""

    __slots__ = ("done", "in_flight", "received")

    def __init__(self) -> None:
        self.received = self.in_flight = self.done = 0


class HttpConnection(asyncio.Protocol):
    """`pollers` has one poller for each of `POLL_INTERVALS_S`."""

    def __init__(self, counters: TrafficCounters, pollers: Sequence[SocketPoller], *, keep_alive: bool) -> None:
        self._counters = counters
        self._pollers = pollers
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport | PolledTransport | None = None
        self._close_timer: asyncio.TimerHandle | None = None
        self._received_at = 0.0
        self.is_reusable = keep_alive
        self.expect_reply(StreamedReply())

    def expect_reply(self, reply: StreamedReply) -> None:
        """Call it before a request is sent. `finished` completes when `reply` is final."""
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.status = 0
        self._reply = reply
        self._error_body = b""
        self._is_delimited = False
        self._next_switch_count = _UNBATCHED_CHUNK_COUNT
        """The chunk count at which `_switch_poller` runs next."""

    def attach_socket(self, sock: socket.socket) -> None:
        """Take ownership of a socket without TLS. For TLS, the event loop creates the transport."""
        self._transport = PolledTransport(sock, self._pollers[0], self, self._receive_data)

    def write(self, data: bytes) -> None:
        self._set_poller(self._pollers[0])
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)
        self._reply.sent_at = monotonic()

    def resume_writing(self) -> None:
        self._reply.sent_at = monotonic()

    def abort(self) -> None:
        self.is_reusable = False
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._receive_data(data, monotonic())

    def _receive_data(self, data: bytes, received_at: float) -> None:
        if received_at > self._received_at:
            self._received_at = received_at
        times = self._reply.times
        previous_count = len(times)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._finish_reply(f"the reply is not HTTP: {error}")
            self.abort()
        count = len(times)
        if count > previous_count + 1:
            # Several chunks got one timestamp, so the gap is measured again.
            self._next_switch_count = count + _UNBATCHED_CHUNK_COUNT
            self._set_poller(self._pollers[0])
        elif count >= self._next_switch_count:
            self._switch_poller()

    def _switch_poller(self) -> None:
        """Batch the reads if the stream is slow enough, except for the last chunk, which starts the next request."""
        times, batch_end = self._reply.times, self._reply.max_tokens - 1
        poller, self._next_switch_count = self._pollers[0], 2 * len(times)
        gaps = sorted(after - before for before, after in pairwise(times[-_UNBATCHED_CHUNK_COUNT:]))
        # The lower quartile, because steps that include a prefill are longer than the others.
        gap_s = gaps[len(gaps) // 4]
        min_interval_s = _MIN_CHUNKS_PER_POLL * gap_s / max(1, self._counters.in_flight)
        for candidate in self._pollers[1:]:
            if len(times) < batch_end and min_interval_s <= candidate.interval_s <= gap_s / _MIN_POLLS_PER_GAP:
                poller, self._next_switch_count = candidate, batch_end
        self._set_poller(poller)

    def _set_poller(self, poller: SocketPoller) -> None:
        if isinstance(self._transport, PolledTransport):
            self._transport.set_poller(poller)

    def connection_lost(self, exc: Exception | None) -> None:
        is_complete = self.status and (self._reply.closed or not (exc or self._is_delimited))
        cause = getattr(exc, "strerror", None) or exc or "the server closed it before the reply ended"
        self._finish_reply("" if is_complete else f"connection failed: {cause}")
        self.is_reusable = False
        if self._close_timer:
            self._close_timer.cancel()
        # The garbage collector is disabled during a pass, so break the reference cycles.
        self._transport = self._close_timer = None
        del self._parser

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._is_delimited = True

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self._counters.received += self.status >= 200
        self.is_reusable = self.is_reusable and self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        if self.status == 200:
            self._counters.received += self._reply.feed_data(body, self._received_at)
        elif len(self._error_body) < _MAX_ERROR_BODY_BYTES:
            self._error_body += body

    def on_message_complete(self) -> None:
        if self.status < 200:
            return
        self._finish_reply("")
        if not self.is_reusable:
            # Let the server close first: that side holds the port in TIME_WAIT, and local ports are scarce.
            self._close_timer = asyncio.get_running_loop().call_later(_CLOSE_TIMEOUT_S, self.abort)

    def _finish_reply(self, error: str) -> None:
        if self.finished.done():
            return
        if self.status not in (0, 200):
            self._reply.set_error(f"HTTP {self.status} {self._error_body.decode(errors='replace')}")
        self._reply.set_error(error)
        self._reply.feed_eof(self._received_at)
        self.finished.set_result(None)
