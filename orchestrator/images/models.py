"""Downloads `hf:` models into a standard Hugging Face hub cache. Engines get the path of a snapshot."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from msgspec import Struct
lazy from huggingface_hub import errors

from orchestrator.images.errors import ImageError
from orchestrator.images.records import ModelTask
from orchestrator.images.store import CacheStore, hash_values, read_cache_file
from orchestrator.model.codec import SHARED_FORMAT
from orchestrator.model.plan import ContainerSpec, ModelSpec, Plan
lazy from orchestrator.host.hub import download_snapshot
lazy from orchestrator.images.import_session import ImportSession
lazy from orchestrator.images.staging import WEIGHT_SUFFIXES

_REPOSITORY_ID = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOCAL_FILESYSTEMS = frozenset(("btrfs", "ext2", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"))
_NON_WEIGHT_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")


class DownloadManifest(Struct, frozen=True, kw_only=True):
    """Records that a snapshot was downloaded completely, which the hub cache itself does not."""

    format: int = SHARED_FORMAT
    weights: bool
    sizes: dict[str, int]


def find_recipe_hub_cache(plan: Plan, inherited_env: Mapping[str, str] = frozendict()) -> str | None:
    """Return the host path of the hub cache that the workers use, or None.

    A snapshot of the model in their arguments names it, or else HF_HUB_CACHE or HF_HOME. For a worker in a
    container these are container paths, even in `inherited_env`, and count only if a mount maps them.
    """
    repository = plan.model.source.removeprefix("hf:").replace("/", "--") if plan.model else ""
    snapshot = re.compile(rf"(/.+)/models--{re.escape(repository)}/snapshots/[^/]+")
    for step in (step for step in plan.steps if step.worker is not None):
        env = {**inherited_env, **step.env} if step.container else step.env
        named = (match[1] for match in map(snapshot.fullmatch, step.argv) if match)
        for hub in filter(None, (*named, *_list_hub_caches(env))):
            if host_path := _map_to_host(hub, step.container):
                return host_path
    return None


def _map_to_host(path: str, container: ContainerSpec | None) -> str | None:
    if "@{" in path:
        return None
    if container is None:
        return path
    container_path = PurePosixPath(path)
    for mount in sorted(container.mounts, key=lambda mount: -len(mount.target.rstrip("/"))):
        if container_path.is_relative_to(mount.target) and "@{" not in mount.source:
            return str(mount.source / container_path.relative_to(mount.target))
    return None


def is_node_local(hub: str | None, store: CacheStore) -> bool:
    """Whether a download on the login node would not reach the compute nodes' `hub`, so the engines must fetch."""
    if hub is None:
        return False
    return not _can_exist(Path(hub)) or (_is_on_local_disk(Path(hub)) and not _is_on_local_disk(store.root))


def _find_existing_parent(path: Path) -> Path:
    return next(parent for parent in (path, *path.absolute().parents) if os.path.exists(parent))


def _can_exist(directory: Path) -> bool:
    parent = _find_existing_parent(directory)
    return parent == directory or (parent.is_dir() and os.access(parent, os.W_OK))


def _is_on_local_disk(path: Path) -> bool:
    resolved = _find_existing_parent(path).resolve()
    mounts = (line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines())
    filesystems = {target: kind for target, kind in mounts if resolved.is_relative_to(target)}
    return filesystems.get(max(filesystems, key=len, default="")) in _LOCAL_FILESYSTEMS


def build_model_task(model: ModelSpec, hub: str | None, store: CacheStore, env: Mapping[str, str]) -> ModelTask:
    name = model.source.removeprefix("hf:")
    if not _REPOSITORY_ID.fullmatch(name):
        raise ImageError("is not a valid model id", where=f"hf:{name}", hint="Write hf:OWNER/NAME.")
    # A submitter's variable may be a container path that this job does not mount.
    inherited = (path for path in _list_hub_caches(env) if path and _can_exist(Path(path).expanduser()))
    hub = os.path.abspath(os.path.expanduser(hub or next(inherited, store.root / "hub")))
    key = f"model-{hash_values(hub, name)[:32]}"
    return ModelTask(name=name, key=key, revision=model.revision or "main", weights=model.weights, hub=hub)


