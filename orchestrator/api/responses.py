"""Builds HTTP responses for values, event streams and errors."""

from collections.abc import AsyncIterator, Mapping

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from orchestrator.host.base import HostUnreachableError
from orchestrator.model.codec import encode_json
from orchestrator.model.errors import ConflictError, NotFoundError, SlurmserveError, UsageError
from orchestrator.model.rest import ErrorReply, Problem

_HTTP_STATUSES: dict[type[SlurmserveError], int] = {
    UsageError: 400,
    NotFoundError: 404,
    ConflictError: 409,
    HostUnreachableError: 503,
    SlurmserveError: 422,
}
_ROUTING_CODES = {404: "not_found", 405: "method_not_allowed"}
_MAX_VALIDATION_ERRORS = 5

HEARTBEAT = b": waiting\n\n"


def create_json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Encode `value` with msgspec, which is many times faster than FastAPI's `response_model` serialization."""
    return Response(encode_json(value), status, headers, media_type="application/json")


def create_error_response(status: int, problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    return create_json_response(ErrorReply(error=problem), status, headers)


def encode_event_frame(event: str, value: object, position: int) -> bytes:
    """Encode one server-sent event. A client that reconnects sends `position` as Last-Event-ID."""
    return b"id: %d\nevent: %s\ndata: %s\n" % (position, event.encode(), encode_json(value))


def create_stream_response(frames: AsyncIterator[bytes]) -> Response:
    return StreamingResponse(frames, media_type="text/event-stream")


async def handle_slurmserve_error(request: Request, error: SlurmserveError) -> Response:
    status = next(status for error_type, status in _HTTP_STATUSES.items() if isinstance(error, error_type))
    return create_error_response(status, Problem(code=error.code, what=error.what, where=error.where, hint=error.hint))


async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    # Omit the rejected values: a request contains its submitter's environment.
    messages = [
        f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:_MAX_VALIDATION_ERRORS]
    ]
    hint = "A body is JSON, sent as application/json. /docs describes each request."
    return create_error_response(400, Problem(code=UsageError.code, what="; ".join(messages), hint=hint))


async def handle_routing_error(request: Request, error: HTTPException) -> Response:
    code = _ROUTING_CODES.get(error.status_code, UsageError.code)
    problem = Problem(code=code, what=error.detail, hint="/docs lists the routes.")
    return create_error_response(error.status_code, problem, error.headers)
