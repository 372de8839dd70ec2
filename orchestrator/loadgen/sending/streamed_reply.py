"""Parses one streamed completion: the arrival time of each chunk, the text, and whether it completed."""

from array import array
from codecs import BOM_UTF8
from typing import Any

import msgspec

_MAX_LINE_BYTES = 16 * 2**20
_MAX_ERROR_LENGTH = 300
_FAILED_FINISH_REASONS = ("error", "abort", "cancelled")


class _FunctionCall(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct, gc=False):
    function: _FunctionCall | None = None


class _ChatDelta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _FunctionCall | None = None

    def join_text(self) -> str | None:
        """Return the concatenated text of all fields, or None if no field that can hold a token is present."""
        reasoning = self.reasoning_content or self.reasoning
        if self.tool_calls or self.function_call:
            functions = [call.function for call in self.tool_calls or ()] + [self.function_call]
            calls = "".join((each.name or "") + (each.arguments or "") for each in functions if each)
            return (reasoning or "") + (self.content or "") + calls
        if reasoning:
            return reasoning + (self.content or "")
        return "" if "" in (self.reasoning_content, self.reasoning) and not self.content else self.content


class _StreamChoice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _ChatDelta | None = None
    finish_reason: Any = None


class _PromptTokenDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class TokenUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptTokenDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _StreamEvent(msgspec.Struct, gc=False):
    choices: list[_StreamChoice] | None = None
    usage: TokenUsage | None = None
    error: Any = None
    message: Any = None
    """Some servers put an error's fields at the top level."""


_decode_event = msgspec.json.Decoder(_StreamEvent).decode


class StreamedReply:
    __slots__ = (
        "_partial",
        "closed",
        "error",
        "finish_reason",
        "max_tokens",
        "sent_at",
        "text",
        "text_ends",
        "times",
        "usage",
    )

    def __init__(self, max_tokens: int = 0) -> None:
        self.max_tokens = max_tokens
        self.sent_at = 0.0
        """When the last byte of the request was written."""
        self.times = array("d")
        """The arrival time of each chunk that may have carried a token. `ChunkTimeline` decides which did."""
        self.text_ends = array("I")
        """The length of `text` after each of those chunks."""
        self.text = bytearray()
        self.usage = TokenUsage()
        self.finish_reason: object = None
        self.error = ""
        self.closed = False
        """The server has sent `[DONE]`."""
        self._partial = b""

    def find_first_text_time(self) -> float | None:
        return next((at for at, end in zip(self.times, self.text_ends, strict=True) if end), None)

    def set_error(self, error: str) -> None:
        self.error = self.error or " ".join(error.split())[:_MAX_ERROR_LENGTH]

    def feed_data(self, data: bytes, now: float) -> bool:
        """Parse a part of the body, and return whether it shows progress. A keep-alive does not.

        This runs once per token, so it avoids function calls.
        """
        progressed = False
        lines = (self._partial + data).split(b"\n")
        self._partial = lines.pop()
        if len(self._partial) > _MAX_LINE_BYTES:
            self._partial = b""
            self.set_error("an event is longer than 16 MiB")
        for line in lines:
            if not line:
                continue
            if not line.startswith(b"data:"):
                if line.split() == [b"event:", b"error"]:
                    self.set_error("error event")
                if not line.startswith(BOM_UTF8 + b"data:"):
                    continue
                line = line.removeprefix(BOM_UTF8)
            try:
                event = _decode_event(line[5:])
            except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
                self._handle_non_json(line[5:].strip())
                continue
            if event.choices:
                choice = event.choices[0]
                text, delta = choice.text, choice.delta
                if delta is not None:
                    text = delta.content
                    if not text or delta.tool_calls or delta.reasoning_content or delta.reasoning:
                        text = delta.join_text()
                        if text is None and not (delta.role or self.finish_reason):
                            # A parser may have consumed its token, or put it in a field that we do not know.
                            text = ""
                if text:
                    self.text += text.encode()
                    progressed = True
                elif text is not None and len(self.times) < self.max_tokens:
                    progressed = True
                if text is not None or delta is None or choice.finish_reason:
                    self.times.append(now)
                    self.text_ends.append(len(self.text))
                if choice.finish_reason:
                    self.finish_reason = choice.finish_reason
            if event.usage is not None:
                self.usage = event.usage
            if event.error or event.message:
                self.set_error(f"error event: {line[5:].decode(errors='replace')}")
        return progressed

    def feed_eof(self, now: float) -> None:
        """Check that the stream completed. HTTP 200 and `[DONE]` do not prove it: a dying worker sends both."""
        self.feed_data(b"\n", now)
        if not self.finish_reason and self.closed and 0 < self.max_tokens == self.usage.completion_tokens:
            self.finish_reason = "length"
        elif not self.finish_reason:
            self.set_error("the stream ended without a finish reason")
        elif self.finish_reason in _FAILED_FINISH_REASONS:
            self.set_error(f"the finish reason is {self.finish_reason}")

    def _handle_non_json(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.closed = True
        elif data:
            self.set_error(f"unreadable event: {data.decode(errors='replace')}")
