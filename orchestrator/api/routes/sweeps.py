"""Routes for sweeps, which group the jobs of one submission."""

from typing import Annotated

from fastapi import APIRouter, Path, Response

from orchestrator.api.responses import create_json_response
from orchestrator.api.routes.dependencies import DaemonDependency, PageCursor, PageLimit
from orchestrator.model.job import SweepPage, SweepView

router = APIRouter(prefix="/v1", tags=["sweeps"])

SweepRef = Annotated[str, Path(max_length=64, description="A sweep's id, or a unique prefix of it.")]


@router.get("/sweeps", response_model=SweepPage)
async def list_sweeps(daemon: DaemonDependency, limit: PageLimit = 50, cursor: PageCursor = None) -> Response:
    """List sweeps, newest first."""
    return create_json_response(await daemon.list_sweeps(limit=limit, cursor=cursor))


@router.get("/sweeps/{sweep}", response_model=SweepView)
async def get_sweep(daemon: DaemonDependency, sweep: SweepRef) -> Response:
    """Get a sweep, with its time accounting."""
    return create_json_response(await daemon.get_sweep(sweep))


@router.post("/sweeps/{sweep}/cancel", response_model=SweepView)
async def cancel_sweep(daemon: DaemonDependency, sweep: SweepRef) -> Response:
    """Cancel every job of a sweep that has not ended."""
    await daemon.cancel_jobs([(await daemon.get_sweep(sweep)).sweep])
    return create_json_response(await daemon.get_sweep(sweep))


@router.post("/sweeps/{sweep}/retry", response_model=SweepView)
async def retry_sweep(daemon: DaemonDependency, sweep: SweepRef) -> Response:
    """Retry a sweep's failed and cancelled jobs, and release its held ones."""
    await daemon.retry_jobs([(await daemon.get_sweep(sweep)).sweep])
    return create_json_response(await daemon.get_sweep(sweep))
