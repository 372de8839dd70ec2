"""Checks the origin, token, rate and body of every request before it reaches a route."""

import asyncio
import ipaddress
import re
import time
from dataclasses import dataclass, field

import msgspec
import structlog
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator import __version__
from orchestrator.api.responses import create_error_response
from orchestrator.api.token_store import ApiToken, TokenStore
from orchestrator.model.rest import VERSION_HEADER, Problem
from orchestrator.model.versions import parse_release
from orchestrator.web.assets import format_script_source, render_index_page

log = structlog.get_logger(__name__)

MAX_BODY_BYTES = 4 * 2**20
REQUESTS_PER_S = 50
REQUEST_BURST = 200

_DAEMON_VERSION = parse_release(__version__)
_READ_METHODS = ("GET", "HEAD")
# The dashboard's static files contain no data, and a browser cannot send a token for them.
_PUBLIC_PATH = re.compile(r"/|/docs|/static/[\w./-]+")
_ESCAPED_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")
_IMPORT_MAP = render_index_page().partition('<script type="importmap">')[2].partition("</script>")[0]
_RESPONSE_HEADERS = [
    (
        b"content-security-policy",
        f"default-src 'none'; script-src 'self' {format_script_source(_IMPORT_MAP)}; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'".encode(),
    ),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (VERSION_HEADER.encode(), __version__.encode()),
]


class _RequestRejectedError(Exception):
    def __init__(self, status: int, code: str, what: str, hint: str = "", **headers: str) -> None:
        response_headers = {name.replace("_", "-"): value for name, value in headers.items()}
        self.response = create_error_response(status, Problem(code=code, what=what, hint=hint), response_headers)


@dataclass
class _RateLimiter:
    """A token bucket."""

    available: float = REQUEST_BURST
    updated_at: float = field(default_factory=time.monotonic)

    def consume_request(self) -> None:
        now = time.monotonic()
        self.available, self.updated_at = (
            min(REQUEST_BURST, self.available + (now - self.updated_at) * REQUESTS_PER_S),
            now,
        )
        if self.available < 1:
            what = f"more than {REQUESTS_PER_S} requests per second"
            raise _RequestRejectedError(429, "rate_limited", what, "Use `wait` instead of polling.", retry_after="1")
        self.available -= 1


