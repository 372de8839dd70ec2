"""Sessions of several turns that share system prompts, generated or replayed from a trace."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice, takewhile
from typing import Annotated

import msgspec
import numpy as np

from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.loadgen.prompts.prompt_salt import SALT_WORD_COUNT
from orchestrator.loadgen.prompts.request_file import RequestEntry, RequestSpec
from orchestrator.loadgen.prompts.token_vocabulary import TokenVocabulary
from orchestrator.loadgen.workloads.common import (
    compute_prompt_key,
    draw_arrivals,
    draw_lengths,
    encode_message,
    find_content_start,
    mark_salt_range,
)
from orchestrator.loadgen.workloads.rows import convert_row, get_output_length, read_rows
from orchestrator.model.load import LoadSpec

_HINT = 'Each line has "input_length" and "output_length", and may have "session_id", "delay" and "hash_ids".'
# The tokens that one hash id stands for in Mooncake's traces.
_BLOCK_TOKENS = 512
_Length = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
# Seed components that give each kind of text its own random stream.
_PREFIX, _TURN, _BLOCK = range(3)
_HEAD = re.compile(rb"(?: [A-Za-z]+){0,%d}" % SALT_WORD_COUNT)
# Maps normalized column names to the fields of `_TraceTurn`.
_COLUMNS = {
    **dict.fromkeys(("inputlength", "inputlen", "inputtokens", "isl"), "input_length"),
    "sessionid": "session_id",
    **dict.fromkeys(("delay", "delayms"), "delay"),
    "hashids": "hash_ids",
}


class _TraceTurn(msgspec.Struct):
    input_length: _Length
    output_length: _Length
    session_id: str | int | None = None
    delay: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    """Milliseconds of think time before this turn."""
    hash_ids: list[Annotated[int, msgspec.Meta(ge=0)]] = []


def generate_entries(load: LoadSpec, vocabulary: TokenVocabulary) -> Iterator[RequestEntry]:
    for request, prompt in (_replay_trace if load.dataset_path else _generate_sessions)(load, vocabulary):
        if request.includes_history:
            yield request, prompt
            continue
        start = find_content_start("system" if prompt.startswith(b'{"role":"system"') else "user")
        head = match[0].decode() if (match := _HEAD.match(prompt, start)) else ""
        yield mark_salt_range(request, start, head, head.count(" ")), prompt


def _generate_sessions(load: LoadSpec, vocabulary: TokenVocabulary) -> Iterator[RequestEntry]:
    shape, random = load.agentic, np.random.RandomState(load.seed)
    prefixes = [
        encode_message("system", vocabulary.generate_words(shape.prefix_tokens, load.seed, _PREFIX, index)) + b","
        for index in range(shape.prefixes if shape.prefix_tokens else 0)
    ]
    for session, arrival in enumerate(draw_arrivals(random, load.requests)):
        lengths = draw_lengths(random, load.isl, load.range_ratio, 1)
        lengths += draw_lengths(random, shape.turn_tokens, load.range_ratio, shape.turns - 1)
        output_lens = draw_lengths(random, load.osl, load.range_ratio, shape.turns)
        prefix = prefixes[session % len(prefixes)] if prefixes else b""
        total = shared = shape.prefix_tokens if prefixes else 0
        for turn, (length, output_len) in enumerate(zip(lengths, output_lens, strict=True)):
            prompt = encode_message("user", vocabulary.generate_words(length, load.seed, _TURN, session, turn))
            total += length
            wait_s = random.exponential(shape.think_time_s) if turn else arrival
            request = RequestSpec(total, output_len, wait_s, compute_prompt_key(prompt), shared / total, turn, turn > 0)
            yield request, prompt if turn else prefix + prompt
            total = shared = total + output_len


def _replay_trace(load: LoadSpec, vocabulary: TokenVocabulary) -> Iterator[RequestEntry]:
    path = str(load.dataset_path)
    sessions: dict[object, list[_TraceTurn]] = {}
    for where, columns in read_rows(path, hint=_HINT):
        fields = {_COLUMNS[name]: value for name, value in columns.items() if name in _COLUMNS}
        if (output_length := get_output_length(columns, where=where)) is not None:
            fields["output_length"] = output_length
        row = convert_row(fields, _TraceTurn, where=where, hint=_HINT)
        sessions.setdefault((where,) if row.session_id is None else row.session_id, []).append(row)
    if not sessions:
        raise WorkloadError("has no rows", where=path, hint=_HINT)
    block_use_counts = Counter(block for turns in sessions.values() for block in {*_iterate_block_ids(turns)})
    arrivals = draw_arrivals(np.random.RandomState(load.seed), load.requests)
    for session, turns in enumerate(islice(cycle(sessions.values()), load.requests)):
        # A trace that is too short is repeated with different text, so that it is not served from the cache.
        replay_index, history_tokens = session // len(sessions), 0
        for turn, row in enumerate(turns):
            blocks = row.hash_ids[: -(-row.input_length // _BLOCK_TOKENS)]
            sizes = [min(_BLOCK_TOKENS, row.input_length - index * _BLOCK_TOKENS) for index in range(len(blocks))]
            parts = [
                vocabulary.generate_words(size, load.seed, _BLOCK, replay_index, block)
                for block, size in zip(blocks, sizes, strict=True)
            ]
            parts.append(vocabulary.generate_words(row.input_length - sum(sizes), load.seed, _TURN, session, turn))
            prompt = encode_message("user", "".join(parts))
            # Hash ids describe the whole prompt. Without them, a row describes only the turn's new message.
            includes_history = turn > 0 and not blocks
            total = row.input_length + (history_tokens if includes_history else 0)
            shared_tokens = _BLOCK_TOKENS * len([*takewhile(lambda block: block_use_counts[block] > 1, blocks)])
            shared = 1.0 if turn else min(1.0, shared_tokens / total)
            wait_s = row.delay / 1000 if turn else arrivals[session]
            yield (
                RequestSpec(
                    total, row.output_length, wait_s, compute_prompt_key(prompt), shared, turn, includes_history
                ),
                prompt,
            )
            history_tokens = total + row.output_length


def _iterate_block_ids(turns: list[_TraceTurn]) -> Iterator[int]:
    return (block for turn in turns for block in turn.hash_ids)
