"""Converts chat chunks to the output items and stream events of `/v1/responses`."""

import json
import time
from dataclasses import dataclass, field
from itertools import count

from llama_cffi.chat import ChatChunk, ChatCompletion
from llama_cffi.server.errors import ApiError
from llama_cffi.server.openai.choices import sum_cache_usage
from llama_cffi.server.openai.common import JsonObject, generate_id, serialize_logprobs
from llama_cffi.server.openai.response_tools import CUSTOM_INPUT_KEY, ToolSet
from llama_cffi.tokenizer import Tokenizer

_ID_PREFIXES = {
    "reasoning": "rs_",
    "message": "msg_",
    "function_call": "fc_",
    "custom_tool_call": "ctc_",
}
_TEXT_TYPES = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_CALL_TEXT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}


@dataclass
class _OutputItem:
    item_type: str
    index: int
    id: str
    static_fields: JsonObject
    deltas: list[str] = field(default_factory=list)
    logprobs: list[JsonObject] = field(default_factory=list)
    status: str = "in_progress"

    @property
    def is_tool_call(self) -> bool:
        return self.item_type in _CALL_TEXT_KEYS

    @property
    def text_type(self) -> str:
        """The type of the item's content part, which also names its delta events."""
        return _TEXT_TYPES[self.item_type]

    def get_location(self) -> JsonObject:
        location = {"item_id": self.id, "output_index": self.index}
        return location if self.is_tool_call else location | {"content_index": 0}

    def serialize_content(self) -> JsonObject:
        part: JsonObject = {"type": self.text_type, "text": "".join(self.deltas)}
        if self.item_type == "message":
            part |= {"annotations": [], "logprobs": list(self.logprobs)}
        return part

    def serialize(self) -> JsonObject:
        common_fields = {
            "id": self.id,
            "type": self.item_type,
            "status": self.status,
            **self.static_fields,
        }
        if self.is_tool_call:
            return common_fields | {_CALL_TEXT_KEYS[self.item_type]: "".join(self.deltas)}
        return common_fields | {"content": [self.serialize_content()] if self.deltas else []}


