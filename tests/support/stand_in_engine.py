"""Stands in for the engines that need a GPU: SGLang's server, `vllm serve`, `trtllm-serve` and its launcher.

Each listens where its command line says, generates completions, answers other routes from the real server's
recorded replies, and records how it was started and what it was asked in $RECORDS.
"""

import itertools
import json
import os
import re
import signal
import socket
import sys
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.recorded_replies import NOT_FOUND, find_reply

PROGRAMS = ("vllm", "trtllm-serve", "trtllm-llmapi-launch", "mooncake_master")
_RECORDINGS = {"launch_server.py": "sglang.launch_server", "vllm": "vllm"}
# TRT-LLM needs a GPU, so its routes come from openai_disagg_server.py and openai_server.py in its source.
_TRTLLM_ROUTER_ROUTES = {"/health": ("text/plain", b""), "/prometheus/metrics": ("text/plain", b"")}
_TRTLLM_WORKER_ROUTES = _TRTLLM_ROUTER_ROUTES | {
    "/metrics": ("application/json", b"[]"),
    "/v1/models": ("application/json", b'{"object": "list", "data": [{"id": "model"}]}'),
}
_LAUNCHER = f"""#!{sys.executable}
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.support.stand_in_engine import main
main()
"""


def install_programs(directory):
    """Fill a directory for PATH and PYTHONPATH."""
    (directory / "sglang").mkdir(parents=True)
    for name in (*PROGRAMS, "sglang/launch_server.py"):
        (directory / name).write_text(_LAUNCHER)
        (directory / name).chmod(0o755)
    return directory


def read_records(directory, kind):
    lines = [line for path in Path(directory).glob(f"*.{kind}") for line in path.read_text().splitlines()]
    return [json.loads(line) for line in lines]


def append_record(kind, **fields):
    with open(Path(os.environ["RECORDS"], f"{os.environ['SLURMD_NODENAME']}-{os.getpid()}.{kind}"), "a") as file:
        print(json.dumps({"node": os.environ["SLURMD_NODENAME"], **fields}), file=file)


def get_option(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def generate_text(prompt, word_count):
    """Continue a repetitive prompt as a working model does, unless $STAND_IN_GARBAGE_FILE exists."""
    if os.path.exists(os.environ.get("STAND_IN_GARBAGE_FILE", "")):
        return "......"
    words = prompt.split() if isinstance(prompt, str) else []
    if not words or words[-1] not in words[:-1]:
        return " a" * word_count
    period = words[words.index(words[-1]) + 1 :]
    return "".join(f" {word}" for word in itertools.islice(itertools.cycle(period), word_count))


def find_static_reply(method, path):
    """Return the status, content type and body for any request but a completion."""
    program, model_name = Path(sys.argv[0]).name, get_option("--served-model-name", "model")
    if program == "trtllm-serve":
        is_router = sys.argv[1] == "disaggregated"
        routes = _TRTLLM_ROUTER_ROUTES if is_router else _TRTLLM_WORKER_ROUTES
        return (200, *routes[path]) if method == "GET" and path in routes else NOT_FOUND
    status, content_type, body = find_reply(_RECORDINGS[program], method, path, model_name)
    mode = json.dumps(get_option("--disaggregation-mode", "null")).encode()
    return status, content_type, re.sub(rb'(?<="disaggregation_mode":)"\w+"', mode, body)


class FakeEngineHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_body(*find_static_reply("GET", self.path))

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(data or "{}")
        append_record("requests", path=self.path, role=get_option("--disaggregation-mode"), body=body)
        if self.path != "/v1/completions":
            return self.send_body(*find_static_reply("POST", self.path))
        if self.server.upstreams:
            return self.relay_request(data)
        role, room = get_option("--disaggregation-mode"), body.get("bootstrap_room")
        transfer_file = Path(os.environ["RECORDS"], f"transfer-{room}")
        # As in SGLang, decode starts once prefill has finished. The router relays nothing before that, so an
        # earlier stream would reach the client in one piece.
        while role == "decode" and room is not None and not transfer_file.exists():
            time.sleep(0.005)
        self.send_completion(body)
        if role == "prefill" and room is not None:
            transfer_file.touch()
        return None

    def send_completion(self, body):
        # A prefill worker generates one token.
        count = 1 if get_option("--disaggregation-mode") == "prefill" else body["max_tokens"]
        # It has no tokenizer, so it reports no prompt_tokens.
        usage = {"completion_tokens": count}
        if not body.get("stream"):
            text = generate_text(body.get("prompt"), count)
            return self.send_json({"choices": [{"text": text, "finish_reason": "length"}], "usage": usage})
        reasons = [None] * (count - 1) + ["length"]
        events = [{"choices": [{"text": " a", "index": 0, "finish_reason": reason}]} for reason in reasons]
        lines = [*map(json.dumps, events), json.dumps({"choices": [], "usage": usage}), "[DONE]"]
        return self.send_events(f"data: {line}\n\n".encode() for line in lines)

    def relay_request(self, data):
        for address in self.server.upstreams:
            request = urllib.request.Request(f"http://{address}{self.path}", data)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                answer = response.headers["Content-Type"], response.read()
        if answer[0] == "text/event-stream":
            return self.send_events(re.findall(rb".+\n\n", answer[1]))
        return self.send_body(200, *answer)

    def send_events(self, events):
        """One write for each event, spaced like an engine's decode steps."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            self.wfile.write(event)
            time.sleep(0.01)

    def send_json(self, value):
        self.send_body(200, "application/json", json.dumps(value).encode())

    def send_body(self, status, kind, data):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class FakeEngineServer(ThreadingHTTPServer):
    request_queue_size = 128
    upstreams = ()

    def server_bind(self):
        # The base class looks its own name up, which stalls on a node with no DNS.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


def main():
    program = Path(sys.argv[0]).name
    append_record("starts", program=program, argv=sys.argv[1:], env=dict(os.environ))
    if program == "trtllm-llmapi-launch" and os.environ["PMIX_RANK"] == "0":
        os.execvp(sys.argv[1], sys.argv[1:])
    if program == "mooncake_master":
        ports = [int(argument.partition("=")[2]) for argument in sys.argv if "port=" in argument]
        listeners = [socket.create_server(("", port)) for port in ports]  # noqa: F841
    if program in ("trtllm-llmapi-launch", "mooncake_master") or get_option("--node-rank", "0") != "0":
        signal.pause()
    if sys.argv[1] == "disaggregated":
        import yaml

        config = yaml.safe_load(Path(get_option("--config")).read_text())
        server = FakeEngineServer((config["hostname"], config["port"]), FakeEngineHandler)
        server.upstreams = [config[side]["urls"][0] for side in ("context_servers", "generation_servers")]
    else:
        server = FakeEngineServer((get_option("--host"), int(get_option("--port"))), FakeEngineHandler)
    server.serve_forever()
