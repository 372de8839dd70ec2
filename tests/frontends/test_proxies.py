"""nginx and the data-parallel rank proxy, each in front of a server that echoes what it receives."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from orchestrator.engines.errors import PlanError
from orchestrator.lab.programs import get_search_path
from orchestrator.model import placeholders
from tests.support.planning import make_agg_roles, make_recipe, plan_recipe
from tests.support.wait import wait_until

METRICS = 'sglang:num_queue_reqs{dp_rank="1"} 5\nsglang:num_queue_reqs{a="b",dp_rank="10"} 7\nsglang:total 12\n'


class EchoHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.send_response(200)
        self.end_headers()
        self.wfile.write((METRICS if self.path == "/metrics" else json.dumps(headers)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def echo_port():
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def run_proxy(argv, port):
    """Yield a client, once the proxy listens on `port`."""

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(argv, env={"PATH": get_search_path()}) as process:
        try:
            wait_until(is_listening)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def plan_nginx(**settings):
    frontend = {"enable_multiple_frontends": True, "nginx_session_affinity": True} | settings
    return plan_recipe(make_recipe(frontend=frontend, roles=make_agg_roles(nodes=2, workers=2))).files["nginx.conf"]


def test_nginx_moves_a_child_request_into_its_parents_session(echo_port, tmp_path):
    config = plan_nginx(
        nginx_session_affinity_parent_header="X-Parent", nginx_tree_affinity=True, nginx_request_buffering=False
    )
    port = find_free_port()
    values = {"ip": "127.0.0.1", "port": echo_port, "public_port": f"127.0.0.1:{port}", "scratch": tmp_path}
    config = config.replace('"/scratch', f'"{tmp_path}')
    (tmp_path / "nginx.conf").write_text(placeholders.PATTERN.sub(lambda match: str(values[match[1]]), config))
    headers = {"x-dynamo-session-id": "child", "x-dynamo-session-final": "true"}

    with run_proxy(["nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf"], port) as client:
        root, child = (client.get("/", headers=headers | extra).json() for extra in ({}, {"X-Parent": "parent"}))

    assert headers.items() <= root.items()
    assert (child["x-dynamo-session-id"], child.get("x-dynamo-session-final")) == ("parent", None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"nginx_tree_affinity": True}, "needs a parent"), ({"nginx_session_affinity_parent_header": "a;"}, "cannot use")],
)
def test_a_missing_or_invalid_parent_header_is_refused(settings, message):
    with pytest.raises(PlanError, match=message):
        plan_nginx(**settings)


def test_the_rank_proxy_names_its_rank_and_serves_only_its_metrics(echo_port):
    port, orphan_port, closed_port = (find_free_port() for _ in range(3))
    routes = [f"{orphan_port}=http://127.0.0.1:{closed_port}#0", f"{port}=http://127.0.0.1:{echo_port}#1"]

    with run_proxy([sys.executable, "-m", "orchestrator.in_image.llm_d_dp_rank_proxy", *routes], port) as client:
        assert client.get("/v1/models").json()["x-data-parallel-rank"] == "1"
        assert client.get("/metrics").text == 'sglang:num_queue_reqs{dp_rank="1"} 5\nsglang:total 12\n'
        assert client.get(f"http://127.0.0.1:{orphan_port}/metrics").status_code == 502
