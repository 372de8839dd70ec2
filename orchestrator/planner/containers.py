"""Resolves a job's images and mounts, and the execution context of each step."""

import os
import re
import shlex

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.recipe import Recipe
from orchestrator.engines.context import ExecutionContext
from orchestrator.engines.dynamo import find_dynamo_source
from orchestrator.engines.errors import ErrorCollector, PlanError
from orchestrator.images.aliases import resolve_alias
from orchestrator.images.reference import is_file_reference
from orchestrator.model import placeholders
from orchestrator.model.containers import DEPLOYMENT_FILESYSTEM, DYNAMO_WHEEL_VARIABLE
from orchestrator.model.plan import ContainerMount, ContainerSpec, ImageSpec
from orchestrator.model.records import replace
from orchestrator.planner.expansion import expand_variables, fill_placeholders, resolve_path
from orchestrator.planner.placement import NodeLayout
from orchestrator.planner.request import PlanRequest

NO_IMAGE = "none"
HUB_PREFIX = "hf:"
SNAPSHOT_PATH = re.compile(r"(?P<repository>/.*models--[^/]+)/snapshots/(?P<revision>[^/]+)")
"""A snapshot's directory in a hub cache. Its files are symbolic links to the repository's `blobs/`."""
_REPOSITORY_MOUNT = "/srtctl-model-cache"


def resolve_image_reference(name: str, cluster: ClusterConfig, request: PlanRequest) -> str:
    reference = expand_variables(resolve_alias(name, cluster.containers), request.env)
    return resolve_path(reference, request.cwd) if is_file_reference(reference) else reference


def resolve_model_source(recipe: Recipe, cluster: ClusterConfig, request: PlanRequest) -> str:
    """Return an absolute directory, or `hf:REPO`."""
    source = expand_variables(cluster.model_paths.get(recipe.model.path, recipe.model.path), request.env)
    return source if source.startswith(HUB_PREFIX) else resolve_path(source, request.cwd)


def resolve_host_path(container: ContainerSpec, path: str) -> str | None:
    """Return the host path that is mounted at `path` in `container`, or None if it is not known."""
    for mount in sorted(container.mounts, key=lambda mount: -len(mount.target)):
        target = mount.target.rstrip("/")
        if path == target or path.startswith(f"{target}/"):
            return None if placeholders.PATTERN.search(mount.source) else mount.source + path[len(target) :]
    return None


