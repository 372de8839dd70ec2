"""Job queries through pyslurm, in a child process that is killed when the client is garbage-collected."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.model.versions import parse_release
from orchestrator.slurm.errors import SlurmUnavailableError
from orchestrator.slurm.log import get_logger

_CHILD_SCRIPT = Path(__file__).with_name("pyslurm_child.py")
_MAX_CONSECUTIVE_CRASHES = 3


def is_installed() -> bool:
    return importlib.util.find_spec("pyslurm") is not None


class PyslurmClient:
    def __init__(self, env: Mapping[str, str], slurm_version: str, timeout_s: float) -> None:
        self._env = {**os.environ, **env}
        version = parse_release(slurm_version)
        self._release = version and (version.major, version.minor)
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._remaining_attempts = _MAX_CONSECUTIVE_CRASHES

    async def query_rows(self) -> list[list[str]] | None:
        """Return None if pyslurm is unusable, so that the caller uses squeue. Raise SlurmUnavailableError."""
        return await asyncio.to_thread(self._query_rows) if self._remaining_attempts else None

    def _query_rows(self) -> list[list[str]] | None:
        with self._lock:
            try:
                if self._child is None and (release := tuple(self._start_child())) != self._release:
                    get_logger().info("pyslurm_unused", built_for=release, slurm=self._release)
                    self._remaining_attempts = 0
                    self._stop_child()
                    return None
                response = self._send_request(b"\n")
            except OSError, ValueError:
                get_logger().warning("pyslurm_died")
                self._remaining_attempts = max(self._remaining_attempts - 1, 0)
                self._stop_child()
                return None
            self._remaining_attempts = _MAX_CONSECUTIVE_CRASHES
        if "error" in response:
            raise SlurmUnavailableError(f"pyslurm failed: {response['error']}")
        return list(response["rows"])

    def _start_child(self) -> Any:
        """Return the major and minor version of the Slurm that pyslurm was built for."""
        self._child = subprocess.Popen(
            [sys.executable, "-P", _CHILD_SCRIPT],
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._finalizer = weakref.finalize(self, _reap_child, self._child)
        return self._send_request(b"")

    def _send_request(self, request: bytes) -> Any:
        child = self._child
        assert child and child.stdin and child.stdout
        deadline = threading.Timer(self._timeout_s, child.kill)
        deadline.start()
        try:
            os.write(child.stdin.fileno(), request)
            return json.loads(child.stdout.readline())
        finally:
            deadline.cancel()

    def _stop_child(self) -> None:
        if self._child:
            self._finalizer()
            self._child = None


def _reap_child(child: subprocess.Popen[bytes]) -> None:
    with child:
        child.kill()
