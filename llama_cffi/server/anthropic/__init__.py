"""Anthropic's Messages API, implemented on chat."""

from llama_cffi.server.anthropic.routes import protocol

__all__ = ["protocol"]
