"""`cluster setup`: creates the site's directories and stages the tools."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.host import paths
from orchestrator.host.base import Host
from orchestrator.images.reference import OCI_ARCHITECTURES
from orchestrator.site import bundle
from orchestrator.site.tool_staging import StagedTools, StageError, is_staged_program_directory, stage_tools


async def set_up_site(
    host: Host,
    cluster: ClusterConfig,
    *,
    source: Path | None,
    mirror: str,
    configs: str | None,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Return the profile keys to set.

    `source` is a directory that `cluster fetch` has filled. `configs` is the directory to mount at /configs,
    or an srt-slurm checkout that contains it.
    """
    assert cluster.jobs_dir and cluster.images_dir and cluster.cache_dir
    data_directory = Path(cluster.jobs_dir).parent
    tools_directory = data_directory / "tools"

    async def stage_architecture(architecture: str) -> StagedTools:
        if architecture not in OCI_ARCHITECTURES:
            raise StageError(f"there are no releases for {architecture}", hint="Set `python` and `path` by hand.")
        directory = source or paths.create_home_directory(paths.get_home_directory()) / "downloads"
        if not source:
            await asyncio.to_thread(bundle.fetch_bundle, directory, architecture, mirror=mirror, progress=progress)
        return await stage_tools(
            host, tools_directory, architecture, bundle.read_bundle(directory, architecture), progress
        )

    login_architecture = (await host.run_command(["uname", "-m"])).stdout.strip()
    compute_architecture = cluster.architecture or login_architecture
    try:
        configs_dir = (
            await _find_configs_directory(host, Path(configs))
            if configs
            else Path(cluster.configs_dir or data_directory / "configs")
        )
        for directory in (cluster.jobs_dir, cluster.images_dir, cluster.cache_dir, configs_dir):
            await host.make_dir(Path(directory))
        staged = await stage_architecture(compute_architecture)
        user_path = [entry for entry in cluster.path if not is_staged_program_directory(Path(entry), tools_directory)]
        keys = {
            "architecture": compute_architecture,
            "python": str(staged.python),
            "path": [*map(str, staged.path), *user_path],
            "configs_dir": str(configs_dir),
        }
        if cluster.ssh:
            keys["login_python"] = str(
                (
                    staged
                    if login_architecture == compute_architecture
                    else await stage_architecture(login_architecture)
                ).python
            )
    except OSError as error:
        hint = "Point jobs_dir, images_dir and cache_dir at a shared directory that you can write to."
        raise StageError(str(error.strerror), where=str(error.filename), hint=hint) from error
    return keys


async def _find_configs_directory(host: Host, directory: Path) -> Path:
    for candidate in (directory / "configs", directory):
        if (entry := await host.stat_path(candidate)) and entry.is_dir:
            return await host.resolve_path(candidate)
    raise StageError(
        "is not a directory", where=str(directory), hint="Name an srt-slurm checkout, or its configs directory."
    )
