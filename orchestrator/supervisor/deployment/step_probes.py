"""The readiness probes of a single step."""

import asyncio
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

lazy import nats.errors

from orchestrator.model.plan import ReadinessProbe
from orchestrator.supervisor.deployment.etcd_client import EtcdClient
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool

_CONNECT_TIMEOUT_S = 2.0


async def _accepts_connections(address: str) -> bool:
    parts = urlsplit(address if "//" in address else f"//{address}")
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(parts.hostname, parts.port), _CONNECT_TIMEOUT_S)
    except OSError:
        return False
    writer.close()
    return True


async def _accepts_nats_login(url: str, token: str) -> bool:
    async def ignore_error(error: Exception) -> None:
        """The default callback prints a traceback."""

    try:
        connection = await nats.connect(
            url, token=token, allow_reconnect=False, max_reconnect_attempts=1, error_cb=ignore_error
        )
        try:
            await connection.flush()
        finally:
            await connection.close()
    except OSError, nats.errors.Error:
        return False
    return True


async def run_probe(probe: ReadinessProbe, clients: HttpClientPool, secrets: Mapping[str, str], log_path: Path) -> bool:
    """Make one attempt at `probe`, and return whether it passed. `log_path` is the probed step's log."""
    if probe.kind == "log":
        text = await asyncio.to_thread(log_path.read_text, errors="replace")
        return re.search(probe.target, text, re.MULTILINE) is not None
    if not await _accepts_connections(probe.target):
        return False
    match probe.kind:
        case "tcp":
            return True
        case "http":
            response = await clients.request(probe.target, timeout_s=30)
            return response is not None and response.status_code == probe.status
        case "etcd":
            return await EtcdClient(clients, probe.target, secrets).enable_authentication()
        case "nats":
            return await _accepts_nats_login(probe.target, secrets["NATS_AUTH_TOKEN"])
