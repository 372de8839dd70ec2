"""Streams with known token times, from their bytes to the point's metrics and verdict."""

import json
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.loadgen.analysis.metrics_calculator import MetricsCalculator
from orchestrator.loadgen.prompts.prompt_salt import PromptSalt
from orchestrator.loadgen.prompts.request_file import RequestSpec
from orchestrator.loadgen.sending.sender_pool import SentPass
from orchestrator.loadgen.sending.spool import RequestRecord, pack_record
from orchestrator.loadgen.sending.streamed_reply import StreamedReply
from orchestrator.model.load import LoadSpec


@dataclass
class StreamShape:
    token_count: int = 32
    ttft_s: float = 0.2
    tpot_s: float = 0.02
    first_chunk_tokens: int = 1
    chunk_tokens: tuple = (1,)
    """The sizes of the later chunks, in a cycle."""
    field: str = "text"
    special_tokens: frozenset = frozenset()
    """The indices of the tokens that have no text."""
    opening_s: float | None = None
    """When an empty chunk opens the stream."""
    finish_delay_s: float | None = None
    """When a separate chunk gives the finish reason, after the last token."""
    has_usage: bool = True
    buffered_events: int = 1
    """A proxy forwards this many events at a time."""


def encode_event(field, text, finish_reason=None):
    if field == "text":
        choice = {"text": text}
    elif field == "tool_calls":
        calls = [{"function": {"arguments": text}}]
        choice = {"delta": {"role": "assistant", "tool_calls": calls}}
    else:
        choice = {"delta": {field: text}}
    return b"data: %b\n\n" % json.dumps({"choices": [choice | {"finish_reason": finish_reason}]}).encode()


