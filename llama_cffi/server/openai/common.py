"""The router, error format and serializers that the OpenAI routes share."""

import secrets
from functools import cache
from itertools import islice
from typing import Any, ClassVar

from fastapi import APIRouter
from pydantic import BaseModel, model_validator
from starlette.responses import Response

from llama_cffi.results import TokenLogprob
from llama_cffi.server.errors import ApiError
from llama_cffi.server.event_stream import format_event
from llama_cffi.server.logprobs import clamp_logprob
from llama_cffi.server.protocol import CompactJsonResponse, RequestBody
from llama_cffi.tokenizer import Tokenizer

JsonObject = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class OpenAIFields(RequestBody):
    """Null selects the default, so it is accepted even for an unsupported field."""

    ignored_fields: ClassVar[tuple[str, ...]] = ()  # accepted, because they affect no output

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data, known_names = cls.prepare_fields(data), _get_field_names(cls)
        unknown_names = (
            name
            for name, value in data.items()
            if name not in known_names and name not in cls.ignored_fields and value is not None
        )
        # The error reports only the first unknown field.
        names = [*filter(known_names.__contains__, data), *islice(unknown_names, 1)]
        return {name: data[name] for name in names}

    @classmethod
    def prepare_fields(cls, data: JsonObject) -> JsonObject:
        """Return `data`, which a subclass may convert before unknown fields are looked for."""
        return data


@cache
def _get_field_names(model_class: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model_class.model_fields.items())


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorEnvelope(BaseModel):
    error: ErrorDetail


router = APIRouter(
    prefix="/v1",
    tags=["OpenAI"],
    responses={"4XX": {"model": ErrorEnvelope}, "5XX": {"model": ErrorEnvelope}},
)


def build_error_body(error: ApiError) -> JsonObject:
    default_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    detail = ErrorDetail(message=error.message, type=error_type, param=error.param, code=error.code)
    return ErrorEnvelope(error=detail).model_dump()


def build_error_response(error: ApiError) -> Response:
    return CompactJsonResponse(build_error_body(error), error.status)


def format_error_event(error: ApiError) -> str:
    return format_event(build_error_body(error))


def build_field_error(param: str, reason: str) -> ApiError:
    return ApiError(400, "invalid_request", f"{param}: {reason}", param)


def generate_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def serialize_logprobs(
    entries: list[TokenLogprob] | None, tokenizer: Tokenizer, *, with_ids: bool = False
) -> list[JsonObject]:
    """Return the entries in the format of chat completions and responses."""

    def serialize_entry(entry: TokenLogprob) -> JsonObject:
        return {
            **({"id": entry.token} if with_ids else {}),
            "token": entry.text,
            "logprob": clamp_logprob(entry),
            "bytes": list(tokenizer.piece(entry.token)),
        }

    return [
        serialize_entry(entry) | {"top_logprobs": list(map(serialize_entry, entry.top))}
        for entry in entries or ()
    ]
