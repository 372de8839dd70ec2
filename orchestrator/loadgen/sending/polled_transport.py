"""A TCP transport whose socket is read by a `SocketPoller`."""

import asyncio
import socket
from collections.abc import Callable

from orchestrator.loadgen.sending.socket_poller import SocketPoller


class PolledTransport:
    """Owns `sock`, which is non-blocking and may still be connecting, until it calls `protocol.connection_lost`.

    Data goes to `receive_data`, with its arrival time, in place of `protocol.data_received`.
    """

    def __init__(
        self,
        sock: socket.socket,
        poller: SocketPoller,
        protocol: asyncio.Protocol,
        receive_data: Callable[[bytes, float], None],
    ) -> None:
        self.receive_data = receive_data
        self._loop = asyncio.get_running_loop()
        self._socket = sock
        self._protocol = protocol
        self._poller = poller
        self._unsent: memoryview | None = None
        poller.add_socket(sock, self)

    def set_poller(self, poller: SocketPoller) -> None:
        if poller is not self._poller:
            self._poller.remove_socket(self._socket)
            self._poller = poller
            poller.add_socket(self._socket, self)

    def write(self, data: bytes) -> None:
        """Send as much as the socket accepts now. `protocol.resume_writing` is called once all of it is sent."""
        self._unsent = memoryview(bytes(self._unsent or b"") + data)
        self._send_unsent()
        if self._unsent:
            self._loop.add_writer(self._socket.fileno(), self._send_unsent)

    def is_closing(self) -> bool:
        return self._socket.fileno() < 0

    def abort(self) -> None:
        self.close_connection(None)

    def close_connection(self, error: OSError | None) -> None:
        if not self.is_closing():
            self._stop_writing()
            self._poller.remove_socket(self._socket)
            self._socket.close()
            self._protocol.connection_lost(error)

    def _send_unsent(self) -> None:
        assert self._unsent is not None
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            return
        except OSError as error:
            self.close_connection(error)
            return
        if not self._unsent:
            self._stop_writing()
            self._protocol.resume_writing()

    def _stop_writing(self) -> None:
        # Even an empty view would keep the whole request in memory.
        self._unsent = None
        self._loop.remove_writer(self._socket.fileno())
