"""Connections that are delayed, refused, reset, read late, or bound to a local port that is in use."""

import asyncio
import contextlib
import socket
import struct
import time

import pytest
import uvloop

from orchestrator.loadgen.sending import socket_poller
from orchestrator.loadgen.sending.http_connection import TrafficCounters
from orchestrator.loadgen.sending.request_sender import RequestSender, RequestTarget
from tests.support.wait import wait_until

EVENT = b'data: {"choices":[{"text":"a","finish_reason":"length"}]}\n\n'


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        listener.setblocking(False)
        yield listener


def create_sender(listener, *, keep_alive=False, ports=None):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    return RequestSender(RequestTarget(url, "127.0.0.1", "m", "completions", keep_alive), TrafficCounters(), ports)


def has_receive_timestamp():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        client.setsockopt(socket.SOL_SOCKET, socket_poller._SO_TIMESTAMPNS, 1)
        with server.accept()[0] as connection:
            connection.send(b"x")
            return bool(client.recvmsg(1, 64)[1])


async def serve_request(listener, size, reply):
    """Read a request of `size` bytes from the next connection, reply, and return the connection."""
    loop = asyncio.get_running_loop()
    connection, _ = await loop.sock_accept(listener)
    while size:
        size -= len(await loop.sock_recv(connection, size))
    await loop.sock_sendall(connection, reply)
    return connection


@pytest.mark.parametrize("refused", [False, True])
def test_a_connection_that_completes_later(listener, refused):
    async def run_scenario():
        sender = create_sender(listener)
        payload = sender.build_payload(b'"%b"' % (b"x" * 8_000_000), 1)
        # With the backlog full, the kernel leaves the next connection pending.
        with socket.create_connection(listener.getsockname()):
            call = asyncio.create_task(sender.send_request(payload))
            await asyncio.sleep(0)
            listener.accept()[0].close()
        if refused:
            listener.close()
        else:
            (await serve_request(listener, len(payload), b"HTTP/1.0 200 OK\r\n\r\n" + EVENT)).close()
        return (await call)[1]

    assert uvloop.run(run_scenario()).error == ("connection failed: Connection refused" if refused else "")


def test_a_request_is_retried_if_the_server_closes_an_idle_connection(listener):
    async def run_scenario():
        sender = create_sender(listener, keep_alive=True)
        payload = sender.build_payload(b'"x"', 1)
        reply = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(EVENT), EVENT)
        errors = []
        for _ in range(2):
            (_, received), connection = await asyncio.gather(
                sender.send_request(payload), serve_request(listener, len(payload), reply)
            )
            connection.close()
            errors.append(received.error)
        return errors

    assert uvloop.run(run_scenario()) == ["", ""]


def test_a_reply_that_is_not_http_is_a_failure(listener):
    async def run_scenario():
        sender = create_sender(listener)
        (_, reply), connection = await asyncio.gather(
            sender.send_request(b"x"), serve_request(listener, 1, b"SSH-2.0\r\n")
        )
        connection.close()
        return reply

    assert "not HTTP" in uvloop.run(run_scenario()).error


def test_a_reset_that_follows_unread_data_ends_the_request(listener):
    async def run_scenario():
        call = asyncio.create_task(create_sender(listener).send_request(b"x"))
        with await serve_request(listener, 1, b"HTTP/1.1 500 X\r\nContent-Length: 99\r\n\r\nbroken") as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return (await call)[1]

    assert uvloop.run(run_scenario()).error == "HTTP 500 broken"


@pytest.mark.parametrize("clock_step_s", [0, 100])
def test_a_chunk_that_is_read_late_has_its_arrival_time_unless_the_clock_is_stepped(
    listener, monkeypatch, clock_step_s
):
    async def run_scenario():
        call = asyncio.create_task(create_sender(listener).send_request(b"x"))
        with await serve_request(listener, 1, b"") as connection:
            # The kernel enables timestamps asynchronously, some time after the first socket asks for them.
            wait_until(has_receive_timestamp)
            before_send = time.monotonic()
            connection.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(EVENT), EVENT))
            # The event loop is blocked meanwhile.
            time.sleep(0.05)
            monkeypatch.setattr(socket_poller, "time", lambda: time.time() + clock_step_s)
            before_read = time.monotonic()
            return before_send, (await call)[1].times[0], before_read

    before_send, received_at, before_read = uvloop.run(run_scenario())
    assert received_at > before_read if clock_step_s else before_send <= received_at < before_read


def test_explicit_local_ports_skip_those_in_use(listener):
    taken = listener.getsockname()[1]

    async def run_scenario():
        _, failed_reply = await create_sender(listener, ports=range(taken, taken + 1)).send_request(b"x")
        call = asyncio.create_task(create_sender(listener, ports=range(taken, taken + 20)).send_request(b"x"))
        with await serve_request(listener, 1, b"") as connection:
            port = connection.getpeername()[1]
        await call
        return failed_reply.error, port

    error, port = uvloop.run(run_scenario())
    assert "no local port left" in error
    assert taken < port < taken + 20


def test_batched_streams_keep_every_chunk(server):
    server.gap_s, server.gate = 0.01, 64

    async def run_scenario():
        sender = RequestSender(RequestTarget(server.url, "127.0.0.1", "m", "completions", True), TrafficCounters())
        with contextlib.closing(sender):
            payload = sender.build_payload(b'"x"', 30)
            return await asyncio.gather(*(sender.send_request(payload, 30) for _ in range(65)))

    for started, reply in uvloop.run(run_scenario()):
        assert (reply.error, reply.text, len(reply.times)) == ("", b" word" * 30, 30)
        assert [started, *reply.times] == sorted([started, *reply.times])
