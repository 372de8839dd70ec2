"""Pin files, which keep `images prune` from removing the images of unfinished jobs."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from orchestrator.host.base import Host
from orchestrator.images.errors import convert_os_errors
from orchestrator.images.records import JobPin
from orchestrator.images.reference import normalize_reference
from orchestrator.images.remote_call import LoginNode, build_cache_settings
from orchestrator.images.store import CacheStore, hash_values
from orchestrator.model.codec import encode_json
from orchestrator.model.plan import Plan
lazy from orchestrator.config.cluster_model import ClusterConfig


def get_pin_file(job: str, cluster: ClusterConfig) -> Path:
    """The name depends on `jobs_dir`, because daemons that share a cache may use the same job ids."""
    return Path(build_cache_settings(cluster).images_dir, "pins", f"{hash_values(cluster.jobs_dir, job)[:32]}.json")


async def pin_images(job: str, plan: Plan, cluster: ClusterConfig, *, host: Host) -> None:
    """Pin the images that the plan's references resolve to, and those derived from them. Raises ImageError."""
    if not plan.images:
        return
    path = get_pin_file(job, cluster)
    data = encode_json(
        JobPin(job=job, names=tuple(normalize_reference(image.reference) for image in plan.images.values()))
    )
    with convert_os_errors():
        try:
            await host.write_file(path, data)
        except FileNotFoundError:
            await LoginNode(cluster, host, {}).call_function(create_pins_directory, str(path.parent))
            await host.write_file(path, data)


async def unpin_images(job: str, cluster: ClusterConfig, *, host: Host) -> None:
    with suppress(FileNotFoundError):
        await host.remove_path(get_pin_file(job, cluster))


def create_pins_directory(path: str, env: Mapping[str, str]) -> None:
    CacheStore(Path(path).parent).make_directory(Path(path))
