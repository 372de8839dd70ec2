"""Which reads of a reply wait for a periodic poll. The arrival times are given, so no test depends on the host."""

import contextlib
import socket
from itertools import accumulate

import pytest

from orchestrator.loadgen.sending.http_connection import POLL_INTERVALS_S, HttpConnection, TrafficCounters
from orchestrator.loadgen.sending.socket_poller import SocketPoller
from orchestrator.loadgen.sending.streamed_reply import StreamedReply

TOKEN = b'data: {"choices":[{"text":"a"}]}\n\n'


def list_poll_intervals(stream_count, gaps_s, merged_index=None):
    """Return the interval of the poller that reads each chunk of a reply with `gaps_s` before its chunks."""
    counters, intervals = TrafficCounters(), []
    counters.in_flight = stream_count
    client, server = socket.socketpair()
    with server, contextlib.ExitStack() as stack:
        pollers = [stack.enter_context(contextlib.closing(SocketPoller(each))) for each in POLL_INTERVALS_S]
        connection = HttpConnection(counters, pollers, keep_alive=False)
        connection.expect_reply(StreamedReply(len(gaps_s)))
        connection.attach_socket(client)
        transport = connection._transport
        transport.receive_data(b"HTTP/1.0 200 OK\r\n\r\n", 0.0)
        for index, received_at in enumerate(accumulate(gaps_s)):
            intervals.append(transport._poller.interval_s)
            transport.receive_data(TOKEN * (2 if index == merged_index else 1), received_at)
    assert client.fileno() < 0
    return intervals


@pytest.mark.parametrize(
    ("stream_count", "gaps_s", "expected_s"),
    [
        (256, [0.02] * 40, 0.004),
        (256, [0.005] * 40, 0.002),
        (256, [0.001] * 40, 0),
        (256, [0.001, 0.1] * 20, 0),
        (8, [0.02] * 40, 0),
    ],
)
async def test_only_the_middle_of_many_slow_streams_is_batched(stream_count, gaps_s, expected_s):
    assert list_poll_intervals(stream_count, gaps_s) == [0] * 16 + [expected_s] * 23 + [0]


async def test_batching_pauses_when_a_read_holds_several_chunks():
    expected = [0] * 16 + [0.004] * 5 + [0] * 16 + [0.004] * 21 + [0] * 2
    assert list_poll_intervals(256, [0.02] * 60, merged_index=20) == expected
