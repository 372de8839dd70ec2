"""Prompts from a JSON lines file, chosen and counted as sa-bench does."""

import random
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any

import msgspec
import numpy as np

from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.loadgen.prompts.prompt_salt import SALT_WORD_COUNT
from orchestrator.loadgen.prompts.request_file import RequestEntry, RequestSpec
from orchestrator.loadgen.prompts.token_vocabulary import TokenVocabulary
from orchestrator.loadgen.workloads.common import (
    compute_prompt_key,
    draw_arrivals,
    mark_salt_range,
    measure_common_prefix,
)
from orchestrator.loadgen.workloads.rows import convert_row, get_output_length, normalize_columns, read_rows
from orchestrator.model.load import LoadSpec

_HINT = 'Each line is {"prompt": TEXT} or {"input": {"messages": [...]}}, with an optional "max_tokens".'
_DEFAULT_OUTPUT_LEN = 128
_INPUT_LENGTH_COLUMNS = ("numtokens", "promptlen")
# Objects in which engines' request formats nest the output length.
_OPTION_COLUMNS = ("samplingparams", "parameters", "params", "options", "generationconfig", "genkwargs", "extrabody")
_MARKER = "\0salt\0"


class _DatasetRow(msgspec.Struct):
    messages: list[dict[str, Any]] = []
    prompt: str = ""
    system: str = ""
    prompt_len: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    max_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0


def _parse_row(columns: dict[str, Any], where: str) -> _DatasetRow:
    nested = columns.get("input")
    inner = normalize_columns(nested) if isinstance(nested, dict) else {}
    merged = columns | inner
    options = (normalize_columns(value) for name in _OPTION_COLUMNS if isinstance(value := merged.get(name), dict))
    lengths = (get_output_length(each, where=where) for each in (inner, columns, *options))
    fields = {
        "messages": merged.get("messages"),
        "prompt": merged.get("prompt", nested if isinstance(nested, str) else None),
        "system": merged.get("system", merged.get("systemprompt")),
        "prompt_len": next((merged[name] for name in _INPUT_LENGTH_COLUMNS if name in merged), None),
        "max_tokens": next(filter(None, lengths), None),
    }
    given = {name: value for name, value in fields.items() if value is not None}
    return convert_row(given, _DatasetRow, where=where, hint=_HINT)


def _create_entry(row: _DatasetRow, endpoint: str, where: str) -> tuple[RequestSpec, bytes, bool]:
    """Return the request, its prompt, and whether `prompt_len` counts messages that `endpoint` does not send."""
    messages = row.messages or [{"role": "user", "content": row.prompt}]
    filled = [each for each in messages if each.get("content")]
    if not filled:
        raise WorkloadError("has no prompt", where=where, hint=_HINT)
    text = ([each for each in filled if each.get("role") == "user"] or filled)[-1]["content"]
    system = [{"role": "system", "content": row.system}] if row.system else []
    if endpoint == "chat":
        prompt = msgspec.json.encode(system + messages)[1:-1]
        salt_start = _find_first_text(system + messages)
    elif isinstance(text, str):
        prompt, salt_start = msgspec.json.encode(text), 1
    else:
        raise WorkloadError("has a message that is not plain text", where=where, hint="Use the chat endpoint.")
    prompt_len, output_len = row.prompt_len or len(text) // 4, row.max_tokens or _DEFAULT_OUTPUT_LEN
    request = RequestSpec(prompt_len, output_len, 0, compute_prompt_key(prompt), 0)
    if salt_start is not None:
        request = mark_salt_range(request, salt_start, "", SALT_WORD_COUNT)
    return request, prompt, bool(row.prompt_len) and endpoint != "chat" and len(system + filled) > 1


def _find_first_text(messages: list[dict[str, Any]]) -> int | None:
    """Return the byte offset of the first text in the encoded `messages`, or None."""
    for index, each in enumerate(messages):
        content = each.get("content")
        marked: object = _MARKER if isinstance(content, str) else None
        if isinstance(content, list):
            marked = [
                part | {"text": _MARKER} if isinstance(part, dict) and isinstance(part.get("text"), str) else part
                for part in content
            ]
        encoded = msgspec.json.encode([*messages[:index], each | {"content": marked}])[1:]
        if (start := encoded.find(msgspec.json.encode(_MARKER))) >= 0:
            return start + 1
    return None


def _compute_shared_fractions(prompts: list[bytes]) -> dict[bytes, float]:
    """Return, for each prompt, its longest common prefix with another prompt as a fraction of its length."""
    shares = dict.fromkeys(prompts, 0.0)
    for pair in pairwise(sorted(shares)):
        common = measure_common_prefix(*pair)
        for prompt in pair:
            shares[prompt] = max(shares[prompt], common / len(prompt))
    return shares


def generate_entries(load: LoadSpec, vocabulary: TokenVocabulary) -> Iterator[RequestEntry]:
    path = str(load.dataset_path)
    rows = [
        _create_entry(_parse_row(columns, where), load.endpoint, where)
        for where, columns in read_rows(path, hint=_HINT)
    ]
    if not rows:
        raise WorkloadError("has no rows", where=path, hint=_HINT)
    shared = _compute_shared_fractions([prompt for _, prompt, _ in rows])
    random.Random(load.seed).shuffle(rows)
    chosen = rows[: load.requests]
    arrivals = draw_arrivals(np.random.RandomState(load.seed), len(chosen))
    for (request, prompt, is_overcounted), arrival in zip(chosen, arrivals, strict=True):
        if is_overcounted:
            request = request._replace(prompt_len=vocabulary.count_tokens(msgspec.json.decode(prompt)))
        yield request._replace(wait_s=arrival, shared_fraction=shared[prompt]), prompt
