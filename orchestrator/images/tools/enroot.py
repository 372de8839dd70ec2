"""Imports and runs images with enroot, the runtime under Pyxis."""

import tempfile
from contextlib import suppress
from pathlib import Path

from orchestrator.gpu.registry import GPU_VENDORS
from orchestrator.images.errors import ImageError
from orchestrator.images.import_session import ImportSession
from orchestrator.images.registry import RepositoryClient
from orchestrator.images.tools.base import ContainerCommand, ImagePullRequest
from orchestrator.slurm.containers.runtime import NAME_PREFIX

_PASSWORD_VARIABLE = "SLURMSERVE_REGISTRY_PASSWORD"


def pull_image(request: ImagePullRequest, session: ImportSession) -> None:
    reference = request.reference
    # enroot 3 misparses `name@digest`, but every release accepts a digest as the tag.
    uri = f"docker://{reference.host}#{reference.repository}:{reference.version}"
    with tempfile.TemporaryDirectory() as config_directory:
        env = {"ENROOT_CONFIG_PATH": config_directory, "ENROOT_ALLOW_HTTP": "y" if request.plain_http else "n"}
        if request.credentials:
            # enroot looks the user up by the registry's host, and curl the credentials by the token server's.
            machines = (reference.host.partition(":")[0], RepositoryClient(reference, session.env).find_token_host())
            entries = (
                f"machine {machine} login {request.credentials.user} password ${_PASSWORD_VARIABLE}\n"
                for machine in dict.fromkeys(machines)
                if machine
            )
            Path(config_directory, ".credentials").write_text("".join(entries))
            env[_PASSWORD_VARIABLE] = request.credentials.password
        session.run_program(["enroot", "import", "--arch", request.architecture, "-o", request.output, uri], env=env)


def run_container(command: ContainerCommand, session: ImportSession) -> None:
    # The job's id lets a later job remove the container, should this one be killed.
    name = f"{NAME_PREFIX}{session.env.get('SLURM_JOB_ID', 'login')}-{command.key}"
    options = ["--root", "--rw"]
    for mount in command.mounts:
        flags = "x-create=dir,rbind" + (",ro" if mount.read_only else "")
        options += ["--mount", f"{mount.source}:{mount.target}:{flags}"]
    for variable in command.env:
        options += ["--env", variable]
    # A GPU image requests the driver, which a small job or a login node does not have.
    devices = {"MELLANOX_VISIBLE_DEVICES": "void"}
    for vendor in GPU_VENDORS.values():
        devices |= vendor.hide_devices_env
    try:
        session.run_program(["enroot", "create", "--force", "--name", name, command.image])
        with tempfile.NamedTemporaryFile("w") as startup:
            # This replaces the image's entrypoint.
            print('exec "$@"', file=startup, flush=True)
            session.run_program(
                ["enroot", "start", *options, "--rc", startup.name, name, *command.argv],
                env=command.env | devices | {"ENROOT_MOUNT_HOME": "n"},
            )
        if command.save_as:
            session.run_program(["enroot", "export", "--output", command.save_as, name])
    finally:
        with suppress(ImageError):
            session.run_program(["enroot", "remove", "--force", name])
