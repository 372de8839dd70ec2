import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.loadgen.sending.streamed_reply import StreamedReply

TOKEN = b'data: {"choices":[{"text":"\xc3\xa9"}],"usage":null}\n\n'
FINISH = b'data: {"choices":[{"text":"","finish_reason":"length"}]}\n\n'
USAGE = b'data:{"choices":[],"usage":{"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":7}}}\n\n'
DONE = b"data: [DONE]\n\n"


def parse_reply(*pieces):
    reply = StreamedReply()
    for now, piece in enumerate(pieces):
        reply.feed_data(piece, now)
    reply.feed_eof(len(pieces))
    return reply


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 300)), st.sampled_from([b"\n", b"\r\n"]))
def test_parsing_does_not_depend_on_read_boundaries(cuts, newline):
    body = (b": comment\n\n" + TOKEN * 2 + FINISH + USAGE + DONE).replace(b"\n", newline)
    edges = [0, *sorted(cuts), None]
    reply = parse_reply(*(body[edges[at] : edges[at + 1]] for at in range(len(cuts) + 1)))
    assert (reply.error, reply.text.decode(), len(reply.times), reply.closed) == ("", "éé", 3, True)
    assert (reply.usage.completion_tokens, reply.usage.cached_tokens) == (2, 7)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (TOKEN + DONE, "without a finish reason"),
        (b'{"choices":[{"text":"not streamed","finish_reason":"stop"}]}', "without a finish reason"),
        (TOKEN + FINISH + b'data: {"error":{"message":"gone"}}\n\n' + DONE, "gone"),
        (TOKEN + b'data: {"object":"error","message":"too long"}\n\n' + FINISH, "too long"),
        (TOKEN + b"event: error\n: why\n\n" + FINISH, "error event"),
        (TOKEN + FINISH.replace(b"length", b"abort"), "finish reason is abort"),
        (TOKEN + b"data: {torn\n\n" + FINISH, "unreadable"),
        (b"x" * (2**24 + 1), "longer than 16 MiB"),
    ],
    ids=range(8),
)
def test_a_stream_counts_only_with_a_finish_reason_and_no_error(body, error):
    assert error in parse_reply(body).error


def test_chunks_without_text_are_recorded_with_their_offsets():
    reply = parse_reply(
        b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n',
        b'data: {"choices":[{"delta":{"reasoning_content":"hm"}}]}\n\n',
        b'data: {"choices":[{"delta":{},"finish_reason":"length"}]}\n\n',
    )
    assert (list(reply.times), list(reply.text_ends), reply.text) == ([0, 1, 2], [0, 2, 2], b"hm")


def test_tool_calls_are_text_and_a_bare_role_is_no_chunk():
    reply = parse_reply(
        b'data: {"choices":[{"delta":{"role":"assistant"}}]}\n\n',
        b'data: {"choices":[{"delta":{"role":"assistant","tool_calls":[{"function":{"name":"f"}}]}}]}\n\n',
        b'data: {"choices":[{"delta":{"role":"assistant","tool_calls":[{"function":{"arguments":"{}"}}]}}]}\n\n',
    )
    assert (list(reply.times), reply.text) == ([1, 2], b"f{}")


def test_only_tokens_are_progress():
    reply, empty = StreamedReply(max_tokens=2), b'data: {"choices":[{"text":""}]}\n\n'
    pieces = (b": ping\n\n", b'data: {"choices":[]}\n\n', empty, empty, empty, TOKEN)
    assert [reply.feed_data(piece, 0) for piece in pieces] == [False, False, True, True, False, True]
