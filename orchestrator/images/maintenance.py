"""Runs on the login node: lists, verifies and prunes the image cache."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.images import squashfs
from orchestrator.images.compile_store import StoredCache, iterate_stored_caches, remove_stored_cache
from orchestrator.images.errors import ImageError
from orchestrator.images.inspection import InspectionSummary
from orchestrator.images.leftovers import find_leftovers
from orchestrator.images.locks import EntryLock, EntryLockHolder
from orchestrator.images.ownership import ENTRY_FILE_NAMES, KEY_NAME, list_foreign_files
from orchestrator.images.records import CacheSettings, ImageRecord, JobPin, ResolvedReference
from orchestrator.images.remote_call import prepend_tool_path
from orchestrator.images.store import IMAGE_FILE, CacheStore, hash_file, read_cache_file

_DAY_S = 86400
_COMPILE_CACHE_STATE = "compile cache"


@dataclass(frozen=True, kw_only=True)
class Listing:
    key: str
    name: str
    state: str
    """ready, damaged, importing or `compile cache`. Pruning also reports leftover."""
    detail: str = ""
    digest: str = ""
    architecture: str = ""
    base_digest: str | None = None
    dynamo: str | None = None
    script: str | None = None
    path: str = ""
    size: int = 0
    in_cache: bool = True
    """False for a user's squash file, for which the cache holds only a record."""
    used_at: float | None = None
    jobs: tuple[str, ...] = ()
    """The unfinished jobs that need it."""

    def is_named(self, name: str) -> bool:
        """Return whether `name` is the reference, path or key, or a digest prefix of at least 12 digits."""
        digits = name.rpartition(":")[2]
        by_digest = len(digits) >= 12 and self.digest.partition(":")[2].startswith(digits)
        return by_digest or name in (self.name, self.path, self.key)


@dataclass(frozen=True, kw_only=True)
class MaintenanceRequest:
    settings: CacheSettings
    keys: tuple[str, ...] | None = None
    """None selects all entries."""
    unused_days: float = 0
    dry_run: bool = False


@dataclass(frozen=True)
class MaintenanceResult:
    image: Listing
    result: str
    """ok or damaged when verifying; removed, would remove or kept when pruning."""
    reason: str = ""


def list_entries(settings: CacheSettings, env: Mapping[str, str]) -> list[Listing]:
    store = CacheStore(Path(settings.images_dir))
    records = {key: store.read_record(key) for key in store.find_keys()}
    jobs_by_key = _find_pinning_jobs(store, records)
    listings = []
    for key, record in records.items():
        with suppress(FileNotFoundError):
            listings.append(_build_listing(store, key, record, tuple(sorted(jobs_by_key[key]))))
    for path in store.list_directory("locks"):
        key = path.stem
        is_holder_file = path.suffix == ".json" and KEY_NAME.fullmatch(key)
        if is_holder_file and key not in records and (holder := EntryLock(store, key).find_holder()):
            listings.append(
                Listing(key=key, name=holder.name, state="importing", detail=f"{holder.process}: {holder.progress}")
            )
    listings.sort(key=lambda image: (image.name, image.base_digest is not None, image.key))
    return [*listings, *map(_build_compile_listing, iterate_stored_caches(settings.cache_dir))]


def verify_entries(request: MaintenanceRequest, env: Mapping[str, str]) -> list[MaintenanceResult]:
    """Check each image's structure and checksum. Invalidate a damaged one, so that it is imported again."""
    store = CacheStore(Path(request.settings.images_dir))
    results = []
    for image in _select_entries(request, env):
        try:
            record = store.find_valid_record(image.key)
            if record is None:
                raise ImageError(image.detail)
            squashfs.read_metadata(Path(image.path), prepend_tool_path(request.settings, env))
            if record.sha256 and hash_file(Path(image.path)) != record.sha256:
                raise ImageError("its checksum differs from the one recorded at import")
        except squashfs.UnsquashfsMissingError:
            raise
        except ImageError as error:
            store.invalidate_entry(image.key)
            results.append(MaintenanceResult(image, "damaged", error.what))
            continue
        for inspection in store.get_entry_directory(image.key).glob("inspection-*.json"):
            if (summary := read_cache_file(inspection, InspectionSummary)) and summary.failure:
                inspection.unlink()
        results.append(MaintenanceResult(image, "ok"))
    return results


def prune_entries(request: MaintenanceRequest, env: Mapping[str, str]) -> list[MaintenanceResult]:
    store = CacheStore(Path(request.settings.images_dir))
    results = []
    for image in _select_entries(request, env):
        idle_days = (time.time() - (image.used_at or 0)) / _DAY_S
        if image.jobs:
            results.append(MaintenanceResult(image, "kept", f"needed by {', '.join(image.jobs)}"))
        elif image.state == "ready" and request.unused_days and idle_days < request.unused_days:
            results.append(MaintenanceResult(image, "kept", f"used {max(idle_days, 0):.1f} days ago"))
        elif foreign := _find_foreign_file(store.get_entry_directory(image.key)):
            results.append(MaintenanceResult(image, "kept", f"slurmserve did not create {foreign}"))
        else:
            results.append(MaintenanceResult(image, "would remove") if request.dry_run else _remove_entry(store, image))
    results += _prune_compile_caches(request)
    if request.keys is None:
        for key, path, detail in find_leftovers(store):
            leftover = Listing(key=key, name=str(path), path=str(path), state="leftover", detail=detail)
            results.append(_prune_leftover(store, leftover, request.dry_run))
    return results


