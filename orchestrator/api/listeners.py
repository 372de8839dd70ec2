"""The Unix socket and the TCP port, each served by uvicorn inside the daemon's event loop."""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import structlog
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from orchestrator.api.security_middleware import SecurityMiddleware, is_loopback
from orchestrator.api.token_store import TokenStore
from orchestrator.host.files import get_backup_path, replace_file
from orchestrator.host.service_directory import ServiceDirectory
from orchestrator.model.codec import FormatError, decode_json, encode_json
from orchestrator.model.errors import SlurmserveError, UsageError
from orchestrator.model.records import replace
from orchestrator.model.rest import Listener

log = structlog.get_logger(__name__)

MAX_CONNECTIONS = 256
_ADDRESS = re.compile(r"(?:\[?(?P<host>.+?)\]?:)?(?P<port>[0-9]{1,5})")
_SHUTDOWN_GRACE_S = 5
_FIRST_REQUEST_TIMEOUT_S = 60


class ListenError(SlurmserveError):
    code = "listen"


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon has two servers, and handles signals itself."""
        yield


class _BoundedHttpProtocol(H11Protocol):
    """Limits the number of connections, since any local user can connect. h11 limits the header size.

    uvicorn's keep-alive timeout starts only after a response, so this also closes connections that never
    send a request.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            transport.close()
        else:
            self.loop.call_later(_FIRST_REQUEST_TIMEOUT_S, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not self.cycle:
            self.transport.close()


@asynccontextmanager
async def _run_server(
    middleware: SecurityMiddleware, sock: socket.socket, tls: Listener | None = None
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        middleware,
        interface="asgi3",
        http=_BoundedHttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        ssl_certfile=tls.tls_cert if tls else None,
        ssl_keyfile=tls.tls_key if tls else None,
    )
    server = _EmbeddedServer(config)
    task = asyncio.create_task(server.serve([sock]))
    try:
        yield
    finally:
        server.should_exit = True
        while not task.done():
            middleware.cancel_read_requests()
            await asyncio.wait([task], timeout=0.05)
        await task


@asynccontextmanager
async def serve_unix_socket(app: ASGIApp, service_directory: ServiceDirectory) -> AsyncIterator[None]:
    """Serve `app` on the Unix socket. The caller holds the daemon lock, so an existing socket file is stale."""
    service_directory.socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind(service_directory.socket_address)
        service_directory.socket.chmod(0o600)
        sock.listen()
        async with _run_server(SecurityMiddleware(app, None), sock):
            try:
                yield
            finally:
                service_directory.socket.unlink(missing_ok=True)


class TcpListener:
    """The TCP listener, which can be opened, reconfigured and closed while the daemon runs."""

    def __init__(self, app: ASGIApp, service_directory: ServiceDirectory) -> None:
        self.url: str | None = None
        self.error: str | None = None
        self._app = app
        self._service_directory = service_directory
        self._exit_stack = AsyncExitStack()
        self._reconfigure_lock = asyncio.Lock()

    def read_saved(self) -> Listener | None:
        """Return the saved settings, or None. Raises FormatError if the file is damaged."""
        path = self._service_directory.listener
        return decode_json(path.read_bytes(), Listener, where=str(path)) if path.exists() else None

    async def open_saved(self) -> None:
        """Open the saved port. A failure, such as a port in use, sets `error` and does not stop the daemon."""
        try:
            if saved := self.read_saved():
                await self.open(saved)
        except SlurmserveError as error:
            self.error = str(error)
            log.error("the TCP port stays closed", error=self.error)

    async def reconfigure(self, listener: Listener) -> None:
        """Replace the open listener with `listener` and save it. On failure, reopen the saved one and raise."""
        async with self._reconfigure_lock:
            await self.close()
            try:
                opened = await self.open(listener)
            except SlurmserveError:
                await self.open_saved()
                raise
            try:
                self.read_saved()
            except FormatError:
                self._service_directory.listener.rename(get_backup_path(self._service_directory.listener))
            replace_file(self._service_directory.listener, encode_json(opened), mode=0o600)

    async def open(self, listener: Listener) -> Listener:
        """Open `listener`, and return it with the bound port in its address."""
        self.error = None
        if listener.address is None:
            return listener
        host, sock = _bind_socket(listener.address, tls=_has_tls(listener))
        self._exit_stack.enter_context(sock)
        await self._exit_stack.enter_async_context(
            _run_server(SecurityMiddleware(self._app, TokenStore(self._service_directory)), sock, listener)
        )
        address = f"{f'[{host}]' if ':' in host else host}:{sock.getsockname()[1]}"
        self.url = f"{'https' if listener.tls_cert else 'http'}://{address}"
        log.info("listening", url=self.url)
        return replace(listener, address=address)

    async def close(self) -> None:
        self.url = None
        await self._exit_stack.aclose()


def _has_tls(listener: Listener) -> bool:
    if listener.tls_cert is None and listener.tls_key is None:
        return False
    if listener.tls_cert is None or listener.tls_key is None:
        raise UsageError("--tls-cert and --tls-key must be given together")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(listener.tls_cert, listener.tls_key, password="")
    except OSError as error:
        raise ListenError(
            f"cannot be loaded with the key {listener.tls_key}: {error.strerror}",
            where=listener.tls_cert,
            hint="Pass a PEM certificate and its PEM key without a passphrase.",
        ) from error
    return True


def _bind_socket(address: str, *, tls: bool) -> tuple[str, socket.socket]:
    match = _ADDRESS.fullmatch(address)
    if match is None or int(match["port"]) > 65535:
        raise UsageError(f"{address!r} is not [HOST:]PORT")
    host = match["host"] or "127.0.0.1"
    try:
        family, *_, endpoint = socket.getaddrinfo(host, match["port"], type=socket.SOCK_STREAM)[0]
        if not tls and not is_loopback(str(endpoint[0])):
            raise UsageError(
                f"{host} is not a loopback address, so tokens would cross the network unencrypted",
                hint="Pass --tls-cert and --tls-key, or listen on loopback and use `ssh -L`.",
            )
        return host, socket.create_server(endpoint, family=family)
    except (OSError, UnicodeError) as error:
        error_number = getattr(error, "errno", None) or 0
        cause = os.strerror(error_number) if error_number > 0 else error
        raise ListenError(
            f"cannot listen on {address}: {cause}", hint="Choose another address; port 0 selects a free port."
        ) from error
