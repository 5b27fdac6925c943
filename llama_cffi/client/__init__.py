"""A client for any TGI-compatible server. It loads no native code."""

from llama_cffi.client.errors import (
    ClientError,
    GenerationError,
    IncompleteGenerationError,
    OverloadedError,
    ProtocolError,
    RequestTimeoutError,
    UnreachableError,
    ValidationError,
)
from llama_cffi.client.textgen import Answer, TextGenClient

__all__ = [
    "Answer",
    "ClientError",
    "GenerationError",
    "IncompleteGenerationError",
    "OverloadedError",
    "ProtocolError",
    "RequestTimeoutError",
    "TextGenClient",
    "UnreachableError",
    "ValidationError",
]
