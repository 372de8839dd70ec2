"""Sends HTTP requests to a daemon over its Unix socket or TCP, retrying across daemon restarts."""

import time
from collections.abc import Mapping
from typing import Any

import httpx
import msgspec

from orchestrator import __version__
from orchestrator.client.errors import DaemonUnreachableError, create_error
from orchestrator.host.service_directory import ServiceDirectory
from orchestrator.model.backoff import Backoff
from orchestrator.model.codec import encode_json
from orchestrator.model.errors import UsageError
from orchestrator.model.rest import VERSION_HEADER, ErrorReply, Problem
lazy from orchestrator.client.launch import start_daemon, stop_daemon

DEFAULT_HEADERS = {VERSION_HEADER: __version__, "content-type": "application/json"}
_READ_TIMEOUT_S = 120
_MAX_ATTEMPTS = 8
_RECONNECT_BACKOFF = Backoff(0.1, factor=2, max_s=5)
_BUSY_BACKOFF = Backoff(0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2)
# Delay before auto-starting a daemon that was just stopped: the user may be about to start one manually.
_RESTART_GRACE_S = 1.5


class RetryingTransport:
    """Retries a request that got no response, so every request must be idempotent.

    With `service_directory`, it starts the daemon if none is running, and restarts one of an older version.
    """

    def __init__(self, http: httpx.Client, *, service_directory: ServiceDirectory | None = None) -> None:
        self._http = http
        self._service_directory = service_directory
        self._has_responded = False

    def close(self) -> None:
        self._http.close()

    def send_request(self, method: str, path: str, query: Mapping[str, Any], body: object = None) -> bytes:
        try:
            request = self._http.build_request(
                method,
                path,
                params={name: value for name, value in query.items() if value is not None},
                content=None if body is None else encode_json(body),
                # No read timeout for writes: checking a directory of recipes takes unbounded time.
                timeout=httpx.Timeout(_READ_TIMEOUT_S if method == "GET" else None, connect=10),
            )
        except (UnicodeEncodeError, httpx.InvalidURL) as error:
            raise UsageError(f"an argument cannot be sent to the daemon: {error}") from error
        replaced = False
        for attempt_index in range(_MAX_ATTEMPTS):
            try:
                response = self._http.send(request)
            except httpx.ReadTimeout as error:
                what = f"the daemon has not answered for {_READ_TIMEOUT_S} s"
                raise DaemonUnreachableError(what, hint="Run `slurmserve daemon restart`.") from error
            except httpx.TransportError as error:
                problem = Problem(code=DaemonUnreachableError.code, what=f"no answer from the daemon: {error}")
                if "CERTIFICATE_VERIFY_FAILED" in problem.what:
                    break
                self._prepare_retry(attempt_index, refused=isinstance(error, httpx.ConnectError))
                continue
            if response.is_success:
                self._has_responded = True
                return response.content
            problem = _parse_problem(response)
            if problem.code == "daemon_outdated" and self._service_directory and not replaced:
                self._upgrade_daemon(self._service_directory)
                replaced = True
            elif problem.code in ("stopping", "rate_limited"):
                time.sleep(_BUSY_BACKOFF.get_delay_s(attempt_index))
            else:
                break
        raise create_error(problem)

    def _prepare_retry(self, attempt_index: int, *, refused: bool) -> None:
        if self._service_directory is None:
            time.sleep(_RECONNECT_BACKOFF.get_delay_s(attempt_index))
        elif refused and self._has_responded:
            self._has_responded = False
            time.sleep(_RESTART_GRACE_S)
        else:
            if refused or not self._has_responded:
                start_daemon(self._service_directory)

    def _upgrade_daemon(self, service_directory: ServiceDirectory) -> None:
        with service_directory.hold_lock("upgrade"):
            try:
                outdated = not self._http.get("/healthz").is_success
            except httpx.TransportError:
                outdated = False
            if outdated:
                stop_daemon(service_directory)
            start_daemon(service_directory)


def _parse_problem(response: httpx.Response) -> Problem:
    try:
        return msgspec.json.decode(response.content, type=ErrorReply).error
    except msgspec.DecodeError:
        what = f"{response.url.host} returned status {response.status_code} without a slurmserve error body"
        return Problem(code="not_slurmserve", what=what)
