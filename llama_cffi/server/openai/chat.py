"""`/v1/chat/completions`."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field
from starlette.responses import Response

from llama_cffi.chat import ChatChunk, ChatCompletion, ChatOptions
from llama_cffi.results import TokenLogprob
from llama_cffi.server.openai.choices import build_envelope, stream_choices, sum_usage
from llama_cffi.server.openai.common import (
    JsonObject,
    OpenAIFields,
    build_field_error,
    router,
    serialize_logprobs,
)
from llama_cffi.server.openai.fields import (
    MAX_MESSAGES,
    ChoiceCount,
    ConversationFields,
    FormatType,
    NamedSchema,
    TokenLimit,
    resolve_format_schema,
)
from llama_cffi.server.protocol import CompactJsonResponse, FailFastList, RequestBody
from llama_cffi.server.request_context import CurrentRequestContext, RequestContext
from llama_cffi.server.timings import serialize_timings
from llama_cffi.tokenizer import Tokenizer


class ChatRequestMessage(RequestBody):
    model_config = ConfigDict(extra="allow")  # `Model.chat` validates the other keys

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[JsonObject] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: FailFastList[JsonObject] | None = None
    tool_call_id: str | None = None


class ResponseFormat(OpenAIFields):
    type: FormatType
    json_schema: NamedSchema | None = None
    definition: JsonObject | None = Field(default=None, alias="schema")  # llama-server's form

    def resolve_schema(self) -> JsonObject | None:
        nested = self.json_schema.definition if self.json_schema else None
        if nested is not None and self.definition not in (None, nested):
            raise build_field_error("response_format", "schema conflicts with json_schema.schema")
        schema = self.definition if nested is None else nested
        return resolve_format_schema(self.type, schema, "response_format")


class ChatRequest(ConversationFields):
    messages: Annotated[FailFastList[ChatRequestMessage], Field(max_length=MAX_MESSAGES)]
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n: ChoiceCount | None = None
    logprobs: bool | None = None
    tools: FailFastList[JsonObject] | None = None
    tool_choice: Literal["none", "auto", "required"] | JsonObject | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    modalities: FailFastList[Literal["text"]] | None = None
    verbosity: str | None = None  # a style hint, which no template reads
    prediction: JsonObject | None = None  # a latency hint that never changes the output

    def build_messages(self) -> list[JsonObject]:
        return [message.model_dump(exclude_none=True) for message in self.messages]

    def build_options(self, context: RequestContext) -> ChatOptions:
        if self.top_logprobs and not self.logprobs:
            raise build_field_error("top_logprobs", "requires logprobs=true")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        options = self.build_chat_options(
            self.build_generate_options(
                context, self.max_tokens, self.max_completion_tokens, logprobs=logprobs
            ),
            schema=self.response_format.resolve_schema() if self.response_format else None,
            effort=self.reasoning_effort,
        )
        return options | {"tools": self.tools, "tool_choice": self.tool_choice}


@router.post("/chat/completions")
async def create_chat_completion(body: ChatRequest, context: CurrentRequestContext) -> Response:
    choice_count, options = body.n or 1, body.build_options(context)
    model = await context.acquire_model_or_substitute(body.model, sequence_count=choice_count)
    messages = body.build_messages()
    streams = [
        await body.start_chat_stream(context, model, messages, options, index)
        for index in range(choice_count)
    ]
    serializers = [_ChatChoiceSerializer(model.tokenizer, index) for index in range(choice_count)]
    if body.stream:
        envelope = build_envelope(context, "chat.completion.chunk", "chatcmpl-")
        sources = [context.iterate_chunks(stream) for stream in streams]
        return stream_choices(body, envelope, sources, serializers, choice_count)
    results = await context.wait_for_results(streams)
    content = {
        "choices": list(
            map(_ChatChoiceSerializer.serialize_result, serializers, results, strict=True)
        ),
        "usage": sum_usage([result.usage for result in results], choice_count),
        "timings": serialize_timings(results[0]),
    }
    return CompactJsonResponse(build_envelope(context, "chat.completion", "chatcmpl-") | content)


class _ChatChoiceSerializer:
    """Serializes one choice of a chat completion, complete or as stream deltas."""

    def __init__(self, tokenizer: Tokenizer, index: int) -> None:
        self._tokenizer, self._index = tokenizer, index
        self._has_sent_role = False

    def serialize_result(self, result: ChatCompletion) -> JsonObject:
        message = result.message | {"refusal": None}
        return self._build_choice({"message": message}, result.logprobs, result.finish_reason)

    def serialize_chunk(self, chunk: ChatChunk) -> JsonObject | None:
        delta_fields = {
            "content": chunk.text,
            "reasoning_content": chunk.reasoning,
            "tool_calls": chunk.tool_calls,
        }
        delta = {name: value for name, value in delta_fields.items() if value}
        if not self._has_sent_role:
            self._has_sent_role = True
            delta = {"role": "assistant", "content": ""} | delta
        if not (delta or chunk.logprobs or chunk.completion):
            return None
        return self._build_choice({"delta": delta}, chunk.logprobs, chunk.finish_reason)

    def serialize_text(self, text: str) -> JsonObject:
        return self._build_choice({"delta": {"content": text}}, None, None)

    def is_plain_text(self, chunk: ChatChunk) -> bool:
        has_other_fields = chunk.reasoning or chunk.tool_calls or chunk.logprobs is not None
        return self._has_sent_role and not has_other_fields

    def _build_choice(
        self, content: JsonObject, entries: list[TokenLogprob] | None, finish_reason: str | None
    ) -> JsonObject:
        logprobs = None
        if entries is not None:
            logprobs = {"content": serialize_logprobs(entries, self._tokenizer), "refusal": None}
        return {
            "index": self._index,
            **content,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }
