"""`/completion`."""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Annotated, cast

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from llama_cffi.engine.input_processor import GenerateOptions, Prompt
from llama_cffi.model import Model
from llama_cffi.results import Chunk, Completion, TokenLogprob
from llama_cffi.server.event_stream import EventStreamResponse, format_event
from llama_cffi.server.llama_server.tokens import MixedText, count_characters, encode_mixed_text
from llama_cffi.server.openai.common import JsonObject, format_error_event, serialize_logprobs
from llama_cffi.server.openai.fields import ChoiceCount, GenerationFields, TokenLimit
from llama_cffi.server.protocol import CompactJsonResponse, FailFastList, check_prompt_length
from llama_cffi.server.request_context import CurrentRequestContext, RequestContext
from llama_cffi.server.timings import serialize_timings
from llama_cffi.stops import Stop
from llama_cffi.streaming import Stream

router = APIRouter(tags=["llama-server"])


class NativeCompletionFields(GenerationFields):
    ignored_fields = (*GenerationFields.ignored_fields, "t_max_prompt_ms", "sse_ping_interval")

    max_tokens: TokenLimit | None = None
    n_cmpl: ChoiceCount | None = None
    n_indent: Annotated[int, Field(ge=0, le=1000)] | None = None
    return_tokens: bool | None = None
    response_fields: Annotated[FailFastList[str], Field(max_length=256)] | None = None
    t_max_predict_ms: int | None = None  # a latency hint; output never depends on the clock

    def build_options(self, context: RequestContext) -> GenerateOptions:
        options = self.build_generate_options(context, self.max_tokens)
        if self.n_indent:
            stops: list[Stop] = [self.stop] if isinstance(self.stop, str) else [*(self.stop or ())]
            options["stop"] = [*stops, re.compile(rf"\n[ \t]{{0,{self.n_indent - 1}}}\S")]
        return options


class NativeCompletionRequest(NativeCompletionFields):
    prompt: str | Annotated[FailFastList[int | MixedText], Field(min_length=1)]

    @property
    def prompts(self) -> list[MixedText]:
        """A list that has a token id among its items is one prompt; any other is several."""
        if isinstance(self.prompt, str) or (
            any(isinstance(item, int) for item in self.prompt)
            and not any(isinstance(item, list) for item in self.prompt)
        ):
            return [cast(MixedText, self.prompt)]
        return [[item] if isinstance(item, int) else item for item in self.prompt]


@router.post("/completion")
async def create_native_completion(
    body: NativeCompletionRequest, context: CurrentRequestContext
) -> Response:
    encoders = [partial(_encode_prompt, prompt) for prompt in body.prompts]
    return await complete_prompts(body, context, encoders)


async def complete_prompts(
    body: NativeCompletionFields,
    context: RequestContext,
    encoders: Sequence[Callable[[Model], Prompt]],
) -> Response:
    """Return the response for the prompts that `encoders` build on a worker thread."""
    choice_count, options = body.n_cmpl or 1, body.build_options(context)
    sequence_count = len(encoders) * choice_count
    model = await context.acquire_model_or_substitute(body.model, sequence_count=sequence_count)

    def create_stream(index: int) -> Stream:
        prompt = encoders[index // choice_count](model)
        return model.stream(prompt, body.build_sampling(model, index % choice_count), **options)

    streams = [
        await context.start_stream(partial(create_stream, index)) for index in range(sequence_count)
    ]
    serializer = _ResultSerializer(body, model, context.model_name)
    if not body.stream:
        results = await context.wait_for_results(streams)
        objects = [serializer.serialize_result(*pair) for pair in enumerate(results)]
        return CompactJsonResponse(objects[0] if sequence_count == 1 else objects)

    async def generate_events(index: int) -> AsyncIterator[str]:
        async for chunk in context.iterate_chunks(streams[index]):
            if chunk.text or chunk.tokens:
                yield format_event(serializer.serialize_chunk(index, chunk))
            if chunk.completion:
                yield format_event(serializer.serialize_result(index, chunk.completion))

    sources = [generate_events(index) for index in range(sequence_count)]
    return EventStreamResponse(sources, format_error_event)


def _encode_prompt(prompt: MixedText, model: Model) -> Prompt:
    check_prompt_length(count_characters(prompt), model)
    if isinstance(prompt, str):
        return prompt
    return encode_mixed_text(prompt, model.tokenizer, add_special=True, parse_special=True)


class _ResultSerializer:
    def __init__(self, body: NativeCompletionFields, model: Model, model_name: str) -> None:
        self._body, self._model, self._model_name = body, model, model_name

    def serialize_chunk(self, index: int, chunk: Chunk) -> JsonObject:
        content = {"index": index, "content": chunk.text, "tokens": chunk.tokens, "stop": False}
        return content | self._serialize_probabilities(chunk.logprobs)

    def serialize_result(self, index: int, result: Completion) -> JsonObject:
        """Return the response, or a stream's last event, which repeats none of the output."""
        body, usage = self._body, result.usage
        is_cut = result.finish_reason == "length"
        stop_type = "limit" if is_cut else "eos" if result.stop_text is None else "word"
        content = {
            "index": index,
            "content": "" if body.stream else result.text,
            "tokens": result.tokens if body.return_tokens and not body.stream else [],
            "stop": True,
            "model": self._model_name,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "generation_settings": {"seed": result.seed, "n_ctx": self._model.n_ctx},
            "has_new_line": "\n" in result.text,
            "truncated": is_cut and usage.total_tokens >= self._model.n_ctx,
            "stop_type": stop_type,
            "stopping_word": result.stop_text or "",
            "timings": serialize_timings(result),
            **self._serialize_probabilities(None if body.stream else result.logprobs),
        }
        return _select_fields(content, body.response_fields) if body.response_fields else content

    def _serialize_probabilities(self, entries: list[TokenLogprob] | None) -> JsonObject:
        if not entries:
            return {}
        logprobs = serialize_logprobs(entries, self._model.tokenizer, with_ids=True)
        return {"completion_probabilities": logprobs}


def _select_fields(content: JsonObject, paths: list[str]) -> JsonObject:
    """Return the values at `paths`, such as "timings/prompt_n", by path. Skip unknown paths."""
    nested = {
        f"{name}/{key}": item
        for name, value in content.items()
        if isinstance(value, dict)
        for key, item in value.items()
    }
    values = content | nested
    return {path: values[path] for path in paths if path in values}
