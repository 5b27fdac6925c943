"""Validates OpenAI-format messages and converts them to llama.cpp's chat input."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from llama_cffi import checks
from llama_cffi.chat.content import normalize_content
from llama_cffi.chat.escaping import SpecialTokenEscaper
from llama_cffi.chat.fields import CACHE_HINT_KEYS, is_empty, require_fields, require_mapping
from llama_cffi.constraints.json_schema import parse_finite_json
from llama_cffi.errors import ArgumentError

type Message = Mapping[str, Any]

# Each string field, with the aliases that vLLM (reasoning) and Ollama (thinking, tool_name) use.
_STRING_FIELDS = {
    "reasoning_content": ("reasoning_content", "reasoning", "thinking"),
    "name": ("name", "tool_name"),
    "tool_call_id": ("tool_call_id",),
}
_COMMON_KEYS = ("role", "content", "images", "name")
_KEYS_BY_ROLE = {
    "system": _COMMON_KEYS,
    "developer": _COMMON_KEYS,
    "user": _COMMON_KEYS,
    "assistant": (
        *_COMMON_KEYS,
        *_STRING_FIELDS["reasoning_content"],
        *("tool_calls", "refusal", "audio"),
    ),
    "tool": (*_COMMON_KEYS, "tool_name", "tool_call_id"),
}
ROLES = tuple(_KEYS_BY_ROLE)

# Metadata, and values that clients derive from the supported keys.
_IGNORED_MESSAGE_KEYS = (
    *CACHE_HINT_KEYS,
    *("id", "metadata", "annotations", "parsed"),
    *("provider_specific_fields", "extra_content", "reasoning_details", "thinking_blocks"),
)
_IGNORED_CALL_KEYS = (*CACHE_HINT_KEYS, "index", "provider_specific_fields", "extra_content")
_IGNORED_FUNCTION_KEYS = ("index", "parsed_arguments")


def normalize_messages(
    messages: Iterable[Message], escaper: SpecialTokenEscaper
) -> list[dict[str, Any]]:
    if isinstance(messages, Mapping):
        raise checks.make_type_error("messages", "a list of messages", messages)
    message_list = checks.require_list("messages", messages, "messages")
    if not message_list:
        raise ArgumentError("messages is empty")
    return [
        _normalize_message(f"messages[{index}]", message, escaper)
        for index, message in enumerate(message_list)
    ]


def _normalize_message(name: str, value: Any, escaper: SpecialTokenEscaper) -> dict[str, Any]:
    role = checks.require_choice(f"{name}.role", require_mapping(name, value).get("role"), ROLES)
    fields = require_fields(name, value, _KEYS_BY_ROLE[role], _IGNORED_MESSAGE_KEYS)
    message: dict[str, Any] = {
        "origin": name,
        "role": role,
        "content": normalize_content(name, fields, escaper, is_optional=role == "assistant"),
    }
    for field, aliases in _STRING_FIELDS.items():
        texts = {
            key: escaper.escape_text(f"{name}.{key}", fields[key])
            for key in aliases
            if not is_empty(fields.get(key))
        }
        if len(set(texts.values())) > 1:
            raise ArgumentError(f"{name} has different values for {' and '.join(texts)}")
        if texts:
            message[field] = texts.popitem()[1]
    if not is_empty(fields.get("tool_calls")):
        calls = checks.require_list(f"{name}.tool_calls", fields["tool_calls"], "tool calls")
        message["tool_calls"] = [
            _normalize_tool_call(f"{name}.tool_calls[{index}]", call, escaper)
            for index, call in enumerate(calls)
        ]
    return message


def _normalize_tool_call(name: str, value: Any, escaper: SpecialTokenEscaper) -> dict[str, Any]:
    call = require_fields(name, value, ("id", "type", "function"), _IGNORED_CALL_KEYS)
    checks.require_choice(f"{name}.type", call.get("type") or "function", ["function"])
    function = require_fields(
        f"{name}.function", call.get("function"), ("name", "arguments"), _IGNORED_FUNCTION_KEYS
    )
    label, original = f"{name}.function.arguments", function.get("arguments") or "{}"
    arguments = original
    if isinstance(original, str):
        with suppress(ValueError, RecursionError):
            arguments = parse_finite_json(original)
        if not isinstance(arguments, dict):  # a truncated call must not fail every later turn
            arguments = original = {"invalid_json": original}
    escaped = escaper.escape_json(label, require_mapping(label, arguments), keys_are_tags=True)
    # Keep the original serialization where possible, so that the prefix cache still matches.
    is_unchanged = isinstance(original, str) and escaped == arguments
    return {
        "type": "function",
        "id": escaper.escape_text(f"{name}.id", call.get("id") or ""),
        "function": {
            "name": escaper.escape_text(f"{name}.function.name", function.get("name")),
            "arguments": original if is_unchanged else json.dumps(escaped, ensure_ascii=False),
        },
    }
