"""Prepares a plan's images and models before its nodes are requested."""

import asyncio
import re
from collections.abc import Callable, Mapping
from functools import partial

from orchestrator.host.base import Host
from orchestrator.host.task_group import open_task_group
from orchestrator.images.errors import ImageError
from orchestrator.images.import_runner import ImportRunner, build_import_directives
from orchestrator.images.pins import get_pin_file
from orchestrator.images.records import ImportRequest
from orchestrator.images.remote_call import LoginNode, require_current_staging
from orchestrator.images.requirements import build_requirements, fulfil_requirements
from orchestrator.images.resolution import ArtifactRequirements, look_up_requirements, look_up_resolved
from orchestrator.model.plan import Plan
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.records import replace
from orchestrator.slurm.client import SlurmClient
lazy from orchestrator.config.cluster_model import ClusterConfig

type _ProgressListener = Callable[[str], None]

_INDEX_VARIABLE = re.compile(r"(PIP|DYNAMO)_\w*INDEX\w*|PIP_(CONFIG_FILE|FIND_LINKS|TRUSTED_HOST)")


async def prepare_plan_artifacts(
    plan: Plan,
    cluster: ClusterConfig,
    *,
    host: Host,
    slurm: SlurmClient,
    env: Mapping[str, str],
    progress: _ProgressListener,
    job: str | None = None,
) -> PreparedArtifacts:
    """Import or download what `plan` requires. `env` is the submitter's environment.

    With `job`, the images stay pinned until `pins.unpin_images`. Raises ImageError or HostUnreachableError.
    Cancellation stops the wait, but not a running import.
    """
    requirements = build_requirements(plan, cluster, env)
    if job:
        requirements = replace(requirements, job=job, pin_file=str(get_pin_file(job, cluster)))
    sbatch = plan.sbatch[0] if plan.sbatch else {}
    env = {**env, **_select_index_variables(plan)}
    prepare = partial(
        prepare_artifacts, cluster=cluster, host=host, slurm=slurm, env=env, progress=progress, sbatch=sbatch
    )
    return await fulfil_requirements(plan, requirements, prepare)


def _select_index_variables(plan: Plan) -> dict[str, str]:
    """Return the recipe's settings for pip. srt-slurm installs Dynamo in each worker, with that worker's variables."""
    env = next((step.env for step in plan.steps if step.worker is not None), {})
    return {name: value for name, value in env.items() if _INDEX_VARIABLE.fullmatch(name)}


async def prepare_artifacts(
    requirements: ArtifactRequirements,
    cluster: ClusterConfig,
    *,
    host: Host,
    slurm: SlurmClient,
    env: Mapping[str, str],
    progress: _ProgressListener,
    sbatch: dict[str, str],
) -> PreparedArtifacts:
    """Import or download `requirements`. `sbatch` holds the directives of the job that will use them."""
    python = cluster.build_site_settings().python
    require_current_staging(python)
    if not (requirements.images or requirements.model or requirements.extra_models or requirements.setup_script):
        return PreparedArtifacts()
    if requirements.images and cluster.runtime == "none":
        raise ImageError(
            "has no container runtime, so it cannot use images",
            where=f"cluster {cluster.cluster}",
            hint="Set its `runtime` to pyxis or apptainer.",
        )
    login_node = LoginNode(cluster, host, env)
    lookup = await login_node.call_function(look_up_requirements, requirements)
    if not lookup.missing:
        return lookup.prepared

    directives = build_import_directives(cluster, sbatch)
    create_runner = partial(ImportRunner, login_node=login_node, slurm=slurm, python=python, sbatch=directives)
    async with open_task_group() as group:
        for request in lookup.missing:
            group.create_task(_join_import(request, create_runner, progress))
    lookup = await login_node.call_function(look_up_resolved, lookup.resolved)
    if lookup.missing:
        raise ImageError("an image or a model was removed while it was being prepared", transient=True)
    return lookup.prepared


class _SharedImport:
    """One running import, and the progress callbacks of the jobs in this process that wait for it."""

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.listeners: list[_ProgressListener] = []
        self.last_message = ""


_shared_imports: dict[tuple[object, ...], _SharedImport] = {}


async def _join_import(
    request: ImportRequest,
    create_runner: Callable[[ImportRequest, _ProgressListener], ImportRunner],
    progress: _ProgressListener,
) -> None:
    """Wait for `request`. All jobs of this process that need it share one ImportRunner."""
    key = (asyncio.get_running_loop(), request.root, request.model or request.task.key)
    if key in _shared_imports:
        shared = _shared_imports[key]
    else:
        shared = _shared_imports[key] = _SharedImport()

        def report_progress(text: str) -> None:
            line = f"{request.task.name}: {text}"
            if line != shared.last_message:
                shared.last_message = line
                for listener in shared.listeners:
                    listener(line)

        shared.task = asyncio.create_task(create_runner(request, report_progress).run_import())
    shared.listeners.append(progress)
    try:
        if shared.last_message:
            progress(shared.last_message)
        await asyncio.shield(shared.task)
    finally:
        shared.listeners.remove(progress)
        if not shared.listeners:
            del _shared_imports[key]
            shared.task.cancel()
            await asyncio.wait([shared.task])
