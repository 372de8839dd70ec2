"""Dependencies and parameter types that the routes share."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Query, Request
from pydantic import BaseModel, ConfigDict

from orchestrator.api.listeners import TcpListener
from orchestrator.daemon.service import Daemon
from orchestrator.host.service_directory import ServiceDirectory

MAX_INTEGER = 2**53


@dataclass(frozen=True, kw_only=True)
class ServerContext:
    daemon: Daemon
    service_directory: ServiceDirectory
    tcp_listener: TcpListener
    started_at: float


class RequestBody(BaseModel):
    """Rejects unknown keys, so that a misspelled option is not silently ignored."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


async def _get_context(request: Request) -> ServerContext:
    context: ServerContext = request.app.state.service
    return context


async def _get_daemon(request: Request) -> Daemon:
    return (await _get_context(request)).daemon


ContextDependency = Annotated[ServerContext, Depends(_get_context)]
DaemonDependency = Annotated[Daemon, Depends(_get_daemon)]
JobRef = Annotated[str, Path(max_length=64, description="A job's id, a unique prefix of it, or a Slurm id.")]
AttemptNumber = Annotated[int | None, Query(ge=1, le=1_000_000, description="By default, the latest.")]
LogName = Annotated[str, Path(max_length=1024, description="A step, or a name from the list of logs.")]
SelectionRefs = Annotated[list[str], Query(description="A job or a sweep. Repeat it for more.")]
WaitSeconds = Annotated[float, Query(ge=0, le=60, description="Long-poll timeout in seconds.")]
PageLimit = Annotated[int, Query(ge=1, le=1000, description="Maximum number of entries per page.")]
PageCursor = Annotated[str | None, Query(max_length=200, description="`next_cursor` of the previous page.")]
