"""The interface of a protocol module, and the request and response types that they share."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.responses import JSONResponse, Response

from llama_cffi.model import Model
from llama_cffi.server.errors import ApiError

MAX_CHARACTERS_PER_TOKEN = 64
MAX_TEXT_CHARACTERS = 2**22  # for request text that does not have to fit the context
MAX_TOKENIZE_CHARACTERS = 2**21  # the response is more than ten times as large
MAX_FIELDS = 256

# Aliases in request models are plain assignments: pydantic would publish each `type` statement as
# a separate schema in /openapi.json.
Key = TypeVar("Key")
Item = TypeVar("Item")
# Validation stops at the first invalid item. Reporting every item of a long value takes seconds.
FailFastList = Annotated[list[Item], Field(fail_fast=True)]
FailFastDict = Annotated[dict[Key, Item], Field(fail_fast=True)]

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True)
class ApiProtocol:
    """A router, and the error format for every failure on its paths.

    That includes failures before a handler runs: an invalid key, a huge body, a wrong method.
    """

    router: APIRouter
    build_error_response: Callable[[ApiError], Response]


class RequestBody(BaseModel):
    """Base class for request bodies. An unknown field is an error, and no value is coerced."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_field_count(cls, value: Any) -> Any:
        """Bound the time that pydantic spends on the event loop reporting unknown fields."""
        if isinstance(value, dict) and len(value) > MAX_FIELDS:
            raise ValueError(f"the object has more than {MAX_FIELDS} fields")
        return value


class CompactJsonResponse(JSONResponse):
    """Bypasses FastAPI's slow `jsonable_encoder`. ASCII escapes keep lone surrogates encodable."""

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def check_prompt_length(character_count: int, model: Model) -> None:
    """Reject a prompt that is far too long before tokenizing it, which could take seconds."""
    if character_count > MAX_CHARACTERS_PER_TOKEN * model.n_ctx:
        message = f"{character_count:,} characters do not fit the context (n_ctx={model.n_ctx})"
        raise ApiError(400, "context_length_exceeded", message)


def check_text_length(character_count: int, field_name: str) -> None:
    """Like `check_prompt_length`, for text that is only tokenized, truncated or batched."""
    if character_count > MAX_TEXT_CHARACTERS:
        limit = f"{MAX_TEXT_CHARACTERS:,} characters"
        message = f"{field_name} may have up to {limit}, not {character_count:,}"
        raise ApiError(413, "too_large", message)
