"""Imports and runs images with Apptainer. They are stored as plain squash files, which Pyxis can also run."""

import os
import shutil
import tempfile
from pathlib import Path

from orchestrator.images import squashfs
from orchestrator.images.import_session import ImportSession
from orchestrator.images.reference import OCI_ARCHITECTURES
from orchestrator.images.tools.base import ContainerCommand, ImagePullRequest
from orchestrator.slurm.containers.apptainer import (
    DISABLE_APT_SANDBOX,
    EXEC_ARGUMENTS,
    FAKEROOT_OPTIONS,
    UNPACK_FUNCTION,
)
from orchestrator.slurm.containers.runtime import format_mount


def pull_image(request: ImagePullRequest, session: ImportSession) -> None:
    reference = request.reference
    sif = request.output.with_suffix(".sif")
    options = ["--disable-cache", *(["--no-https"] if request.plain_http else [])]
    options += ["--arch", OCI_ARCHITECTURES[request.architecture]]
    credentials = request.credentials
    env = (
        {"APPTAINER_DOCKER_USERNAME": credentials.user, "APPTAINER_DOCKER_PASSWORD": credentials.password}
        if credentials
        else {}
    )
    uri = f"docker://{reference.registry}/{reference.repository}@{reference.version}"
    session.run_program(["apptainer", "pull", *options, sif, uri], env=env)
    with sif.open("rb") as source, request.output.open("wb") as target:
        source.seek(squashfs.find_offset(sif))
        shutil.copyfileobj(source, target, 16 << 20)
    sif.unlink()


def run_container(command: ContainerCommand, session: ImportSession) -> None:
    options = [*EXEC_ARGUMENTS, "--cleanenv", "--writable", "--pwd", "/"]
    options += FAKEROOT_OPTIONS if os.getuid() else ()
    for mount in command.mounts:
        options += ["--bind", format_mount(mount)]
    env = {f"APPTAINERENV_{name}": value for name, value in command.env.items()}
    container_argv = ["sh", "-c", f'{DISABLE_APT_SANDBOX}; exec "$@"', "sh", *command.argv]
    with tempfile.TemporaryDirectory(dir=session.env.get("APPTAINER_TMPDIR")) as directory:
        root = Path(directory, "root")
        offset = str(squashfs.find_offset(command.image) or "")
        session.run_program(["bash", "-c", f'{UNPACK_FUNCTION}; unpack "$@"', "unpack", command.image, root, offset])
        # Apptainer creates no mount points if the root is a writable directory.
        for target in ("/proc", "/sys", "/dev", "/etc", *(mount.target for mount in command.mounts)):
            (root / target.lstrip("/")).mkdir(parents=True, exist_ok=True)
        for path in (root / "etc/hosts", root / "etc/resolv.conf"):
            if not os.path.lexists(path):
                path.touch()
        session.run_program(["apptainer", "--silent", *options, root, *container_argv], env=env)
        if command.save_as:
            # Every job unpacks the image while it holds GPUs, so decompression speed matters more than size.
            pack_options = ["-all-root", "-no-xattrs", "-no-progress", "-exit-on-error", "-comp", "lz4"]
            session.run_program(["mksquashfs", root, command.save_as, *pack_options])
