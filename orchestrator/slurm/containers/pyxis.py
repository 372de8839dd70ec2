"""Pyxis, the Slurm plugin that runs a step in an enroot container."""

import re

from orchestrator.gpu.registry import GPU_VENDORS
from orchestrator.slurm.containers.runtime import (
    ContainerInvocation,
    ContainerRequest,
    build_removal_argv,
    format_mount,
)

# enroot's hooks read these before the command's shell exists, to decide which devices to mount.
_HOOK_VARIABLES = ("ENROOT_", "MELLANOX_", *(vendor.container_hook_prefix for vendor in GPU_VENDORS.values()))
# Pyxis ignores a job's values of these, so its containers are in the directories that the site configures.
_IGNORED_BY_PYXIS = tuple(f"ENROOT_{kind}_PATH" for kind in ("LIBRARY", "SYSCONF", "RUNTIME", "CACHE", "DATA", "TEMP"))
_INIT_FAILED = "spank_pyxis.so: task_init() failed"
_NO_PLUGIN = re.compile(r"^srun: unrecognized option '--(no-)?container-", re.MULTILINE)
_MESSAGE = re.compile(r"pyxis:\s+(?!child \d+ failed)(\S.*)")


def build_invocation(request: ContainerRequest) -> ContainerInvocation:
    mounts = [format_mount(mount) for mount in request.mounts]
    # Engines and the Dynamo frontend write caches under the home directory.
    options = [
        f"--container-image={request.image.path}",
        "--container-writable",
        "--no-container-entrypoint",
        "--no-container-mount-home",
    ]
    if request.name:
        # Without no_exec, a step joins a running step's namespaces and loses its own mounts.
        options.append(f"--container-name={request.name}:no_exec")
    if request.uses_root_home:
        options.append("--container-remap-root")
    if request.has_setup_script:
        # enroot gives each start an empty /tmp, which would hide what the script left there.
        mounts.insert(0, "umount:/tmp:nofail+silent")
    if mounts:
        options.append(f"--container-mounts={','.join(mounts)}")
    if request.workdir:
        options.append(f"--container-workdir={request.workdir}")
    env = {name: value for name, value in request.env.items() if name.startswith(_HOOK_VARIABLES)}
    if request.site.fake_gpus:
        for vendor in GPU_VENDORS.values():
            env |= vendor.hide_devices_env
    return ContainerInvocation(srun_options=tuple(options), env=env)


def find_startup_error(status: int, log_tail: str) -> str | None:
    if _NO_PLUGIN.search(log_tail):
        return "this Slurm has no Pyxis plugin"
    messages: list[str] = _MESSAGE.findall(log_tail)
    refused_by_srun = status == 255 and "could not add mount entry" in log_tail
    if _INIT_FAILED not in log_tail and not refused_by_srun:
        return None
    # Pyxis reports what it was doing first, and then repeats enroot's output, which has the reason.
    reasons = [message for message in messages[1:] if "ERROR" in message or message.startswith("enroot-")]
    return "; ".join(messages[:1] + reasons[:1]) or _INIT_FAILED


def build_cleanup_argv(tag: str) -> tuple[str, ...]:
    unset = (word for name in _IGNORED_BY_PYXIS for word in ("-u", name))
    return (
        "env",
        *unset,
        *build_removal_argv(tag, list_command="enroot list", remove_command='enroot remove -f "$name"'),
    )
