"""ASGI middleware for access control, limits, cancellation, error responses and metrics."""

import asyncio
import time
from collections.abc import Sequence

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from llama_cffi.server import access
from llama_cffi.server.connection import STATUS_CLIENT_CLOSED_REQUEST, ClientConnection
from llama_cffi.server.errors import ApiError
from llama_cffi.server.protocol import ApiProtocol
from llama_cffi.server.request_context import SCOPE_KEY, RequestContext
from llama_cffi.server.state import ServerState

_CLOSE_POLICY_VIOLATION = 1008


class RequestMiddleware:
    """A path that no protocol routes gets the error format of `protocols[0]`."""

    def __init__(self, app: ASGIApp, state: ServerState, protocols: Sequence[ApiProtocol]) -> None:
        self._app, self._state, self._protocols = app, state, protocols

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()
        protocol, route = self._match_route(scope)
        connection = ClientConnection(receive, send, self._state.settings)
        scope = {**scope, SCOPE_KEY: (context := RequestContext(self._state))}
        try:
            with connection.cancel_scope:
                try:
                    await self._handle_request(scope, connection, route)
                except Exception as error:
                    await _send_error(scope, connection, protocol, ApiError.from_exception(error))
        finally:
            context.close()
            metrics, label = self._state.metrics, route or "other"
            status = connection.final_status or STATUS_CLIENT_CLOSED_REQUEST
            metrics.request_count.labels(label, status).inc()
            metrics.request_seconds.labels(label).observe(time.perf_counter() - start_time)

    async def _handle_request(
        self, scope: Scope, connection: ClientConnection, route: str | None
    ) -> None:
        request, settings = HTTPConnection(scope), self._state.settings
        access.check_request_source(request, settings)
        # An unrouted GET is for a static file, such as the page that prompts for the key.
        if scope.get("method") not in ("GET", "HEAD") or route not in (
            None,
            "/health",
            "/v1/health",
        ):
            scope[SCOPE_KEY].api_key = access.authenticate(request, settings)
        receive = connection.receive_websocket_message
        if scope["type"] == "http":
            await connection.read_body(request.headers.get("content-length", ""))
            # `curl -d` labels JSON as form data. The Origin check rejects real cross-site forms.
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            receive = connection.receive
        disconnect_task = asyncio.create_task(connection.watch_for_disconnect())
        try:
            await self._app(scope, receive, connection.send)
        finally:
            disconnect_task.cancel()

    def _match_route(self, scope: Scope) -> tuple[ApiProtocol, str | None]:
        """Return the path's protocol, and its route pattern if the method matches too."""
        path_protocol = self._protocols[0]
        for protocol in self._protocols:
            for route in protocol.router.routes:
                match, _ = route.matches(scope)
                if match is Match.FULL:
                    return protocol, getattr(route, "path", "")
                if match is Match.PARTIAL:
                    path_protocol = protocol
        return path_protocol, None


async def _send_error(
    scope: Scope, connection: ClientConnection, protocol: ApiProtocol, error: ApiError
) -> None:
    if scope["type"] == "http":
        if connection.status is None:
            await _build_error_response(protocol, error)(scope, connection.receive, connection.send)
    elif not connection.response_complete:  # before the handshake, this becomes a 403
        connection.status = connection.status or 403
        await connection.send(
            {"type": "websocket.close", "code": _CLOSE_POLICY_VIOLATION, "reason": error.code}
        )


def _build_error_response(protocol: ApiProtocol, error: ApiError) -> Response:
    response = protocol.build_error_response(error)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.status == 429:
        response.headers["Retry-After"] = "1"
    return response
