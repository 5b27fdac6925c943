"""The /v0 routes. Every response has `error`, which is empty on success."""

from typing import Any

from fastapi import APIRouter, WebSocket
from pydantic import Field
from starlette.responses import Response

from llama_cffi.errors import ArgumentError
from llama_cffi.kv_cache.sequence import MAX_CACHE_SALT_LENGTH
from llama_cffi.model import Model
from llama_cffi.results import Completion
from llama_cffi.server.errors import ApiError
from llama_cffi.server.model_internals import has_encoder
from llama_cffi.server.protocol import (
    ApiProtocol,
    CompactJsonResponse,
    FailFastList,
    RequestBody,
    check_prompt_length,
    check_text_length,
    to_json,
)
from llama_cffi.server.request_context import CurrentRequestContext, RequestContext
from llama_cffi.server.v0.settings import PredictSettings
from llama_cffi.server.v0.stop_patterns import Re2StopSearcher
from llama_cffi.stops import Stop
from llama_cffi.streaming import Stream

router = APIRouter(tags=["llm-go"])


class EncodeRequest(RequestBody):
    model: str | None = None
    text: str


class DecodeRequest(RequestBody):
    model: str | None = None
    tokens: FailFastList[int] | None  # Go serializes a nil slice as null


class PredictRequest(RequestBody):
    model: str | None = None
    text: str | None = None
    tokens: FailFastList[int] | None = None
    settings: PredictSettings | None = None
    cache_salt: str | None = Field(default=None, max_length=MAX_CACHE_SALT_LENGTH)
    stop: FailFastList[str] | str | None = Field(
        default=None, description="Regular expressions in Go's syntax."
    )


@router.get("/v0/models")
async def list_models(context: CurrentRequestContext) -> Response:
    catalog = context.state.catalog
    models = [{"model": name} for name in catalog.list_models()]
    return CompactJsonResponse({"default": catalog.default_name or "", "models": models})


@router.post("/v0/encode")
async def encode_text(body: EncodeRequest, context: CurrentRequestContext) -> Response:
    check_text_length(len(body.text), "text")
    model = await context.acquire_model(body.model)
    return await context.run_in_thread(
        lambda: CompactJsonResponse({"error": "", "tokens": model.encode(body.text)})
    )


@router.post("/v0/decode")
async def decode_tokens(body: DecodeRequest, context: CurrentRequestContext) -> Response:
    model = await context.acquire_model(body.model)
    return await context.run_in_thread(
        lambda: CompactJsonResponse({"error": "", "text": model.decode(body.tokens or ())})
    )


@router.post("/v0/predict")
@router.post("/predict")
async def predict(body: PredictRequest, context: CurrentRequestContext) -> Response:
    completion = await context.wait_for_result(await _start_stream(body, context))
    result = _serialize_completion(body, completion)
    return CompactJsonResponse(result, 400 if result["error"] else 200)


@router.websocket("/v0/predict")
@router.websocket("/predict")
async def stream_prediction(socket: WebSocket, context: CurrentRequestContext) -> None:
    await socket.accept()
    try:
        message = await socket.receive()
        body = PredictRequest.model_validate_json(message.get("bytes") or message.get("text") or "")
        async for chunk in context.iterate_chunks(await _start_stream(body, context)):
            text = chunk.text
            if chunk.completion:
                text += chunk.completion.stop_text or ""
                final_message = _serialize_completion(body, chunk.completion)
            if text or chunk.tokens:
                await socket.send_text(
                    to_json(_build_message("", text, chunk.tokens) | {"end": False})
                )
    except Exception as error:
        final_message = _build_message(ApiError.from_exception(error).message, "", [])
    await socket.send_text(to_json(final_message | {"end": True}))
    await socket.close()


async def _start_stream(body: PredictRequest, context: RequestContext) -> Stream:
    if (body.text and body.tokens) or (body.text is None and body.tokens is None):
        raise ArgumentError("the request must have either text or tokens, but not both")
    model, settings = await context.acquire_model(body.model), body.settings or PredictSettings()
    return await context.start_stream(
        lambda: model.stream(
            _encode_prompt(body, model),
            settings.build_chain(model.tokenizer),
            max_tokens=None if settings.n_predict < 0 else settings.n_predict,
            stop=_build_stops(body.stop, settings),
            grammar=settings.grammar or None,
            schema=settings.json_schema,
            cache_salt=context.derive_cache_salt(body.cache_salt),
        )
    )


def _encode_prompt(body: PredictRequest, model: Model) -> list[int]:
    tokenizer = model.tokenizer
    if body.tokens:
        return tokenizer.with_bos(body.tokens)
    text = body.text or ""
    check_prompt_length(len(text), model)
    if has_encoder(model):
        return tokenizer.encode(text, add_special=True)
    return tokenizer.with_bos(tokenizer.encode(text))  # add_special could also append EOS


def _build_stops(patterns: list[str] | str | None, settings: PredictSettings) -> list[Stop]:
    if patterns is None and settings.stop is None:
        # The default stop would truncate constrained output that contains a newline.
        return [] if settings.grammar or settings.json_schema is not None else ["\n"]
    patterns = [patterns] if isinstance(patterns, str) else patterns or []
    return [*([Re2StopSearcher(patterns)] if patterns else ()), *(settings.stop or ())]


def _serialize_completion(body: PredictRequest, completion: Completion) -> dict[str, Any]:
    """Return the final message. /v0 has no finish reason, so `error` reports a full context."""
    n_predict = body.settings.n_predict if body.settings else -1
    error = ""
    if completion.finish_reason == "length" and len(completion.tokens) != n_predict:
        error = f"the context is full after {completion.usage.total_tokens} tokens"
    return _build_message(error, completion.text + (completion.stop_text or ""), completion.tokens)


def _build_message(error: str, text: str, tokens: list[int]) -> dict[str, Any]:
    return {"error": error, "text": text, "tokens": tokens}


protocol = ApiProtocol(
    router, lambda error: CompactJsonResponse(_build_message(error.message, "", []), error.status)
)
