"""Lists, verifies and prunes a cluster's image cache, locally or over SSH."""

from collections.abc import Mapping, Sequence

from orchestrator.host.base import Host
from orchestrator.images import maintenance
from orchestrator.images.aliases import resolve_alias
from orchestrator.images.errors import ImageError
from orchestrator.images.maintenance import Listing, MaintenanceRequest, MaintenanceResult
from orchestrator.images.reference import normalize_reference
from orchestrator.images.remote_call import LoginNode, build_cache_settings
from orchestrator.model.errors import NotFoundError
lazy from orchestrator.config.cluster_model import ClusterConfig

_MAINTENANCE_TIMEOUT_S = 86400


async def list_images(cluster: ClusterConfig, *, host: Host) -> list[Listing]:
    return await LoginNode(cluster, host, {}).call_function(maintenance.list_entries, build_cache_settings(cluster))


async def verify_images(
    names: Sequence[str], cluster: ClusterConfig, *, host: Host, env: Mapping[str, str]
) -> list[MaintenanceResult]:
    """Verify the images in `names`, or all if it is empty."""
    selection = MaintenanceRequest(
        settings=build_cache_settings(cluster), keys=await _resolve_keys(names, cluster, host)
    )
    return await LoginNode(cluster, host, env).call_function(
        maintenance.verify_entries, selection, _MAINTENANCE_TIMEOUT_S
    )


async def prune_images(
    names: Sequence[str], cluster: ClusterConfig, *, host: Host, unused_days: float, dry_run: bool
) -> list[MaintenanceResult]:
    """Prune the images in `names`, or all if it is empty."""
    keys = await _resolve_keys(names, cluster, host)
    selection = MaintenanceRequest(
        settings=build_cache_settings(cluster), keys=keys, unused_days=unused_days, dry_run=dry_run
    )
    return await LoginNode(cluster, host, {}).call_function(
        maintenance.prune_entries, selection, _MAINTENANCE_TIMEOUT_S
    )


async def _resolve_keys(names: Sequence[str], cluster: ClusterConfig, host: Host) -> tuple[str, ...] | None:
    if not names:
        return None
    images = await list_images(cluster, host=host)
    keys = []
    for name in names:
        try:
            canonical_name = normalize_reference(resolve_alias(name, cluster.containers))
        except ImageError:
            canonical_name = name
        matching_keys = [image.key for image in images if image.is_named(name) or image.is_named(canonical_name)]
        if not matching_keys:
            raise NotFoundError(
                "is not in the image cache", where=name, hint="`slurmserve images list` shows the cached images."
            )
        keys += matching_keys
    return tuple(keys)
