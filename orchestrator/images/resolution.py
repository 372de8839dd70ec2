"""Runs on the login node: resolves a plan's references and looks them up in the cache."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
lazy import platform

from msgspec import Struct

from orchestrator.images.errors import ImageError
from orchestrator.images.inspection import InspectionSummary, get_inspection_file, get_inspection_name
from orchestrator.images.records import (
    CacheSettings,
    ImageDerivation,
    ImageTask,
    ImportRequest,
    JobPin,
    ModelTask,
    ResolvedReference,
)
from orchestrator.images.reference import is_file_reference, normalize_reference, parse_reference
from orchestrator.images.store import CacheStore, build_entry_key, hash_file, hash_values, read_cache_file
from orchestrator.model.plan import DynamoInstallSpec, ImageSpec, ModelSpec
from orchestrator.model.prepared import PreparedArtifacts, PreparedImage, PreparedModel
from orchestrator.model.records import replace
lazy from orchestrator.images import dynamo, models, registry, router_plugin, squashfs
lazy from orchestrator.images.locks import EntryLock
lazy from orchestrator.images.script_inputs import fingerprint_script_inputs

_REINSPECT_HINT = "After `slurmserve images verify`, the next job tries again."


class ArtifactRequirements(Struct, frozen=True, kw_only=True):
    settings: CacheSettings
    images: dict[str, ImageSpec]
    model: ModelSpec | None = None
    """Set only for an `hf:` model."""
    extra_models: tuple[ModelSpec, ...] = ()
    hub: str | None = None
    setup_script: str | None = None
    """The script's name in `configs_dir`."""
    job: str | None = None
    pin_file: str | None = None
    offline: bool = False
    """Make no network request and write nothing. References that were never resolved are omitted."""


class ResolvedArtifacts(Struct, frozen=True, kw_only=True):
    settings: CacheSettings
    images: dict[str, ImageTask]
    model: ModelTask | None
    extra_models: tuple[ModelTask, ...]
    setup_digest: str | None
    notes: tuple[str, ...]
    is_hub_node_local: bool = False
    """The models are not downloaded. The engines get their ids, and use each node's own cache."""


class CacheLookup(Struct, frozen=True):
    resolved: ResolvedArtifacts
    prepared: PreparedArtifacts
    """The artifacts that are already cached."""
    missing: tuple[ImportRequest, ...]


class ImportStatus(Struct, frozen=True):
    done: bool
    holder: str | None
    """A progress message about the process that holds the entry's lock."""
    on_login: bool
    """The next step runs on the login node, not in a Slurm job."""


class _UnresolvedOfflineError(Exception):
    """Resolving the reference needs a network request, but `offline` is set."""


def look_up_requirements(requirements: ArtifactRequirements, env: Mapping[str, str]) -> CacheLookup:
    return look_up_resolved(_resolve_requirements(requirements, env), env)


def get_versions(requirements: ArtifactRequirements, env: Mapping[str, str]) -> PreparedArtifacts:
    """Return the digests and commits that preparation would use now, whether or not they are cached."""
    resolved = _resolve_requirements(requirements, env)
    extra_models = (
        PreparedModel(source=f"hf:{task.name}", revision=commit, path="", cache=task.hub)
        for task in resolved.extra_models
        if (commit := models.get_commit(task))
    )
    return PreparedArtifacts(
        images={
            name: PreparedImage(path="", digest=(task.derivation or task.origin).digest)
            for name, task in resolved.images.items()
        },
        model_revision=models.get_commit(resolved.model) if resolved.model else None,
        extra_models=tuple(extra_models),
        setup_digest=resolved.setup_digest,
        notes=resolved.notes,
    )


def _resolve_requirements(requirements: ArtifactRequirements, env: Mapping[str, str]) -> ResolvedArtifacts:
    resolver = _ArtifactResolver(requirements, env)
    images = {}
    for name, image in requirements.images.items():
        with suppress(*((_UnresolvedOfflineError, ImageError) if requirements.offline else ())):
            images[name] = resolver.resolve_image(image)
    if requirements.job and requirements.pin_file and images:
        # Write the pin before the lookup: `prune_entries` withdraws an entry before it reads the pins.
        keys = {key for task in images.values() for key in (task.base_key, task.key)}
        pin = JobPin(job=requirements.job, names=tuple(task.name for task in images.values()), keys=tuple(sorted(keys)))
        resolver.store.write_json(Path(requirements.pin_file), pin)
    if not requirements.offline:
        for task in images.values():
            resolver.store.mark_used(task.key)
    model_store = CacheStore(Path(requirements.settings.models_dir))
    configs_dir = requirements.settings.configs_dir
    script = (
        _find_script(Path(configs_dir, requirements.setup_script), configs_dir)
        if configs_dir and requirements.setup_script
        else None
    )
    return ResolvedArtifacts(
        settings=requirements.settings,
        images=images,
        model=models.build_model_task(requirements.model, requirements.hub, model_store, env)
        if requirements.model
        else None,
        extra_models=tuple(
            models.build_model_task(model, requirements.hub, model_store, env) for model in requirements.extra_models
        ),
        setup_digest=hash_file(script) if script else None,
        notes=tuple(resolver.notes),
        is_hub_node_local=models.is_node_local(requirements.hub, model_store),
    )


