"""Job stores. A store is a cluster's `jobs_dir`, on the local host or on an SSH host."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import structlog
from msgspec import Struct

from orchestrator.daemon.storage.daemon_discovery import publish_stores
from orchestrator.daemon.storage.damage_registry import DamageRegistry
from orchestrator.daemon.storage.job_index import JobIndex
from orchestrator.daemon.storage.job_record import JobRecord
from orchestrator.daemon.storage.node_quarantine import NodeQuarantine
from orchestrator.daemon.storage.store_lock import StoreLock
from orchestrator.daemon.storage.store_scanner import StoreScanner
from orchestrator.host.base import Host, HostUnreachableError
from orchestrator.host.factory import create_host
from orchestrator.host.files import get_backup_path, replace_file
from orchestrator.model.codec import FORMAT, FormatError, decode_json, encode_json
from orchestrator.model.errors import ConflictError, SlurmserveError

log = structlog.get_logger()

IO_ERRORS = (OSError, HostUnreachableError)


class StorageError(SlurmserveError):
    code = "storage"


@contextlib.contextmanager
def translate_storage_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to a StorageError. `path` is reported when the error names no file."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            error.strerror or str(error),
            where=str(error.filename or path),
            hint="The cluster's jobs_dir must be a writable directory with free space.",
        ) from error


class StoreAddress(Struct, frozen=True):
    ssh: str | None
    path: str

    @classmethod
    def from_key(cls, key: str) -> StoreAddress:
        """Parse the result of `str(address)`."""
        ssh, _, path = key.partition(":/")
        return cls(None, key) if key.startswith("/") else cls(ssh, f"/{path}")

    def __str__(self) -> str:
        return f"{self.ssh}:{self.path}" if self.ssh else self.path


class _CatalogFile(Struct, kw_only=True):
    format: int = FORMAT
    roots: list[StoreAddress]


class JobStore:
    def __init__(self, address: StoreAddress, host: Host, home: Path, index: JobIndex) -> None:
        self.address = address
        self.key = str(address)
        self.path = Path(address.path)
        self.host = host
        self.lock = StoreLock(host, self.path, home)
        self.damage = DamageRegistry(host, index, self.key)
        self.quarantine = NodeQuarantine(host, self.path, self.damage)
        self.scanner = StoreScanner(host, self.path, self.key, index, self.damage)
        self.claim_mutex = asyncio.Lock()
        """Held while `lock` is acquired or renewed, and while the store's jobs are adopted."""
        self.is_served = False
        self.problem: str | None = "not reached yet"
        """Why `lock` could not be acquired or renewed."""
        self._index = index

    def require_served(self) -> None:
        if not self.is_served:
            raise ConflictError(f"this daemon does not serve the jobs directory {self.key}: {self.problem}")

    def try_update_index(self, records: Sequence[JobRecord], *, is_active: bool) -> bool:
        """Return False if the index cannot be written, which must not stop a job."""
        try:
            self._index.put_records(self.key, records, is_active=is_active)
        except sqlite3.Error as error:
            log.warning("index_not_written", job=records[0].job, error=str(error))
            return False
        return True


class JobStoreCatalog:
    """The stores that this daemon knows. They are listed in `roots.json`, from which the index is rebuilt."""

    def __init__(self, home: Path, index: JobIndex) -> None:
        self._home = home
        self._path = home / "roots.json"
        self._index = index
        self._hosts: dict[str | None, Host] = {}
        try:
            addresses = decode_json(self._path.read_bytes(), _CatalogFile).roots
        except FileNotFoundError, FormatError:
            with contextlib.suppress(FileNotFoundError):
                self._path.rename(get_backup_path(self._path))
            addresses = [StoreAddress.from_key(key) for key in index.list_stores()]
            replace_file(self._path, encode_json(_CatalogFile(roots=addresses)), mode=0o600)
        self._stores = {str(address): self._create_store(address) for address in addresses}

    def __iter__(self) -> Iterator[JobStore]:
        return iter(list(self._stores.values()))

    def get_store(self, key: str) -> JobStore | None:
        return self._stores.get(key)

    def get_host(self, ssh: str | None) -> Host:
        if ssh not in self._hosts:
            self._hosts[ssh] = create_host(ssh)
        return self._hosts[ssh]

    def ensure_store(self, address: StoreAddress) -> JobStore:
        """Return the store at `address`, and add it to the catalog if it is new."""
        if str(address) not in self._stores:
            self._stores[str(address)] = self._create_store(address)
            self._save_catalog()
        return self._stores[str(address)]

    def remove_store(self, store: JobStore) -> None:
        """Remove `store` from the catalog, and its jobs from the index."""
        self._index.delete_jobs(self._index.list_store_jobs(store.key))
        self._stores.pop(store.key, None)
        self._save_catalog()

    async def close(self) -> None:
        for store in self:
            if store.is_served:
                with contextlib.suppress(*IO_ERRORS):
                    async with asyncio.timeout(5):
                        await store.lock.release()
        for host in self._hosts.values():
            await host.close()

    def _create_store(self, address: StoreAddress) -> JobStore:
        return JobStore(address, self.get_host(address.ssh), self._home, self._index)

    def _save_catalog(self) -> None:
        replace_file(self._path, encode_json(_CatalogFile(roots=[store.address for store in self])), mode=0o600)
        publish_stores(self._home, [store.key for store in self if store.host.is_local])
