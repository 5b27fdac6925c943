"""The exceptions that `TextGenClient` raises for a failed request."""

from llama_cffi.errors import LlamaError


class ClientError(LlamaError):
    """A request failed. `status` is the HTTP error status, or None if there was none."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class UnreachableError(ClientError, ConnectionError):
    """The client could not connect to the server."""


class RequestTimeoutError(ClientError, TimeoutError):
    """The server sent no data for `timeout` seconds."""


class ValidationError(ClientError, ValueError):
    """The server rejected the prompt or a parameter."""


class OverloadedError(ClientError):
    """The server's request queue is full. A retry may succeed."""


class GenerationError(ClientError):
    """Generation failed on the server."""


class IncompleteGenerationError(ClientError):
    """The response ended before generation finished."""


class ProtocolError(ClientError):
    """The response does not follow the TGI protocol."""
