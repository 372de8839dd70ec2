"""The paths of slurmserve's local state, and of the files that ship with the package."""

import os
from pathlib import Path

from orchestrator.model.errors import SlurmserveError


def get_home_directory() -> Path:
    """Return the directory of the socket, the index and the lab. It must be on a local disk."""
    return Path(os.environ.get("SLURMSERVE_HOME") or get_default_home_directory()).absolute()


def get_default_home_directory() -> Path:
    return Path(f"/var/tmp/slurmserve-{os.getuid()}")


def create_home_directory(directory: Path) -> Path:
    """Create `directory` with mode 0700. Raise SlurmserveError if that fails or another user owns it."""
    hint = "Set SLURMSERVE_HOME to a directory of your own on a local disk."
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SlurmserveError(f"cannot be created: {error.strerror}", where=str(directory), hint=hint) from error
    if {directory.lstat().st_uid, directory.stat().st_uid} != {os.getuid()}:
        raise SlurmserveError("belongs to another account", where=str(directory), hint=hint)
    return directory


def get_lab_cluster_file() -> Path:
    """Return the path of the profile that `lab up` writes. While it exists, the cluster name `lab` refers to it."""
    return get_home_directory() / "lab" / "cluster.yaml"


def get_shipped_directory(name: str) -> Path:
    """Return the directory `clusters`, `topologies`, `images` or `deploy` of an installed package or a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / "shipped"
    return (installed if installed.is_dir() else package.parent) / name
