"""An OpenAI-compatible server whose timing is known and whose faults can be chosen.

In a test: `with serving() as server`. As a process: `python -m tests.support.timed_server TTFT_S GAP_S FD`,
where FD is a listening socket.
"""

import asyncio
import contextlib
import json
import resource
import socket
import sys
import threading
import time
from dataclasses import dataclass, field

import httptools
import msgspec
import uvloop

from orchestrator.loadgen.workloads.common import measure_common_prefix

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n%b\r\n"


def _encode_chunk(event):
    data = b"data: %b\n\n" % (event if isinstance(event, bytes) else msgspec.json.encode(event))
    return b"%x\r\n%b\r\n" % (len(data), data)


def _encode_token(chat, finish_reason):
    kind, text = (
        ("chat.completion.chunk", {"delta": {"content": " word"}}) if chat else ("text_completion", {"text": " word"})
    )
    choice = {"index": 0, **text, "finish_reason": finish_reason}
    return _encode_chunk(
        {"id": "cmpl-0123456789abcdef", "object": kind, "created": 1, "model": "m", "choices": [choice]}
    )


_TOKENS = {(chat, last): _encode_token(chat, "length" if last else None) for chat in (0, 1) for last in (0, 1)}
_END = _encode_chunk(b"[DONE]") + b"0\r\n\r\n"
# What a faulty reply sends after its first token.
_ENDINGS = {
    "error-event": _encode_chunk({"error": {"message": "Service temporarily unavailable", "code": 503}}) + _END,
    "no-finish": _END,
    "drop": b"",
}


@dataclass
class ReceivedRequest:
    path: str
    headers: dict
    body: dict
    received_at: float
    connection: int


@dataclass
class TimedServer:
    ttft_s: float = 0.0
    gap_s: float = 0.0
    fault: object = None
    """Given a request's number, names its fault: a key of _ENDINGS, `http-500`, `short` or `hang`."""
    cache: str | None = None
    """`prefix` reports what earlier prompts share with this one; `all` calls every token cached.

    `silent` reports nothing, and shortens `ttft_s` by the cached share. These three need `count_tokens`.
    `disabled` always reports 0 cached tokens.
    """
    count_tokens: object = None
    """Gives a text's `prompt_tokens`. Without it, usage has none."""
    events: object = None
    """Given a request's body, yields `(delay_s, event)` for all replies but the first. Bytes are sent raw."""
    usage: bool = True
    gate: int = 0
    """After the first request, answer none until this many are open."""
    recording: bool = True
    port: int = 0
    requests: list = field(default_factory=list)
    peak_open: int = 0
    _loop: object = None
    _open: int = 0
    _connections: int = 0
    _waiting: list = field(default_factory=list)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def list_requests(self, path):
        return [each for each in self.requests if each.path == path]

    def open_gate(self):
        """Answer the waiting requests and all later ones. Any thread may call it."""
        self.gate = 0
        self._loop.call_soon_threadsafe(self.answer_waiting)

    def answer_waiting(self):
        while self._waiting:
            self._waiting.pop().schedule_token()

    async def listen(self, tls=None):
        self._loop = loop = asyncio.get_running_loop()
        listener = await loop.create_server(lambda: _ServerConnection(self), "127.0.0.1", backlog=65535, ssl=tls)
        self.port = listener.sockets[0].getsockname()[1]
        return listener


def load_token_counter(tokenizer_dir):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{tokenizer_dir}/tokenizer.json")
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def _get_prompt_text(body):
    return body.get("prompt") or "".join(str(each["content"]) for each in body.get("messages", []))


