"""Logs as numbered lines, as search results and as downloads."""

from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from orchestrator.api.responses import create_json_response
from orchestrator.api.routes.dependencies import (
    MAX_INTEGER,
    AttemptNumber,
    DaemonDependency,
    JobRef,
    LogName,
    PageLimit,
)
from orchestrator.daemon.queries.log_search import LogQuery
from orchestrator.model.logs import LogLines, LogMatchPage

router = APIRouter(prefix="/v1", tags=["events and logs"])

_FILE_MEDIA_TYPE = "application/octet-stream"
_FILE_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {_FILE_MEDIA_TYPE: {}}}}


@router.get("/jobs/{job}/log-lines/{name:path}", response_model=LogLines)
async def read_log_lines(
    daemon: DaemonDependency,
    job: JobRef,
    name: LogName,
    attempt: AttemptNumber = None,
    line: Annotated[
        int | None, Query(ge=1, le=MAX_INTEGER, description="The first line. By default, or beyond the end, the tail.")
    ] = None,
    count: Annotated[int, Query(ge=1, le=5000, description="Maximum number of lines.")] = 500,
) -> Response:
    """Read whole, numbered lines of a log, with secrets masked."""
    return create_json_response(await daemon.read_log_lines(job, name, attempt=attempt, line=line, count=count))


@router.get("/jobs/{job}/log-matches", response_model=LogMatchPage)
async def search_logs(
    daemon: DaemonDependency,
    job: JobRef,
    pattern: Annotated[str, Query(min_length=1, max_length=1000, description="The text to find.")],
    regex: Annotated[bool, Query(description="`pattern` is a regular expression.")] = False,
    ignore_case: Annotated[bool, Query(description="Ignore the case of ASCII letters.")] = False,
    name: Annotated[tuple[str, ...], Query(description="A step or a file. Repeat it for more. By default, all.")] = (),
    attempt: Annotated[int | None, Query(ge=1, le=1_000_000, description="By default, every attempt.")] = None,
    limit: PageLimit = 200,
    cursor: Annotated[str | None, Query(max_length=4200, description="`next_cursor` of the previous page.")] = None,
) -> Response:
    """Find the lines of a job's logs that match a pattern. Secrets are masked before matching."""
    query = LogQuery(
        pattern=pattern,
        is_regex=regex,
        ignore_case=ignore_case,
        names=name,
        attempt=attempt,
        limit=limit,
        cursor=cursor,
    )
    return create_json_response(await daemon.search_logs(job, query))


@router.get("/jobs/{job}/log-files/{name:path}", response_class=Response, responses=_FILE_RESPONSES)
async def download_log(daemon: DaemonDependency, job: JobRef, name: LogName, attempt: AttemptNumber = None) -> Response:
    """Download a whole log, with secrets masked."""
    size, blocks = await daemon.stream_log(job, name, attempt=attempt)
    headers = {
        # With the length, a client detects a download that a restart of the daemon has cut short.
        "content-length": str(size),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2], safe='')}",
    }
    return StreamingResponse(blocks, media_type=_FILE_MEDIA_TYPE, headers=headers)
