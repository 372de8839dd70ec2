"""Downloads and reads a bundle: a directory of the archives that compute nodes need, with their checksums."""

import fnmatch
import hashlib
import importlib.metadata
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import httpx

from orchestrator.host.files import replace_file
from orchestrator.images.reference import OCI_ARCHITECTURES
from orchestrator.images.store import hash_file
from orchestrator.model.errors import SlurmserveError

CHECKSUM_FILE = "SHA256SUMS"
# These large dependencies are used only on the machine that runs the CLI.
_CLI_ONLY_DISTRIBUTIONS = ("uv", "matplotlib")


class BundleError(SlurmserveError):
    code = "bundle"


@dataclass(frozen=True)
class ToolRelease:
    repository: str
    tag: str
    version: str
    name: str
    """The archive's name, with the placeholders `{version}` and `{architecture}` or `{go}` (GOARCH)."""

    def get_archive_name(self, architecture: str, version: str | None = None) -> str:
        go = OCI_ARCHITECTURES[architecture]
        return self.name.format(version=version or self.version, architecture=architecture, go=go)


RELEASES = {
    "python": ToolRelease(
        "astral-sh/python-build-standalone",
        "20261215",
        "3.15.3+20261215",
        "cpython-{version}-{architecture}-unknown-linux-gnu-install_only_stripped.tar.gz",
    ),
    "etcd": ToolRelease("etcd-io/etcd", "v3.5.21", "3.5.21", "etcd-v{version}-linux-{go}.tar.gz"),
    "nats-server": ToolRelease(
        "nats-io/nats-server", "v2.10.28", "2.10.28", "nats-server-v{version}-linux-{go}.tar.gz"
    ),
}


@dataclass(frozen=True)
class BundleArchive:
    path: Path
    sha256: str


@dataclass(frozen=True)
class ToolBundle:
    archives: dict[str, BundleArchive]
    """By the keys of RELEASES, and by `libraries`."""
    python_version: str
    """The major and minor version, such as 3.15."""


