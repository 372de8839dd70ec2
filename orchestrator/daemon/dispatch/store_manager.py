"""Acquires and renews the lock of each job store, and hands the store's jobs to the dispatcher."""

import asyncio
from pathlib import Path

import structlog

from orchestrator.daemon.dispatch.job_dispatcher import JobDispatcher
from orchestrator.daemon.storage.job_index import JobIndex
from orchestrator.daemon.storage.job_store import JobStore, JobStoreCatalog, StoreAddress, translate_storage_errors
from orchestrator.model.errors import ConflictError, SlurmserveError

log = structlog.get_logger()


class JobStoreManager:
    def __init__(self, stores: JobStoreCatalog, index: JobIndex, dispatcher: JobDispatcher) -> None:
        self._stores = stores
        self._index = index
        self._dispatcher = dispatcher

    async def attach_store(self, ssh: str | None, directory: str) -> JobStore:
        """Serve `directory` from now on, and create it if necessary."""
        host = self._stores.get_host(ssh)
        with translate_storage_errors(Path(directory)):
            await host.make_dir(Path(directory))
            address = StoreAddress(ssh, str(await host.resolve_path(Path(directory))))
            is_known = self._stores.get_store(str(address)) is not None
            local_stores = [] if is_known else [store for store in self._stores if store.host.is_local]
            # If one of them was moved to `directory`, this releases its lock.
            await asyncio.gather(*map(self.renew_lock, local_stores))
            store = self._stores.ensure_store(address)
            await self._claim_store(store)
            for other in local_stores:
                if other.problem and not self._index.list_store_jobs(other.key):
                    await self.remove_if_deleted(other)
        return store

    async def renew_lock(self, store: JobStore) -> None:
        """Renew the lock of `store`, or try again to acquire it. A failure is recorded in `store.problem`."""
        try:
            await self._claim_store(store)
        except (OSError, SlurmserveError) as error:
            problem = error.what if isinstance(error, SlurmserveError) else str(error.strerror)
            if problem != store.problem:
                log.warning("job_store_unavailable", store=store.key, problem=problem)
            store.problem = problem

    async def remove_if_deleted(self, store: JobStore) -> None:
        if await store.host.stat_path(store.path) is None:
            self._stop_serving(store)
            self._stores.remove_store(store)

    def _stop_serving(self, store: JobStore) -> None:
        store.is_served = False
        self._dispatcher.release_jobs(store)

    async def _claim_store(self, store: JobStore) -> None:
        async with store.claim_mutex:
            try:
                was_last_holder = await store.lock.acquire_or_renew()
            except ConflictError as error:
                store.problem = error.what
                self._stop_serving(store)
                raise
            if not (store.is_served and was_last_holder):
                self._stop_serving(store)
                await store.quarantine.load_entries()
                self._dispatcher.adopt_jobs(store, await store.scanner.scan_all(trust_index=was_last_holder))
                store.is_served = True
            store.problem = None
