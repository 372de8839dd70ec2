"""Publishes a daemon's job stores in the shared home directory, so that other login nodes can detect it.

A daemon's own state is on a local disk, so a command on another login node would start a second daemon that has
no jobs. The discovery file only lists directories. Each store's lock shows which daemon serves it.
"""

import contextlib
import socket
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct, field

from orchestrator.daemon.storage.store_lock import LockHolder, create_conflict_error, read_holder
from orchestrator.host.files import replace_file
from orchestrator.host.local import LocalHost
from orchestrator.host.paths import get_default_home_directory
from orchestrator.model.codec import SHARED_FORMAT, FormatError, decode_json, encode_json


class _DiscoveryFile(Struct, kw_only=True):
    format: int = SHARED_FORMAT
    directories: list[str] = field(name="folders")


def _get_discovery_directory() -> Path:
    return Path.home() / ".local/state/slurmserve"


def publish_stores(home: Path, directories: Collection[str]) -> None:
    """Do nothing for a custom `home`, whose state must all stay inside it."""
    if home == get_default_home_directory():
        with contextlib.suppress(OSError):
            _get_discovery_directory().mkdir(parents=True, exist_ok=True)
            replace_file(
                _get_discovery_directory() / f"{socket.gethostname()}.json",
                encode_json(_DiscoveryFile(directories=list(directories))),
            )


async def require_no_other_daemon(home: Path, own_stores: Collection[str]) -> None:
    """Raise ConflictError if daemons on other login nodes are running and serve all of `own_stores`."""
    if home != get_default_home_directory():
        return
    remote_holders: dict[str, LockHolder] = {}
    for file in _get_discovery_directory().glob("*.json"):
        with contextlib.suppress(OSError, FormatError):
            for directory in decode_json(file.read_bytes(), _DiscoveryFile).directories:
                holder = await read_holder(LocalHost(), Path(directory))
                if holder and holder.host != socket.gethostname() and holder.is_alive():
                    remote_holders[directory] = holder
    if remote_holders and remote_holders.keys() >= set(own_stores):
        directory = min(remote_holders)
        error = create_conflict_error(Path(directory), remote_holders[directory])
        error.hint += " For a cluster that it does not serve, set SLURMSERVE_HOME to another local directory."
        raise error