def generate_events(shape):
    """Return `(arrival_s, bytes)`. A chunk leaves when its last token has been generated."""
    count = shape.token_count
    texts = ["" if index in shape.special_tokens else " word" for index in range(count)]
    ends = sorted({min(end, count) for end in accumulate([shape.first_chunk_tokens, *shape.chunk_tokens * count])})
    events = [] if shape.opening_s is None else [(shape.opening_s, encode_event(shape.field, ""))]
    for start, end in zip([0, *ends], ends, strict=False):
        finish_reason = "length" if end == count and shape.finish_delay_s is None else None
        event = encode_event(shape.field, "".join(texts[start:end]), finish_reason)
        events.append((shape.ttft_s + (end - 1) * shape.tpot_s, event))
    if shape.finish_delay_s is not None:
        events.append((events[-1][0] + shape.finish_delay_s, encode_event(shape.field, "", "length")))
    if shape.has_usage:
        events.append((events[-1][0], b'data: {"choices":[],"usage":{"completion_tokens":%d}}\n\n' % count))
    size = shape.buffered_events
    return [
        (events[min((index // size + 1) * size, len(events)) - 1][0], data) for index, (_, data) in enumerate(events)
    ]


def summarize_events(events, max_tokens, read_size=1000):
    reply = StreamedReply(max_tokens)
    for arrival_s, data in events:
        for offset in range(0, len(data), read_size):
            reply.feed_data(data[offset : offset + read_size], arrival_s)
    reply.feed_eof(events[-1][0])
    sent_pass = SentPass(
        request_file=Path(),
        spools=(),
        started=0,
        started_at=0,
        duration_s=events[-1][0],
        sender_reports=(),
        is_stalled=False,
    )
    calculator = MetricsCalculator(
        LoadSpec(concurrency=1, requests=1, rate=1),
        sent_pass,
        [RequestSpec(10, max_tokens, 0, 0, 0)],
        [msgspec.msgpack.decode(pack_record(0, 0.0, reply)[4:], type=RequestRecord)],
        salt=PromptSalt(b"\0", per_key=True),
        count_tokens=lambda text: len(text.split()),
        read_prompt=None,
    )
    summary = calculator.compute_summary(trusts_cached_tokens=True)
    return summary.metrics, summary.validate_pass(0).reasons


def assert_true_latencies(shape, metrics):
    assert metrics["mean_ttft_ms"] == pytest.approx(1000 * shape.ttft_s)
    assert metrics["mean_tpot_ms"] == pytest.approx(1000 * shape.tpot_s)
    assert metrics["total_output_tokens"] == shape.token_count


FRAMING = {
    "token_count": st.integers(16, 200),
    "ttft_s": st.sampled_from([0.2, 0.5, 30.0]),
    "tpot_s": st.sampled_from([0.005, 0.02, 0.05]),
    "chunk_tokens": st.just((1,)) | st.lists(st.integers(1, 50), min_size=1, max_size=4).map(tuple),
    "field": st.sampled_from(["text", "content", "reasoning_content", "tool_calls"]),
    "opening_s": st.sampled_from([None, 0.001, 0.1, 0.2]),
    "finish_delay_s": st.sampled_from([None, 0.0, 0.4, 5.0]),
    "has_usage": st.booleans(),
}


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.builds(StreamShape, **FRAMING), st.sampled_from([7, 1000]))
def test_any_framing_of_an_engines_stream_is_valid_and_exact(shape, read_size):
    metrics, reasons = summarize_events(generate_events(shape), shape.token_count, read_size)
    assert not reasons
    assert_true_latencies(shape, metrics)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.builds(
        StreamShape,
        **FRAMING | {"finish_delay_s": st.sampled_from([None, 0.0])},
        first_chunk_tokens=st.integers(1, 200),
        buffered_events=st.just(1) | st.integers(2, 300),
    )
)
def test_any_buffering_gives_the_true_latencies_or_an_invalid_point(shape):
    metrics, reasons = summarize_events(generate_events(shape), shape.token_count)
    if reasons:
        assert "not streamed" in reasons[0]
        return
    # Some delay cannot be told from `stream-interval` or noise: that of a quarter of the tokens, of 8, or 100 ms.
    decode_s = shape.tpot_s * (shape.token_count - 1)
    max_delay_s = max(decode_s / 4, 7 * shape.tpot_s, 0.1) + 0.00025 * shape.token_count + 1e-9
    assert -1e-9 <= metrics["mean_ttft_ms"] / 1000 - shape.ttft_s <= max_delay_s
    assert abs(metrics["mean_tpot_ms"] / 1000 - shape.tpot_s) * (shape.token_count - 1) <= max_delay_s


@pytest.mark.parametrize("chunk_tokens", [(1,), (2, 4, 3), (10,)])
@pytest.mark.parametrize("special_tokens", [{0}, {0, 1}, {63}, range(20, 64), range(64)])
@pytest.mark.parametrize("opening_s", [None, 0.001])
@pytest.mark.parametrize("finish_delay_s", [None, 0.0])
def test_tokens_without_text_are_timed(chunk_tokens, special_tokens, opening_s, finish_delay_s):
    shape = StreamShape(
        token_count=64,
        chunk_tokens=chunk_tokens,
        special_tokens=special_tokens,
        opening_s=opening_s,
        finish_delay_s=finish_delay_s,
    )
    metrics, reasons = summarize_events(generate_events(shape), 64)
    assert not reasons
    assert_true_latencies(shape, metrics)


def test_a_partial_character_is_the_first_token():
    events = [(0.2, encode_event("text", "")), (0.6, encode_event("text", "é" + " word" * 20))]
    events += [(1.0, encode_event("text", " word" * 20, "length")), *generate_events(StreamShape(token_count=41))[-1:]]
    assert summarize_events(events, 41)[0]["mean_ttft_ms"] == pytest.approx(200)


def test_special_tokens_for_which_a_chat_server_sends_nothing_end_at_the_finish_reason():
    shape = StreamShape(field="content", finish_delay_s=0.0)
    events = generate_events(shape)
    metrics, reasons = summarize_events(events[:10] + events[-2:], 32)
    assert not reasons
    assert_true_latencies(shape, metrics)


@pytest.mark.parametrize(
    "shape",
    [
        StreamShape(first_chunk_tokens=32),
        StreamShape(first_chunk_tokens=32, finish_delay_s=0.4, opening_s=0.001),
        StreamShape(buffered_events=100),
        StreamShape(token_count=1024, buffered_events=25),
        StreamShape(token_count=1024, first_chunk_tokens=40),
    ],
)
def test_held_back_tokens_make_a_point_invalid(shape):
    assert "not streamed" in summarize_events(generate_events(shape), shape.token_count)[1][0]


@pytest.mark.parametrize("hidden_count", [80, 200])
def test_hidden_reasoning_makes_a_point_invalid(hidden_count):
    assert "not streamed" in summarize_events(generate_events(StreamShape(token_count=256))[hidden_count:], 256)[1][0]


@pytest.mark.parametrize("has_usage", [True, False])
@pytest.mark.parametrize("trailer", [None, "\n", " word" * 32])
@pytest.mark.parametrize(
    "opening",
    [
        [],
        [(0.001, " ")],
        [(0.001, "<think>"), (0.001, "\n")],
        [(0.001, "an echoed prompt " * 20)],
        [(0.04, " "), (0.08, " "), (0.12, " ")],
    ],
)
def test_text_that_is_injected_around_the_tokens_is_not_timed(opening, trailer, has_usage):
    shape = StreamShape(field="content", has_usage=has_usage)
    events = [(arrival_s, encode_event("content", text)) for arrival_s, text in opening]
    events += generate_events(shape)
    if trailer:
        events.append((events[-1][0] + 0.4, encode_event("content", trailer)))
    metrics, reasons = summarize_events(events, 32)
    assert not reasons
    assert_true_latencies(shape, metrics)


def test_a_split_token_does_not_make_the_first_token_count_as_injected():
    events = generate_events(StreamShape(field="content", ttft_s=0.5))
    events[0] = (0.2, events[0][1])
    events.insert(10, events[10])
    assert summarize_events(events, 32)[0]["mean_ttft_ms"] == pytest.approx(200)


@pytest.mark.parametrize("delta", [b"{}", b'{"content":null}', b'{"thinking":" word"}'])
def test_first_tokens_in_deltas_without_a_known_text_field_are_timed(delta):
    shape = StreamShape(field="content", finish_delay_s=0.4)
    events = generate_events(shape)
    events[:5] = [(at, b'data: {"choices":[{"delta":%b}]}\n\n' % delta) for at, _ in events[:5]]
    metrics, reasons = summarize_events(events, 32)
    assert not reasons
    assert_true_latencies(shape, metrics)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"completion_tokens":32', b'"completion_tokens":0'),
        (b'"completion_tokens":32', b'"completion_tokens":1'),
        (b'"length"', b"null"),
        (b"data:", b"\xef\xbb\xbfdata:"),
    ],
    ids=["zero usage", "usage for each chunk", "no finish reason", "byte order mark"],
)
def test_a_complete_reply_with_unusual_framing_is_valid(old, new):
    events = [(at, data.replace(old, new)) for at, data in generate_events(StreamShape())]
    metrics, reasons = summarize_events([*events, (events[-1][0], b"data: [DONE]\n\n")], 32)
    assert not reasons
    assert_true_latencies(StreamShape(), metrics)


@pytest.mark.parametrize("shape", [StreamShape(token_count=1), StreamShape(token_count=3, first_chunk_tokens=3)])
def test_a_reply_of_one_chunk_has_no_tpot(shape):
    metrics, reasons = summarize_events(generate_events(shape), shape.token_count)
    assert not reasons
    assert not [name for name in metrics if "tpot" in name or "itl" in name]


@pytest.mark.parametrize("has_usage", [True, False])
@pytest.mark.parametrize("chunk_tokens", [(1,), (3,)])
@pytest.mark.parametrize(("token_count", "reason"), [(8, "cut short"), (96, "longer than max_tokens")])
def test_a_capped_or_inflated_output_makes_a_point_invalid(has_usage, chunk_tokens, token_count, reason):
    shape = StreamShape(token_count=token_count, has_usage=has_usage, chunk_tokens=chunk_tokens)
    assert reason in summarize_events(generate_events(shape), 32)[1][0]
