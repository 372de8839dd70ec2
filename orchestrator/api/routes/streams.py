"""Events and logs, in pages or as server-sent events that a client can resume."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response

from orchestrator.api.responses import HEARTBEAT, create_json_response, create_stream_response, encode_event_frame
from orchestrator.api.routes.dependencies import (
    MAX_INTEGER,
    AttemptNumber,
    DaemonDependency,
    JobRef,
    LogName,
    WaitSeconds,
)
from orchestrator.daemon.service import Daemon
from orchestrator.model.job import INACTIVE_STATES, LogChunk, LogFile
from orchestrator.model.rest import EventPage

router = APIRouter(prefix="/v1", tags=["events and logs"])

_HEARTBEAT_INTERVAL_S = 15.0
# Logs are on NFS or Lustre, where inotify does not report writes from other nodes.
_LOG_POLL_INTERVAL_S = 0.2
_STREAM_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

FollowFlag = Annotated[bool, Query(description="Respond with server-sent events. The last one is named `end`.")]
LastEventId = Annotated[
    int | None, Header(ge=0, le=MAX_INTEGER, description="The last `id` received before the stream was interrupted.")
]


@router.get("/jobs/{job}/events", response_model=EventPage, responses=_STREAM_RESPONSES)
async def events(
    daemon: DaemonDependency,
    job: JobRef,
    after: Annotated[int, Query(ge=0, le=MAX_INTEGER, description="The last `seq` already received.")] = 0,
    wait: WaitSeconds = 0,
    follow: FollowFlag = False,
    last_event_id: LastEventId = None,
) -> Response:
    """Get the events of all of a job's attempts."""
    after = after if last_event_id is None else last_event_id
    if follow:
        return create_stream_response(_stream_events(daemon, (await daemon.get_job(job)).job, after))
    new_events = await daemon.read_events(job, after=after, wait_s=wait)
    return create_json_response(
        EventPage(events=tuple(new_events), next_after=new_events[-1].seq if new_events else after)
    )


async def _stream_events(daemon: Daemon, job: str, after: int) -> AsyncIterator[bytes]:
    while True:
        # Read the state first: once a job is inactive, all of its events have been written.
        state = (await daemon.get_job(job)).state
        new_events = await daemon.read_events(job, after=after, wait_s=_HEARTBEAT_INTERVAL_S)
        if new_events:
            after = new_events[-1].seq
        elif state in INACTIVE_STATES:
            yield encode_event_frame("end", {"state": state}, after)
            return
        yield b"".join(encode_event_frame("event", event, event.seq) for event in new_events) or HEARTBEAT


@router.get("/jobs/{job}/logs", response_model=list[LogFile])
async def list_logs(daemon: DaemonDependency, job: JobRef, attempt: AttemptNumber = None) -> Response:
    """List an attempt's logs and result files."""
    return create_json_response(await daemon.list_logs(job, attempt=attempt))


@router.get("/jobs/{job}/logs/{name:path}", response_model=LogChunk, responses=_STREAM_RESPONSES)
async def read_log(
    daemon: DaemonDependency,
    job: JobRef,
    name: LogName,
    attempt: AttemptNumber = None,
    offset: Annotated[int, Query(ge=-MAX_INTEGER, le=MAX_INTEGER, description="In bytes; below 0, from the end.")] = 0,
    line: Annotated[int | None, Query(ge=1, le=MAX_INTEGER, description="Start at this line instead.")] = None,
    limit: Annotated[int, Query(ge=1, le=4 * 2**20, description="Maximum bytes per chunk.")] = 2**20,
    follow: FollowFlag = False,
    last_event_id: LastEventId = None,
) -> Response:
    """Read a chunk of a log, with secrets masked. Continue from its `next_offset`."""
    if last_event_id is not None:
        offset, line = last_event_id, None
    chunk = await daemon.read_log(job, name, attempt=attempt, offset=offset, limit=limit, line=line)
    return create_stream_response(_stream_log(daemon, job, chunk, limit)) if follow else create_json_response(chunk)


async def _stream_log(daemon: Daemon, job: str, chunk: LogChunk, limit: int) -> AsyncIterator[bytes]:
    idle_s = 0.0
    while True:
        if chunk.text:
            yield encode_event_frame("log", chunk, chunk.next_offset)
            idle_s = 0.0
        if chunk.complete:
            yield encode_event_frame("end", {"attempt": chunk.attempt}, chunk.next_offset)
            return
        if not chunk.text or chunk.next_offset >= chunk.size:
            await asyncio.sleep(_LOG_POLL_INTERVAL_S)
            idle_s += _LOG_POLL_INTERVAL_S
        if idle_s > _HEARTBEAT_INTERVAL_S:
            yield HEARTBEAT
            idle_s = 0.0
        chunk = await daemon.read_log(job, chunk.name, attempt=chunk.attempt, offset=chunk.next_offset, limit=limit)
