"""Builds the `srun` command for a step, in a container or directly on the node."""

import hashlib
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from orchestrator import in_image
from orchestrator.model.containers import DYNAMO_WHEEL_VARIABLE, PREPARE_STEP, RUNTIME_MOUNT
from orchestrator.model.plan import WORKER_ROLES, ContainerMount, ContainerSpec, Step
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.site import SiteSettings
from orchestrator.slurm.containers import apptainer, pyxis
from orchestrator.slurm.containers.runtime import (
    NAME_PREFIX,
    ContainerError,
    ContainerInvocation,
    ContainerRequest,
    ContainerRuntime,
)
from orchestrator.slurm.containers.sharing import CREATOR_ROLE, identify_container

_RUNTIMES: dict[str, ContainerRuntime] = {"pyxis": pyxis, "apptainer": apptainer}

# A step's variables are passed with this prefix, which the wrapper shell removes. They therefore override the image's
# and Slurm's, do not affect srun or the runtime, and appear in no command line.
_ENV_PREFIX = "SLURMSERVE_SET_"
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class StepCommand(Struct, frozen=True):
    """Run `srun <placement> <srun_options> <argv>`, with `env` overriding the job's environment."""

    srun_options: tuple[str, ...]
    argv: tuple[str, ...]
    env: dict[str, str]


def build_step_command(
    step: Step, *, site: SiteSettings, prepared: PreparedArtifacts, tag: str, secrets: Mapping[str, str]
) -> StepCommand:
    """The placeholders of `step` must be resolved. `tag` starts with the Slurm job's id and a hyphen."""
    variables, default_variables = {**step.env, **secrets}, _build_default_env(step, prepared)
    container = step.container
    setup, argv = [], step.argv
    if container is None:
        set_path = f'export PATH={shlex.quote(":".join(site.path))}:"$PATH"'
        invocation = ContainerInvocation(shell=(set_path,) if site.path else ())
        if site.path and argv[:2] == ("bash", "-lc") and len(argv) > 2:
            # /etc/profile replaces PATH in a login shell.
            argv = (*argv[:2], f"{set_path}; {argv[2]}", *argv[3:])
    else:
        if site.runtime not in _RUNTIMES:
            raise ContainerError(
                "needs a container, and this cluster has no container runtime",
                where=f"step {step.name}",
                hint="Set `runtime` in the cluster's profile to pyxis or apptainer.",
            )
        request = _build_request(step, container, site, prepared, tag)
        invocation = _RUNTIMES[site.runtime].build_invocation(request)
        default_variables = request.image.env | default_variables
        if container.setup_script and (step.role == CREATOR_ROLE or not request.name):
            setup = [_build_setup_command(container.setup_script)]

    # As in srt-slurm: the cluster's preamble, the step's variables, the step's preamble, the setup script.
    has_cluster_preamble = bool(site.bash_preamble.strip()) and site.bash_preamble in step.preamble
    step_preamble = [text for text in step.preamble if not (has_cluster_preamble and text == site.bash_preamble)]
    all_variables = step.inherited_env | default_variables | variables
    prefixed_names = [name for name in all_variables if _SHELL_NAME.fullmatch(name)]
    step_names = [name for name in prefixed_names if name in variables]
    script = [
        *(_build_export(name) for name in prefixed_names if name not in variables),
        *([_build_execution_string(step_names), _build_block(site.bash_preamble)] if has_cluster_preamble else []),
        *map(_build_export, step_names),
        *invocation.shell,
        *(_build_block(text) for text in (*step_preamble, *setup) if text.strip()),
        'exec "$@"',
    ]
    # Small images, such as those of exporters, have no bash. Only bash passes on variables whose names are not shell
    # identifiers.
    can_use_sh = container is not None and not step.preamble and not setup and len(prefixed_names) == len(all_variables)
    env = {(_ENV_PREFIX + name if name in prefixed_names else name): value for name, value in all_variables.items()}
    return StepCommand(
        srun_options=invocation.srun_options,
        argv=(*invocation.argv, "sh" if can_use_sh else "bash", "-c", "\n".join(script), step.name, *argv),
        env=site.env | invocation.env | env,
    )


def find_startup_error(runtime: str, status: int, log_tail: str) -> str | None:
    """Return the runtime's error message if the container did not start, or None if the command itself failed."""
    return _RUNTIMES[runtime].find_startup_error(status, log_tail) if runtime in _RUNTIMES else None


