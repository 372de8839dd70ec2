"""The daemon's main function: takes the lock, serves, and shuts down on a signal."""

import asyncio
import gc
import os
import signal
import socket
import sys
from contextlib import AsyncExitStack

import structlog

from orchestrator import __version__
from orchestrator.api.app import create_app
from orchestrator.api.listeners import serve_unix_socket
from orchestrator.api.logging import configure_logging
from orchestrator.daemon.service import Daemon
from orchestrator.host.service_directory import ServiceDirectory
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.rest import Listener

log = structlog.get_logger(__name__)

# A request for a large sweep allocates 100,000 acyclic objects, which the default threshold scans repeatedly.
_COLLECTION_THRESHOLD = 50_000


def run_daemon(service_directory: ServiceDirectory, listener: Listener | None, *, detached: bool) -> None:
    """Serve until SIGTERM or SIGINT. `listener` overrides the saved TCP settings.

    A detached daemon keeps its inherited output open until it serves, so the launching process reads either
    an error message or EOF.
    """
    try:
        service_directory.acquire_daemon_lock()
        configure_logging(service_directory.log, echo=not detached)
        # Not uvloop, which raises when a command exits before it has read its input.
        asyncio.run(_serve_until_signal(service_directory, listener, detached))
    except OSError as error:
        raise SlurmserveError(error.strerror or str(error), where=error.filename or "") from error
    # The next daemon waits for this process to exit, and the final garbage collection would delay that.
    gc.freeze()


async def _serve_until_signal(service_directory: ServiceDirectory, listener: Listener | None, detached: bool) -> None:
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    notify_socket = os.environ.pop("NOTIFY_SOCKET", None)
    async with AsyncExitStack() as stack:
        daemon = await stack.enter_async_context(Daemon(service_directory.root))
        app, tcp = create_app(daemon, service_directory)
        stack.push_async_callback(tcp.close)
        await (tcp.open(listener) if listener else tcp.open_saved())
        await stack.enter_async_context(serve_unix_socket(app, service_directory))
        gc.freeze()
        gc.set_threshold(_COLLECTION_THRESHOLD)
        log.info("started", version=__version__, pid=os.getpid(), socket=str(service_directory.socket))
        if notify_socket:
            _notify_systemd(notify_socket)
        if detached:
            _redirect_output(service_directory)
        await stop.wait()
        log.info("stopping")


def _notify_systemd(address: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)


def _redirect_output(service_directory: ServiceDirectory) -> None:
    with service_directory.crash_log.open("ab") as file:
        for output in (sys.stdout, sys.stderr):
            output.flush()
            os.dup2(file.fileno(), output.fileno())
