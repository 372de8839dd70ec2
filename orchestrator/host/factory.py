"""Creates the local or SSH Host for a cluster."""

import asyncio
from collections.abc import Awaitable, Callable

from orchestrator.host.base import Host
from orchestrator.host.local import LocalHost
lazy from orchestrator.host.ssh import SshHost
lazy from orchestrator.host.ssh_connection import SshConnection


def create_host(ssh: str | None) -> Host:
    """Return this machine, or the login node that `ssh` names. The connection opens on first use."""
    if ssh is None:
        return LocalHost()
    return SshHost(SshConnection(ssh))


def run_with_host[T](ssh: str | None, action: Callable[[Host], Awaitable[T]]) -> T:
    """Run `action` on a new host in a new event loop, then close the host."""

    async def run_action() -> T:
        host = create_host(ssh)
        try:
            return await action(host)
        finally:
            await host.close()

    return asyncio.run(run_action())