def look_up_resolved(resolved: ResolvedArtifacts, env: Mapping[str, str]) -> CacheLookup:
    settings = resolved.settings
    store = CacheStore(Path(settings.images_dir))
    images, notes, missing = {}, list(resolved.notes), []
    for name, task in resolved.images.items():
        record, path = store.find_valid_record(task.key), get_inspection_file(store, task)
        inspection = read_cache_file(path, InspectionSummary)
        if record is None or inspection is None:
            missing.append(ImportRequest(settings=settings, image=task))
            continue
        if inspection.failure:
            notes.append(f"{task.name} is not checked against the recipe: {inspection.failure}. {_REINSPECT_HINT}")
        images[name] = PreparedImage(
            path=str(store.get_image_file(task.key, record)),
            digest=record.digest,
            architecture=record.architecture,
            offset=squashfs.find_offset(Path(record.file)) if record.file else 0,
            base_digest=record.base_digest,
            dynamo=record.dynamo,
            env=record.get_runtime_env(settings.runtime),
            workdir=record.workdir,
            versions=inspection.versions,
            inspection=str(path) if inspection.has_python and not inspection.failure else "",
        )
    downloaded = {}
    for model in dict.fromkeys(filter(None, (resolved.model, *resolved.extra_models))):
        if resolved.is_hub_node_local:
            downloaded[model] = PreparedModel(source=f"hf:{model.name}", revision="", path=model.name, cache="")
            notes.append(f"{model.hub} is not shared with the login node, so the engines fetch {model.name} themselves")
        elif snapshot := models.find_snapshot(model, CacheStore(Path(settings.models_dir))):
            downloaded[model] = PreparedModel(
                source=f"hf:{model.name}", revision=snapshot.name, path=str(snapshot), cache=model.hub
            )
        else:
            missing.append(ImportRequest(settings=settings, model=model))
    prepared = PreparedArtifacts(
        images=images,
        extra_models=tuple(downloaded[model] for model in resolved.extra_models if model in downloaded),
        setup_digest=resolved.setup_digest,
        notes=tuple(dict.fromkeys(notes)),
    )
    if resolved.model and (main := downloaded.get(resolved.model)):
        prepared = replace(
            prepared, model_path=main.path, model_revision=main.revision or None, model_cache=main.cache or None
        )
    return CacheLookup(resolved, prepared, tuple(missing))


def get_import_status(request: ImportRequest, env: Mapping[str, str]) -> ImportStatus:
    store, task = CacheStore(Path(request.root)), request.task
    keys, on_login = [task.key], True
    if isinstance(task, ModelTask):
        done = models.find_snapshot(task, store) is not None
    else:
        is_built = store.find_valid_record(task.key) is not None
        done = is_built and read_cache_file(get_inspection_file(store, task), InspectionSummary) is not None
        is_imported = is_built or store.find_valid_record(task.base_key) is not None
        can_run = platform.machine() == task.architecture
        on_login = request.settings.import_on_login and (can_run or not is_imported)
        keys += [] if is_imported else [task.base_key]
    holder = next(filter(None, (EntryLock(store, key).find_holder() for key in keys)), None)
    return ImportStatus(done, str(holder) if holder else None, on_login)


