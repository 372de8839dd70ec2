"""A login node as a Host: commands in sessions of one SSH connection, and files over SFTP."""

import asyncio
import contextlib
import errno
import os
import re
import shlex
import stat
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import asyncssh

from orchestrator.host.base import COMMAND_NOT_FOUND, ByteReader, ByteWriter, CommandResult, FileEntry
from orchestrator.host.ssh_connection import SshConnection

# sshd allows ten sessions on a connection. SFTP has one, and one is kept for stopping a command.
_MAX_SESSIONS = 8
# The user's shell may be csh or fish, so it only runs this command. The script is the first line of stdin, which also
# keeps variables out of every command line.
_SHELL = """/bin/sh -c 'IFS= read -r script && eval "$script"'"""
_PID_MARKER = b"\x1eslurmserve-pid="
_EXPORTABLE = re.compile(r"(?!(?:E?UID|PPID|SHELLOPTS|BASHOPTS|BASH_VERSINFO|OPTIND)$)[A-Za-z_]\w*", re.ASCII)
# Sites put Slurm on PATH in a profile that only login shells read.
_PROFILE_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF")
_ERRNO_BY_SFTP_CODE = {
    asyncssh.FX_NO_SUCH_FILE: errno.ENOENT,
    asyncssh.FX_PERMISSION_DENIED: errno.EACCES,
    asyncssh.FX_FAILURE: errno.EIO,
    asyncssh.FX_BAD_MESSAGE: errno.EINVAL,
    asyncssh.FX_OP_UNSUPPORTED: errno.ENOTSUP,
}


