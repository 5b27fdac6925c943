"""Converts a chat reply to an Anthropic message, or its chunks to stream events."""

import json

from llama_cffi.chat import ChatChunk, ChatCompletion
from llama_cffi.server.event_stream import EventTemplate, format_typed_events
from llama_cffi.server.openai.common import JsonObject, generate_id

# For each block type, the type of its deltas and the key of their text.
_DELTA_FORMATS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageSerializer:
    """Serializes one reply. In a stream, one content block is open at a time."""

    def __init__(self, model_name: str, n_ctx: int) -> None:
        self._n_ctx = n_ctx
        self._empty_message: JsonObject = {
            "id": generate_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        self._block_index = -1
        self._block_type: str | None = None
        self._delta_template: EventTemplate

    def serialize_result(self, result: ChatCompletion) -> JsonObject:
        blocks = [_build_thinking_block(result.reasoning)] if result.reasoning else []
        if result.text or not result.tool_calls:
            blocks.append(_build_text_block(result.text))
        for call in result.tool_calls:
            blocks.append(_build_tool_block(call, json.loads(call["function"]["arguments"])))
        content = {"content": blocks, "usage": _serialize_usage(result)}
        return self._empty_message | content | self._serialize_stop(result)

    def format_start(self) -> str:
        return format_typed_events([{"type": "message_start", "message": self._empty_message}])

    def format_chunk(self, chunk: ChatChunk) -> str:
        # The arguments of the open call precede any text that follows the call.
        events = [self._format_call(call) for call in chunk.tool_calls if "id" not in call]
        if chunk.reasoning:
            if self._block_type != "thinking":
                events.append(self._start_block(_build_thinking_block("")))
            events.append(self._delta_template.format_event(chunk.reasoning))
        if chunk.text:
            if self._block_type != "text":
                events.append(self._start_block(_build_text_block("")))
            events.append(self._delta_template.format_event(chunk.text))
        events += [self._format_call(call) for call in chunk.tool_calls if "id" in call]
        if chunk.completion:
            events.append(self._format_end(chunk.completion))
        return "".join(events)

    def _format_call(self, call: JsonObject) -> str:
        start = self._start_block(_build_tool_block(call, {})) if "id" in call else ""
        return start + self._delta_template.format_event(call["function"]["arguments"])

    def _format_end(self, result: ChatCompletion) -> str:
        has_answer = self._block_type in ("text", "tool_use")
        empty_block = "" if has_answer else self._start_block(_build_text_block(""))
        delta = {"delta": self._serialize_stop(result), "usage": _serialize_usage(result)}
        events = [*self._stop_block(), {"type": "message_delta", **delta}, {"type": "message_stop"}]
        return empty_block + format_typed_events(events)

    def _start_block(self, block: JsonObject) -> str:
        events = self._stop_block()
        self._block_index, self._block_type = self._block_index + 1, block["type"]
        delta_type, key = _DELTA_FORMATS[block["type"]]
        delta = {"type": delta_type, key: EventTemplate.PLACEHOLDER}
        delta_event = self._build_block_event("delta", delta=delta)
        self._delta_template = EventTemplate(delta_event, delta_event["type"])
        return format_typed_events([*events, self._build_block_event("start", content_block=block)])

    def _stop_block(self) -> list[JsonObject]:
        return [self._build_block_event("stop")] if self._block_type else []

    def _build_block_event(self, name: str, **details: object) -> JsonObject:
        return {"type": f"content_block_{name}", "index": self._block_index, **details}

    def _serialize_stop(self, result: ChatCompletion) -> JsonObject:
        stop_sequence = None
        if result.finish_reason == "tool_calls":
            reason = "tool_use"
        elif result.finish_reason == "length":
            is_context_full = result.usage.total_tokens >= self._n_ctx
            reason = "model_context_window_exceeded" if is_context_full else "max_tokens"
        elif result.stop_text is None or result.is_template_stop:
            reason = "end_turn"
        else:
            reason, stop_sequence = "stop_sequence", result.stop_text
        return {"stop_reason": reason, "stop_sequence": stop_sequence}


def _build_thinking_block(text: str) -> JsonObject:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _build_text_block(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _build_tool_block(call: JsonObject, arguments: JsonObject) -> JsonObject:
    return {
        "type": "tool_use",
        "id": call["id"],
        "name": call["function"]["name"],
        "input": arguments,
    }


def _serialize_usage(result: ChatCompletion) -> JsonObject:
    usage = result.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
