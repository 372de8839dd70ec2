"""Validates a squash file and reads its architecture and environment with `unsquashfs`."""

import re
import struct
import subprocess
from collections.abc import Mapping
from pathlib import Path
lazy import tempfile

from msgspec import Struct

from orchestrator.images.errors import ImageError

_MAGIC = b"hsqs"
_SUPERBLOCK = struct.Struct("<40xQ")
# A SIF file has a header, a few small objects, and a page-aligned squash filesystem.
_SIF_MAGIC = b"SIF_MAGIC"
_PAGE_BYTES = 4096
_SIF_SEARCH_BYTES = 8 << 20
_ELF_MACHINES = {0x3E: "x86_64", 0xB7: "aarch64", 0x15: "ppc64le"}
_SHELL_PATHS = {f"{directory}/{name}" for directory in ("bin", "usr/bin") for name in ("bash", "dash", "busybox")}
_ENVIRONMENT_FILE, _STARTUP_FILE = "etc/environment", "etc/rc"
_LISTING_PREFIX = "squashfs-root/"


class UnsquashfsMissingError(ImageError):
    """`unsquashfs` is not installed, so the image may still be valid."""


class SquashfsMetadata(Struct, frozen=True):
    architecture: str | None
    """From the ELF header of the image's shell. None if the image has no shell."""
    env: dict[str, str]
    """From /etc/environment, where enroot stores the variables."""
    workdir: str


def find_offset(path: Path) -> int:
    """Return the byte offset of the filesystem. Raise ImageError if there is none, or if it is truncated."""
    with path.open("rb") as file:
        head = file.read(_PAGE_BYTES)
        if _SIF_MAGIC in head[:64]:
            head += file.read(_SIF_SEARCH_BYTES)
    start = next((position for position in range(0, len(head), _PAGE_BYTES) if head.startswith(_MAGIC, position)), None)
    if start is None or len(head) < start + _SUPERBLOCK.size:
        raise _build_damage_error(path, "is not a squash file")
    (length,) = _SUPERBLOCK.unpack_from(head, start)
    size = path.stat().st_size
    if size < start + length:
        raise _build_damage_error(path, f"is truncated: it has {size} of {start + length} bytes")
    return start


def read_metadata(path: Path, env: Mapping[str, str]) -> SquashfsMetadata:
    """List all files, which raises ImageError for a damaged image, and read those with its metadata."""
    metadata_paths = {*_SHELL_PATHS, _ENVIRONMENT_FILE, _STARTUP_FILE}
    listed = (line.removeprefix(_LISTING_PREFIX) for line in _run_unsquashfs(path, ["-l", str(path)], env).splitlines())
    present = [name for name in listed if name in metadata_paths]
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, "root")
        if present:
            _run_unsquashfs(path, ["-no-xattrs", "-d", str(root), str(path), *present], env)
        files = {name: (root / name).read_bytes() for name in present if not (root / name).is_symlink()}

    machines = (int.from_bytes(data[18:20], "little") for data in files.values() if data[:4] == b"\x7fELF")
    variables = re.findall(
        r"""^[ \t]*([A-Za-z_]\w*)=(["']?)(.*)\2[ \t]*$""",
        files.get(_ENVIRONMENT_FILE, b"").decode(errors="replace"),
        re.MULTILINE,
    )
    workdir = re.search(r'^cd "(/.*)" &&', files.get(_STARTUP_FILE, b"").decode(errors="replace"), re.MULTILINE)
    return SquashfsMetadata(
        architecture=next((_ELF_MACHINES.get(machine, f"machine {machine}") for machine in machines), None),
        env={name: value for name, _, value in variables},
        workdir=workdir[1] if workdir else "/",
    )


def _run_unsquashfs(path: Path, arguments: list[str], env: Mapping[str, str]) -> str:
    start = find_offset(path)
    argv = ["unsquashfs", "-no-progress", *(["-offset", str(start)] if start else []), *arguments]
    try:
        result = subprocess.run(argv, env=env, capture_output=True, errors="replace", check=False)
    except FileNotFoundError:
        raise UnsquashfsMissingError(
            "unsquashfs is not installed", hint="Install squashfs-tools, or add it to the cluster's `path`."
        ) from None
    if result.returncode:
        raise _build_damage_error(path, f"is damaged: {' '.join(result.stderr.split())[:300]}")
    return result.stdout


def _build_damage_error(path: Path, what: str) -> ImageError:
    return ImageError(what, where=str(path), hint="Import the image again.")