def fetch_bundle(
    directory: Path,
    architecture: str,
    *,
    mirror: str,
    releases: Mapping[str, ToolRelease] = RELEASES,
    progress: Callable[[str], None],
) -> None:
    """Add the archives that `directory` lacks. A download is kept only if it matches its published checksum."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for release in releases.values():
            name = release.get_archive_name(architecture)
            if not _is_intact(directory, name):
                progress(f"Downloading {name}")
                base = f"{mirror.rstrip('/')}/{release.repository}/releases/download/{release.tag}"
                _add_archive(directory, name, _download_archive(base, name))
        python = _get_minor_version(releases["python"].version)
        name = _get_libraries_name(architecture, python)
        if not _is_intact(directory, name):
            progress(f"Installing the Python libraries for {architecture}")
            _add_archive(directory, name, _build_libraries(architecture, python))
    except OSError as error:
        raise BundleError(f"cannot be written: {error.strerror}", where=str(directory)) from error


def read_bundle(directory: Path, architecture: str) -> ToolBundle:
    """Return the archive of each tool that CHECKSUM_FILE lists last, so that a site can append its own."""
    checksums = _read_checksums(directory)
    hint = f"On a machine with internet, run `slurmserve cluster fetch DIRECTORY --architecture {architecture}`."

    def find_archive(pattern: str) -> BundleArchive:
        names = fnmatch.filter(checksums, pattern)
        if not names or not (directory / names[-1]).is_file():
            raise BundleError(f"has no {pattern} that its {CHECKSUM_FILE} lists", where=str(directory), hint=hint)
        if not _is_intact(directory, names[-1]):
            raise BundleError("does not match its checksum", where=str(directory / names[-1]), hint="Copy it again.")
        return BundleArchive(directory / names[-1], checksums[names[-1]])

    # The package requires this Python, and the libraries are built for one minor version.
    python = _get_minor_version(RELEASES["python"].version)
    versions = dict.fromkeys(RELEASES, "[0-9]*") | {"python": f"{python}.*"}
    archives = {
        tool: find_archive(release.get_archive_name(architecture, versions[tool])) for tool, release in RELEASES.items()
    }
    return ToolBundle(archives | {"libraries": find_archive(_get_libraries_name(architecture, python))}, python)


def _download_archive(base: str, name: str) -> bytes:
    def download_file(file: str) -> bytes:
        try:
            return httpx.get(f"{base}/{quote(file)}", follow_redirects=True, timeout=60).raise_for_status().content
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            reason = f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else error
            raise BundleError(
                f"{file} cannot be downloaded: {reason}",
                where=re.sub(r"//[^/]*@", "//", base),
                hint="Without internet here, use --mirror, or `cluster fetch` elsewhere and then --from.",
            ) from error

    expected = _parse_checksums(download_file(CHECKSUM_FILE).decode(errors="replace")).get(name)
    data = download_file(name)
    if hashlib.sha256(data).hexdigest() != expected:
        raise BundleError(f"{name} does not match the published {CHECKSUM_FILE}", hint="Check the mirror or the proxy.")
    return data


def _build_libraries(architecture: str, python: str) -> bytes:
    """Return an archive of the dependency versions installed here, so that the nodes run the same code."""
    with tempfile.TemporaryDirectory() as scratch:
        pins = {d.name.lower(): d.version for d in reversed(list(importlib.metadata.distributions()))}
        Path(scratch, "pins.txt").write_text("".join(f"{n}=={v.partition('+')[0]}\n" for n, v in pins.items()))
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
        install += ["--target=libraries", "--constraints=pins.txt", "--only-binary=:all:"]
        install += [f"--python-version={python}", f"--python-platform={architecture}-manylinux_2_28"]
        result = subprocess.run([*install, *_list_node_requirements()], cwd=scratch, capture_output=True, text=True)
        if result.returncode:
            raise BundleError(
                f"the Python libraries cannot be installed for {architecture}: {result.stderr.strip()}",
                hint="Where the site mirrors PyPI, set UV_DEFAULT_INDEX to the mirror.",
            )
        with tarfile.open(Path(scratch, "archive"), "w:gz", compresslevel=1) as archive:
            archive.add(Path(scratch, "libraries"), "libraries")
        return Path(scratch, "archive").read_bytes()


def _list_node_requirements() -> list[str]:
    declared = importlib.metadata.requires("slurmserve") or []
    return sorted(
        r for r in declared if "extra ==" not in r and re.split(r"[^\w-]", r)[0] not in _CLI_ONLY_DISTRIBUTIONS
    )


def _get_libraries_name(architecture: str, python: str) -> str:
    digest = hashlib.sha256("\n".join(_list_node_requirements()).encode()).hexdigest()[:8]
    return f"libraries-{digest}-python{python}-{architecture}.tar.gz"


def _get_minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _parse_checksums(text: str) -> dict[str, str]:
    pairs = re.findall(r"\b([0-9a-fA-F]{64}) [ *](?:\./)?([^\s/]+)\r?$", text, re.MULTILINE)
    return {name: digest.lower() for digest, name in pairs}


def _read_checksums(directory: Path) -> dict[str, str]:
    return (
        _parse_checksums((directory / CHECKSUM_FILE).read_text(errors="replace"))
        if (directory / CHECKSUM_FILE).is_file()
        else {}
    )


def _is_intact(directory: Path, name: str) -> bool:
    path = directory / name
    return path.is_file() and hash_file(path) == _read_checksums(directory).get(name)


def _add_archive(directory: Path, name: str, data: bytes) -> None:
    """Write the archive and its checksum line. Refuse to replace a file that CHECKSUM_FILE does not list."""
    path, checksum_path = directory / name, directory / CHECKSUM_FILE
    if path.exists() and name not in _read_checksums(directory) and path.read_bytes() != data:
        raise BundleError(
            f"exists already, and {CHECKSUM_FILE} does not list it",
            where=str(path),
            hint="Move it away, or fetch into an empty directory.",
        )
    lines = checksum_path.read_bytes().splitlines() if checksum_path.exists() else []
    lines = [line for line in lines if name not in _parse_checksums(line.decode(errors="replace"))]
    lines.append(f"{hashlib.sha256(data).hexdigest()}  {name}".encode())
    # Write the checksum first, so that an interrupted fetch leaves no unlisted file.
    replace_file(checksum_path, b"\n".join([*lines, b""]))
    replace_file(path, data)
