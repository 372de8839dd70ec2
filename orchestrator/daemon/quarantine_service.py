"""Lists, adds and clears quarantined nodes on a user's request."""

from collections.abc import Mapping, Sequence

from orchestrator.daemon.dispatch.job_dispatcher import JobDispatcher
from orchestrator.daemon.storage.job_store import JobStore, JobStoreCatalog, translate_storage_errors
from orchestrator.daemon.storage.node_quarantine import parse_host_lists, select_quarantined
from orchestrator.daemon.submission.cluster_registry import ClusterContext, ClusterRegistry
from orchestrator.model.errors import UsageError
from orchestrator.model.job import Quarantined


class QuarantineService:
    def __init__(self, stores: JobStoreCatalog, clusters: ClusterRegistry, dispatcher: JobDispatcher) -> None:
        self._stores = stores
        self._clusters = clusters
        self._dispatcher = dispatcher

    def list_entries(self) -> list[Quarantined]:
        entries = (entry for store in self._stores for entry in store.quarantine.list_entries())
        return sorted(entries, key=lambda entry: (entry.cluster, entry.node))

    async def add_nodes(
        self, context: ClusterContext, host_lists: Sequence[str], *, reason: str, for_s: float | None
    ) -> list[Quarantined]:
        nodes = parse_host_lists(host_lists)
        if unknown := set(nodes) - {node.name for node in await context.slurm.list_nodes()}:
            raise UsageError(f"Slurm has no node {min(unknown)!r}", hint="`sinfo -N` lists the nodes.")
        entries = context.store.quarantine.add_nodes(nodes, cluster=context.cluster.cluster, reason=reason, for_s=for_s)
        await self._commit_store(context.store)
        return entries

    async def clear_nodes(
        self, host_lists: Sequence[str], *, cluster: str | None, cwd: str, env: Mapping[str, str]
    ) -> list[Quarantined]:
        """`cluster` is a name in the quarantine or a profile. If an argument is invalid, nothing is cleared."""
        entries = [(store, entry) for store in self._stores for entry in store.quarantine.list_entries()]
        if cluster and any(entry.cluster == cluster for _, entry in entries):
            entries = [(store, entry) for store, entry in entries if entry.cluster == cluster]
        elif cluster:
            context = await self._clusters.open_cluster(cluster, cwd, env)
            entries = [
                (context.store, entry) for entry in context.store.quarantine.list_entries(context.cluster.cluster)
            ]
        if host_lists:
            nodes = select_quarantined(host_lists, [entry for _, entry in entries], cluster)
            entries = [(store, entry) for store, entry in entries if entry.node in nodes]
        selected = [entry for _, entry in entries]
        stores = list(dict.fromkeys(store for store, _ in entries if host_lists or store.is_served))
        for store in stores:
            store.require_served()
        cleared = [entry for store in stores for entry in store.quarantine.remove_entries(selected.__contains__)]
        for store in stores:
            await self._commit_store(store)
        return cleared

    async def _commit_store(self, store: JobStore) -> None:
        with translate_storage_errors(store.path):
            await self._dispatcher.commit_quarantine(store)
