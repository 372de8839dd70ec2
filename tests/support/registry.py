"""Debian's docker-registry on loopback, and a proxy that records requests and injects faults."""

import base64
import gzip
import hashlib
import http.client
import json
import platform
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.wait import wait_until

USER, PASSWORD = "tester", "planted-Registry-pass-7431"
BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
TOKEN = "planted-bearer-token-9917"
NATIVE, FOREIGN = ("amd64", "arm64") if platform.machine() == "x86_64" else ("arm64", "amd64")
_BCRYPT = "$2b$04$NTlgiefLoOlN.vYtmvmWMe9jexDPYXWqCCC3CSSV.GIwrvleI1DGO"
# Index, manifest, configuration and layer. enroot cannot fetch OCI manifests from this registry.
DOCKER = tuple(
    f"application/vnd.docker.{media_type}"
    for media_type in (
        "distribution.manifest.list.v2+json",
        "distribution.manifest.v2+json",
        "container.image.v1+json",
        "image.rootfs.diff.tar.gzip",
    )
)
OCI = tuple(
    f"application/vnd.oci.image.{media_type}"
    for media_type in ("index.v1+json", "manifest.v1+json", "config.v1+json", "layer.v1.tar+gzip")
)


class DockerRegistry:
    def __init__(self, directory, *, login=False):
        if not shutil.which("docker-registry"):
            pytest.skip("docker-registry is not installed")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        settings = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(directory / "data")}},
            "http": {"addr": f"127.0.0.1:{self.port}", "relativeurls": True},
        }
        if login:
            (directory / "htpasswd").write_text(f"{USER}:{_BCRYPT}\n")
            settings["auth"] = {"htpasswd": {"realm": "test", "path": str(directory / "htpasswd")}}
        (directory / "config.yml").write_text(json.dumps(settings))
        self.address = f"127.0.0.1:{self.port}"
        self._process = subprocess.Popen(
            ["docker-registry", "serve", directory / "config.yml"], stderr=subprocess.DEVNULL
        )
        self._http = httpx.Client(base_url=f"http://{self.address}", auth=(USER, PASSWORD), timeout=120)
        wait_until(self._is_ready)

    def _is_ready(self):
        with suppress(httpx.TransportError):
            return self._http.get("/v2/").is_success

    def close(self):
        self._http.close()
        self._process.kill()
        self._process.wait()

    def push_image(self, name, layers, *, architecture=NATIVE, env=(), workdir="/", types=DOCKER):
        """Push tar files as `repository:tag`, and return the manifest's digest."""
        repository = name.partition(":")[0]
        config = {
            "architecture": architecture,
            "os": "linux",
            "config": {
                "Env": ["PATH=/usr/local/bin:/usr/bin:/bin", *env],
                "WorkingDir": workdir,
                "Entrypoint": ["/bin/false"],
            },
            "rootfs": {"type": "layers", "diff_ids": [compute_digest(layer) for layer in layers]},
            "history": [{"created_by": "a test"} for _ in layers],
        }
        manifest = {
            "config": self._push_blob(repository, json.dumps(config).encode(), types[2]),
            "layers": [self._push_blob(repository, gzip.compress(layer, 0, mtime=0), types[3]) for layer in layers],
        }
        return self._push_manifest(name, manifest, types[1])

    def push_index(self, name, digests, *, types=DOCKER):
        """`digests` has a pushed manifest for each architecture."""
        entries = []
        for architecture, manifest in digests.items():
            path = f"/v2/{name.partition(':')[0]}/manifests/{manifest}"
            size = len(self._http.get(path, headers={"accept": types[1]}).content)
            platform = {"os": "linux", "architecture": architecture}
            entries.append({"mediaType": types[1], "digest": manifest, "size": size, "platform": platform})
        return self._push_manifest(name, {"manifests": entries}, types[0])

    def _push_blob(self, repository, data, media_type):
        location = self._http.post(f"/v2/{repository}/blobs/uploads/").headers["location"]
        self._http.put(f"{location}&digest={compute_digest(data)}", content=data).raise_for_status()
        return {"mediaType": media_type, "digest": compute_digest(data), "size": len(data)}

    def _push_manifest(self, name, fields, media_type):
        body = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        path = "/v2/{}/manifests/{}".format(*name.split(":"))
        self._http.put(path, content=body, headers={"content-type": media_type}).raise_for_status()
        return compute_digest(body)


def compute_digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class RegistryProxy:
    """Forwards requests to a registry. A layer is any blob of more than 100 kB."""

    def __init__(self, registry, tls=None):
        self.requests = []
        self.layers_sent = 0
        self.status = None
        """If set, every request gets this HTTP status."""
        self.layer_status = None
        self.requires_token = False
        """Exchange the credentials for a bearer token, as the public registries do."""
        self.token_host = "127.0.0.1"
        """The host name of this proxy in the bearer challenge."""
        self.transfer_enabled = threading.Event()
        """While this is clear, the transfer of a layer stalls halfway."""
        self.transfer_enabled.set()
        self.stalled = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _ProxyHandler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.proxy, self._server.registry = self, registry
        self._server.handle_error = lambda *_: None
        self.address = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.transfer_enabled.set()
        self._server.shutdown()
        self._server.server_close()


class _ProxyHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, authorization = self.server.proxy, self.headers.get("authorization")
        proxy.requests.append(f"{self.command} {self.path}")
        if proxy.status:
            return self._send_reply(proxy.status)
        if self.path.startswith("/token"):
            return (
                self._send_reply(200, json.dumps({"token": TOKEN}).encode())
                if authorization == BASIC
                else self._send_reply(401)
            )
        if proxy.requires_token and authorization != f"Bearer {TOKEN}":
            realm = f"http://{proxy.token_host}:{self.server.server_port}/token"
            challenge = f'Bearer realm="{realm}",service="test",scope="repository:a:pull,push"'
            return self._send_reply(401, headers={"WWW-Authenticate": challenge})

        upstream = http.client.HTTPConnection(self.server.registry.address)
        upstream.putrequest("GET", self.path)
        for name, value in self.headers.items():
            if name.lower() in ("accept", "authorization"):
                upstream.putheader(name, value)
        upstream.endheaders()
        reply = upstream.getresponse()
        body = reply.read()
        upstream.close()
        is_layer = self.command == "GET" and len(body) > 100_000
        if is_layer and proxy.layer_status:
            return self._send_reply(proxy.layer_status)
        proxy.layers_sent += is_layer
        forwarded_headers = ("content-type", "docker-content-digest", "www-authenticate")
        headers = {name: value for name, value in reply.getheaders() if name.lower() in forwarded_headers}
        return self._send_reply(reply.status, body, headers, stalls=is_layer)

    do_HEAD = do_GET

    def _send_reply(self, status, body=b"", headers=None, stalls=False):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if stalls and not self.server.proxy.transfer_enabled.is_set():
                self.server.proxy.stalled.set()
                self.server.proxy.transfer_enabled.wait()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