class ResponseBuilder:
    """Accumulates `response`. Each method returns the stream events for its changes."""

    def __init__(self, settings: JsonObject, tokenizer: Tokenizer, tools: ToolSet) -> None:
        self.response: JsonObject = {
            "id": generate_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **settings,
        }
        self._tokenizer, self._tools = tokenizer, tools
        self._items: dict[object, _OutputItem] = {}
        self._pending_logprobs: list[JsonObject] = []  # of tokens whose text is still buffered
        self._sequence_numbers = count()

    def start_response(self) -> list[JsonObject]:
        return [
            self._build_event(name, response=self.response) for name in ("created", "in_progress")
        ]

    def add_chunk(self, chunk: ChatChunk) -> list[JsonObject]:
        events = []
        if chunk.logprobs:
            self._pending_logprobs += serialize_logprobs(chunk.logprobs, self._tokenizer)
        if chunk.reasoning:
            events += self._append_delta("reasoning", "reasoning", chunk.reasoning, summary=[])
        is_empty_response = chunk.completion and not (self._items or chunk.tool_calls)
        if chunk.text or is_empty_response:
            events += self._append_delta("message", "message", chunk.text, role="assistant")
        for tool_call in chunk.tool_calls:
            events += self._add_tool_call(tool_call)
        return events + self._finish_response(chunk.completion) if chunk.completion else events

    def fail_response(self, error: ApiError) -> list[JsonObject]:
        detail = {"code": "server_error", "message": error.message}
        self.response |= {"status": "failed", "error": detail}
        return [self._build_event("failed", response=self.response)]

    def _add_tool_call(self, delta: JsonObject) -> list[JsonObject]:
        key, function, events = delta["index"], delta["function"], []
        if key not in self._items:
            item_type, name_fields = self._tools.describe_call(function["name"])
            events = self._open_item(item_type, key, {"call_id": delta["id"], **name_fields})
        if self._items[key].item_type == "function_call":
            events += self._append_delta("function_call", key, function["arguments"])
        return events

    def _add_custom_inputs(self, result: ChatCompletion) -> list[JsonObject]:
        """Send the input of each complete custom call, which was generated as a JSON string."""
        events = []
        for key, call in enumerate(result.tool_calls):
            if self._items[key].item_type == "custom_tool_call":
                text = json.loads(call["function"]["arguments"])[CUSTOM_INPUT_KEY]
                events += self._append_delta("custom_tool_call", key, text)
        return events

    def _append_delta(
        self, item_type: str, key: object, text: str, **static_fields: object
    ) -> list[JsonObject]:
        events = [] if key in self._items else self._open_item(item_type, key, static_fields)
        item = self._items[key]
        item.deltas.append(text)
        details = item.get_location() | {"delta": text}
        if item_type == "message":
            details["logprobs"] = self._pending_logprobs
            item.logprobs += self._pending_logprobs
        if item_type != "reasoning":
            self._pending_logprobs = []
        return [*events, self._build_event(f"{item.text_type}.delta", **details)]

    def _open_item(
        self, item_type: str, key: object, static_fields: JsonObject
    ) -> list[JsonObject]:
        events = []
        # The reasoning item ends when any other item starts.
        if (reasoning := self._items.get("reasoning")) and reasoning.status == "in_progress":
            events += self._close_item(reasoning, "completed")
        item_id = generate_id(_ID_PREFIXES[item_type])
        item = self._items[key] = _OutputItem(item_type, len(self._items), item_id, static_fields)
        events.append(self._build_item_event("added", item))
        if not item.is_tool_call:
            events.append(self._build_part_event("added", item))
        return events

    def _close_item(self, item: _OutputItem, status: str) -> list[JsonObject]:
        item.status = status
        details, text = item.get_location(), "".join(item.deltas)
        if item.is_tool_call:
            details |= {_CALL_TEXT_KEYS[item.item_type]: text, "name": item.static_fields["name"]}
        else:
            details["text"] = text
        if item.item_type == "message":
            details["logprobs"] = item.logprobs
        events = [self._build_event(f"{item.text_type}.done", **details)]
        if not item.is_tool_call:
            events.append(self._build_part_event("done", item))
        return [*events, self._build_item_event("done", item)]

    def _finish_response(self, result: ChatCompletion) -> list[JsonObject]:
        is_truncated = result.finish_reason == "length"
        status = "incomplete" if is_truncated else "completed"
        if message := self._items.get("message"):
            message.logprobs = serialize_logprobs(result.logprobs, self._tokenizer)
        unfinished = [item for item in self._items.values() if item.status == "in_progress"]
        events = self._add_custom_inputs(result)
        events += [event for item in unfinished for event in self._close_item(item, status)]
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": [item.serialize() for item in self._items.values()],
            "usage": self._serialize_usage(result),
        }
        return [*events, self._build_event(status, response=self.response)]

    def _serialize_usage(self, result: ChatCompletion) -> JsonObject:
        usage = result.usage
        reasoning_tokens = min(
            len(self._tokenizer.encode(result.reasoning)), usage.completion_tokens
        )
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": sum_cache_usage([usage]) | {"cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }

    def _build_item_event(self, event_name: str, item: _OutputItem) -> JsonObject:
        return self._build_event(
            f"output_item.{event_name}", output_index=item.index, item=item.serialize()
        )

    def _build_part_event(self, event_name: str, item: _OutputItem) -> JsonObject:
        details = item.get_location() | {"part": item.serialize_content()}
        return self._build_event(f"content_part.{event_name}", **details)

    def _build_event(self, event_name: str, /, **details: object) -> JsonObject:
        return {
            "type": f"response.{event_name}",
            "sequence_number": next(self._sequence_numbers),
            **details,
        }
