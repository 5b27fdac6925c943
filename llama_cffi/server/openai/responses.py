"""`/v1/responses`, implemented on chat. It is stateless: each request has the full history."""

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from llama_cffi.chat import ChatChunk, ChatOptions
from llama_cffi.server.event_stream import EventStreamResponse, format_typed_events
from llama_cffi.server.openai.common import JsonObject, OpenAIFields, router
from llama_cffi.server.openai.fields import (
    MAX_MESSAGES,
    ConversationFields,
    FormatType,
    NamedSchema,
    resolve_format_schema,
)
from llama_cffi.server.openai.response_input import InputItem, convert_to_messages
from llama_cffi.server.openai.response_output import ResponseBuilder
from llama_cffi.server.openai.response_tools import Tool, ToolChoice, ToolSet
from llama_cffi.server.protocol import CompactJsonResponse, FailFastList
from llama_cffi.server.request_context import CurrentRequestContext, RequestContext

_INCLUDE_LOGPROBS = "message.output_text.logprobs"


class TextFormat(NamedSchema):
    type: FormatType


class TextOptions(OpenAIFields):
    format: TextFormat | None = None
    verbosity: str | None = None  # a style hint, which no template reads


class ReasoningOptions(OpenAIFields):
    ignored_fields = ("summary", "generate_summary")  # reasoning is always returned in full

    effort: str | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class ResponseRequest(ConversationFields):
    input: str | Annotated[FailFastList[InputItem], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: FailFastList[Tool] | None = None
    tool_choice: ToolChoice | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: FailFastList[str] | None = None  # all but logprobs concern hosted tools and storage
    max_tool_calls: int | None = None  # limits only hosted tools, which never run
    truncation: Literal["auto", "disabled"] | None = None  # an overflow is an error either way
    background: Literal[False] | None = None

    @property
    def effort(self) -> str | None:
        return self.reasoning.effort if self.reasoning else None


@router.post("/responses")
async def create_response(body: ResponseRequest, context: CurrentRequestContext) -> Response:
    tools = ToolSet(body.tools or [])
    options = _build_options(body, context, tools)
    messages = convert_to_messages(body.input, body.instructions)
    model = await context.acquire_model_or_substitute(body.model)
    stream = await body.start_chat_stream(context, model, messages, options)
    settings = _get_echoed_settings(body) | {
        "model": context.model_name,
        "tools": tools.serialize(),
    }
    builder = ResponseBuilder(settings, model.tokenizer, tools)
    if not body.stream:
        result = await context.wait_for_result(stream)
        tool_calls = [
            tool_call | {"index": index} for index, tool_call in enumerate(result.tool_calls)
        ]
        builder.add_chunk(
            ChatChunk(result.text, result.reasoning, tool_calls, [], result.logprobs, result)
        )
        return CompactJsonResponse(builder.response)

    async def generate_events() -> AsyncIterator[str]:
        yield format_typed_events(builder.start_response())
        async for chunk in context.iterate_chunks(stream):
            if events := builder.add_chunk(chunk):
                yield format_typed_events(events)

    return EventStreamResponse(
        [generate_events()], lambda error: format_typed_events(builder.fail_response(error))
    )


def _build_options(body: ResponseRequest, context: RequestContext, tools: ToolSet) -> ChatOptions:
    schema = None
    if text_format := body.text and body.text.format:
        schema = resolve_format_schema(text_format.type, text_format.definition, "text.format")
    with_logprobs = body.top_logprobs or _INCLUDE_LOGPROBS in (body.include or ())
    logprobs = (body.top_logprobs or 0) if with_logprobs else None
    generate_options = body.build_generate_options(
        context, body.max_output_tokens, logprobs=logprobs
    )
    options = body.build_chat_options(generate_options, schema=schema, effort=body.effort)
    return options | {
        "tools": tools.chat_tools,
        "tool_choice": tools.convert_choice(body.tool_choice),
    }


def _get_echoed_settings(body: ResponseRequest) -> JsonObject:
    """Return the request fields that the response object repeats."""
    values = body.model_dump(by_alias=True, exclude_none=True, exclude={"input", "tools"})
    defaults: JsonObject = {
        **dict.fromkeys(["instructions", "max_output_tokens", "temperature", "top_p"]),
        "metadata": {},
        "parallel_tool_calls": True,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
    }
    return {name: values.get(name, default) for name, default in defaults.items()}
