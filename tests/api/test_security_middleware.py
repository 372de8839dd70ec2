"""Authentication, authorization, origin checks and limits."""

import asyncio
import re
import socket
import subprocess

import httpx
import pytest
from starlette.responses import StreamingResponse

from orchestrator.api.listeners import MAX_CONNECTIONS
from orchestrator.api.security_middleware import MAX_BODY_BYTES, REQUEST_BURST, SecurityMiddleware
from orchestrator.api.token_store import TokenStore
from orchestrator.client.client import Client
from orchestrator.client.errors import DaemonUnreachableError
from orchestrator.model.errors import NotFoundError
from tests.support.service import DaemonUnderTest


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with DaemonUnderTest(tmp_path_factory.mktemp("guard")) as instance:
        yield instance


def parse_error(response):
    assert set(response.json()["error"]) >= {"code", "what", "where", "hint"}
    return response.status_code, response.json()["error"]["code"]


def list_operations(daemon):
    paths = daemon.connect_socket().get("/openapi.json").json()["paths"]
    return [(method, path.replace("{", "").replace("}", "")) for path in paths for method in paths[path]]


def test_tcp_is_closed_by_default_and_opens_on_loopback(daemon):
    assert daemon.json("daemon", "listen", "off")[0]["url"] is None
    assert daemon.json("daemon", "listen", "0")[0]["url"].startswith("http://127.0.0.1:")


def test_every_route_requires_a_token_and_a_read_only_token_cannot_write(daemon):
    anonymous, wrong_token, reader = (
        daemon.connect_tcp(),
        daemon.connect_tcp("sst_wrong"),
        daemon.connect_tcp(daemon.create_token("read")),
    )
    routes = [*list_operations(daemon), ("get", "/openapi.json")]
    assert len(routes) > 25

    for method, path in routes:
        assert parse_error(anonymous.request(method, path)) == (401, "unauthorized")
        assert parse_error(wrong_token.request(method, path)) == (401, "unauthorized")
        if method != "get":
            assert parse_error(reader.request(method, path, json={})) == (403, "read_only")
    assert reader.get("/v1/jobs").json()["total"] == 0
    full = daemon.connect_tcp(daemon.create_token())
    assert parse_error(full.put("/v1/daemon/listener", json={})) == (403, "socket_only")


def test_tokens_are_stored_hashed_and_end_when_revoked_or_expired(daemon):
    token = daemon.run("token", "create", "ci", "--full").stdout.strip()
    expired = TokenStore(daemon.home).create_token("old", "full", lifetime_s=-1)

    assert daemon.connect_tcp(token).get("/healthz").json()["status"] == "ok"
    assert token.removeprefix("sst_") not in daemon.home.tokens.read_text()
    assert {"name": "ci", "scope": "full"}.items() <= daemon.json("token", "list")[-1].items()
    assert "exists" in daemon.run("token", "create", "ci", status=1).stderr
    daemon.run("token", "revoke", "ci")
    assert daemon.connect_tcp(token).get("/healthz").status_code == 401
    assert daemon.connect_tcp(expired).get("/healthz").status_code == 401


@pytest.mark.parametrize(("path", "status"), [("/stream", 200), ("/long-poll", 401)])
async def test_revoking_a_token_ends_its_open_requests_and_no_others(tmp_path, path, status):
    tokens = TokenStore(DaemonUnderTest(tmp_path / "home").home)
    opened, release = asyncio.Semaphore(0), asyncio.Event()

    async def stream_frames():
        opened.release()
        await release.wait()
        yield b"news"

    async def app(scope, receive, send):
        body = stream_frames() if path == "/stream" else [frame async for frame in stream_frames()]
        await StreamingResponse(body)(scope, receive, send)

    transport = httpx.ASGITransport(SecurityMiddleware(app, tokens, token_check_interval_s=0.01))
    async with asyncio.timeout(60), httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        revoked, kept = (
            asyncio.create_task(http.get(path, headers={"authorization": f"Bearer {secret}"}))
            for secret in (tokens.create_token("revoked", "read"), tokens.create_token("kept", "read"))
        )
        await opened.acquire()
        await opened.acquire()
        tokens.revoke_token("revoked")
        assert (await revoked).status_code == status
        release.set()
        assert (await kept).text == "news"


@pytest.mark.parametrize(
    "headers", [{"origin": "https://elsewhere.example"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}]
)
def test_another_origin_is_refused_even_with_a_token(daemon, headers):
    for http in (daemon.connect_tcp(daemon.create_token()), daemon.connect_socket()):
        response = http.post("/v1/gc", json={"older_than_s": 0}, headers=headers)

        assert parse_error(response) == (403, "cross_origin")
        assert "access-control-allow-origin" not in response.headers


