"""This installation of slurmserve as files, for copying to a cluster and for comparing with a copy."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from orchestrator import __version__
from orchestrator.host.paths import get_shipped_directory
from orchestrator.host.source_commit import COMMIT_FILE, get_source_commit

_PACKAGE = Path(__file__).resolve().parent.parent
_STAGED_PYTHON = re.compile(r"/(slurmserve-[^/]+-[0-9a-f]{12})/bin/python$")
_matching_environments: set[str] = set()


def read_package_files() -> dict[str, bytes]:
    """Return the file contents, keyed by their paths in an installed package, even if this is a checkout."""
    sources = {"orchestrator": _PACKAGE}
    sources |= {f"orchestrator/shipped/{name}": get_shipped_directory(name) for name in ("clusters", "images")}
    files: dict[str, bytes] = {}
    for target, source in sources.items():
        for directory, subdirectories, names in os.walk(source):
            subdirectories[:] = set(subdirectories) - {"__pycache__", "shipped"}
            prefix = target + directory.removeprefix(str(source))
            files |= {f"{prefix}/{name}": Path(directory, name).read_bytes() for name in names if name[0] != "."}
    if commit := get_source_commit():
        files[f"orchestrator/{COMMIT_FILE}"] = f"{commit}\n".encode()
    return files


def compute_digest(files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + hashlib.sha256(files[name]).digest())
    return digest.hexdigest()[:12]


def get_environment_prefix() -> str:
    """Return the name prefix of the environments that `cluster setup` stages from this installation."""
    return f"slurmserve-{__version__}-{compute_digest(read_package_files())}-"


def is_stale_staging(python: str) -> bool:
    """Whether `cluster setup` staged the interpreter `python` with other slurmserve code than this.

    Only a match is cached, so a long-lived process accepts an environment that is staged later.
    """
    staged = _STAGED_PYTHON.search(python)
    if staged is None or staged[1] in _matching_environments:
        return False
    if not staged[1].startswith(get_environment_prefix()):
        return True
    _matching_environments.add(staged[1])
    return False