class ContainerResolver:
    """Each `resolve_serving` or `resolve_auxiliary` call adds its image to `images`."""

    def __init__(
        self,
        recipe: Recipe,
        cluster: ClusterConfig,
        request: PlanRequest,
        layout: NodeLayout,
        collector: ErrorCollector,
    ) -> None:
        self._recipe, self._cluster, self._request = recipe, cluster, request
        self._collector = collector
        self._image_keys: dict[ImageSpec, str] = {}
        self._setup_scripts: dict[ImageSpec, str | None] = {}
        reuse = recipe.reuse_container
        self._shares_container = cluster.default_reuse_container if reuse is None else reuse
        self.model_source = source = resolve_model_source(recipe, cluster, request)
        self.hub_id = source.removeprefix(HUB_PREFIX) if source.startswith(HUB_PREFIX) else None
        self.model_name = os.path.basename(self.model_source.removeprefix(HUB_PREFIX))
        stage_directory = recipe.model.stage_dir and resolve_path(
            expand_variables(recipe.model.stage_dir, request.env), request.cwd
        )
        self.staged_model_directory = stage_directory and os.path.join(stage_directory, self.model_name)
        """The model's copy on each worker node's own disk."""
        self.reference = resolve_image_reference(recipe.model.container, cluster, request)
        self._snapshot = None if self.hub_id else SNAPSHOT_PATH.fullmatch(source)
        self._container_model_directory = self._choose_container_model_directory()
        is_plain_directory = not (self.hub_id or self._snapshot)
        self._worker_model_directory = (
            is_plain_directory and self.staged_model_directory
        ) or self._container_model_directory
        self._mounts = self._collect_mounts(layout)

    @property
    def images(self) -> dict[str, ImageSpec]:
        return {key: image for image, key in self._image_keys.items()}

    def resolve_reference(self, name: str | None) -> str:
        """`name` is an image or an alias. None means `model.container`."""
        return resolve_image_reference(name, self._cluster, self._request) if name else self.reference

    def get_worker_model_directory(self) -> str:
        """Return the model's path for a worker that runs in `model.container`."""
        if self.reference == NO_IMAGE:
            return self.staged_model_directory or placeholders.MODEL
        return self._worker_model_directory

    def resolve_serving(self, name: str | None = None, *, is_worker: bool = False) -> ExecutionContext:
        """For a worker or a Dynamo frontend: Dynamo is installed in the image, and the setup script runs first."""
        staged_directory = self.staged_model_directory if is_worker else None
        script = self._request.setup_script or self._recipe.setup_script
        reference = self.resolve_reference(name)
        if reference == NO_IMAGE:
            execution = self._build_host_context()
            setup = (self._build_host_setup_command(script),) if script else ()
            return replace(
                execution,
                model_directory=staged_directory or execution.model_directory,
                preamble=execution.preamble + setup,
            )
        image = ImageSpec(reference=reference, dynamo=find_dynamo_source(self._recipe))
        if image.dynamo and (source := self._recipe.dynamo.source) and source.router_plugin_crate:
            image = replace(image, router_plugin=self._resolve_crate(source.router_plugin_crate))
        if script and self._cluster.resolve_policy(self._recipe).setup == "baked":
            image, script = (replace(image, baked_script=os.path.join(self._get_configs_directory(), script)), None)
        script = self._setup_scripts[image] = script and os.path.join("/configs", script)
        execution = self._build_container_context(image, "model", script, staged_directory)
        if script and image.dynamo and image.dynamo.kind == "wheel":
            export = f"export {DYNAMO_WHEEL_VARIABLE}={shlex.quote(image.dynamo.value)}"
            return replace(execution, preamble=(*execution.preamble, export))
        return execution

    def resolve_auxiliary(self, name: str | None, purpose: str) -> ExecutionContext:
        """For any other step. The workers' derived image is preferred, because the node has unpacked it."""
        reference = self.resolve_reference(name)
        if reference == NO_IMAGE:
            return self._build_host_context()
        matching_images = (image for image in self._image_keys if image.reference == reference)
        image = next(matching_images, ImageSpec(reference=reference))
        script = self._setup_scripts.get(image) if self._shares_container else None
        return self._build_container_context(image, purpose, script, None)

    def _choose_container_model_directory(self) -> str:
        """A snapshot cannot be mounted alone, so its path is inside a mount of its repository or cache."""
        if self.hub_id:
            return self._recipe.model.hf_snapshot_path or placeholders.MODEL
        return f"{_REPOSITORY_MOUNT}/snapshots/{self._snapshot['revision']}" if self._snapshot else "/model"

    def _build_host_context(self) -> ExecutionContext:
        preamble = self._cluster.default_bash_preamble
        return ExecutionContext(preamble=(preamble,) if preamble else ())

    def _build_container_context(
        self, image: ImageSpec, purpose: str, script: str | None, staged_directory: str | None
    ) -> ExecutionContext:
        is_key_taken = purpose in self._image_keys.values()
        key = self._image_keys.setdefault(image, f"{purpose}-{len(self._image_keys)}" if is_key_taken else purpose)
        model, mounts = self._container_model_directory, self._mounts
        if staged_directory:
            model = self._worker_model_directory
            mounts = mounts | {model: ContainerMount(source=staged_directory, target=model)}
        shared_as = DEPLOYMENT_FILESYSTEM if self._shares_container else ""
        container = ContainerSpec(image=key, mounts=tuple(mounts.values()), setup_script=script, shared_as=shared_as)
        return replace(self._build_host_context(), container=container, log_directory="/logs", model_directory=model)

    def _get_configs_directory(self) -> str:
        if not self._cluster.configs_dir:
            message = "the setup script cannot be found, as the cluster has no scripts directory"
            hint = "Set configs_dir or srtctl_root in the cluster file."
            self._collector.add_error(PlanError(message, at=("setup_script",), hint=hint))
        return self._cluster.configs_dir or ""

    def _resolve_crate(self, path: str) -> str | None:
        container = ContainerSpec(image="", mounts=tuple(self._mounts.values()))
        if (host_path := resolve_host_path(container, os.path.normpath(os.path.join("/configs", path)))) is None:
            error = PlanError(
                f"the crate {path} is in no mounted directory",
                at=("dynamo", "source", "router_plugin_crate"),
                hint="Put it in the cluster's `configs_dir`, or add an `extra_mount` for it.",
            )
            self._collector.add_error(error)
        return host_path

    def _build_host_setup_command(self, script: str) -> str:
        path, patch_path = (
            shlex.quote(os.path.join(self._get_configs_directory(), *subdirectory, script))
            for subdirectory in ((), ("patches",))
        )
        return (
            f"if [ -f {path} ]; then bash {path} || exit; elif [ -f {patch_path} ]; then bash {patch_path} || exit;"
            f" else echo WARNING: no setup script {path} >&2; fi"
        )

    def _collect_mounts(self, layout: NodeLayout) -> dict[str, ContainerMount]:
        """Return the mounts by target, so that a later mount replaces an earlier one."""
        recipe, cluster, env = self._recipe, self._cluster, self._request.env
        pairs = [(placeholders.LOGS, "/logs")]
        if layout.workers and not self.hub_id:
            pairs.append((placeholders.MODEL, "/model"))
        elif os.path.isabs(expand_variables(cluster.model_paths.get(recipe.model.path, recipe.model.path), env)):
            # A service may load the model. A recipe whose services do not often has a mere name there.
            pairs.append((self.model_source, "/model"))
        if layout.workers and self._worker_model_directory != self._container_model_directory:
            # Dynamo's frontend reads the tokenizer at the path that the workers report, and its node may have no copy.
            pairs.append((placeholders.MODEL, self._worker_model_directory))
        if self._snapshot:
            pairs.append((self._snapshot["repository"], _REPOSITORY_MOUNT))
        if cluster.configs_dir:
            pairs.append((cluster.configs_dir, "/configs"))
        if workspace := env.get("INFMAX_WORKSPACE"):
            pairs.append((workspace, "/infmax-workspace"))
        pairs += cluster.default_mounts.items()
        for index, text in enumerate(recipe.extra_mount):
            source, _, target = text.partition(":")
            if not source or not target:
                hint = "Write /on/host:/in/container."
                self._collector.add_error(PlanError(f"{text!r} is not a mount", at=("extra_mount", index), hint=hint))
            pairs.append((source, target))
        substitutions = {
            "job_id": placeholders.SLURM_JOB_ID,
            "run_name": f"{recipe.name}_{placeholders.SLURM_JOB_ID}",
            "log_dir": placeholders.LOGS,
            "model_path": placeholders.MODEL,
            "container_image": self.reference,
            "head_node_ip": placeholders.format_ip(layout.head_node),
            "gpus_per_node": str(layout.gpus_per_node),
        }
        pairs += [
            (fill_placeholders(source, substitutions), fill_placeholders(target, substitutions))
            for source, target in recipe.container_mounts.items()
        ]
        mounts = {}
        for source, text in pairs:
            target, _, flags = expand_variables(text, env).partition(":")
            source = resolve_path(expand_variables(source, env), self._request.cwd)
            mounts[target] = ContainerMount(source=source, target=target, read_only="ro" in flags.split("+"))
        return mounts
