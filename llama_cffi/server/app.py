"""Assembles the ASGI app from the protocol routers, the metrics route and the static files."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import NoReturn

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route

from llama_cffi.server import anthropic, llama_server, openai, tgi, v0
from llama_cffi.server.errors import ApiError
from llama_cffi.server.middleware import RequestMiddleware
from llama_cffi.server.protocol import ApiProtocol
from llama_cffi.server.request_context import CurrentRequestContext
from llama_cffi.server.settings import Settings
from llama_cffi.server.state import ServerState
from llama_cffi.server.static_files import StaticFileApp

_operations_router = APIRouter(tags=["Operation"])

PROTOCOLS = [
    openai.protocol,
    openai.unversioned_protocol,
    anthropic.protocol,
    llama_server.protocol,
    v0.protocol,
    tgi.protocol,
    ApiProtocol(_operations_router, openai.protocol.build_error_response),
]


def create_app(settings: Settings | None = None) -> FastAPI:
    """Return an ASGI app to run or mount. It needs no lifespan events: models load on first use."""
    state = ServerState(settings or Settings())

    @asynccontextmanager
    async def close_on_shutdown(app: FastAPI) -> AsyncIterator[None]:
        yield
        state.registry.close()

    app = FastAPI(
        title="llama-cffi",
        version=version("llama-cffi"),
        docs_url=None,  # Swagger UI and ReDoc load scripts from a CDN
        redoc_url=None,
        lifespan=close_on_shutdown,
        exception_handlers=dict.fromkeys([HTTPException, RequestValidationError], _raise_api_error),
    )
    app.state.server_state = state
    app.add_middleware(RequestMiddleware, state=state, protocols=PROTOCOLS)
    if state.settings.allowed_origins:
        # Outermost: a preflight request has no API key, and error responses need the headers too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=state.settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    for protocol in PROTOCOLS:
        app.include_router(protocol.router)
    # A mount would also match requests that use the wrong method on a route, hiding the 405.
    app.router.default = static_files = StaticFileApp(state.settings.www)
    app.router.routes.append(Route("/", static_files, methods=["GET"], include_in_schema=False))
    return app


@_operations_router.get("/metrics", response_class=Response)
async def get_metrics(context: CurrentRequestContext) -> Response:
    return Response(generate_latest(context.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _raise_api_error(request: Request, error: Exception) -> NoReturn:
    """Re-raise for the middleware, which uses the protocol's error format instead of FastAPI's."""
    raise ApiError.from_exception(error)
