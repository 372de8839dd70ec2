"""Reads many sockets in one wake-up, each with the time at which the kernel received its data.

Waking a process costs more CPU time than parsing a chunk, and asyncio's transports cannot give these timestamps.
"""

import asyncio
import select
import socket
import struct
from collections.abc import Callable
from time import monotonic, time
from typing import Protocol

# From Linux's asm-generic/socket.h. The socket module does not define it.
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
_ANCILLARY_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)
_MAX_READ_BYTES = 16384
_MAX_CLOCK_STEP_S = 0.0001


class SocketReceiver(Protocol):
    @property
    def receive_data(self) -> Callable[[bytes, float], None]:
        """Called with the data and the monotonic arrival time of its last segment, as the kernel merges segments."""

    def close_connection(self, error: OSError | None) -> None:
        """Called at the end of the stream or on an error. It must remove the socket from the poller."""


class SocketPoller:
    """Reads its sockets every `interval_s`, or with 0, as soon as data arrives. Owns them until `close`."""

    def __init__(self, interval_s: float) -> None:
        self.interval_s = interval_s
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._sockets: dict[int, tuple[socket.socket, SocketReceiver]] = {}
        self._clock_offset_s = time() - monotonic()
        self._timer: asyncio.TimerHandle | None = None
        if not interval_s:
            self._loop.add_reader(self._epoll, self._read_sockets)

    def close(self) -> None:
        for _, receiver in list(self._sockets.values()):
            receiver.close_connection(None)
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._epoll)
        self._epoll.close()

    def add_socket(self, sock: socket.socket, receiver: SocketReceiver) -> None:
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._epoll.register(sock, select.EPOLLIN)
        self._sockets[sock.fileno()] = sock, receiver
        if self.interval_s and not self._timer:
            self._timer = self._loop.call_later(self.interval_s, self._poll_periodically)

    def remove_socket(self, sock: socket.socket) -> None:
        del self._sockets[sock.fileno()]
        self._epoll.unregister(sock)

    def _read_sockets(self) -> None:
        sockets = self._sockets
        events = self._epoll.poll(0, len(sockets) + 1)
        # The kernel's timestamps are on the wall clock, so they are unusable just after that clock is stepped.
        offset_s = time() - monotonic()
        is_clock_steady = abs(offset_s - self._clock_offset_s) < _MAX_CLOCK_STEP_S
        self._clock_offset_s = offset_s
        reads = []
        for fd, _ in events:
            sock, receiver = sockets[fd]
            try:
                data, ancillary, _, _ = sock.recvmsg(_MAX_READ_BYTES, _ANCILLARY_BYTES)
            except BlockingIOError:
                continue
            except OSError as error:
                receiver.close_connection(error)
                continue
            if not data:
                receiver.close_connection(None)
                continue
            now = received_at = monotonic()
            if ancillary and is_clock_steady:
                seconds, nanoseconds = _TIMESPEC.unpack(ancillary[0][2])
                received_at = seconds - offset_s + nanoseconds * 1e-9
            reads.append((receiver.receive_data, data, received_at if received_at < now else now))
        # Parsing is faster when no system call evicts the parser from the CPU caches.
        for receive_data, data, received_at in reads:
            receive_data(data, received_at)

    def _poll_periodically(self) -> None:
        self._timer = self._loop.call_later(self.interval_s, self._poll_periodically) if self._sockets else None
        self._read_sockets()
