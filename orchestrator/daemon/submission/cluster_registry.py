"""Resolves a request's cluster to its profile, job store and Slurm client."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.daemon.dispatch.store_manager import JobStoreManager
from orchestrator.daemon.environment import build_host_env, build_slurm_env, build_submitter_env
from orchestrator.daemon.scheduling.slurm_poller import SlurmPollerPool
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.storage.job_store import JobStore
from orchestrator.host.base import Host
from orchestrator.model.errors import SlurmserveError, UsageError
from orchestrator.slurm.client import SlurmClient


@dataclass(frozen=True, kw_only=True)
class ClusterContext:
    """A cluster, resolved with the working directory and the environment of one request."""

    cluster: ClusterConfig
    store: JobStore
    cwd: Path
    env: dict[str, str]
    """The environment that the request's jobs inherit."""
    slurm: SlurmClient
    slurm_env: dict[str, str]


class ClusterRegistry:
    def __init__(self, store_manager: JobStoreManager, registry: JobRegistry, pollers: SlurmPollerPool) -> None:
        self._store_manager = store_manager
        self._registry = registry
        self._pollers = pollers
        self._clusters: dict[tuple[str, str], tuple[ClusterConfig, Host]] = {}

    async def open_cluster(self, name: str | None, cwd: str, env: Mapping[str, str]) -> ClusterContext:
        """Load the profile with the requester's `cwd` and `env`, and serve its jobs directory from now on."""
        if cwd and not (os.path.isabs(cwd) and os.path.isdir(cwd)):
            raise UsageError(f"cwd must be the absolute path of a directory on the daemon's host, got {cwd!r}")
        directory, env = Path(cwd) if cwd else Path.home(), build_submitter_env(env)
        cluster = await asyncio.to_thread(load_cluster, name, cwd=directory, env=env)
        assert cluster.jobs_dir is not None
        store = await self._store_manager.attach_store(cluster.ssh, cluster.jobs_dir)
        self._clusters[store.key, cluster.cluster] = (cluster, store.host)
        env = await build_host_env(env, store.host)
        slurm_env = build_slurm_env(env, cluster.env, store.host)
        slurm = self._pollers.get_poller(store, slurm_env).slurm
        return ClusterContext(cluster=cluster, store=store, cwd=directory, env=env, slurm=slurm, slurm_env=slurm_env)

    async def list_clusters(self) -> list[tuple[ClusterConfig, Host]]:
        for job_id in self._registry.index.list_latest_job_per_cluster():
            job = self._registry.get_job(job_id)
            if job and job.store.is_served and (key := (job.store.key, job.record.cluster)) not in self._clusters:
                with contextlib.suppress(OSError, SlurmserveError):
                    self._clusters[key] = (ClusterConfig.from_data((await job.files.read_spec()).cluster), job.host)
        return list(self._clusters.values())