def find_snapshot(task: ModelTask, store: CacheStore) -> Path | None:
    """Return the snapshot directory, named after its commit, or None if a file that `task` needs is missing."""
    commit = get_commit(task)
    manifest = read_cache_file(_get_manifest_file(task, store, commit), DownloadManifest) if commit else None
    if commit is None or manifest is None or (task.weights and not manifest.weights):
        return None
    snapshot = _get_repository_directory(task) / "snapshots" / commit
    try:
        is_complete = all((snapshot / name).stat().st_size == size for name, size in manifest.sizes.items())
    except FileNotFoundError:
        return None
    return snapshot if is_complete else None


def download_model(task: ModelTask, session: ImportSession) -> None:
    """Download `task`. `os.environ` must be the submitter's, because the hub client reads it on import."""
    with session.hold_lock(task.key):
        if find_snapshot(task, session.store):
            return
        session.set_stage("downloading", output_directory=_get_repository_directory(task) / "blobs")
        snapshot = _fetch_snapshot(task)
        files = (path for path in snapshot.rglob("*") if path.is_file())
        sizes = {str(path.relative_to(snapshot)): path.stat().st_size for path in files}
        # Offline, the client returns the snapshot even if it is incomplete.
        if task.weights and not any(name.endswith(WEIGHT_SUFFIXES) for name in sizes):
            raise ImageError("has no weights in its snapshot", hint=f"Look in {snapshot}.")
        session.store.write_json(
            _get_manifest_file(task, session.store, snapshot.name), DownloadManifest(weights=task.weights, sizes=sizes)
        )


def _fetch_snapshot(task: ModelTask) -> Path:
    try:
        # Keep a branch at the cached commit, so that its weights are not downloaded twice.
        return download_snapshot(
            task.name,
            revision=get_commit(task) or task.revision,
            cache_dir=task.hub,
            allow_patterns=None if task.weights else list(_NON_WEIGHT_PATTERNS),
        )
    except errors.RevisionNotFoundError:
        raise ImageError(f"has no revision {task.revision}") from None
    except Exception as error:  # the exception types depend on the client's version and HTTP library
        if isinstance(error, OSError) and error.errno:
            raise
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise ImageError(
                "does not exist on the hub, or is not accessible with your token",
                hint="Check the id. A gated or private model needs HF_TOKEN, and its terms accepted. "
                "Write a directory as /PATH or ./PATH.",
            ) from None
        raise ImageError(
            f"could not be downloaded: {' '.join(str(error).split())[:300]}",
            hint=f"Check the login node's connection, or fetch it into {task.hub} by other means.",
            transient=not os.environ.get("HF_HUB_OFFLINE"),
        ) from None


def _list_hub_caches(env: Mapping[str, str]) -> tuple[str | None, str | None]:
    return env.get("HF_HUB_CACHE"), env.get("HF_HOME") and f"{env['HF_HOME']}/hub"


def _get_repository_directory(task: ModelTask) -> Path:
    return Path(task.hub, f"models--{task.name.replace('/', '--')}")


def get_commit(task: ModelTask) -> str | None:
    """Return the commit of `task.revision`, or None if the hub cache has never resolved that branch or tag."""
    if _COMMIT.fullmatch(task.revision):
        return task.revision
    ref = _get_repository_directory(task) / "refs" / task.revision
    return ref.read_text().strip() if ref.is_file() else None


def _get_manifest_file(task: ModelTask, store: CacheStore, commit: str) -> Path:
    return store.root / "downloads" / f"{task.key}-{commit}.json"