class SshHost:
    is_local = False

    def __init__(self, ssh: SshConnection) -> None:
        self._ssh = ssh
        self._sessions = asyncio.Semaphore(_MAX_SESSIONS)
        self._profile: dict[str, str] | None = None
        self._profile_lock = asyncio.Lock()

    async def run_command(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        cwd: str | None = None,
        stdin: bytes = b"",
        timeout_s: float = 60.0,
    ) -> CommandResult:
        try:
            async with asyncio.timeout(timeout_s):
                profile = await self._get_login_profile()
                variables = {**(profile if inherit_env else {}), **(env or {})}
                script = _build_script(argv, variables, cwd, profile.get("PATH", ""))
                return await self._execute_script(script, stdin, inherit_env)
        except TimeoutError:
            raise self._ssh.build_unreachable_error(f"{argv[0]} did not end within {timeout_s:g} s") from None

    async def read_file(self, path: Path, *, offset: int = 0, limit: int | None = None) -> bytes:
        async with self._open_sftp(path) as sftp, sftp.open(path, "rb") as file:
            size = ((await file.stat()).size or 0) - offset
            size = size if limit is None else min(size, limit)
            data: bytes = await file.read(size, offset) if size > 0 else b""
            return data

    async def write_file(self, path: Path, data: bytes, *, mode: int = 0o644) -> None:
        temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        async with self._open_sftp(path) as sftp:
            try:
                async with sftp.open(temporary, "xb", asyncssh.SFTPAttrs(permissions=mode)) as file:
                    await file.write(data)
                await sftp.posix_rename(temporary, path)
            except asyncssh.SFTPError:
                with contextlib.suppress(asyncssh.SFTPError):
                    await sftp.remove(temporary)
                raise

    async def append_file(self, path: Path, data: bytes) -> None:
        async with self._open_sftp(path) as sftp, sftp.open(path, "ab", max_requests=1) as file:
            await file.write(data)

    async def make_dir(self, path: Path, *, mode: int = 0o755) -> None:
        async with self._open_sftp(path) as sftp:
            if not await sftp.isdir(path.parent):
                await self.make_dir(path.parent, mode=0o777)
            try:
                await sftp.mkdir(path, asyncssh.SFTPAttrs(permissions=mode))
            except asyncssh.SFTPFailure:
                if not await sftp.isdir(path):
                    raise

    async def list_dir(self, path: Path) -> list[FileEntry]:
        async with self._open_sftp(path) as sftp:
            attributes_by_name = {os.fsdecode(name.filename): name.attrs for name in await sftp.readdir(path)}
        entries = [
            await self.stat_path(path / name) if stat.S_ISLNK(attrs.permissions or 0) else _build_entry(name, attrs)
            for name, attrs in sorted(attributes_by_name.items())
            if name not in (".", "..")
        ]
        return [entry for entry in entries if entry]

    async def stat_path(self, path: Path) -> FileEntry | None:
        try:
            async with self._open_sftp(path) as sftp:
                return _build_entry(path.name, await sftp.stat(path))
        except FileNotFoundError:
            return None

    async def resolve_path(self, path: Path) -> Path:
        try:
            async with self._open_sftp(path) as sftp:
                return Path(os.fsdecode(await sftp.realpath(str(path))))
        except FileNotFoundError:
            # SFTP's realpath fails if a parent directory is missing.
            return Path((await self._run_file_command(path, "realpath", "-m", "--", str(path))).removesuffix("\n"))

    async def rename_path(self, source: Path, target: Path) -> None:
        async with self._open_sftp(source) as sftp:
            await sftp.posix_rename(source, target)

    async def remove_path(self, path: Path) -> None:
        async with self._open_sftp(path) as sftp:
            if not stat.S_ISDIR((await sftp.lstat(path)).permissions or 0):
                await sftp.remove(path)
                return
        await self._run_file_command(path, "rm", "-rf", "--", str(path))

    async def open_connection(self, address: str, port: int) -> tuple[ByteReader, ByteWriter]:
        async with self._ssh.acquire_connection() as connection:
            try:
                return await connection.open_connection(address, port)
            except asyncssh.ChannelOpenError as error:
                raise OSError(errno.EHOSTUNREACH, error.reason) from error

    async def close(self) -> None:
        await self._ssh.close()

    async def _get_login_profile(self) -> dict[str, str]:
        async with self._profile_lock:
            if self._profile is None:
                result = await self._execute_script("""exec bash -lc 'printf "\\0"; env -0'""", b"", True)
                pairs = (pair.partition("=") for pair in result.stdout.split("\0")[1:])
                self._profile = {name: value for name, _, value in pairs if name in _PROFILE_VARIABLES}
            return self._profile

    async def _execute_script(self, script: str, stdin: bytes, inherit_env: bool) -> CommandResult:
        command = f"exec {_SHELL}" if inherit_env else f"exec env -i {_SHELL}"
        async with self._sessions, self._ssh.acquire_connection() as connection:
            process = await _open_session(connection, command)
            pid = None
            try:
                # The command is sent only once its process id is known, so that it can always be stopped.
                handshake = f'echo {_PID_MARKER.decode()}$$ && IFS= read -r script && eval "$script"\n'
                process.stdin.write(handshake.encode())
                await process.stdout.readuntil(_PID_MARKER)
                pid = int(await process.stdout.readline())
                stdout, stderr = await process.communicate(os.fsencode(script) + b"\n" + stdin)
            except asyncio.CancelledError:
                if pid:
                    # Closing the session would leave it running, and sshd does not signal root's commands.
                    with contextlib.suppress(asyncssh.Error, TimeoutError):
                        await asyncio.wait_for(connection.run(f"/bin/sh -c 'kill -s KILL -- -{pid}'"), 5)
                raise
            finally:
                process.close()
        if process.returncode is None:
            raise self._ssh.build_unreachable_error("the connection failed while a command ran")
        return CommandResult(process.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"))

    async def _run_file_command(self, path: Path, *argv: str) -> str:
        result = await self.run_command(argv, timeout_s=600)
        if result.status:
            raise OSError(errno.EIO, result.stderr.strip(), str(path))
        return result.stdout

    @contextlib.asynccontextmanager
    async def _open_sftp(self, path: Path) -> AsyncIterator[asyncssh.SFTPClient]:
        async with self._ssh.acquire_sftp() as sftp:
            try:
                yield sftp
            except asyncssh.SFTPError as error:
                if error.code not in _ERRNO_BY_SFTP_CODE:
                    raise
                raise OSError(
                    _ERRNO_BY_SFTP_CODE[error.code], os.strerror(_ERRNO_BY_SFTP_CODE[error.code]), str(path)
                ) from error


async def _open_session(connection: asyncssh.SSHClientConnection, command: str) -> asyncssh.SSHClientProcess[bytes]:
    """Retry until a session is available. sshd frees closed sessions with a delay, and a site may allow few."""
    while True:
        try:
            return await connection.create_process(command, encoding=None, request_pty=False)
        except asyncssh.ChannelOpenError:
            if connection.is_closed():
                raise
            await asyncio.sleep(0.05)


def _build_script(argv: Sequence[str], env: Mapping[str, str], cwd: str | None, login_path: str) -> str:
    """Return a one-line shell script. A variable whose name a shell cannot export is omitted."""
    exports = [f"{name}={_quote_word(value)}" for name, value in env.items() if _EXPORTABLE.fullmatch(name)]
    search_path = _quote_word(":".join(filter(None, (env.get("PATH"), login_path, "/usr/bin:/bin"))))
    name = _quote_word(argv[0])
    steps = [
        """_nl=$(printf '\\n.'); _nl=${_nl%.}""",
        f"cd -- {_quote_word(cwd)} || exit {COMMAND_NOT_FOUND}" if cwd else ":",
        f"export {' '.join(exports)}" if exports else ":",
        f"_program=$(PATH={search_path}; command -v -- {name}) || _program={name}",
        " ".join(['exec "$_program"', *map(_quote_word, argv[1:])]),
    ]
    return "; ".join(steps)


def _quote_word(text: str) -> str:
    return '"$_nl"'.join(map(shlex.quote, text.split("\n")))


def _build_entry(name: str, attrs: asyncssh.SFTPAttrs) -> FileEntry:
    return FileEntry(name, stat.S_ISDIR(attrs.permissions or 0), attrs.size or 0, float(attrs.mtime or 0))
