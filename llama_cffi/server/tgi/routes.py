"""TGI's routes. They serve the default model, or the one that `?model=` names."""

from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Body
from pydantic import Discriminator, Field, Tag
from starlette.responses import Response

from llama_cffi.engine.input_processor import GenerateOptions
from llama_cffi.errors import ArgumentError, LlamaError
from llama_cffi.kv_cache.sequence import MAX_CACHE_SALT_LENGTH
from llama_cffi.model import Model
from llama_cffi.server.catalog import find_projector
from llama_cffi.server.errors import ApiError
from llama_cffi.server.event_stream import EventStreamResponse, format_event
from llama_cffi.server.llama_server import tokens as llama_server_tokens
from llama_cffi.server.protocol import (
    MAX_TOKENIZE_CHARACTERS,
    ApiProtocol,
    CompactJsonResponse,
    RequestBody,
    check_prompt_length,
    check_text_length,
)
from llama_cffi.server.request_context import CurrentRequestContext, RequestContext
from llama_cffi.server.tgi.parameters import MAX_BEST_OF, TgiParameters
from llama_cffi.server.tgi.responses import TgiResponseBuilder
from llama_cffi.stops import MAX_STOPS
from llama_cffi.streaming import Stream
from llama_cffi.tokenizer import Tokenizer

# ApiError.code to TGI's status and error_type. A status of None keeps the ApiError's.
_TGI_ERRORS: dict[str, tuple[int | None, str]] = {
    "invalid_request": (422, "validation"),
    "context_length_exceeded": (422, "validation"),
    "model_not_found": (422, "validation"),
    "too_large": (None, "validation"),
    "generation_failed": (424, "generation"),
    "invalid_output": (424, "generation"),
    "model_unavailable": (None, "generation"),
    "shutting_down": (None, "incomplete_generation"),
    "internal": (None, "incomplete_generation"),
}

router = APIRouter(tags=["TGI"])


class GenerateRequest(RequestBody):
    inputs: str = Field(min_length=1)
    parameters: TgiParameters | None = None
    cache_salt: str | None = Field(default=None, max_length=MAX_CACHE_SALT_LENGTH)
    stream: bool | None = Field(
        default=None, description="Selects the response format on `/` only."
    )


class TokenizeRequest(GenerateRequest):
    inputs: str = Field(max_length=MAX_TOKENIZE_CHARACTERS)


def _get_tokenize_dialect(body: object) -> str:
    return "LlamaServer" if isinstance(body, dict) and "content" in body else "Tgi"


# llama-server has a route of the same name.
AnyTokenizeRequest = Annotated[
    Annotated[TokenizeRequest, Tag("Tgi")]
    | Annotated[llama_server_tokens.TokenizeContentRequest, Tag("LlamaServer")],
    Discriminator(_get_tokenize_dialect),
]


@router.post("/")
async def generate_compat(
    body: GenerateRequest, context: CurrentRequestContext, model: str = ""
) -> Response:
    if body.stream:
        return await _stream_response(body, context, model, full_text=True)
    return CompactJsonResponse([await _generate_response(body, context, model, full_text=True)])


@router.post("/generate")
async def generate(
    body: GenerateRequest, context: CurrentRequestContext, model: str = ""
) -> Response:
    return CompactJsonResponse(await _generate_response(body, context, model, full_text=False))


@router.post("/generate_stream")
async def generate_stream(
    body: GenerateRequest, context: CurrentRequestContext, model: str = ""
) -> Response:
    return await _stream_response(body, context, model, full_text=False)


@router.post("/tokenize")
async def tokenize(
    body: Annotated[AnyTokenizeRequest, Body()], context: CurrentRequestContext, model: str = ""
) -> Response:
    if not isinstance(body, TokenizeRequest):
        return await llama_server_tokens.tokenize_content(body, context, model)
    tokenizer = (await context.acquire_model(model)).tokenizer

    def build_response() -> Response:
        spans = tokenizer.encode_with_offsets(body.inputs, add_special=True, parse_special=True)
        truncate = body.parameters.truncate if body.parameters else None
        del spans[: _count_dropped_tokens(tokenizer, [span.token for span in spans], truncate)]
        data = body.inputs.encode()
        return CompactJsonResponse(
            [
                {
                    "id": token,
                    "text": data[start:stop].decode(errors="ignore"),
                    "start": start,
                    "stop": stop,
                }
                for token, start, stop in spans
            ]
        )

    return await context.run_in_thread(build_response)


@router.get("/health")
@router.get("/v1/health", include_in_schema=False)
async def check_health(context: CurrentRequestContext) -> Response:
    """Load the default model only if none is loaded, so that a probe never evicts a model."""
    if context.state.catalog.default_name and not context.state.registry.loaded_models:
        try:
            await context.acquire_model(None, sequence_count=0)
        except LlamaError as error:
            return CompactJsonResponse(
                {"error": ApiError.from_exception(error).message, "error_type": "healthcheck"}, 503
            )
    return Response()


