"""An HTTP server with scripted replies, and contexts that run a recipe against it without Slurm."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from orchestrator.model.placeholders import PlaceholderValues
from orchestrator.model.records import replace
from orchestrator.planner.binding import bind_placeholders, map_strings
from tests.support.benchmark_context import create_local_context
from tests.support.planning import make_recipe, plan_recipe

ON_HOST = {"model": {"container": "none"}, "dynamo": {"source": None, "install": False}}


@contextlib.contextmanager
def serve_replies(reply):
    """`reply(path, body)` returns a status and a text or JSON value. Yields the port and the list of requests."""
    requests = []

    class ScriptedHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            requests.append((self.path, body))
            status, value = reply(self.path, body)
            data = (value if isinstance(value, str) else json.dumps(value)).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()
            thread.join()


def write_addition_dataset(path, count):
    """Write `count` questions in GSM8K's format. The answer to question N is N + 1000."""
    rows = ({"question": f"What is {n} + 1000?", "answer": f"It is so.\n#### {n + 1000:,}"} for n in range(count))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def create_addition_responder(*, wrong=(), refused=()):
    """Return a `reply` function that answers a prompt's last question, and gives 404 for other routes."""

    def reply(path, body):
        if not path.endswith("completions"):
            return 404, {}
        number = int(re.findall(r"What is (\d+)", body.get("prompt") or body["messages"][-1]["content"])[-1])
        text = f"Adding 2 numbers.\n#### {number + 1000 + (number in wrong)}"
        choice = {"index": 0, "text": text, "message": {"role": "assistant", "content": text}}
        return (400, {"error": "too long"}) if number in refused else (200, {"choices": [choice]})

    return reply


def create_planned_context(directory, port, *, env=None, model="/models/llama", **keys):
    """Return a context with a recipe's real plan, in which every server address has the port `port`."""
    document = make_recipe(**{"engine": "vllm", **ON_HOST, **keys})
    document["model"] = document["model"] | {"path": model}
    plan, context = plan_recipe(document, env=env), create_local_context(directory, ())
    nodes = range(plan.nodes)
    context.hosts = tuple(f"n{node + 1:02}" for node in nodes)
    binding = PlaceholderValues(
        hosts=context.hosts,
        ips=("127.0.0.1",) * plan.nodes,
        first_ports=(0,) * plan.nodes,
        public_port=port,
        logs=str(context.log_directory),
        model=model,
        scratch=str(directory / "scratch"),
        slurm_job_id="7",
    )
    context.plan = bind_placeholders(_replace_ports(plan, port), binding)
    context.spec = replace(context.spec, plan=context.plan)
    return context


def _replace_ports(plan, port):
    return map_strings(plan, lambda text: re.sub(r"@\{port:\d+:\d+\}", str(port), text))
