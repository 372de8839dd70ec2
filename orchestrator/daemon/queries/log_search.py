"""Searches a job's logs for the lines that match a pattern.

Secrets are masked before matching. Otherwise the presence of a match would reveal them, one character at a time.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

lazy import hyperscan

from orchestrator.daemon.queries.escape_codes import ESCAPE_BYTE, strip_escape_codes
from orchestrator.daemon.queries.log_reader import AttemptLogReader
from orchestrator.daemon.queries.open_log import BLOCK_BYTES, MAX_LINE_BYTES, OpenLog, count_newlines, decode_line
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.model.errors import NotFoundError, UsageError
from orchestrator.model.job import LogFile
from orchestrator.model.logs import LogMatch, LogMatchPage
from orchestrator.model.secrets import CREDENTIAL_PATTERN, SecretRedactor
lazy from orchestrator.daemon.queries.pattern_compiler import compile_pattern
lazy from orchestrator.daemon.queries.search_prefilter import compile_prefilter

_PAGE_TIMEOUT_S = 10.0
_MAX_CONCURRENT_SEARCHES = 4
_LOG_SUFFIXES = (".log", ".out")
_CURSOR = re.compile(r"(\d{1,9}):(\d{1,18}):(\d{1,18}):(.+)", re.ASCII | re.DOTALL)
# A prefix identifies a secret well enough to decide that a block needs masking.
_SECRET_PREFIX_BYTES = 32

# Every file operation of the daemon needs a thread of the default executor, so searches must not take them all.
_search_slots = asyncio.Semaphore(_MAX_CONCURRENT_SEARCHES)


@dataclass(frozen=True, kw_only=True)
class LogQuery:
    pattern: str
    is_regex: bool = False
    ignore_case: bool = False
    names: Sequence[str] = ()
    """Steps or file names. By default, every log."""
    attempt: int | None = None
    """By default, every attempt."""
    limit: int = 200
    cursor: str | None = None


class _SearchPosition(NamedTuple):
    """Positions sort in the order of the search."""

    attempt: int
    name: str
    offset: int = 0
    line: int = 1


class _BlockResult(NamedTuple):
    matches: list[tuple[int, str]]
    """Each with the number of newlines before it in the block."""
    byte_count: int
    """The length of the part that was searched."""
    newline_count: int


async def search_logs(job: TrackedJob, query: LogQuery) -> LogMatchPage:
    start, matches = _parse_cursor(query.cursor), list[LogMatch]()
    async with _search_slots:
        database = await compile_pattern(query.pattern, is_regex=query.is_regex, ignore_case=query.ignore_case)
        scanner = await asyncio.to_thread(_BlockScanner, query, database, await job.files.get_redactor())
        deadline = time.monotonic() + _PAGE_TIMEOUT_S
        async for file, log in _open_logs(job, query, start):
            offset, line = (start.offset, start.line) if (file.attempt, file.name) == start[:2] else (0, 1)
            async with contextlib.aclosing(_read_blocks(log, offset)) as blocks:
                while offset < log.size:
                    # Only these limits end the scan of a block early.
                    if len(matches) >= query.limit or time.monotonic() > deadline:
                        return LogMatchPage(matches=matches, next_cursor=f"{file.attempt}:{offset}:{line}:{file.name}")
                    if not (block := await anext(blocks, None)):
                        break
                    result = await asyncio.to_thread(scanner.scan_block, block, query.limit - len(matches), deadline)
                    matches += (
                        LogMatch(attempt=file.attempt, name=file.name, step=file.step, line=line + index, text=text)
                        for index, text in result.matches
                    )
                    offset, line = offset + result.byte_count, line + result.newline_count
    return LogMatchPage(matches=matches, next_cursor=None)


def _parse_cursor(cursor: str | None) -> _SearchPosition:
    if not cursor:
        return _SearchPosition(0, "")
    if not (match := _CURSOR.fullmatch(cursor)):
        raise UsageError("`cursor` is not a `next_cursor` of this search", hint="Start again without a cursor.")
    return _SearchPosition(int(match[1]), match[4], int(match[2]), int(match[3]))


async def _open_logs(
    job: TrackedJob, query: LogQuery, start: _SearchPosition
) -> AsyncIterator[tuple[LogFile, OpenLog]]:
    """Yield the selected logs from `start` on. Raises NotFoundError if `query.names` selects none."""
    is_found = False
    for number in [query.attempt] if query.attempt else [attempt.number for attempt in job.record.attempts]:
        reader = AttemptLogReader(job, number)
        for file in await reader.list_files():
            if _is_selected(file, query.names):
                is_found = True
                if (number, file.name) >= start[:2]:
                    # The listing includes links that leave the logs directory.
                    with contextlib.suppress(NotFoundError):
                        yield file, await reader.open_log(file.name)
    if query.names and not is_found:
        hint = f"`slurmserve logs {job.id} --list` lists them."
        raise NotFoundError(f"job {job.id} has no log {', '.join(map(repr, query.names))}", hint=hint)


def _is_selected(file: LogFile, names: Sequence[str]) -> bool:
    is_log = file.name.endswith(_LOG_SUFFIXES)
    if not names:
        return is_log or file.step is not None
    return file.step in names or file.name in names or (is_log and file.name.rpartition(".")[0] in names)


async def _read_blocks(log: OpenLog, offset: int) -> AsyncGenerator[_LogBlock]:
    """Yield the blocks from `offset` on. The next one is read while the caller scans one."""
    read_task = asyncio.create_task(_read_block(log, offset))
    try:
        while block := await read_task:
            offset += block.end - block.start
            read_task = asyncio.create_task(_read_block(log, offset))
            yield block
    finally:
        read_task.cancel()


async def _read_block(log: OpenLog, offset: int) -> _LogBlock:
    margin = log.margin_bytes
    start = max(0, offset - margin)
    data = await log.read_unmasked(start, offset + BLOCK_BYTES + margin)
    end = min(len(data), offset - start + BLOCK_BYTES)
    if start + end < log.size:
        # A line that is longer than a block is searched in parts.
        end = data.rfind(b"\n", offset - start, end) + 1 or end
    return _LogBlock(data, offset - start, end)


@dataclass(frozen=True)
class _LogBlock:
    """The lines `data[start:end]`, with margins that contain any secret that crosses their edges."""

    data: bytes
    start: int
    end: int

    def __bool__(self) -> bool:
        return self.end > self.start


class _BlockScanner:
    """Hyperscan releases the GIL, so the event loop runs while a thread scans."""

    def __init__(self, query: LogQuery, database: hyperscan.Database, redactor: SecretRedactor) -> None:
        self._prefilter = compile_prefilter(query.pattern, is_regex=query.is_regex, ignore_case=query.ignore_case)
        self._database = database
        self._redactor = redactor
        short_secrets = redactor.secrets.difference(redactor.values)
        self._secret_database = hyperscan.Database()
        self._secret_database.compile(
            expressions=[
                CREDENTIAL_PATTERN.pattern.encode(),
                *(_escape_prefix(value) for value in redactor.values),
                # A short secret is masked only after a name and a separator.
                *(rb"""[=: "']""" + _escape_prefix(value) for value in short_secrets),
            ]
        )

    def scan_block(self, block: _LogBlock, max_count: int, deadline: float) -> _BlockResult:
        """Search the text that the viewer shows, which has no escape codes."""
        masked = self._mask_secrets(block.data)
        if masked.find(ESCAPE_BYTE, block.start, block.end) < 0:
            return self._scan_lines(_LogBlock(masked, block.start, block.end), max_count, deadline)
        view = memoryview(masked)[block.start : block.end]
        if self._prefilter is not None and _find_match_end(self._prefilter, view) is None:
            return _BlockResult([], len(view), count_newlines(masked, block.start, block.end))
        lines = bytes(view)
        # Removing the codes may join the parts of a secret.
        text = self._mask_secrets(strip_escape_codes(lines))
        result = self._scan_lines(_LogBlock(text, 0, len(text)), max_count, deadline)
        rest = lines.split(b"\n", result.newline_count)[-1] if result.byte_count < len(text) else b""
        return _BlockResult(result.matches, len(lines) - len(rest), result.newline_count)

    def _mask_secrets(self, data: bytes) -> bytes:
        has_secret = _find_match_end(self._secret_database, memoryview(data)) is not None
        return self._redactor.mask_bytes(data) if has_secret else data

    def _scan_lines(self, block: _LogBlock, max_count: int, deadline: float) -> _BlockResult:
        data = block.data
        view, matches = memoryview(data), list[tuple[int, str]]()
        position, newline_count = block.start, 0
        while position < block.end and len(matches) < max_count:
            length = _find_match_end(self._database, view[position : block.end])
            # Hyperscan can miss an empty match at the end of its input, so the last line is always a candidate.
            last_byte = block.end - 1 if length is None else position + max(length - 1, 0)
            line_start = data.rfind(b"\n", position, last_byte) + 1 or position
            newline = data.find(b"\n", last_byte, block.end)
            line_end = block.end if newline < 0 else newline
            newline_count += count_newlines(data, position, line_start)
            # A match in the block may span several lines.
            if (column := _find_match_end(self._database, view[line_start:line_end])) is not None:
                matches.append((newline_count, _format_match(data[line_start:line_end], column)))
            newline_count, position = newline_count + (newline >= 0), min(line_end + 1, block.end)
            if time.monotonic() > deadline:
                break
        return _BlockResult(matches, position - block.start, newline_count)


def _escape_prefix(secret: str) -> bytes:
    return b"".join(b"\\x%02x" % byte for byte in secret.encode()[:_SECRET_PREFIX_BYTES])


def _find_match_end(database: hyperscan.Database, data: memoryview) -> int | None:
    """Return the end offset of the first match in `data`."""
    ends: list[int] = []

    def stop_at_match(_id: int, _start: int, end: int, _flags: int, _context: object) -> bool:
        ends.append(end)
        return True

    with contextlib.suppress(hyperscan.ScanTerminated):
        database.scan(data, match_event_handler=stop_at_match)  # type: ignore[type-var]
    return ends[0] if ends else None


def _format_match(line: bytes, column: int) -> str:
    """Return the part of `line` around `column`. Of a progress bar, that is the redraw with the match."""
    line = line.rstrip(b"\r")
    start = line.rfind(b"\r", 0, max(column - 1, 0)) + 1
    is_cut = column - start > MAX_LINE_BYTES
    part = line[column - MAX_LINE_BYTES // 2 if is_cut else start :].partition(b"\r")[0]
    return "…" * is_cut + decode_line(part)
