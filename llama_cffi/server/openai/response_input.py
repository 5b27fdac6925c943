"""Converts the input items of `/v1/responses` to chat messages."""

import json
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from llama_cffi.chat.fields import CACHE_HINT_KEYS
from llama_cffi.server.openai.common import JsonObject, OpenAIFields
from llama_cffi.server.openai.response_tools import CUSTOM_INPUT_KEY, qualify_name
from llama_cffi.server.protocol import FailFastList


class _InputFields(OpenAIFields):
    # Clients send back entire output items, with their metadata and the values parsed from them.
    ignored_fields = (
        *CACHE_HINT_KEYS,
        *("id", "index", "status", "phase", "caller", "async", "async_", "detail"),
        *("annotations", "logprobs", "parsed", "parsed_arguments"),
    )


class InputTextPart(_InputFields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class InputImagePart(_InputFields):
    type: Literal["input_image"]
    image_url: str


class InputAudioPart(_InputFields):
    type: Literal["input_audio"]
    input_audio: JsonObject


InputPart = Annotated[InputTextPart | InputImagePart | InputAudioPart, Field(discriminator="type")]


class MessageItem(_InputFields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | FailFastList[InputPart]
    name: str | None = None


class ReasoningItem(_InputFields):
    type: Literal["reasoning"]
    content: FailFastList[InputTextPart] | None = None
    summary: FailFastList[InputTextPart] | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        """The full reasoning, or else its summary."""
        full_text = "".join(part.text for part in self.content or ())
        return full_text or "\n\n".join(part.text for part in self.summary or ())

    @model_validator(mode="after")
    def _require_plain_text(self) -> Self:
        if self.encrypted_content and not self.text:
            raise ValueError("encrypted_content cannot be read; send content or summary")
        return self


class FunctionCallItem(_InputFields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomToolCallItem(_InputFields):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({CUSTOM_INPUT_KEY: self.input}, ensure_ascii=False)


class FunctionCallOutputItem(_InputFields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | FailFastList[InputPart]
    name: str | None = None
    namespace: str | None = None


def _get_item_type(item: object) -> str:
    item_type = (
        item.get("type", "message") if isinstance(item, dict) else getattr(item, "type", None)
    )
    return "function_call_output" if item_type == "custom_tool_call_output" else str(item_type)


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomToolCallItem, Tag("custom_tool_call")]
    | Annotated[FunctionCallOutputItem, Tag("function_call_output")],
    Discriminator(_get_item_type),
]


def convert_to_messages(items: str | list[InputItem], instructions: str | None) -> list[JsonObject]:
    messages: list[JsonObject] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    if isinstance(items, str):
        return [*messages, {"role": "user", "content": items}]
    for item in items:
        match item:
            case ReasoningItem() if item.text:
                messages.append({"role": "assistant", "reasoning_content": item.text})
            case MessageItem(role="assistant"):
                turn = _get_assistant_turn(messages, "content", "tool_calls")
                turn |= {"content": _convert_content(item.content), "name": item.name}
            case MessageItem():
                content = _convert_content(item.content)
                messages.append({"role": item.role, "content": content, "name": item.name})
            case FunctionCallItem() | CustomToolCallItem():
                function = {
                    "name": qualify_name(item.namespace, item.name),
                    "arguments": item.arguments,
                }
                tool_calls = _get_assistant_turn(messages).setdefault("tool_calls", [])
                tool_calls.append({"id": item.call_id, "function": function})
            case FunctionCallOutputItem():
                name = item.name and qualify_name(item.namespace, item.name)
                message = {"role": "tool", "tool_call_id": item.call_id, "name": name}
                messages.append(message | {"content": _convert_content(item.output)})
    return messages


def _get_assistant_turn(messages: list[JsonObject], *conflicting_keys: str) -> JsonObject:
    """Return the last assistant message, or append one if that has any of `conflicting_keys`.

    Consecutive reasoning, text and function call items form one chat message.
    """
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or last.keys() & conflicting_keys:
        messages.append({"role": "assistant"})
    return messages[-1]


def _convert_content(content: str | list[InputPart]) -> str | list[JsonObject]:
    return content if isinstance(content, str) else [_convert_part(part) for part in content]


def _convert_part(part: InputPart) -> JsonObject:
    if isinstance(part, InputTextPart):
        return {"type": "text", "text": part.text}
    if isinstance(part, InputImagePart):
        return {"type": "image_url", "image_url": part.image_url}
    return part.model_dump()
