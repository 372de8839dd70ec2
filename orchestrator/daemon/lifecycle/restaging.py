"""Moves a job that was submitted before an upgrade to the environment that `cluster setup` staged since."""

import asyncio
import contextlib
from pathlib import Path

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import JobSpec
from orchestrator.host.base import Host
from orchestrator.host.installation import get_environment_prefix, is_stale_staging
from orchestrator.model.codec import FORMAT


async def restore_cluster(job: TrackedJob, spec: JobSpec, poll_interval_s: float) -> ClusterConfig:
    """Return the job's profile, with each staged interpreter of another release replaced by this release's.

    A job from an earlier release waits until this release is staged. Any other job keeps the stale interpreter,
    which its preparation then rejects.
    """
    cluster = ClusterConfig.from_data(spec.cluster)
    for key in ("python", "login_python"):
        python = getattr(cluster, key)
        if not (python and is_stale_staging(python)):
            continue
        while (current := await _find_current_python(job.host, Path(python))) is None and spec.format < FORMAT:
            job.set_reason("waits for `slurmserve cluster setup`, since the cluster has only an earlier release")
            await asyncio.sleep(poll_interval_s)
        cluster = cluster.with_changes(**{key: current or python})
    return cluster


async def _find_current_python(host: Host, stale_python: Path) -> str | None:
    """Search the siblings of `stale_python`, which has the form `ARCHITECTURE/ENVIRONMENT/bin/python`."""
    directory, prefix = stale_python.parents[2], await asyncio.to_thread(get_environment_prefix)
    with contextlib.suppress(FileNotFoundError):
        entries = [entry for entry in await host.list_dir(directory) if entry.name.startswith(prefix)]
        if entries:
            return str(directory / max(entries, key=lambda entry: entry.modified_at).name / "bin/python")
    return None