def test_the_socket_refuses_a_rebound_host_name(daemon):
    assert parse_error(daemon.connect_socket().get("/v1/jobs", headers={"host": "rebound.example:80"}))[0] == 403


@pytest.mark.parametrize(
    "body, expected",
    [
        (b"[" * 100_000, "not usable JSON"),
        (b'{"text": "\\ud800"}', "not usable JSON"),
        (b'{"text": "a\\u0000"}', "NUL"),
        (b'{"text": "a", "rehearsal": true}', "body.rehearsal"),
        (b'{"text": "a", "env": {"HF_TOKEN": ["planted"]}}', "body.env.HF_TOKEN"),
    ],
    ids=["deep", "surrogate", "nul", "unknown key", "wrong type"],
)
def test_an_invalid_body_is_reported_and_not_echoed(daemon, body, expected):
    response = daemon.connect_socket().post("/v1/jobs", content=body, headers={"content-type": "application/json"})

    assert parse_error(response) == (400, "usage")
    assert expected in response.json()["error"]["what"]
    assert "planted" not in response.text


def test_a_large_body_is_refused_before_it_is_sent(daemon):
    host, port = daemon.get_url().removeprefix("http://").split(":")
    request_head = f"POST /v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {daemon.create_token()}\r\n"
    size = MAX_BODY_BYTES + 1
    for remainder in (f"Content-Length: {size}\r\n\r\n", f"Transfer-Encoding: chunked\r\n\r\n{size:x}\r\n{' ' * size}"):
        with socket.create_connection((host, port)) as connection:
            connection.sendall((request_head + remainder).encode())
            assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_only_the_static_files_of_this_release_are_cached(daemon):
    with daemon.connect_socket() as http:
        script = re.search(r"static/\w+/main\.js", http.get("/").text)[0]
        assert "immutable" in http.get(f"/{script}").raise_for_status().headers["cache-control"]
        for path, status in (("/", 200), ("/v1/jobs", 200), ("/static/000000000000/main.js", 404)):
            response = http.get(path)
            assert (response.status_code, response.headers["cache-control"]) == (status, "no-store")


def test_unknown_routes_and_methods_use_the_error_schema(daemon):
    assert parse_error(daemon.connect_socket().get("/v2/jobs")) == (404, "not_found")
    assert parse_error(daemon.connect_socket().delete("/v1/jobs")) == (405, "method_not_allowed")
    assert parse_error(daemon.connect_socket().get("/static/..%2Fguard.py"))[0] == 404


def test_the_rate_limit_is_per_token(daemon):
    # Pipelined, so that the rate does not depend on how fast this test can send.
    host, port = daemon.get_url().removeprefix("http://").split(":")
    request = f"GET /none HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {daemon.create_token()}\r\n"
    with socket.create_connection((host, port)) as flood:
        flood.sendall((f"{request}\r\n" * 3 * REQUEST_BURST + f"{request}Connection: close\r\n\r\n").encode())
        replies = flood.makefile("rb").read()

    assert replies.count(b'"not_found"') >= REQUEST_BURST
    assert b'"rate_limited"' in replies
    assert daemon.connect_tcp(daemon.create_token()).get("/healthz").status_code == 200


def test_idle_connections_are_limited(daemon):
    address = tuple(daemon.get_url().removeprefix("http://").split(":"))
    idle = [socket.create_connection(address, timeout=50) for _ in range(MAX_CONNECTIONS + 20)]

    assert idle[-1].recv(1) == b""
    assert daemon.client.jobs().total == 0
    for connection in idle:
        connection.close()


def test_a_non_loopback_address_requires_tls(daemon, tmp_path):
    before = daemon.get_url()
    assert "not a loopback address" in daemon.run("daemon", "listen", "0.0.0.0:0", status=2).stderr
    assert daemon.client.info().url == before

    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    openssl_command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*openssl_command.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    swapped = daemon.run("daemon", "listen", "0", "--tls-cert", key, "--tls-key", cert, status=1)
    assert "PEM certificate" in swapped.stderr
    [info] = daemon.json("daemon", "listen", "0", "--tls-cert", cert, "--tls-key", key)

    with Client.remote(info["url"], daemon.create_token(), ca_file=cert) as client, pytest.raises(NotFoundError):
        client.job("nothing")
    with pytest.raises(DaemonUnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
        Client.remote(info["url"], daemon.create_token()).info()
    daemon.run("daemon", "listen", "0")
