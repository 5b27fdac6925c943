"""OpenAI's API, and the rerank route that other servers have added to it."""

from fastapi import APIRouter
from fastapi.routing import APIRoute

from llama_cffi.server.openai import chat, completions, embeddings, models, responses  # noqa: F401
from llama_cffi.server.openai.common import build_error_response, router
from llama_cffi.server.protocol import ApiProtocol


def _build_unversioned_router() -> APIRouter:
    """Return the routes without "/v1". `/models/NAME` is omitted: it would hide static files."""
    unversioned = APIRouter(include_in_schema=False)
    for route in router.routes:
        if isinstance(route, APIRoute) and not route.param_convertors:
            path = route.path.removeprefix(router.prefix)
            unversioned.add_api_route(path, route.endpoint, methods=route.methods)
    return unversioned


protocol = ApiProtocol(router, build_error_response)
unversioned_protocol = ApiProtocol(_build_unversioned_router(), build_error_response)
