"""Builds one image in three steps: import, derive and inspect. A step whose result is cached is skipped."""

import json
import os
import platform
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from orchestrator.images import dynamo, router_plugin, squashfs
from orchestrator.images.credentials import find_credentials
from orchestrator.images.errors import ImageError
from orchestrator.images.import_session import ImportSession
from orchestrator.images.inspection import (
    INSPECTION_SCRIPT,
    InspectionSummary,
    build_inspection_arguments,
    get_inspection_file,
)
from orchestrator.images.records import CacheSettings, ImageDerivation, ImageRecord, ImageTask
from orchestrator.images.reference import is_file_reference, parse_reference
from orchestrator.images.registry import is_plain_http
from orchestrator.images.store import IMAGE_FILE, hash_file, read_cache_file
from orchestrator.images.tools import apptainer, enroot
from orchestrator.images.tools.base import ContainerCommand, ImagePullRequest, ImageTool
from orchestrator.model.plan import ContainerMount
from orchestrator.model.records import replace

_TOOLS: dict[str, ImageTool] = {"pyxis": enroot, "apptainer": apptainer}
_WORK_MOUNT, _SCRIPTS_MOUNT = "/slurmserve/work", "/slurmserve/scripts"
# The submitter's package index and proxy variables. No other variable may affect a shared image.
_BUILD_VARIABLES = re.compile(
    r"PIP_(\w*INDEX\w*|CONFIG_FILE|FIND_LINKS|TRUSTED_HOST|\w*TIMEOUT|RETRIES)|UV_\w*INDEX\w*|(?i:(https?|no|all)_proxy)"
)
_INSPECT_COMMAND = f"""
if command -v python3 >/dev/null; then exec timeout 900 python3 {_WORK_MOUNT}/{INSPECTION_SCRIPT.name} "$@"; fi
echo '{{"has_python": false}}' > {_WORK_MOUNT}/out.json
"""


def build_image(task: ImageTask, settings: CacheSettings, session: ImportSession, *, on_login: bool) -> None:
    """Build `task`. A login node of another architecture cannot run the image, so it only imports it."""
    can_run = platform.machine() == task.architecture
    if not can_run and not on_login:
        raise ImageError(
            f"is required for {task.architecture}, but its import job got a node that is {platform.machine()}",
            hint="Correct the cluster's `architecture`, or the partition in its `import_sbatch`.",
        )
    builder = _ImageBuilder(task, settings, session)
    store = session.store
    if store.find_valid_record(task.key) is None:
        with session.hold_lock(task.base_key):
            if store.find_valid_record(task.base_key) is None:
                builder.import_base_image()
    if not can_run:
        return
    with session.hold_lock(task.key):
        if task.derivation and store.find_valid_record(task.key) is None:
            builder.derive_image(task.derivation)
        if read_cache_file(get_inspection_file(store, task), InspectionSummary) is None:
            builder.inspect_image()