class _ArtifactResolver:
    def __init__(self, requirements: ArtifactRequirements, env: Mapping[str, str]) -> None:
        self.requirements = requirements
        self.env = env
        self.store = CacheStore(Path(requirements.settings.images_dir))
        self.architecture = requirements.settings.architecture or platform.machine()
        self.notes: list[str] = []
        self._origins: dict[str, ResolvedReference] = {}

    def resolve_image(self, image: ImageSpec) -> ImageTask:
        name = normalize_reference(image.reference)
        if is_file_reference(name):
            name = os.path.realpath(os.path.expanduser(name))
        if name not in self._origins:
            self._origins[name] = self._resolve_file(name) if is_file_reference(name) else self._resolve_reference(name)
        origin = self._origins[name]
        return ImageTask(
            name=name,
            architecture=self.architecture,
            base_key=build_entry_key(self.architecture, origin.digest),
            origin=origin,
            inspection=get_inspection_name(),
            derivation=self._resolve_derivation(image, origin.digest),
        )

    def _resolve_file(self, name: str) -> ResolvedReference:
        path = Path(name)
        if not path.is_file():
            raise ImageError(
                "there is no such image file",
                where=name,
                hint="Correct the path or the cluster's `containers` alias. The login node must see it too.",
            )
        if squashfs.find_offset(path) and self.requirements.settings.runtime == "pyxis":
            raise ImageError("is a SIF file, which Pyxis cannot run", where=name, hint="Name its registry reference.")
        status = path.stat()
        digest = f"file:{hash_values(name, status.st_size, status.st_mtime_ns)}"
        return ResolvedReference(top_digest=digest, digest=digest)

    def _resolve_reference(self, name: str) -> ResolvedReference:
        reference, path = parse_reference(name), self.store.get_tag_file(name, self.architecture)
        cached = read_cache_file(path, ResolvedReference)
        if reference.is_pinned and cached is None:
            record = self.store.find_valid_record(build_entry_key(self.architecture, reference.version))
            if record and record.digest == reference.version:
                return ResolvedReference(top_digest=record.digest, digest=record.digest)
        if cached and (reference.is_pinned or self.requirements.offline):
            return cached
        if self.requirements.offline:
            raise _UnresolvedOfflineError

        try:
            origin = registry.resolve_reference(reference, self.architecture, self.env, cached)
        except ImageError as error:
            if cached and error.transient:
                self.notes.append(f"{name}: {error.what}; using {cached.digest}, {_describe_cache_time(path)}")
                return cached
            if cached and self.store.find_valid_record(build_entry_key(self.architecture, cached.digest)):
                error.hint += f" The cache still has {replace(reference, version=cached.digest)}."
            if reference.repository.startswith("library/") and reference.version == "latest":
                error.hint += " If the name is meant as an alias, add it to the cluster's `containers`."
            raise
        if origin != cached:
            self.store.write_json(path, origin)
        return origin

    def _resolve_derivation(self, image: ImageSpec, base_digest: str) -> ImageDerivation | None:
        if image.dynamo is None and image.baked_script is None:
            return None
        source = self._resolve_dynamo_source(image.dynamo) if image.dynamo else None
        configs_dir = self.requirements.settings.configs_dir
        script = _find_script(Path(image.baked_script), configs_dir) if image.baked_script else None
        if image.baked_script and script is None:
            raise ImageError(
                "there is no such setup script to bake", where=image.baked_script, hint="Correct `setup_script`."
            )
        script_sha256 = hash_file(script) if script else None
        parts: list[object] = [base_digest, source, script_sha256]
        # Add these only if they apply, so that all other images keep their keys in existing caches.
        if source and source.kind == "wheel":
            parts.append("with dependencies")
        if script and (inputs := fingerprint_script_inputs(script, configs_dir)):
            parts.append(inputs)
        if plugin_digest := image.router_plugin and router_plugin.hash_crate(Path(image.router_plugin)):
            parts.append(plugin_digest)
        digest = f"derived:{hash_values(*parts)}"
        return ImageDerivation(
            key=build_entry_key(self.architecture, digest),
            digest=digest,
            dynamo=source,
            script=str(script) if script else None,
            script_sha256=script_sha256,
            router_plugin=image.router_plugin,
            router_plugin_digest=plugin_digest,
        )

    def _resolve_dynamo_source(self, source: DynamoInstallSpec) -> DynamoInstallSpec:
        if not dynamo.is_mutable_ref(source):
            return source
        path = self.store.get_tag_file(f"{source.git} {source.kind} {source.value}", "git")
        cached = read_cache_file(path, ResolvedReference)
        cached_source = replace(source, kind="rev", value=cached.digest) if cached else None
        if self.requirements.offline:
            if cached_source is None:
                raise _UnresolvedOfflineError
            return cached_source
        try:
            pinned = dynamo.resolve_commit(source, self.env, self.requirements.settings.git_http_version)
        except ImageError as error:
            if cached_source is None or not error.transient:
                raise
            self.notes.append(f"Dynamo: {error.what}; using commit {cached_source.value}, {_describe_cache_time(path)}")
            return cached_source
        if pinned != cached_source:
            self.store.write_json(path, ResolvedReference(top_digest=pinned.value, digest=pinned.value))
        return pinned


def _find_script(path: Path, configs_dir: str | None) -> Path | None:
    candidates = [path]
    if configs_dir and path.is_relative_to(configs_dir):
        candidates.append(Path(configs_dir, "patches") / path.relative_to(configs_dir))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _describe_cache_time(path: Path) -> str:
    return time.strftime("known since %Y-%m-%d %H:%M", time.localtime(path.stat().st_mtime))