def build_cleanup_argv(runtime: str, tag: str) -> tuple[str, ...] | None:
    """Return the command to run on each node after the steps have stopped. A bare job id matches all its tags."""
    return _RUNTIMES[runtime].build_cleanup_argv(tag) if runtime in _RUNTIMES else None


def format_container_tag(tag: str, identity: str) -> str:
    """Return the tag of one container, by its `identify_container` key, among those that have `tag`."""
    return f"{tag}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def _build_request(
    step: Step, container: ContainerSpec, site: SiteSettings, prepared: PreparedArtifacts, tag: str
) -> ContainerRequest:
    image = prepared.images[container.image]
    identity = identify_container(container, prepared)
    name = NAME_PREFIX + format_container_tag(tag, identity)
    caches = dict.fromkeys([prepared.model_cache, *(model.cache for model in prepared.extra_models)])
    # The cache comes first, because a staged copy is mounted over one of its subdirectories.
    mounts = [ContainerMount(source=cache, target=cache) for cache in caches if cache]
    if container.setup_script or any(RUNTIME_MOUNT in text for text in (*step.argv, *step.preamble)):
        mounts.append(ContainerMount(source=str(Path(in_image.__file__).parent), target=RUNTIME_MOUNT, read_only=True))
    mounts += _list_blob_mounts(container)
    is_modified = container.setup_script is not None or container.is_prepared
    return ContainerRequest(
        site=site,
        image=image,
        mounts=(*mounts, *container.mounts),
        workdir=container.workdir,
        name=name if container.shared_as else None,
        is_creator=step.role == CREATOR_ROLE or step.name == PREPARE_STEP,
        has_setup_script=is_modified,
        # srt-slurm runs workers and frontends as root wherever it installs Dynamo.
        uses_root_home=is_modified or (image.base_digest is not None and step.role in (*WORKER_ROLES, "frontend")),
        uses_gpus=bool(step.gpus),
        env=step.all_env,
    )


def _list_blob_mounts(container: ContainerSpec) -> list[ContainerMount]:
    """The files of a hub snapshot are links to `../../blobs`, which is `/blobs` for a snapshot at `/model`."""
    sources = (Path(mount.source) for mount in container.mounts if mount.target == "/model")
    blobs = (source.parents[1] / "blobs" for source in sources if source.parent.name == "snapshots")
    return [ContainerMount(source=str(path), target="/blobs", read_only=True) for path in blobs if path.is_dir()]


def _build_default_env(step: Step, prepared: PreparedArtifacts) -> dict[str, str]:
    """Return the variables that the cluster's preamble and the step's own may override."""
    # With this, a repository id resolves to the downloaded snapshot.
    uses_model_cache = prepared.model_cache and step.all_env.keys().isdisjoint(("HF_HOME", "HF_HUB_CACHE"))
    return {"HF_HUB_CACHE": prepared.model_cache or ""} if uses_model_cache else {}


def _build_export(name: str) -> str:
    return f'export {name}="${_ENV_PREFIX}{name}"; unset {_ENV_PREFIX}{name}'


def _build_block(text: str) -> str:
    return f"{{\n{text}\n}} || exit"


def _build_execution_string(names: Sequence[str]) -> str:
    """Return a command that sets BASH_EXECUTION_STRING to srt-slurm's form, in which preambles look for flags."""
    exports = "".join(f"export {name}=${_ENV_PREFIX}{name} && " for name in names)
    return f'BASH_EXECUTION_STRING="{exports}exec $*"'


def _build_setup_command(script: str) -> str:
    path, fallback_path = (shlex.quote(script), shlex.quote(script.replace("/configs/", "/configs/patches/", 1)))
    version = f"${{{DYNAMO_WHEEL_VARIABLE}:-}}"
    return f"""\
[ -z "{version}" ] || export DYNAMO_VERSION="${{DYNAMO_VERSION:-{version}}}"
if [ -f {path} ]; then bash {path}; elif [ -f {fallback_path} ]; then bash {fallback_path}
else echo WARNING: there is no setup script {path} >&2; fi || exit
[ -z "{version}" ] || python3 {RUNTIME_MOUNT}/dynamo_wheels.py install"""
