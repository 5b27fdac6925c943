"""llm-go's protocol."""

from llama_cffi.server.v0.routes import protocol

__all__ = ["protocol"]