class _ImageBuilder:
    def __init__(self, task: ImageTask, settings: CacheSettings, session: ImportSession) -> None:
        self.task = task
        self.settings = settings
        self.session = session
        self.store = session.store
        self.tool = _TOOLS[settings.runtime]

    def import_base_image(self) -> None:
        task, env = self.task, self.session.env
        record = ImageRecord(
            name=task.name,
            digest=task.origin.digest,
            architecture=task.architecture,
            size=0,
            modified_at=0,
            env=task.origin.env,
            enroot_env=self.tool is enroot,
            workdir=task.origin.workdir,
        )
        with self.store.open_workspace(task.base_key) as workspace:
            if is_file_reference(task.name):
                status = os.stat(task.name)
                metadata = self._validate_image(Path(task.name))
                record = replace(record, file=task.name, env=metadata.env, enroot_env=True, workdir=metadata.workdir)
                record = replace(record, size=status.st_size, modified_at=int(status.st_mtime))
            else:
                reference = replace(parse_reference(task.name), version=task.origin.digest)
                pull = ImagePullRequest(
                    reference=reference,
                    architecture=task.architecture,
                    credentials=find_credentials(reference, env),
                    plain_http=is_plain_http(reference, env),
                    output=workspace / IMAGE_FILE,
                )
                self.session.set_stage("importing", output_directory=workspace)
                self.tool.pull_image(pull, self.session)
                record = self._finalize_image(pull.output, record)
            self.store.publish_entry(task.base_key, workspace, record)

    def derive_image(self, derivation: ImageDerivation) -> None:
        base_key, source = self.task.base_key, derivation.dynamo
        base = self._require_record(base_key)
        env = {name: value for name, value in self.session.env.items() if _BUILD_VARIABLES.fullmatch(name)}
        with self.store.open_workspace(derivation.key) as workspace, tempfile.TemporaryDirectory() as work_directory:
            lines, additions = ["set -eo pipefail", "export HOME=/root"], []
            mounts = [ContainerMount(source=work_directory, target=_WORK_MOUNT)]
            if certificates := self.session.env.get("PIP_CERT"):
                shutil.copy(certificates, Path(work_directory, "certificates.pem"))
                env["PIP_CERT"] = f"{_WORK_MOUNT}/certificates.pem"
            if self.settings.configs_dir and os.path.isdir(self.settings.configs_dir):
                mounts.append(ContainerMount(source=self.settings.configs_dir, target="/configs"))
            if derivation.script:
                script = Path(derivation.script)
                if hash_file(script) != derivation.script_sha256:
                    raise ImageError("was modified before its image was built", where=str(script), transient=True)
                mounts.append(ContainerMount(source=str(script.parent), target=_SCRIPTS_MOUNT, read_only=True))
                lines.append(f"bash {_SCRIPTS_MOUNT}/{shlex.quote(script.name)}")
                additions.append(script.name)
            if source:
                if source.kind == "rev":
                    self.session.set_stage(f"fetching Dynamo {source.value}")
                    checkout = Path(work_directory, "dynamo")
                    dynamo.check_out_source(source, checkout, self.session, self.settings.git_http_version)
                    if crate := derivation.router_plugin:
                        router_plugin.link_crate(Path(crate), derivation.router_plugin_digest, checkout)
                        env |= router_plugin.BUILD_ENV
                lines.append(dynamo.build_install_script(source, f"{_WORK_MOUNT}/dynamo"))
                env |= dynamo.build_install_env(self.session.env)
                additions.append(f"Dynamo {source.value}")

            self.session.set_stage(f"adding {' and '.join(additions)}", output_directory=workspace)
            command = self._build_command(base_key, ("bash", "-c", "\n".join(lines)), mounts, env)
            self.tool.run_container(replace(command, save_as=workspace / IMAGE_FILE), self.session)
            record = replace(
                base,
                digest=derivation.digest,
                file=None,
                base_key=base_key,
                base_digest=base.digest,
                dynamo=source.value if source else None,
                script=derivation.script,
            )
            self.store.publish_entry(derivation.key, workspace, self._finalize_image(workspace / IMAGE_FILE, record))

    def inspect_image(self) -> None:
        """Store the inspection. A permanent failure is stored too, because the image can still run."""
        self.session.set_stage("inspecting")
        with tempfile.TemporaryDirectory() as work_directory:
            shutil.copy(INSPECTION_SCRIPT, work_directory)
            argv = ("sh", "-c", _INSPECT_COMMAND, "sh", *build_inspection_arguments(f"{_WORK_MOUNT}/out.json"))
            mounts = [ContainerMount(source=work_directory, target=_WORK_MOUNT)]
            try:
                self.tool.run_container(self._build_command(self.task.key, argv, mounts, {}), self.session)
                inspection = json.loads(Path(work_directory, "out.json").read_bytes())
            except (ImageError, ValueError, FileNotFoundError) as error:
                if isinstance(error, ImageError) and error.transient:
                    raise
                inspection = {"failure": error.what if isinstance(error, ImageError) else str(error)}
        self.store.write_json(get_inspection_file(self.store, self.task), inspection)

    def _build_command(
        self, key: str, argv: tuple[str, ...], mounts: list[ContainerMount], env: dict[str, str]
    ) -> ContainerCommand:
        record = self._require_record(key)
        return ContainerCommand(
            key=self.task.key,
            image=self.store.get_image_file(key, record),
            argv=argv,
            env=record.get_runtime_env(self.settings.runtime) | env,
            mounts=tuple(mounts),
        )

    def _require_record(self, key: str) -> ImageRecord:
        record = self.store.find_valid_record(key)
        if record is None:
            raise ImageError("was removed or changed while it was being prepared", transient=True)
        return record

    def _validate_image(self, image: Path) -> squashfs.SquashfsMetadata:
        self.session.set_stage("validating")
        metadata = squashfs.read_metadata(image, self.session.env)
        if metadata.architecture not in (None, self.task.architecture):
            raise ImageError(
                f"is built for {metadata.architecture}, and the compute nodes are {self.task.architecture}",
                hint="Name the image by its registry reference, so that the matching architecture is imported.",
            )
        return metadata

    def _finalize_image(self, image: Path, record: ImageRecord) -> ImageRecord:
        """Sync and validate `image`, make it world-readable, and return `record` with its checksum."""
        with image.open("rb") as file:
            os.fsync(file.fileno())
        self._validate_image(image)
        image.chmod(0o644)
        status = image.stat()
        return replace(record, size=status.st_size, modified_at=int(status.st_mtime), sha256=hash_file(image))
