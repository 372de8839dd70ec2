"""A new site: a lab that is known only through SLURM_CONF, and a mirror of the upstream releases."""

import functools
import hashlib
import http.server
import os
import platform
import sys
import tarfile
import threading

import pytest

from orchestrator.lab import programs
from orchestrator.model.records import replace
from orchestrator.site import bundle

PYTHON = replace(bundle.RELEASES["python"], version=f"{platform.python_version()}+0")


class ReleaseMirror:
    """Archives in the upstream layout, with this machine's Python, etcd and nats-server."""

    releases = bundle.RELEASES | {"python": PYTHON}

    def __init__(self, directory, url):
        self.directory, self.url = directory, url

    def get_archive_path(self, tool, architecture):
        release = self.releases[tool]
        return (
            self.directory
            / release.repository
            / "releases/download"
            / release.tag
            / release.get_archive_name(architecture)
        )

    def publish_archives(self, architecture):
        for tool in self.releases:
            path = self.get_archive_path(tool, architecture)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tarfile.open(path, "w:gz", compresslevel=1) as archive:
                if tool == "python":
                    link = tarfile.TarInfo("python/bin/python3")
                    link.type, link.linkname = tarfile.SYMTYPE, os.path.realpath(sys.executable)
                    archive.addfile(link)
                else:
                    archive.add(os.path.realpath(programs.find_program(tool)), f"{path.name[:-7]}/{tool}")
            with open(path.with_name("SHA256SUMS"), "a") as sums:
                sums.write(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n")

    def fetch_bundle(self, directory, architecture):
        messages = []
        bundle.fetch_bundle(directory, architecture, mirror=self.url, releases=self.releases, progress=messages.append)
        return messages


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="session")
def mirror(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mirror")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(_QuietHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        served = ReleaseMirror(directory, f"http://127.0.0.1:{server.server_port}")
        served.publish_archives(platform.machine())
        yield served
        server.shutdown()


@pytest.fixture(scope="session")
def bundle_directory(mirror, tmp_path_factory):
    """A directory for `cluster setup --from`."""
    directory = tmp_path_factory.mktemp("bundle")
    mirror.fetch_bundle(directory, platform.machine())
    return directory


@pytest.fixture(autouse=True)
def _no_saved_clusters(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
