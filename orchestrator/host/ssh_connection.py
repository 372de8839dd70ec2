"""The single SSH connection to a login node, which reconnects on demand."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator

import asyncssh
from msgspec import Struct

from orchestrator.host.base import HostUnreachableError
from orchestrator.model.errors import UsageError

_TARGET = re.compile(r"(?:(?P<user>\S+)@)?(?:\[(?P<v6>[\w:.%]+)\]|(?P<host>\w[\w.-]*))(?::(?P<port>\d{1,5}))?")
_CONNECTION_ERRORS = (asyncssh.Error, ConnectionError, asyncio.IncompleteReadError)


class _LoginFailureKind(Struct, frozen=True):
    error_types: type[Exception] | tuple[type[Exception], ...]
    hint: str
    retry_delay_s: float
    """The minimum time until the next login attempt. Sites ban an address after repeated failures."""


_LOGIN_FAILURE_KINDS = (
    _LoginFailureKind(
        asyncssh.HostKeyNotVerifiable,
        "Log in once with `ssh` to check the host's key and add it to ~/.ssh/known_hosts.",
        30,
    ),
    _LoginFailureKind(asyncssh.PermissionDenied, "Add a key that it accepts to ssh-agent, or to ~/.ssh/config.", 30),
    _LoginFailureKind(ValueError, "Check this host's entry in ~/.ssh/config, and the files that it names.", 0),
    _LoginFailureKind((OSError, asyncssh.Error), "Check that `ssh` reaches it from here.", 2),
)


class SshConnection:
    """`target` is `[user@]host[:port]`. All other settings, including jump hosts, come from ~/.ssh/config."""

    def __init__(self, target: str, *, keepalive_s: float = 10.0) -> None:
        match = _TARGET.fullmatch(target)
        if not match or int(match["port"] or 0) > 65535:
            raise UsageError(f"ssh: {target!r} is not a valid SSH target", hint="Write it as [user@]host[:port].")
        self.target = target
        self._match = match
        self._keepalive_s = keepalive_s
        self._lock = asyncio.Lock()
        self._connection: asyncssh.SSHClientConnection | None = None
        self._sftp: asyncssh.SFTPClient | None = None
        self._last_failure: tuple[float, str, str] | None = None

    @contextlib.asynccontextmanager
    async def acquire_connection(self) -> AsyncIterator[asyncssh.SSHClientConnection]:
        """Yield the open connection. Raise HostUnreachableError if it is lost inside the block."""
        async with self._lock:
            if self._connection is None or self._connection.is_closed():
                self._sftp = None
                self._connection = await self._open_connection()
        try:
            yield self._connection
        except _CONNECTION_ERRORS as error:
            raise self.build_unreachable_error(f"the connection failed: {error}") from error

    @contextlib.asynccontextmanager
    async def acquire_sftp(self) -> AsyncIterator[asyncssh.SFTPClient]:
        async with self.acquire_connection() as connection:
            async with self._lock:
                sftp = self._sftp = self._sftp or await connection.start_sftp_client()
            try:
                yield sftp
            except asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection:
                # The SFTP server can exit while the connection stays open.
                self._sftp = None if self._sftp is sftp else self._sftp
                raise

    def build_unreachable_error(self, what: str, hint: str = "") -> HostUnreachableError:
        return HostUnreachableError(what, where=f"ssh {self.target}", hint=hint)

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
            await self._connection.wait_closed()

    async def _open_connection(self) -> asyncssh.SSHClientConnection:
        if self._last_failure and time.monotonic() < self._last_failure[0]:
            raise self.build_unreachable_error(*self._last_failure[1:])
        try:
            connection = await asyncssh.connect(
                self._match["host"] or self._match["v6"],
                int(self._match["port"]) if self._match["port"] else (),
                username=self._match["user"] or (),
                agent_forwarding=False,
                connect_timeout=60,
                keepalive_interval=self._keepalive_s,
                keepalive_count_max=3,
            )
        except (OSError, ValueError, asyncssh.Error) as error:
            failure_kind = next(
                failure_kind for failure_kind in _LOGIN_FAILURE_KINDS if isinstance(error, failure_kind.error_types)
            )
            what = f"cannot log in: {str(error) or 'timed out'}"
            self._last_failure = (time.monotonic() + failure_kind.retry_delay_s, what, failure_kind.hint)
            raise self.build_unreachable_error(what, failure_kind.hint) from error
        return connection
