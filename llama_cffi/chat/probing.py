"""Detects what a template can render, by rendering short conversations.

llama.cpp's capability flags only say which fields a template reads, not whether they reach the
prompt.
"""

from typing import Any, Literal

from llama_cffi.chat.completeness import find_missing_text
from llama_cffi.chat.template import PROBE_TOOLS, ChatTemplate
from llama_cffi.errors import TemplateError

type Feature = Literal[
    "later_system",
    "content_with_reasoning",
    "repeated_user",
    "repeated_assistant",
    "tool_calls",
    "long_call_ids",
    "parallel_calls",
    "content_with_calls",
    "message_before_calls",
    "user_after_tool",
]

# Each word is a message: a role or "calls", extra fields after "+", and call ids after ":".
_CONVERSATIONS: dict[Feature, str] = {
    "later_system": "system user assistant system user",
    "content_with_reasoning": "user assistant+reasoning user",
    "repeated_user": "user user",
    "repeated_assistant": "user assistant assistant user",
    "tool_calls": "user calls:call00001",
    "long_call_ids": "user calls:call_0123456789-abcdef",
    "parallel_calls": "user calls:call00001,call00002",
    "content_with_calls": "user calls+content+reasoning:call00001 assistant user",
    "message_before_calls": "user assistant calls:call00001 assistant user",
    "user_after_tool": "user calls:call00001 user",
}


class TemplateProbe:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._results: dict[Feature, bool] = {}

    def supports(self, feature: Feature) -> bool:
        if feature not in self._results:
            self._results[feature] = self._run_probe(feature)
        return self._results[feature]

    def _run_probe(self, feature: Feature) -> bool:
        messages = _build_conversation(_CONVERSATIONS[feature])
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and not self._template.capabilities["supports_tool_calls"]:
            return False
        request = {"messages": messages, "tools": PROBE_TOOLS if has_calls else []}
        try:
            return not find_missing_text(messages, self._template.render_prompt(request).text)
        except TemplateError:
            return False


def _build_conversation(description: str) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for index, word in enumerate(description.split()):
        fields, _, ids = word.partition(":")
        role, *extras = fields.split("+")
        message: dict[str, Any] = {"role": role, "content": f"Message{index}"}
        if "reasoning" in extras:
            message["reasoning_content"] = "Reasoning"
        call_ids = ids.split(",") if ids else []
        if call_ids:
            calls = [_build_call(call_id, f"Argument{n}") for n, call_id in enumerate(call_ids)]
            content = message["content"] if "content" in extras else ""
            message |= {"role": "assistant", "content": content, "tool_calls": calls}
        messages.append(message)
        messages += [
            {"role": "tool", "name": "get_probe", "tool_call_id": call_id, "content": f"Result{n}"}
            for n, call_id in enumerate(call_ids)
        ]
    return [message | {"origin": "probe"} for message in messages]


def _build_call(call_id: str, city: str) -> dict[str, Any]:
    function = {"name": "get_probe", "arguments": f'{{"city": "{city}"}}'}
    return {"id": call_id, "type": "function", "function": function}
