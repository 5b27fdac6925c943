"""Converts a row's completion or error to a JSON-serializable dict."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from llama_cffi.batch.rows import BatchRow
from llama_cffi.chat import ChatCompletion
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.engine.input_processor import GenerateOptions
from llama_cffi.errors import IncompleteOutputError, LlamaError, SamplingError
from llama_cffi.kv_cache.manager import NotANumberError
from llama_cffi.model import Model
from llama_cffi.results import Completion, TokenLogprob
from llama_cffi.sampling import Sampling

type RowResult = dict[str, Any]  # for a failed row, the only key is "error"

_MAX_ERROR_LENGTH = 500
_ROW_ERRORS = ValueError, TypeError, SamplingError, NotANumberError, IncompleteOutputError


@dataclass
class PendingRow:
    result: RowResult | None = None  # None until the row finishes


def serialize_completion(completion: Completion | ChatCompletion, *, has_schema: bool) -> RowResult:
    result: RowResult = {"text": completion.text}
    if isinstance(completion, ChatCompletion):
        result["message"] = completion.message
    if has_schema:
        result["parsed"] = _get_parsed_json(completion)
    for name in ("logprobs", "prompt_logprobs"):
        if (tokens := getattr(completion, name)) is not None:
            result[name] = [token and _serialize_logprob(token) for token in tokens]
    return result | {
        "finish_reason": completion.finish_reason,
        "usage": {
            "prompt_tokens": completion.usage.prompt_tokens,
            "completion_tokens": completion.usage.completion_tokens,
        },
    }


def check_defaults(model: Model, sampling: Sampling, kind: str, defaults: dict[str, Any]) -> None:
    """Raise if `sampling` or `defaults` would fail every row of `kind`. Nothing is computed."""
    row = BatchRow.from_mapping({kind: ()}, defaults)
    if kind == "embed":
        model.embed([], **row.options)
        return
    sampling, options = row.split_options(sampling)
    ResolvedChatOptions(options)
    generate_options: Any = {
        k: v for k, v in options.items() if k in GenerateOptions.__annotations__
    }
    model.stream([0], sampling, **generate_options).close()


def build_error_result(error: LlamaError) -> RowResult:
    """Return the result of a row that caused `error`.

    Re-raise an error that the row did not cause, so that the job stops and can retry the row.
    """
    if not isinstance(error, _ROW_ERRORS):
        raise error
    return {"error": sanitize_message(str(error).replace("texts[0]", "the text"))}


def sanitize_message(message: str) -> str:
    """Return `message` as one short line that is safe to print: it may quote the row."""
    message = " ".join(message.split())
    if len(message) > _MAX_ERROR_LENGTH:
        message = f"{message[:_MAX_ERROR_LENGTH]}..."
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "\ufffd", message)


def _get_parsed_json(completion: Completion | ChatCompletion) -> Any:
    """Return the validated output as plain JSON, even if the schema is a Python type."""
    return None if completion.parsed is None else json.loads(completion.text)


def _serialize_logprob(token: TokenLogprob) -> dict[str, Any]:
    logprob = token.logprob if math.isfinite(token.logprob) else None  # JSON has no infinity
    entry: dict[str, Any] = {"token": token.token, "text": token.text, "logprob": logprob}
    if token.top:
        entry["top"] = list(map(_serialize_logprob, token.top))
    return entry
