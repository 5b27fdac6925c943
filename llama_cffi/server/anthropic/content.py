"""Converts the content blocks of Anthropic's messages to chat messages."""

import json
import re
from typing import Annotated, Literal

from pydantic import Field

from llama_cffi.server.openai.common import JsonObject, OpenAIFields
from llama_cffi.server.protocol import FailFastList

# Claude Code starts its system prompt with a checksum of the request, which would make every
# request a prefix cache miss.
_REQUEST_CHECKSUM = re.compile(r"\A(x-anthropic-billing-header:[^\n]{0,200}?cch=)\w+")


class _BlockFields(OpenAIFields):
    # Clients send back entire response blocks, with their metadata and parsed values.
    ignored_fields = ("cache_control", "citations", "caller", "signature", "parsed_output")


class TextBlock(_BlockFields):
    type: Literal["text"]
    text: str


class Base64Source(OpenAIFields):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(OpenAIFields):
    type: Literal["url"]
    url: str


class ImageBlock(_BlockFields):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]


class TextSource(OpenAIFields):
    type: Literal["text"]
    media_type: str | None = None
    data: str


class DocumentBlock(_BlockFields):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None


class ToolReferenceBlock(_BlockFields):
    type: Literal["tool_reference"]
    tool_name: str


class ThinkingBlock(_BlockFields):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(_BlockFields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


PartBlock = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock


class ToolResultBlock(_BlockFields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | FailFastList[Annotated[PartBlock, Field(discriminator="type")]] | None = None
    is_error: bool | None = None


Block = Annotated[
    PartBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class AnthropicMessage(OpenAIFields):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[Block]


def convert_messages(
    system: str | list[TextBlock] | None, messages: list[AnthropicMessage]
) -> list[JsonObject]:
    converted: list[JsonObject] = []
    if system:
        text = system if isinstance(system, str) else "\n\n".join(block.text for block in system)
        converted.append({"role": "system", "content": _REQUEST_CHECKSUM.sub(r"\1", text)})
    for message in messages:
        if isinstance(message.content, str):
            converted.append({"role": message.role, "content": message.content})
        else:
            converted += _convert_blocks(message.role, message.content)
    return converted


def _convert_blocks(role: str, blocks: list[Block]) -> list[JsonObject]:
    """Return a tool message for each result, then one message with the other blocks, if any."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    messages = list(map(_convert_tool_result, results))
    if results and len(results) == len(blocks):
        return messages
    parts = [_convert_part(block) for block in blocks if isinstance(block, PartBlock)]
    message: JsonObject = {"role": role, "content": parts or ""}
    if thoughts := [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if calls := [_convert_call(block) for block in blocks if isinstance(block, ToolUseBlock)]:
        message["tool_calls"] = calls
    return [*messages, message]


def _convert_call(block: ToolUseBlock) -> JsonObject:
    arguments = json.dumps(block.input, ensure_ascii=False)
    return {"id": block.id, "function": {"name": block.name, "arguments": arguments}}


def _convert_tool_result(block: ToolResultBlock) -> JsonObject:
    message = {"role": "tool", "tool_call_id": block.tool_use_id}
    prefix = "Error: " if block.is_error else ""  # chat templates have no error flag
    if not isinstance(block.content, list):
        return message | {"content": prefix + (block.content or "")}
    parts = [{"type": "text", "text": prefix}] if prefix else []
    return message | {"content": [*parts, *map(_convert_part, block.content)] or ""}


def _convert_part(block: PartBlock) -> JsonObject:
    match block:
        case ImageBlock(source=source):
            if isinstance(source, UrlSource):  # `Model.chat` accepts only data URLs
                return {"type": "image_url", "image_url": source.url}
            url = f"data:{source.media_type};base64,{source.data}"
            return {"type": "image_url", "image_url": url}
        case DocumentBlock():
            text = "\n\n".join(filter(None, [block.title, block.context, block.source.data]))
        case ToolReferenceBlock():
            text = block.tool_name
        case TextBlock():
            text = block.text
    return {"type": "text", "text": text}
