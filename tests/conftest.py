"""Fixtures for the real parts that tests share. Under xdist, each worker has a lab of its own."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from tests.support.lab import get_tokenizer_directory, install_dynamo, install_engine, start_lab, use_engine_exclusively
from tests.support.service import PopulatedDaemon
from tests.support.sshd import SshServer

_OUTSIDE_SETTINGS = ("SLURM_CONF", "SLURMSERVE_CLUSTER", "SRTSLURM_CONFIG")

# A shell starts a background job with SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    """No test may reach the daemon, the lab, the saved clusters or the Slurm of whoever runs it."""
    directory = tmp_path_factory.mktemp("private")
    (directory / "slurm.conf").touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in _OUTSIDE_SETTINGS:
            patch.delenv(name, raising=False)
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        patch.setenv("SLURMSERVE_HOME", str(directory / "home"))
        # The `sshd` fixture changes HOME, and the lab's environments must not be installed again for that.
        patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
        yield


@pytest.fixture(scope="session")
def lab():
    """A running lab that tests share. Leave it as you found it, or take one from `make_lab`."""
    with start_lab(4) as shared:
        yield shared


@pytest.fixture(scope="session")
def lab_daemon(tmp_path_factory):
    """A lab daemon with one succeeded and one failed job. Tests may add jobs, but must not change these."""
    with start_lab(6) as lab:
        yield PopulatedDaemon(lab, tmp_path_factory.mktemp("lab_daemon"))


@pytest.fixture
def make_lab():
    """`make_lab(nodes=4, rootless=None, extra_conf="", plugstack="")` starts a lab for this test alone."""
    with contextlib.ExitStack() as labs:
        yield lambda *nodes, **options: labs.enter_context(start_lab(*nodes, **options))


@pytest.fixture(scope="session")
def _shared_sglang_lab():
    with start_lab(2, engine="sglang") as shared:
        yield shared


@pytest.fixture
def sglang_lab(_shared_sglang_lab):
    """A lab of two nodes with real SGLang. Submit to it with `tests.support.engines.submit_on_engine`."""
    with use_engine_exclusively(_shared_sglang_lab) as lab:
        yield lab


@pytest.fixture
def vllm_lab():
    """A lab of one node with real vLLM."""
    install_engine("vllm")
    with start_lab(1, engine="vllm") as lab, use_engine_exclusively(lab):
        yield lab


@pytest.fixture(scope="session")
def tokenizer_dir():
    return get_tokenizer_directory()


@pytest.fixture(scope="session")
def other_dynamo():
    """The bin directory of Dynamo 1.4.2."""
    return install_dynamo("1.4.2")


@pytest.fixture(scope="session")
def old_dynamo():
    """The bin directory of Dynamo 1.2.1, which answers from decode alone."""
    return install_dynamo("1.2.1")


@pytest.fixture
def sshd(tmp_path_factory, monkeypatch):
    """A login node, reached as `login`. It changes HOME for the test."""
    server = SshServer(tmp_path_factory.mktemp("ssh"))
    monkeypatch.setenv("HOME", str(server.home))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    yield server
    server.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow") and not os.environ.get("SLURMSERVE_TEST_SLOW"):
            item.add_marker(pytest.mark.skip(reason="set SLURMSERVE_TEST_SLOW=1"))
        if {"lab", "make_lab"} & set(item.fixturenames):
            item.add_marker("lab")
        if {"sglang_lab", "vllm_lab"} & set(item.fixturenames):
            item.add_marker("lab")
            # The timeout also covers the first install and the wait for another test's engine.
            item.add_marker(pytest.mark.timeout(1800))
