"""The result history: each recipe's points over time."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from pydantic import ConfigDict

from orchestrator.api.responses import create_json_response
from orchestrator.api.routes.cluster import ClusterRequest
from orchestrator.api.routes.dependencies import DaemonDependency, PageCursor, PageLimit
from orchestrator.model.history import (
    DEFAULT_RUN_LIMIT,
    MAX_RUN_LIMIT,
    HistoryImport,
    RecordedRun,
    SeriesPage,
    SeriesView,
)

router = APIRouter(prefix="/v1/history", tags=["history"])


class HistoryImportRequest(ClusterRequest):
    # Strict mode would accept only instances of the dataclasses, and JSON has no NaN.
    model_config = ConfigDict(strict=False, allow_inf_nan=False)

    runs: list[RecordedRun]
    """The runs to add, as `slurmserve history import` reads them from result directories."""


@router.get("", response_model=SeriesPage)
async def list_series(
    daemon: DaemonDependency,
    search: Annotated[str, Query(max_length=1000, description="A part of the recipe's name.")] = "",
    limit: PageLimit = 50,
    cursor: PageCursor = None,
) -> Response:
    """List the series of runs, each with its latest shift."""
    return create_json_response(await daemon.history.list_series(search=search, limit=limit, cursor=cursor))


@router.get("/{run}", response_model=SeriesView)
async def get_series(
    daemon: DaemonDependency,
    run: Annotated[str, Path(max_length=64, description="The id of any run in the series, or a unique prefix of it.")],
    measure: Annotated[str | None, Query(max_length=64, description="The `key` of one of `measures`.")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_RUN_LIMIT, description="The number of latest runs.")] = DEFAULT_RUN_LIMIT,
) -> Response:
    """Get a recipe's points over time, what changed at each run, and where a measure moved beyond its noise."""
    return create_json_response(await daemon.history.get_series(run, measure=measure, limit=limit))


@router.post("", response_model=HistoryImport)
async def import_runs(daemon: DaemonDependency, body: HistoryImportRequest) -> Response:
    """Add runs to the history in a cluster's jobs directory. Repeating the request changes nothing."""
    return create_json_response(await daemon.import_history(body.runs, body.cluster, cwd=body.cwd, env=body.env))
