"""Samples a log of any size in bounded time and memory: its head, its tail, and lines with error keywords."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from orchestrator.diagnosis.keyword_matcher import KeywordMatcher
from orchestrator.diagnosis.parsing.line_parser import MAX_LINE_LENGTH, is_json_traceback
from orchestrator.diagnosis.rules import FAILURE_KINDS, LogRuleSet

_CHUNK_BYTES = 1 << 18
_TRACEBACK = b"traceback (most recent"
_TRACEBACK_BYTES = 24_000
# `error:` has a separate budget from `error`, so that many ERROR lines cannot hide an exception.
_ERROR_KEYWORDS = (
    _TRACEBACK,
    *(b"error", b"error:", b"exception", b"fail", b"fatal", b"critical", b"panic", b"what():", b"assert"),
    *(b"[e]", b"[err]", b"[ftl]", b"[emerg]", b"[crit]", b"nccl warn", b"\ne0", b"\ne1", b"\ne2", b"\nf0", b"\nf1"),
    b"\nf2",
)
_LINE_END = re.compile(rb"[\r\n]")
_HEX_DIGITS = b"0123456789abcdef"
# These budgets are for a whole directory, and are divided among its logs.
_EDGE_BYTES = 1 << 20
_KEYWORD_BUDGET = 60_000
"""The budget of each keyword. A repeated line costs 1, and a new one costs `_PARSE_COST`."""
_PARSE_COST = 25
_build_matcher = lru_cache(maxsize=32)(KeywordMatcher)


class LogSampler:
    def __init__(self, rules: LogRuleSet, log_count: int) -> None:
        keywords = rules.get_keywords(*FAILURE_KINDS, "phase", "ready", "finished")
        self._keywords = frozenset([*_ERROR_KEYWORDS, *keywords])
        self._ready_keywords = frozenset(rules.get_keywords("ready"))
        self._tail_bytes = min(max(_EDGE_BYTES // log_count, 2 << 10), 256 << 10)
        self._budget = max(_KEYWORD_BUDGET // log_count, 200)

    def read_lines(self, path: Path) -> Iterator[tuple[int, bytes]]:
        """Yield the sampled lines with their numbers, in order. A keyword is dropped once its budget is exhausted."""
        size = path.stat().st_size
        costs: Counter[bytes] = Counter()
        seen: set[int] = set()
        line_number, offset, read_until, previous = 1, 0, self._tail_bytes // 4, b""
        for chunk in _read_chunks(path, size):
            spans = [(0, read_until - offset), (size - self._tail_bytes - offset, len(chunk))]
            if size > self._tail_bytes:
                spans += self._find_error_spans(chunk, costs, seen)
            consumed = 0
            for start, end in sorted(spans):
                if end <= consumed or start >= len(chunk):
                    continue
                read_until = max(read_until, offset + end) if end != len(chunk) else read_until
                if start < 0 and not consumed and end < len(chunk) and previous:
                    yield line_number - 1, previous
                start = max(consumed, _find_line_start(chunk, start)) if start > consumed else consumed
                end = _find_line_end(chunk, end - 1)
                line_number += _count_newlines(chunk[consumed:start])
                # The middle of a very long line is data, unless a carriage return starts a new message in it.
                if start and chunk[start - 1 : start] != b"\n":
                    start = line_end.start() if (line_end := _LINE_END.search(chunk, start, end)) else end
                *complete_lines, rest = chunk[start:end].split(b"\n")
                for line in complete_lines:
                    yield line_number, _shorten_line(line)
                    line_number += 1
                if rest:
                    yield line_number, _shorten_line(rest)
                consumed = end
            line_number += _count_newlines(chunk[consumed:])
            previous = chunk[_find_line_start(chunk, len(chunk) - 1) :].rstrip(b"\n") if consumed < len(chunk) else b""
            offset += len(chunk)

    def _find_hits(self, chunk: bytes, costs: Counter[bytes]) -> Iterator[tuple[bytes, int]]:
        """Search in batches, so that a keyword is dropped as soon as its budget is exhausted."""
        start = 0
        while True:
            matcher = _build_matcher(self._keywords - {word for word, cost in costs.items() if cost > self._budget})
            hits = matcher.find_keywords(chunk[start:], self._budget)
            yield from ((word, start + end) for word, end in hits if costs[word] <= self._budget)
            if len(hits) < self._budget:
                return
            start += hits[-1][1]

    def _find_error_spans(self, chunk: bytes, costs: Counter[bytes], seen: set[int]) -> list[tuple[int, int]]:
        spans = []
        line_end = cost = 0
        for word, position in self._find_hits(chunk, costs):
            if position > line_end:
                start, line_end = _find_line_start(chunk, position - 1), _find_line_end(chunk, position - 1)
                signature = hash(chunk[start:line_end].translate(None, _HEX_DIGITS))
                # A repeated ready line shows that a server has restarted.
                cost = 1 if signature in seen and word not in self._ready_keywords else _PARSE_COST
                if cost > 1:
                    seen.add(signature)
                    # The adjacent lines supply the timestamp, and the message of a panic.
                    spans.append((start - 1, _find_line_end(chunk, _find_line_end(chunk, line_end))))
            if word == _TRACEBACK:
                spans.append((start - 1, line_end + _TRACEBACK_BYTES))
            costs[word] += 6 * _PARSE_COST if word == _TRACEBACK else cost
        return spans


def _count_newlines(data: bytes) -> int:
    """`bytes.replace` uses memchr, which makes this ten times as fast as `bytes.count`."""
    return len(data) - len(data.replace(b"\n", b""))


def _find_line_start(chunk: bytes, position: int) -> int:
    """Return the start of the line at `position`, or an offset inside the line if it is very long."""
    floor = max(position - MAX_LINE_LENGTH, 0)
    return chunk.rfind(b"\n", floor, position) + 1 or floor


def _find_line_end(chunk: bytes, position: int) -> int:
    return chunk.find(b"\n", position, position + MAX_LINE_LENGTH) + 1 or min(position + MAX_LINE_LENGTH, len(chunk))


def _shorten_line(line: bytes) -> bytes:
    """Keep only the two ends of a long sequence of progress bars."""
    if len(line) <= 2 * MAX_LINE_LENGTH or is_json_traceback(line):
        return line
    return line[:MAX_LINE_LENGTH] + b"\r" + line[-MAX_LINE_LENGTH:].partition(b"\r")[2]


def _read_chunks(path: Path, size: int) -> Iterator[bytes]:
    """Yield chunks that end at a line boundary if possible. A growing log is read only up to `size`."""
    with path.open("rb") as file:
        while file.tell() < size and (chunk := file.read(_CHUNK_BYTES)):
            yield chunk if chunk.endswith(b"\n") else chunk + file.readline(4 * _CHUNK_BYTES)
