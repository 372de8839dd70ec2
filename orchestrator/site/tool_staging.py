"""Stages Python, slurmserve, etcd and nats-server on a cluster's shared filesystem.

Each is in an immutable directory that is named after its content and published by rename. A repeated setup
therefore copies nothing, and an upgrade does not affect running jobs.
"""

import io
import os
import re
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator import __version__
from orchestrator.host.base import Host
from orchestrator.host.installation import compute_digest, get_environment_prefix, read_package_files
from orchestrator.model.errors import SlurmserveError
from orchestrator.site.bundle import ToolBundle

_PROGRAMS = {"python": "bin/python3", "etcd": "etcd", "nats-server": "nats-server"}
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


class StageError(SlurmserveError):
    code = "stage"


@dataclass(frozen=True)
class StagedTools:
    python: Path
    """An interpreter that can import slurmserve and its dependencies."""
    path: tuple[Path, ...]
    """The directories of etcd and nats-server."""


async def stage_tools(
    host: Host, tools_directory: Path, architecture: str, bundle: ToolBundle, progress: Callable[[str], None]
) -> StagedTools:
    """Unpack `bundle` in `tools_directory`. Nothing is executed, so `host` may have another architecture."""
    root = tools_directory / architecture
    directories = {}
    for part, archive in bundle.archives.items():
        directory = directories[part] = root / f"{part}-{archive.sha256[:12]}"
        if not await host.stat_path(directory):
            progress(f"Unpacking {archive.path.name}")
            await _unpack_archive(host, archive.path.read_bytes(), directory)
        if part in _PROGRAMS:
            await _check_architecture(host, directory / _PROGRAMS[part], architecture, archive.path)

    site_packages = f"lib/python{bundle.python_version}/site-packages"
    content = {f"{site_packages}/{name}": data for name, data in read_package_files().items()}
    content["pyvenv.cfg"] = f"home = {directories['python']}/bin\ninclude-system-site-packages = false\n".encode()
    content[f"{site_packages}/libraries.pth"] = f"{directories['libraries']}\n".encode()
    environment = root / (get_environment_prefix() + compute_digest(content))
    if not await host.stat_path(environment):
        progress(f"Copying slurmserve {__version__} to {environment}")
        links = {"bin/python": str(directories["python"] / _PROGRAMS["python"])}
        await _unpack_archive(host, _build_archive(content, links), environment)
    return StagedTools(environment / "bin/python", (directories["etcd"], directories["nats-server"]))


def is_staged_program_directory(path: Path, tools_directory: Path) -> bool:
    """Return whether `path` is a directory that `stage_tools` creates for etcd or nats-server."""
    return path.parent.parent == tools_directory and bool(re.fullmatch(r"(etcd|nats-server)-[0-9a-f]{12}", path.name))


async def _unpack_archive(host: Host, archive: bytes, target: Path) -> None:
    """Atomically create `target` with the content of the single top-level directory in `archive`."""
    temporary = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    await host.make_dir(temporary)
    try:
        # Scratch filesystems purge files by age, so --touch sets their mtime to now.
        argv = ["tar", "-xzf", "-", "--touch", "--no-same-owner", "--strip-components=1"]
        result = await host.run_command(argv, cwd=str(temporary), stdin=archive, timeout_s=3600)
        if result.status:
            reason = "; ".join(result.stderr.splitlines()[:2])
            raise StageError(f"cannot be unpacked: {reason}", where=str(target), hint="Check space and quota.")
        try:
            await host.rename_path(temporary, target)
        except OSError:
            if not await host.stat_path(target):  # otherwise a concurrent setup has published the same content
                raise
    finally:
        if await host.stat_path(temporary):
            await host.remove_path(temporary)


async def _check_architecture(host: Host, program: Path, architecture: str, source: Path) -> None:
    header = await host.read_file(program, limit=20) if await host.stat_path(program) else b""
    actual = _ELF_MACHINES.get(int.from_bytes(header[18:], "little")) if header.startswith(b"\x7fELF") else None
    if actual != architecture:
        raise StageError(
            f"holds no {program.name} for {architecture}" + (f", but one for {actual}" if actual else ""),
            where=str(source),
            hint="Replace it with the upstream archive of that name.",
        )


def _build_archive(files: Mapping[str, bytes], links: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"top/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, target in links.items():
            member = tarfile.TarInfo(f"top/{name}")
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return buffer.getvalue()