class SecurityMiddleware:
    """ASGI middleware for one listener. `tokens` is None for the Unix socket, which file modes protect."""

    def __init__(self, app: ASGIApp, tokens: TokenStore | None, *, token_check_interval_s: float = 1.0) -> None:
        self._token_check_interval_s = token_check_interval_s
        self._app = app
        self._tokens = tokens
        # Unauthenticated requests share one limiter, so they cannot exhaust the limit of a valid token.
        self._anonymous_limiter = _RateLimiter()
        self._token_limiters: dict[str, _RateLimiter] = {}
        self._read_tasks: set[asyncio.Task[object]] = set()

    def cancel_read_requests(self) -> None:
        """Cancel long polls and streams, which would delay shutdown. Clients resume them."""
        for task in self._read_tasks:
            task.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = finished = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started, finished
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [*message["headers"], *_RESPONSE_HEADERS]
                MutableHeaders(scope=message).setdefault("cache-control", "no-store")
            else:
                finished = not message.get("more_body")
            await send(message)

        task = asyncio.current_task()
        assert task
        if scope["method"] in _READ_METHODS:
            self._read_tasks.add(task)
        token_watcher: asyncio.Task[None] | None = None
        try:
            headers = Headers(scope=scope)
            token = self._authorize_request(scope, headers)
            if token and scope["method"] in _READ_METHODS:
                token_watcher = asyncio.create_task(self._cancel_when_token_invalid(token, task))
            await self._app(scope, await _validate_body(scope, headers, receive), send_with_headers)
            return
        except _RequestRejectedError as error:
            response = error.response
        except asyncio.CancelledError:
            task.uncancel()
            problem = Problem(code="stopping", what="the daemon is stopping", hint="Try again.")
            response = create_error_response(503, problem, {"connection": "close", "retry-after": "1"})
            if token_watcher and token_watcher.done():
                response = _create_unauthorized_error().response
        except Exception:
            log.exception("request failed", method=scope["method"], path=scope["path"])
            hint = "The details are in $SLURMSERVE_HOME/service/daemon.log; `slurmserve daemon status` names it."
            response = create_error_response(
                500, Problem(code="internal", what="internal error in the daemon", hint=hint)
            )
        finally:
            self._read_tasks.discard(task)
            if token_watcher:
                token_watcher.cancel()
        if not started:
            await response(scope, receive, send_with_headers)
        elif not finished:
            await send({"type": "http.response.body"})

    async def _cancel_when_token_invalid(self, token: ApiToken, read_task: asyncio.Task[object]) -> None:
        """Cancel a stream or long poll once its token is revoked or expires."""
        assert self._tokens
        await asyncio.sleep(self._token_check_interval_s)
        while token in self._tokens.list_unexpired():
            await asyncio.sleep(self._token_check_interval_s)
        read_task.cancel()

    def _authorize_request(self, scope: Scope, headers: Headers) -> ApiToken | None:
        """Return the request's token, or None if it needs none. Raises _RequestRejectedError."""
        is_public = scope["method"] in _READ_METHODS and _PUBLIC_PATH.fullmatch(scope["path"])
        if not is_public and _is_cross_origin(scope, headers):
            raise _RequestRejectedError(403, "cross_origin", "a page from another origin cannot use this API")
        scope["on_socket"] = self._tokens is None
        scope["may_write"] = True
        if self._tokens is None:
            _check_socket_request(headers)
        elif not is_public:
            return self._authorize_token(scope, headers, self._tokens)
        return None

    def _authorize_token(self, scope: Scope, headers: Headers, tokens: TokenStore) -> ApiToken:
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        token = tokens.find_token(secret.strip()) if scheme.lower() == "bearer" else None
        if token is None:
            self._anonymous_limiter.consume_request()
            raise _create_unauthorized_error()
        self._token_limiters.setdefault(token.digest, _RateLimiter()).consume_request()
        scope["may_write"] = token.scope == "full"
        if scope["method"] not in _READ_METHODS:
            if not scope["may_write"]:
                raise _RequestRejectedError(403, "read_only", "this token is read-only", "Use a full token.")
            log.info("request", method=scope["method"], path=scope["path"], token_name=token.name)
        return token


def _create_unauthorized_error() -> _RequestRejectedError:
    hint = "Create one with `slurmserve token create NAME`, and send `Authorization: Bearer TOKEN`."
    return _RequestRejectedError(401, "unauthorized", "no valid token", hint, www_authenticate="Bearer")


def _is_cross_origin(scope: Scope, headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return headers.get("origin") not in (None, f"{scope['scheme']}://{headers.get('host')}")


def _check_socket_request(headers: Headers) -> None:
    # `ssh -L` can expose the socket to a browser, and so to DNS rebinding.
    host = re.sub(r":\d+$", "", headers.get("host", ""))
    if "." in host and not is_loopback(host):
        raise _RequestRejectedError(403, "cross_origin", "the socket answers only to the host name `localhost`")
    client_version = parse_release(headers.get(VERSION_HEADER, ""))
    if client_version and _DAEMON_VERSION and client_version > _DAEMON_VERSION:
        what = f"the daemon runs {__version__}, which is older than this client"
        hint = "If systemd runs it from another installation, run `slurmserve daemon install` again."
        raise _RequestRejectedError(409, "daemon_outdated", what, hint)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


async def _validate_body(scope: Scope, headers: Headers, receive: Receive) -> Receive:
    """Read the body and return a `receive` that replays it. Reject excess size, NUL and invalid JSON."""
    too_large = _RequestRejectedError(
        413, "too_large", f"the body is over {MAX_BODY_BYTES // 2**20} MiB", connection="close"
    )
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    message: Message = {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    if "\0" in scope["path"] or b"%00" in scope["query_string"] or _ESCAPED_NUL.search(body):
        raise _RequestRejectedError(400, "usage", "the request contains a NUL character")
    try:
        # The standard json module would accept NaN and lone surrogates.
        msgspec.json.decode(body or b"null")
    except (ValueError, RecursionError) as error:
        raise _RequestRejectedError(400, "usage", f"the body is not usable JSON: {error}") from error
    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def replay_body() -> Message:
        return unread.pop() if unread else await receive()

    return replay_body
