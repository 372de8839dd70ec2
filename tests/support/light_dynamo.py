"""A stand-in for Dynamo's frontend and mocker, for faults that the real ones cannot be made to have,
and for more workers than this machine could load. It registers in the real etcd, and answers the routes
that it does not implement from the real parts' recorded replies.

`install(directory)` creates a `python3` that runs it. Variables choose the fault:

    LIGHT_PRINT         a worker prints this and hangs
    LIGHT_LOAD_S        a worker logs progress for this long before it registers
    LIGHT_LOAD_UNTIL    or until this file exists
    LIGHT_STALL_AT      the frontend stops streaming once this many requests are in flight
    LIGHT_DECODE_ALONE  the frontend answers without prefill
    LIGHT_HANG          the frontend never answers the first completion
    LIGHT_DIE_ONCE      a worker whose port is "taken" exits, unless this file exists; it then makes the file
    LIGHT_FAULTY_OSL    `stall:N,die:M`: the frontend stops streaming, or exits, at a request for that many tokens
    LIGHT_ANONYMOUS     the metrics of the step of this name lack the label that identifies its registration
    LIGHT_CACHE         the frontend routes completions round-robin to workers that cache them and count their hits
    LIGHT_KEEPS_CACHE   the worker on these GPUs confirms a flush without doing it
    LIGHT_FATAL_WORDS   with LIGHT_CACHE, a worker exits at a prompt of this many words, and the frontend hangs

A worker's server blocks forever at SIGUSR1, and computes for 6 s without answering at SIGUSR2.
"""

import base64
import http.client
import itertools
import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.recorded_replies import find_reply
from tests.support.stand_in_engine import generate_text

# Stands in for Dynamo's request plane, which is not HTTP.
_GENERATE_PATH = "/stand-in/generate"


def install(directory):
    """Returns the directory, for the cluster's `path`."""
    directory = Path(directory)
    directory.mkdir(exist_ok=True)
    command = f'PYTHONPATH="{Path(__file__).parents[2]}" exec "{sys.executable}" -S -P "{__file__}" "$@"'
    (directory / "python3").write_text(f"#!/bin/sh\n{command}\n")
    (directory / "python3").chmod(0o755)
    return str(directory)


def post_json(address, path, body, token=None):
    connection = http.client.HTTPConnection(address)
    connection.request("POST", path, json.dumps(body), {"Authorization": token} if token else {})
    return json.load(connection.getresponse())


def call_etcd(path, body, token=None):
    return post_json(os.environ["ETCD_ENDPOINTS"].removeprefix("http://"), f"/v3/{path}", body, token)


def list_instances():
    """Each instance's key, with its value."""
    span = {"key": encode_base64("v1/instances/"), "range_end": encode_base64("v1/instances0")}
    pairs = call_etcd("kv/range", span, log_in()).get("kvs", ())
    return {base64.b64decode(p["key"]).decode(): json.loads(base64.b64decode(p["value"])) for p in pairs}


def log_in():
    user = {"name": os.environ["ETCD_AUTH_USERNAME"], "password": os.environ["ETCD_AUTH_PASSWORD"]}
    return call_etcd("auth/authenticate", user)["token"]


def encode_base64(text):
    return base64.b64encode(text.encode()).decode()


def get_flag(name):
    words = [part for word in sys.argv for part in word.split("=", 1)]
    return words[words.index(name) + 1] if name in words else None


def find_recorded_reply(method, path):
    # dynamo.trtllm needs a GPU, so it gets the routes that every Dynamo worker has.
    program = get_flag("-m").replace("trtllm", "mocker")
    return find_reply(program, method, path, "model")


class BackloggedServer(ThreadingHTTPServer):
    request_queue_size = 256


class StandInHandler(BaseHTTPRequestHandler):
    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def reply_as_recorded(self):
        status, content_type, body = find_recorded_reply(self.command, self.path)
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def log_message(self, *_):
        pass


def burn_cpu(*_):
    deadline = time.monotonic() + 6
    while time.monotonic() < deadline:
        pass
    print("computed", flush=True)