@router.get("/info")
async def get_info(context: CurrentRequestContext, model: str = "") -> Response:
    n_ctx = (await context.acquire_model(model, sequence_count=0)).n_ctx
    max_requests = context.state.settings.max_requests
    return CompactJsonResponse(
        {
            "model_id": context.model_name,
            "model_sha": None,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": max_requests,
            "max_best_of": min(MAX_BEST_OF, max_requests),
            "max_stop_sequences": MAX_STOPS,
            "max_input_tokens": n_ctx - 1,
            "max_total_tokens": n_ctx,
            "validation_workers": int(context.state.thread_limiter.total_tokens),
            "max_client_batch_size": 1,
            "router": "llama-cffi",
            "version": version("llama-cffi"),
            "sha": None,
            "docker_label": None,
        }
    )


async def _generate_response(
    body: GenerateRequest, context: RequestContext, model_name: str, *, full_text: bool
) -> Any:
    builder, streams = await _start_streams(
        body, context, model_name, full_text=full_text, is_streaming=False
    )
    completions = await context.wait_for_results(streams)
    return await context.run_in_thread(lambda: builder.build_response(completions))


async def _stream_response(
    body: GenerateRequest, context: RequestContext, model_name: str, *, full_text: bool
) -> Response:
    if body.parameters and body.parameters.sequence_count > 1:
        raise ArgumentError("best_of above 1 cannot be streamed")
    if body.parameters and body.parameters.decoder_input_details:
        raise ArgumentError("decoder_input_details cannot be streamed")
    builder, [stream] = await _start_streams(
        body, context, model_name, full_text=full_text, is_streaming=True
    )

    async def iterate_events() -> AsyncIterator[str]:
        async for chunk in context.iterate_chunks(stream):
            yield "".join(map(format_event, builder.build_events(chunk)))

    return EventStreamResponse(
        [iterate_events()], on_error=lambda error: format_event(_serialize_error(error)[0])
    )


async def _start_streams(
    body: GenerateRequest,
    context: RequestContext,
    model_name: str,
    *,
    full_text: bool,
    is_streaming: bool,
) -> tuple[TgiResponseBuilder, list[Stream]]:
    """Start one stream per sequence. `full_text` is the route's `return_full_text` default."""
    parameters = body.parameters or TgiParameters(do_sample=True)
    # For a vision model, TGI treats this Markdown as an image; here it would be read as text.
    if "![](" in body.inputs and find_projector(context.state.catalog.find_model(model_name)):
        raise ArgumentError("inputs has an image, ![](...); use /v1/chat/completions for images")
    model = await context.acquire_model(model_name, sequence_count=parameters.sequence_count)
    prompt = await context.run_in_thread(lambda: _encode_prompt(model, body.inputs, parameters))
    needs_logprobs = is_streaming or parameters.includes_details or parameters.sequence_count > 1
    options: GenerateOptions = {
        "max_tokens": parameters.max_new_tokens or model.n_ctx - len(prompt),
        "stop": parameters.stop,
        "cache_salt": context.derive_cache_salt(body.cache_salt),
        "logprobs": (parameters.top_n_tokens or 0) if needs_logprobs else None,
        "prompt_logprobs": 0 if parameters.decoder_input_details else None,
    }
    if parameters.grammar:
        options |= parameters.grammar.build_options()
    if parameters.adapter_id:
        options["adapters"] = [await context.load_adapter(parameters.adapter_id)]
    streams = [
        await context.start_stream(
            lambda: model.stream(prompt, parameters.build_chain(model.n_ctx), **options)
        )
        for _ in range(parameters.sequence_count)
    ]
    if parameters.return_full_text is not None:
        full_text = parameters.return_full_text
    return TgiResponseBuilder(model, parameters, prompt, body.inputs if full_text else ""), streams


def _encode_prompt(model: Model, inputs: str, parameters: TgiParameters) -> list[int]:
    if parameters.truncate:
        check_text_length(len(inputs), "inputs")
    else:
        check_prompt_length(len(inputs), model)
    tokens = model.encode(inputs, add_special=True, parse_special=True)
    del tokens[: _count_dropped_tokens(model.tokenizer, tokens, parameters.truncate)]
    new_token_count = parameters.max_new_tokens or 1
    if len(tokens) + new_token_count > model.n_ctx:
        raise ArgumentError(
            f"inputs ({len(tokens)} tokens) and max_new_tokens ({new_token_count}) do not fit "
            f"n_ctx={model.n_ctx}; lower max_new_tokens, or set truncate"
        )
    return tokens


def _count_dropped_tokens(tokenizer: Tokenizer, tokens: list[int], truncate: int | None) -> int:
    """Return how many leading tokens to drop: a duplicate BOS, or those beyond `truncate`."""
    kept_count = len(tokenizer.deduplicate_bos(tokens) if tokenizer.adds_bos else tokens)
    return len(tokens) - min(kept_count, truncate or kept_count)


def _serialize_error(error: ApiError) -> tuple[dict[str, str], int]:
    status, error_type = _TGI_ERRORS.get(error.code, (None, error.code))
    return {"error": error.message, "error_type": error_type}, status or error.status


protocol = ApiProtocol(router, lambda error: CompactJsonResponse(*_serialize_error(error)))
