"""The clusters that the daemon serves: their quarantined nodes, images and old files."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from orchestrator.api.responses import create_json_response
from orchestrator.api.routes.dependencies import DaemonDependency, RequestBody
from orchestrator.images import administration
from orchestrator.images.maintenance import Listing
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.job import Collected, Quarantined

router = APIRouter(prefix="/v1", tags=["cluster"])

_MAX_DURATION_S = 100 * 365 * 86400


@dataclass(frozen=True, kw_only=True)
class ClusterImages:
    cluster: str
    images: list[Listing]
    error: str | None = None


class ClusterRequest(RequestBody):
    cluster: str | None = None
    """A name or a file. By default, the cluster that a submission from `cwd` with `env` would use."""
    cwd: str = ""
    env: dict[str, str] = Field(default_factory=dict)


class QuarantineRequest(ClusterRequest):
    nodes: Annotated[list[str], Field(min_length=1)]
    """Names, or host lists such as `gpu[01-04]`."""
    reason: Annotated[str, Field(max_length=1000)]
    for_s: Annotated[float, Field(gt=0, le=_MAX_DURATION_S)] | None = None


class ClearRequest(ClusterRequest):
    cluster: str | None = None
    """A name that `GET /v1/nodes` lists, or a file. It is needed for a node that several clusters have."""
    nodes: list[str]
    """An empty list clears all. A name that is not quarantined is an error."""


class GcRequest(RequestBody):
    older_than_s: Annotated[float, Field(ge=0, le=_MAX_DURATION_S)]
    results: bool = False
    """Also remove the results and the job records."""
    dry_run: bool = False


@router.post("/clusters", status_code=204)
async def attach(daemon: DaemonDependency, body: ClusterRequest) -> None:
    """Register a cluster's jobs directory with the daemon. A submission does this automatically."""
    await daemon.attach_cluster(body.cluster, cwd=body.cwd, env=body.env)


@router.get("/nodes", response_model=list[Quarantined])
async def list_nodes(daemon: DaemonDependency) -> Response:
    """List the quarantined nodes."""
    return create_json_response(await daemon.list_quarantined_nodes())


@router.post("/nodes", response_model=list[Quarantined])
async def quarantine(daemon: DaemonDependency, body: QuarantineRequest) -> Response:
    """Exclude nodes from later jobs."""
    added = await daemon.quarantine_nodes(
        body.nodes, reason=body.reason, for_s=body.for_s, cluster=body.cluster, cwd=body.cwd, env=body.env
    )
    return create_json_response(added)


@router.post("/nodes/clear", response_model=list[Quarantined])
async def clear_nodes(daemon: DaemonDependency, body: ClearRequest) -> Response:
    """End the quarantine of nodes."""
    return create_json_response(await daemon.clear_nodes(body.nodes, cluster=body.cluster, cwd=body.cwd, env=body.env))


@router.get("/images", response_model=list[ClusterImages])
async def list_images(daemon: DaemonDependency) -> Response:
    """List the image cache of each cluster in use."""
    caches = []
    for cluster, host in await daemon.list_clusters():
        try:
            images = await administration.list_images(cluster, host=host)
            caches.append(ClusterImages(cluster=cluster.cluster, images=images))
        except SlurmserveError as error:
            caches.append(ClusterImages(cluster=cluster.cluster, images=[], error=str(error)))
    return create_json_response(caches)


@router.post("/gc", response_model=Collected)
async def gc(daemon: DaemonDependency, body: GcRequest) -> Response:
    """Remove the logs of jobs that ended more than `older_than_s` ago."""
    return create_json_response(
        await daemon.collect_garbage(older_than_s=body.older_than_s, results=body.results, dry_run=body.dry_run)
    )
