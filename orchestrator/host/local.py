"""This machine as a Host. File calls run in threads, since a shared filesystem can stall."""

import asyncio
import contextlib
import os
import shutil
import signal
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.host.base import (
    COMMAND_NOT_FOUND,
    ByteReader,
    ByteWriter,
    CommandResult,
    FileEntry,
    HostUnreachableError,
)
from orchestrator.host.files import replace_file


class LocalHost:
    is_local = True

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
        variables = {**(os.environ if inherit_env else {}), **(env or {})}
        search_path = os.pathsep.join(filter(None, (variables.get("PATH"), os.environ.get("PATH"))))
        # A separate task: if the spawn were cancelled, asyncio would kill the child but not its descendants.
        spawn_task = asyncio.create_task(
            asyncio.create_subprocess_exec(
                *argv,
                executable=shutil.which(argv[0], path=search_path),
                env=variables,
                cwd=cwd,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
        )
        try:
            child = await asyncio.shield(spawn_task)
            async with asyncio.timeout(timeout_s):
                stdout, stderr = await child.communicate(stdin)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            return CommandResult(COMMAND_NOT_FOUND, "", f"{error.filename or argv[0]}: {error.strerror}\n")
        except (TimeoutError, asyncio.CancelledError) as error:
            with contextlib.suppress(OSError):
                child = await spawn_task
                os.killpg(child.pid, signal.SIGKILL)
                # The timeout is short: a detached descendant may keep the pipes open, or a hung filesystem may block
                # the child.
                await asyncio.wait_for(child.wait(), 0.5)
            if isinstance(error, TimeoutError):
                raise HostUnreachableError(f"{argv[0]} did not end within {timeout_s:g} s") from None
            raise
        return CommandResult(await child.wait(), stdout.decode(errors="replace"), stderr.decode(errors="replace"))

    async def read_file(self, path: Path, *, offset: int = 0, limit: int | None = None) -> bytes:
        return await asyncio.to_thread(_read_range, path, offset, limit)

    async def write_file(self, path: Path, data: bytes, *, mode: int = 0o644) -> None:
        await asyncio.to_thread(replace_file, path, data, mode=mode)

    async def append_file(self, path: Path, data: bytes) -> None:
        await asyncio.to_thread(_append_bytes, path, data)

    async def make_dir(self, path: Path, *, mode: int = 0o755) -> None:
        await asyncio.to_thread(path.mkdir, mode, parents=True, exist_ok=True)

    async def list_dir(self, path: Path) -> list[FileEntry]:
        return await asyncio.to_thread(_list_entries, path)

    async def stat_path(self, path: Path) -> FileEntry | None:
        return await asyncio.to_thread(_stat_entry, path)

    async def resolve_path(self, path: Path) -> Path:
        return Path(await asyncio.to_thread(os.path.realpath, path))

    async def rename_path(self, source: Path, target: Path) -> None:
        await asyncio.to_thread(os.replace, source, target)

    async def remove_path(self, path: Path) -> None:
        await asyncio.to_thread(_remove_recursively, path)

    async def open_connection(self, address: str, port: int) -> tuple[ByteReader, ByteWriter]:
        return await asyncio.open_connection(address, port)

    async def close(self) -> None:
        """There is no connection to close."""


def _read_range(path: Path, offset: int, limit: int | None) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(limit)


def _append_bytes(path: Path, data: bytes) -> None:
    with open(path, "ab") as file:
        file.write(data)


def _stat_entry(path: Path) -> FileEntry | None:
    try:
        status = os.stat(path)
    except FileNotFoundError, NotADirectoryError:
        return None
    return FileEntry(path.name, stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime)


def _list_entries(path: Path) -> list[FileEntry]:
    return [entry for name in sorted(os.listdir(path)) if (entry := _stat_entry(path / name))]


def _remove_recursively(path: Path) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        shutil.rmtree(path)
    else:
        os.unlink(path)
