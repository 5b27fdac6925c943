"""llama-server's own routes. Their errors have OpenAI's format."""

from fastapi import APIRouter

from llama_cffi.server.llama_server import completion, infill, properties, tokens
from llama_cffi.server.openai.common import build_error_response
from llama_cffi.server.protocol import ApiProtocol

_router = APIRouter(
    routes=[
        route
        for module in (completion, infill, tokens, properties)
        for route in module.router.routes
    ]
)
protocol = ApiProtocol(_router, build_error_response)
