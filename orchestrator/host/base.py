"""The interface to the machine that runs Slurm's commands and holds the job directories."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from orchestrator.model.errors import SlurmserveError

COMMAND_NOT_FOUND = 127
"""The status of a command whose program or working directory is missing, as in a shell."""


class HostUnreachableError(SlurmserveError):
    """The host did not respond. A command that was sent may or may not have run."""

    code = "host_unreachable"


class CommandResult(Struct, frozen=True):
    status: int
    stdout: str
    stderr: str


class FileEntry(Struct, frozen=True):
    name: str
    is_dir: bool
    size: int
    modified_at: float


class ByteReader(Protocol):
    async def read(self, n: int = -1, /) -> bytes: ...


class ByteWriter(Protocol):
    def write(self, data: bytes, /) -> None: ...

    def write_eof(self) -> None: ...

    async def drain(self) -> None: ...

    def close(self) -> None: ...


class Host(Protocol):
    """File methods raise OSError as the local calls would; any method may raise HostUnreachableError."""

    @property
    def is_local(self) -> bool: ...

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
        """Run `argv`. Values of `env` never appear in a command line. A timeout raises HostUnreachableError.

        The program is searched on the PATH of `env`, then on the host's own.
        """

    async def read_file(self, path: Path, *, offset: int = 0, limit: int | None = None) -> bytes: ...

    async def write_file(self, path: Path, data: bytes, *, mode: int = 0o644) -> None:
        """Replace the file atomically."""

    async def append_file(self, path: Path, data: bytes) -> None: ...

    async def make_dir(self, path: Path, *, mode: int = 0o755) -> None:
        """Create the directory and its parents, unless it exists."""

    async def list_dir(self, path: Path) -> list[FileEntry]:
        """Return the entries in name order, following symlinks and omitting dangling ones."""

    async def stat_path(self, path: Path) -> FileEntry | None:
        """Return None if `path` does not exist."""

    async def resolve_path(self, path: Path) -> Path:
        """Resolve all symlinks in `path`."""

    async def rename_path(self, source: Path, target: Path) -> None: ...

    async def remove_path(self, path: Path) -> None:
        """Remove a file, or a directory recursively."""

    async def open_connection(self, address: str, port: int) -> tuple[ByteReader, ByteWriter]:
        """Open a TCP connection from the host. Raise OSError if it is refused."""

    async def close(self) -> None: ...
