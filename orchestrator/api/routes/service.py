"""Routes for the daemon itself: health, metrics and the TCP listener."""

import getpass
import os
import socket
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from orchestrator import __version__
from orchestrator.api.responses import create_error_response, create_json_response
from orchestrator.api.routes.dependencies import ContextDependency, DaemonDependency, ServerContext
from orchestrator.api.token_store import TokenStore
from orchestrator.daemon.storage.damage_registry import describe_damage, list_local_backups
from orchestrator.model.codec import FormatError
from orchestrator.model.job import DamagedFile
from orchestrator.model.rest import DaemonInfo, Health, Listener, Problem
lazy from orchestrator.api.metrics import CONTENT_TYPE, render_metrics

router = APIRouter(tags=["service"])


@router.get("/healthz", response_model=Health)
async def health() -> Response:
    """Check that the daemon is serving."""
    return create_json_response(Health(status="ok", version=__version__))


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(daemon: DaemonDependency) -> Response:
    """Get the daemon's metrics in Prometheus's text format."""
    return Response(render_metrics(await daemon.get_stats()), media_type=CONTENT_TYPE)


@router.get("/v1/daemon", response_model=DaemonInfo)
async def info(context: ContextDependency, request: Request) -> Response:
    """Get the daemon's host, paths and job counts."""
    return create_json_response(
        DaemonInfo(
            version=__version__,
            pid=os.getpid(),
            host=socket.gethostname(),
            user=getpass.getuser(),
            home=str(context.service_directory.root),
            socket=str(context.service_directory.socket),
            log=str(context.service_directory.log),
            started_at=context.started_at,
            url=context.tcp_listener.url,
            listen_error=context.tcp_listener.error,
            may_write=request.scope["may_write"],
            stats=await context.daemon.get_stats(),
            damaged_files=(*await context.daemon.list_damaged_files(), *_list_damaged_files(context)),
        )
    )


def _list_damaged_files(context: ServerContext) -> Iterator[DamagedFile]:
    service_directory = context.service_directory
    yield from list_local_backups(service_directory.path)
    try:
        TokenStore(service_directory).list_unexpired()
    except FormatError as error:
        yield describe_damage(service_directory.tokens, error)
    try:
        context.tcp_listener.read_saved()
    except FormatError as error:
        yield describe_damage(
            service_directory.listener, error, hint="`slurmserve daemon listen` opens the port again."
        )


@router.put("/v1/daemon/listener", response_model=DaemonInfo)
async def listen(context: ContextDependency, request: Request, listener: Listener) -> Response:
    """Open, change or close the TCP port, and save the setting. Allowed only on the Unix socket."""
    if not request.scope["on_socket"]:
        return create_error_response(
            403, Problem(code="socket_only", what="only the Unix socket can change the TCP port")
        )
    await context.tcp_listener.reconfigure(listener)
    return await info(context, request)
