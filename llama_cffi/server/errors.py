"""Maps exceptions to an HTTP status, code and message, which each protocol then formats."""

import logging
import traceback

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from llama_cffi import errors

logger = logging.getLogger("llama_cffi.server")

_MAX_MESSAGE = 1000

# The first match applies. The library's argument errors subclass ValueError or TypeError.
_ERROR_MAPPINGS: list[tuple[type[Exception] | tuple[type[Exception], ...], int, str]] = [
    (errors.ContextFullError, 400, "context_length_exceeded"),
    (errors.ToolCallError, 400, "invalid_tool_call"),
    (errors.OutputError, 400, "invalid_output"),
    ((ValueError, TypeError), 400, "invalid_request"),
    (errors.SamplingError, 400, "generation_failed"),
    ((errors.LoadError, errors.DownloadError), 503, "model_unavailable"),
    ((errors.ClosedError, errors.CancelledError), 503, "shutting_down"),
    (errors.LlamaError, 500, "generation_failed"),
]


class ApiError(errors.LlamaError):
    """A failed request. Handlers may raise this or any other LlamaError.

    | status | code                                                            |
    |--------|-----------------------------------------------------------------|
    | 400    | invalid_request, context_length_exceeded, generation_failed     |
    | 400    | invalid_tool_call, invalid_output                               |
    | 401    | invalid_api_key                                                 |
    | 403    | forbidden                                                       |
    | 404    | model_not_found, no_route (also with 405)                       |
    | 408    | timeout                                                         |
    | 413    | too_large                                                       |
    | 429    | overloaded                                                      |
    | 500    | generation_failed, internal                                     |
    | 503    | model_unavailable, shutting_down                                |
    """

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        # The message may quote the request, which can be huge or contain lone surrogates.
        self.message = message[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
        super().__init__(self.message)
        self.status = status
        self.code = code
        self.param = param  # the invalid request field, if known

    @classmethod
    def from_exception(cls, error: Exception) -> ApiError:
        """Convert any exception to an ApiError, and log those that are not LlamaErrors."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestValidationError | ValidationError):
            return _convert_validation_error(error)
        if isinstance(error, HTTPException):
            code = "no_route" if error.status_code in (404, 405) else "invalid_request"
            return cls(error.status_code, code, error.detail)
        if isinstance(error, errors.LlamaError):
            status, code = next(
                mapping[1:] for mapping in _ERROR_MAPPINGS if isinstance(error, mapping[0])
            )
            return cls(status, code, str(error))
        # Omit the exception message, which could quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("unexpected %s\n%s", type(error).__name__, frames)
        return cls(500, "internal", "the server failed unexpectedly; its log has the traceback")


def _convert_validation_error(error: RequestValidationError | ValidationError) -> ApiError:
    # Among a union's members, the deepest error is most likely the intended member's.
    detail = max(error.errors(), key=lambda candidate: len(candidate["loc"]))
    if detail["type"] == "json_invalid":
        return ApiError(400, "invalid_request", f"the body is not JSON: {detail['ctx']['error']}")
    location = detail["loc"][isinstance(error, RequestValidationError) :]
    # Pydantic also puts the type names of union members in the location.
    segments = [
        segment for segment in location if not (isinstance(segment, str) and _is_type_name(segment))
    ]
    param = ".".join(map(str, segments)) or None
    reason = "this field is not supported" if detail["type"] == "extra_forbidden" else detail["msg"]
    reason = reason.removeprefix("Value error, ")
    return ApiError(400, "invalid_request", f"{param or 'the body'}: {reason}", param)


def _is_type_name(segment: str) -> bool:
    return "[" in segment or segment[:1].isupper() or segment in ("str", "int", "constrained-str")