def _build_compile_listing(cache: StoredCache) -> Listing:
    return Listing(
        key=cache.directory.name,
        name=cache.description.get("image") or cache.directory.name,
        state=_COMPILE_CACHE_STATE,
        detail=cache.description.get("gpu_type", ""),
        digest=cache.description.get("digest", ""),
        path=str(cache.directory),
        size=sum(status.st_size for status in cache.snapshots.values()),
        used_at=max(status.st_mtime for status in cache.snapshots.values()),
    )


def _prune_compile_caches(request: MaintenanceRequest) -> Iterator[MaintenanceResult]:
    for cache in iterate_stored_caches(request.settings.cache_dir):
        listing = _build_compile_listing(cache)
        idle_days = (time.time() - (listing.used_at or 0)) / _DAY_S
        if request.keys is not None and listing.key not in request.keys:
            continue
        if request.unused_days and idle_days < request.unused_days:
            yield MaintenanceResult(listing, "kept", f"used {max(idle_days, 0):.1f} days ago")
            continue
        try:
            if not request.dry_run:
                remove_stored_cache(cache)
        except OSError as error:
            yield MaintenanceResult(listing, "kept", str(error))
        else:
            yield MaintenanceResult(listing, "would remove" if request.dry_run else "removed")


def _find_foreign_file(entry: Path) -> Path | None:
    with suppress(FileNotFoundError):  # a concurrent prune has removed it
        return next(iter(list_foreign_files(entry, ENTRY_FILE_NAMES)), None)
    return None


def _select_entries(request: MaintenanceRequest, env: Mapping[str, str]) -> list[Listing]:
    return [
        image
        for image in list_entries(request.settings, env)
        if image.state not in ("importing", _COMPILE_CACHE_STATE)
        and (request.keys is None or image.key in request.keys)
    ]


def _build_listing(store: CacheStore, key: str, record: ImageRecord | None, jobs: tuple[str, ...]) -> Listing:
    used_at = store.get_entry_directory(key).stat().st_mtime
    if record is None:
        path, detail = str(store.get_entry_directory(key) / IMAGE_FILE), "has no record"
        return Listing(key=key, name=key, state="damaged", detail=detail, path=path, used_at=used_at, jobs=jobs)
    is_intact = store.find_valid_record(key) is not None
    return Listing(
        key=key,
        name=record.name,
        state="ready" if is_intact else "damaged",
        detail="" if is_intact else "was modified or removed after validation",
        digest=record.digest,
        architecture=record.architecture,
        base_digest=record.base_digest,
        dynamo=record.dynamo,
        script=record.script,
        path=str(store.get_image_file(key, record)),
        size=record.size,
        in_cache=record.file is None,
        used_at=used_at,
        jobs=jobs,
    )


def _find_pinning_jobs(store: CacheStore, records: Mapping[str, ImageRecord | None]) -> dict[str, set[str]]:
    """Map each key to the jobs that need it.

    A job that is not prepared yet needs the images that its references last resolved to, and those derived
    from them.
    """
    jobs_by_key: dict[str, set[str]] = defaultdict(set)
    jobs_by_name: dict[str, set[str]] = defaultdict(set)
    for pin in filter(None, (read_cache_file(path, JobPin) for path in store.list_directory("pins"))):
        for key in pin.keys:
            jobs_by_key[key].add(pin.job)
        for name in () if pin.keys else pin.names:
            jobs_by_name[name].add(pin.job)
    for key, record in records.items():
        for name, jobs in jobs_by_name.items():
            if record and _resolves_to(store, name, record):
                jobs_by_key[key] |= jobs
    # A recipe may name an entry's squash file by its path.
    for key, record in records.items():
        if record and record.file and Path(record.file).parent.parent == (store.root / "entries").resolve():
            jobs_by_key[Path(record.file).parent.name] |= jobs_by_key[key]
    return jobs_by_key


def _resolves_to(store: CacheStore, name: str, record: ImageRecord) -> bool:
    origin = record.base_digest or record.digest
    if origin.startswith("file:"):
        return os.path.realpath(name) == record.name
    cached = read_cache_file(store.get_tag_file(name, record.architecture), ResolvedReference)
    return cached.digest == origin if cached else name.endswith(f"@{origin}")


def _raise_locked(holder: EntryLockHolder) -> None:
    raise BlockingIOError(f"{holder.process} holds its lock")


def _remove_entry(store: CacheStore, image: Listing) -> MaintenanceResult:
    try:
        with EntryLock(store, image.key).acquire(_raise_locked):
            # A job that found the entry has already pinned it. A later job waits for the lock.
            record = store.read_record(image.key)
            withdrawn = store.withdraw_entry(image.key)
            if jobs := _find_pinning_jobs(store, {image.key: record})[image.key]:
                withdrawn.rename(store.get_entry_directory(image.key))
                return MaintenanceResult(image, "kept", f"needed by {', '.join(sorted(jobs))}")
            shutil.rmtree(withdrawn)
    except FileNotFoundError:
        pass  # a concurrent prune has removed it
    except OSError as error:
        return MaintenanceResult(image, "kept", str(error))
    return MaintenanceResult(image, "removed")


def _prune_leftover(store: CacheStore, leftover: Listing, dry_run: bool) -> MaintenanceResult:
    if dry_run:
        return MaintenanceResult(leftover, "would remove", leftover.detail)
    try:
        with EntryLock(store, leftover.key).acquire(_raise_locked), suppress(FileNotFoundError):
            shutil.rmtree(leftover.path)
    except OSError as error:
        return MaintenanceResult(leftover, "kept", str(error))
    return MaintenanceResult(leftover, "removed", leftover.detail)