class _ServerConnection(asyncio.Protocol):
    def __init__(self, server):
        self.server, self.loop = server, asyncio.get_running_loop()
        self.parser = httptools.HttpRequestParser(self)
        server._connections += 1
        self.number = server._connections

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.path, self.headers, self.parts = url.decode(), {}, []

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, body):
        self.parts.append(body)

    def on_message_complete(self):
        server, self.arrived = self.server, time.monotonic()
        body, self.parts = msgspec.json.decode(b"".join(self.parts) or b"{}"), []
        self.keep, number = self.parser.should_keep_alive(), len(server.requests)
        self.fault = server.fault and server.fault(number)
        text, self.chat = _get_prompt_text(body), "messages" in body
        self.remaining = self.total = body.get("max_tokens") or body.get("max_completion_tokens") or 16
        self.report = {"prompt_tokens": server.count_tokens(text)} if server.count_tokens else {}
        self.ttft_s = server.ttft_s
        if server.cache == "disabled":
            self.report["prompt_tokens_details"] = {"cached_tokens": 0}
        elif server.cache:
            shared = (measure_common_prefix(text, _get_prompt_text(each.body)) for each in server.requests)
            cached = server.count_tokens(text if server.cache == "all" else text[: max(shared, default=0)])
            if server.cache == "silent":
                self.ttft_s *= 1 - cached / self.report["prompt_tokens"]
            else:
                self.report["prompt_tokens_details"] = {"cached_tokens": cached}
        if server.recording:
            server.requests.append(ReceivedRequest(self.path, self.headers, body, self.arrived, self.number))
        if self.fault == "http-500":
            return self.send_json(500, {"error": f"broken for {self.headers.get('authorization')}"})
        if not self.path.endswith("completions"):
            return self.send_json(200 if body and not self.path.endswith("tokenize") else 404, {})
        if self.fault == "short":
            self.remaining = self.total = self.total // 2
        self.transport.write(_HEAD % (b"" if self.keep else b"Connection: close\r\n"))
        if server.events and number:
            return self.send_events(iter(server.events(body)), self.arrived)
        server._open += 1
        server.peak_open = max(server.peak_open, server._open)
        server._waiting.append(self)
        if number == 0 or server.peak_open >= server.gate:
            server.answer_waiting()
        return None

    def send_events(self, events, due, event=None):
        if self.transport.is_closing():
            return
        if event is not None:
            self.transport.write(
                b"%x\r\n%b\r\n" % (len(event), event) if isinstance(event, bytes) else _encode_chunk(event)
            )
        if entry := next(events, None):
            due += entry[0]
            self.loop.call_later(max(0, due - time.monotonic()), self.send_events, events, due, entry[1])
        else:
            self.transport.write(_END)
            self.transport.close()

    def send_json(self, status, value):
        body = json.dumps(value).encode()
        self.transport.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body))
        if not self.keep:
            self.transport.close()

    def schedule_token(self):
        due = self.arrived + self.ttft_s + (self.total - self.remaining) * self.server.gap_s
        if self.fault != "hang":
            self.loop.call_later(max(0, due - time.monotonic()), self.send_token)

    def send_token(self):
        self.remaining -= 1
        data = _TOKENS[self.chat, not self.remaining]
        if self.transport.is_closing():
            data = b""
        elif self.fault in _ENDINGS:
            data += _ENDINGS[self.fault]
        elif self.remaining:
            self.transport.write(data)
            return self.schedule_token()
        else:
            usage = {**self.report, "completion_tokens": self.total}
            kind = "chat.completion.chunk" if self.chat else "text_completion"
            data += (
                _encode_chunk({"object": kind, "choices": [], "usage": usage}) if self.server.usage else b""
            ) + _END
        self.server._open -= 1
        if data:
            self.transport.write(data)
        if not self.keep or self.fault == "drop":
            self.transport.close()
        return None


@contextlib.contextmanager
def run_timed_server(tls=None, **settings):
    server, loop = TimedServer(**settings), uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        listener = asyncio.run_coroutine_threadsafe(server.listen(tls), loop).result()
        yield server
        loop.call_soon_threadsafe(listener.close)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _serve_until_input_ends(ttft_s, gap_s, listening_fd):
    server = TimedServer(ttft_s=float(ttft_s), gap_s=float(gap_s), recording=False)
    listener = socket.socket(fileno=int(listening_fd))
    await asyncio.get_running_loop().create_server(lambda: _ServerConnection(server), sock=listener, backlog=65535)
    print("listening", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    uvloop.run(_serve_until_input_ends(*sys.argv[1:]))