def run_worker():
    signal.signal(signal.SIGUSR1, lambda *_: threading.Event().wait())
    signal.signal(signal.SIGUSR2, burn_cpu)
    if (once := os.environ.get("LIGHT_DIE_ONCE")) and not Path(once).exists():
        Path(once).touch()
        sys.exit("OSError: [Errno 98] Address already in use")
    if text := os.environ.get("LIGHT_PRINT"):
        print(text, flush=True)
        threading.Event().wait()
    loaded_at = time.monotonic() + float(os.environ.get("LIGHT_LOAD_S", 0))
    while time.monotonic() < loaded_at or not Path(os.environ.get("LIGHT_LOAD_UNTIL", "/")).exists():
        print("Loading safetensors checkpoint shards: 50% Completed", flush=True)
        time.sleep(0.2)
    token = log_in()
    lease = call_etcd("lease/grant", {"TTL": 7200}, token)["ID"]

    cache, hits = set(), []

    class SystemHandler(StandInHandler):
        def do_GET(self):
            # As uvicorn does.
            print(f'INFO: 10.0.0.1:1 - "GET {self.path} HTTP/1.1" 200 OK', flush=True)
            if self.path != "/metrics":
                return self.reply_as_recorded()
            labels = 'dynamo_endpoint="generate"'
            if os.environ["SLURMSERVE_STEP"].partition("/")[2] != os.environ.get("LIGHT_ANONYMOUS"):
                labels += f',worker_id="{int(lease):x}"'
            return self.reply(
                f"dynamo_component_inflight_requests{{{labels}}} 0\nvllm:prefix_cache_hits_total {sum(hits)}\n"
            )

        def do_POST(self):
            prompt = self.body().get("prompt")
            if self.path == _GENERATE_PATH:
                if str(len(prompt.split())) == os.environ.get("LIGHT_FATAL_WORDS"):
                    os._exit(3)
                hits.append(len(prompt.split()) * (prompt in cache))
                cache.add(prompt)
                return self.reply("{}")
            is_flush = "flush" in self.path and find_recorded_reply("POST", self.path)[0] == 200
            keeps_cache = os.environ.get("LIGHT_KEEPS_CACHE", "none") == os.environ.get("CUDA_VISIBLE_DEVICES")
            if is_flush and not keeps_cache:
                cache.clear()
            return self.reply_as_recorded()

    server = BackloggedServer(("", int(os.environ["DYN_SYSTEM_PORT"])), SystemHandler)
    component = "prefill" if get_flag("--disaggregation-mode") == "prefill" else "backend"
    address = f"{os.environ.get('VLLM_NIXL_SIDE_CHANNEL_HOST')}:{os.environ['DYN_SYSTEM_PORT']}"
    for kind in ("instances", "mdc"):
        key = encode_base64(f"v1/{kind}/dynamo/{component}/generate/{int(lease):x}")
        call_etcd("kv/put", {"key": key, "value": encode_base64(json.dumps(address)), "lease": lease}, token)
    server.serve_forever(poll_interval=60)


def run_frontend():
    in_flight = set()
    stalled = threading.Event()
    stall_at = int(os.environ.get("LIGHT_STALL_AT", 0))
    faults = os.environ.get("LIGHT_FAULTY_OSL", "").split(",")
    workers, request_numbers = [], itertools.count()

    class ApiHandler(StandInHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            if path != "/health":
                return self.reply_as_recorded()
            # From Dynamo 1.7 on, the instances are listed only on request.
            if query != "instances=true":
                return self.reply('{"status": "healthy"}')
            listed = [{"component": key.split("/")[3], "endpoint": "generate"} for key in list_instances()]
            return self.reply(json.dumps({"instances": listed}))

        def do_POST(self):
            request = self.body()
            if self.path not in ("/v1/completions", "/v1/chat/completions"):
                return self.reply_as_recorded()
            tokens = request["max_tokens"]
            # It has no tokenizer, so it reports no prompt_tokens.
            usage = {"completion_tokens": tokens}
            last = {"choices": [{"text": "", "index": 0, "finish_reason": "length"}], "usage": usage}
            if not request.get("stream"):
                if "LIGHT_HANG" in os.environ:
                    threading.Event().wait()
                if "LIGHT_CACHE" in os.environ:
                    workers[:] = workers or list_instances().values()
                    try:
                        post_json(workers[next(request_numbers) % len(workers)], _GENERATE_PATH, request)
                    except OSError:
                        threading.Event().wait()
                last["choices"][0]["text"] = generate_text(request.get("prompt"), tokens)
                ids = {"decode_worker_id": 1} | ({} if "LIGHT_DECODE_ALONE" in os.environ else {"prefill_worker_id": 2})
                return self.reply(json.dumps(last | {"nvext": {"worker_id": ids}}))
            in_flight.add(self)
            if f"die:{tokens}" in faults:
                os._exit(3)
            if len(in_flight) == stall_at or f"stall:{tokens}" in faults:
                stalled.set()
            self.reply("")
            for _ in range(tokens):
                time.sleep(1e6 if stalled.is_set() else 0.01)
                self.wfile.write(b'data: {"choices":[{"text":" a","index":0}]}\n\n')
            in_flight.discard(self)
            return self.wfile.write(f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n".encode())

    BackloggedServer(("", int(get_flag("--http-port"))), ApiHandler).serve_forever(poll_interval=60)


if __name__ == "__main__":
    run_frontend() if "dynamo.frontend" in sys.argv else run_worker()
