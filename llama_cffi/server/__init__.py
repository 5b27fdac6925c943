"""The HTTP server, which needs the `server` extra. `create_app` returns a plain ASGI app."""

from llama_cffi.server.app import create_app
from llama_cffi.server.settings import Settings

__all__ = ["Settings", "create_app"]
