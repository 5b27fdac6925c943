"""Serializes and streams the `choices` responses of completions and chat completions."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from starlette.responses import Response

from llama_cffi.chat import ChatChunk
from llama_cffi.results import Chunk, Usage
from llama_cffi.server.event_stream import EventStreamResponse, EventTemplate, format_event
from llama_cffi.server.openai.common import JsonObject, format_error_event, generate_id
from llama_cffi.server.openai.fields import GenerationFields
from llama_cffi.server.request_context import RequestContext
from llama_cffi.server.timings import serialize_timings


class ChoiceSerializer[AnyChunk](Protocol):
    """Serializes the stream chunks of one choice, in order."""

    def serialize_chunk(self, chunk: AnyChunk) -> JsonObject | None:
        """Return the choice object, or None if `chunk` has nothing to send."""

    def serialize_text(self, text: str) -> JsonObject:
        """Return what `serialize_chunk` would, for a chunk for which `is_plain_text` is True."""

    def is_plain_text(self, chunk: AnyChunk) -> bool:
        """Return whether the choice object of `chunk`, which is not the last, has only its text."""


def build_envelope(context: RequestContext, object_type: str, id_prefix: str) -> JsonObject:
    created = int(time.time())
    return {
        "id": generate_id(id_prefix),
        "object": object_type,
        "created": created,
        "model": context.model_name,
    }


def sum_usage(usages: Sequence[Usage], choices_per_prompt: int) -> JsonObject:
    """Return the total usage. Each prompt counts once, however many choices it has."""
    prompt_tokens = sum(usage.prompt_tokens for usage in usages[::choices_per_prompt])
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": sum_cache_usage(usages, choices_per_prompt),
    }


def sum_cache_usage(usages: Sequence[Usage], choices_per_prompt: int = 1) -> JsonObject:
    """Return the prefix cache hits by tier, and the recomputed tokens of all choices."""
    hits = {
        name: sum(getattr(usage, name) for usage in usages[::choices_per_prompt])
        for name in ("cached_tokens", "host_cached_tokens", "disk_cached_tokens")
    }
    return hits | {"recomputed_tokens": sum(usage.recomputed_tokens for usage in usages)}


def stream_choices[AnyChunk: (Chunk, ChatChunk)](
    body: GenerationFields,
    envelope: JsonObject,
    sources: Sequence[AsyncIterator[AnyChunk]],
    serializers: Sequence[ChoiceSerializer[AnyChunk]],
    choices_per_prompt: int,
) -> Response:
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    envelope = (envelope | {"usage": None}) if include_usage else envelope
    usages: dict[int, Usage] = {}

    async def generate_events(index: int) -> AsyncIterator[str]:
        serializer = serializers[index]
        text_choice = serializer.serialize_text(EventTemplate.PLACEHOLDER)
        text_template = EventTemplate(envelope | {"choices": [text_choice]})
        async for chunk in sources[index]:
            if chunk.completion:
                usages[index] = chunk.completion.usage
                choices = [serializer.serialize_chunk(chunk)]
                timings = serialize_timings(chunk.completion)
                yield format_event(envelope | {"choices": choices, "timings": timings})
            elif chunk.text and serializer.is_plain_text(chunk):
                yield text_template.format_event(chunk.text)
            elif choice := serializer.serialize_chunk(chunk):
                yield format_event(envelope | {"choices": [choice]})

    def format_last_events() -> str:
        usage = sum_usage([usages[index] for index in sorted(usages)], choices_per_prompt)
        usage_event = format_event(envelope | {"choices": [], "usage": usage})
        return (usage_event if include_usage else "") + "data: [DONE]\n\n"

    event_sources = [generate_events(index) for index in range(len(sources))]
    return EventStreamResponse(event_sources, format_error_event, format_last_events)
