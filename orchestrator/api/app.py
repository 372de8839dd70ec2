"""The ASGI application."""

import time

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from orchestrator import __version__
from orchestrator.api import responses
from orchestrator.api.listeners import TcpListener
from orchestrator.api.routes import cluster, history, jobs, logs, pages, results, service, streams, sweeps
from orchestrator.api.routes.dependencies import ServerContext
from orchestrator.daemon.service import Daemon
from orchestrator.host.service_directory import ServiceDirectory
from orchestrator.model.errors import SlurmserveError


def create_app(daemon: Daemon, service_directory: ServiceDirectory) -> tuple[FastAPI, TcpListener]:
    """Return the app and its unopened TCP listener. Each listener wraps the app in a SecurityMiddleware."""
    app = FastAPI(title="slurmserve", version=__version__, openapi_url=None, redirect_slashes=False)
    tcp = TcpListener(app, service_directory)
    app.state.service = ServerContext(
        daemon=daemon, service_directory=service_directory, tcp_listener=tcp, started_at=time.time()
    )
    for module in (jobs, results, history, streams, logs, sweeps, cluster, service, pages):
        app.include_router(module.router)
    app.exception_handler(SlurmserveError)(responses.handle_slurmserve_error)
    app.exception_handler(RequestValidationError)(responses.handle_validation_error)
    app.exception_handler(HTTPException)(responses.handle_routing_error)
    app.exception_handler(Exception)(_reraise_error)
    return app, tcp


async def _reraise_error(request: object, error: Exception) -> None:
    """Let SecurityMiddleware send a JSON error instead of Starlette's plain-text response."""
    raise error
