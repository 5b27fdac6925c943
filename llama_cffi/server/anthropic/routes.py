"""`/v1/messages` and its token counter."""

from collections.abc import AsyncIterator

from fastapi import APIRouter
from starlette.responses import Response

from llama_cffi.server.anthropic.output import MessageSerializer
from llama_cffi.server.anthropic.request import MessagesRequest
from llama_cffi.server.errors import ApiError
from llama_cffi.server.event_stream import EventStreamResponse, format_event
from llama_cffi.server.model_internals import render_chat_prompt
from llama_cffi.server.openai.common import JsonObject
from llama_cffi.server.openai.fields import check_conversation_length
from llama_cffi.server.protocol import ApiProtocol, CompactJsonResponse
from llama_cffi.server.request_context import CurrentRequestContext

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}

router = APIRouter(prefix="/v1", tags=["Anthropic"])


@router.post("/messages")
async def create_message(body: MessagesRequest, context: CurrentRequestContext) -> Response:
    options = body.build_options(context)
    model = await context.acquire_model_or_substitute(body.model)
    stream = await body.start_chat_stream(context, model, body.build_messages(), options)
    serializer = MessageSerializer(context.model_name, model.n_ctx)
    if not body.stream:
        result = await context.wait_for_result(stream)
        return CompactJsonResponse(serializer.serialize_result(result))

    async def generate_events() -> AsyncIterator[str]:
        yield serializer.format_start()
        async for chunk in context.iterate_chunks(stream):
            if events := serializer.format_chunk(chunk):
                yield events

    return EventStreamResponse(
        [generate_events()], lambda error: format_event(_serialize_error(error), "error")
    )


@router.post("/messages/count_tokens")
async def count_message_tokens(body: MessagesRequest, context: CurrentRequestContext) -> Response:
    options = body.build_options(context)
    model = await context.acquire_model_or_substitute(body.model)

    def count_tokens() -> int:
        check_conversation_length(messages := body.build_messages(), options, None)
        parts, _ = render_chat_prompt(model, messages, options)
        return sum(1 if isinstance(part, int) else part.n_tokens for part in parts)

    return CompactJsonResponse({"input_tokens": await context.run_in_thread(count_tokens)})


def _serialize_error(error: ApiError) -> JsonObject:
    default_type = "invalid_request_error" if error.status < 500 else "api_error"
    # Agents recognize this wording, and then compact their history.
    prefix = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    detail: JsonObject = {
        "type": _ERROR_TYPES.get(error.status, default_type),
        "message": prefix + error.message,
    }
    if error.param == "thread":  # on this code, the SDK's tool runner sends the whole history
        detail["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": detail}


protocol = ApiProtocol(
    router, lambda error: CompactJsonResponse(_serialize_error(error), error.status)
)
