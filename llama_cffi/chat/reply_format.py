"""Derives a reply's parser and grammar from a short conversation, not from the whole prompt."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from llama_cffi.chat.generic_tools import GenericToolParser
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.template import PROBE_MESSAGES, PROBE_TOOLS, ChatTemplate, TemplateOutput
from llama_cffi.chat.tool_grammar import build_tool_format
from llama_cffi.errors import TemplateError

# Placeholder texts that are rendered and parsed to discover a format's markup.
PROBE_REASONING, PROBE_ANSWER = "Pondering", "Replying"


@dataclass(frozen=True)
class ReplyFormat:
    template: ChatTemplate
    request: dict[str, Any]
    generic_template: ChatTemplate | None = None  # set if `template` has no tool call format

    @classmethod
    def from_request(
        cls, template: ChatTemplate, request: dict[str, Any], generation_prompt: str
    ) -> Self:
        """Shorten `request` as far as its generation prompt stays the same."""
        if request["tools"]:
            # A template variable hides the real schemas, which only the grammar needs.
            arguments = request["arguments"] | {"tools": PROBE_TOOLS}
            request = request | {"tools": [], "arguments": arguments}
        for messages in _iterate_short_conversations(request["messages"]):
            with suppress(TemplateError):
                candidate = request | {"messages": messages}
                if template.render(candidate).generation_prompt == generation_prompt:
                    return cls(template, candidate)
        return cls(template, request)

    def render_variant(self, **changes: Any) -> TemplateOutput:
        return self.template.render(self.request | changes)

    def render_continuation(self, *, has_reasoning: bool) -> str:
        """Return the generation prompt that continues a message with the placeholder texts."""
        message = {"role": "assistant", "content": PROBE_ANSWER}
        if has_reasoning:
            message["reasoning_content"] = PROBE_REASONING
        messages = [*self.request["messages"], message]
        return self.render_variant(messages=messages, continue_final_message=True).generation_prompt

    def build_output(self, options: ResolvedChatOptions, *, calls_only: bool) -> TemplateOutput:
        """Return the parser and the grammar for `options.callable_tools`."""
        if not options.callable_tools:
            return self.render_variant()
        template, request = self.template, self.request
        if self.generic_template:
            template, request = self.generic_template, {"messages": PROBE_MESSAGES}
        request = request | {
            "tool_choice": "required" if calls_only else "auto",
            "calls_only": calls_only,
            "parallel_tool_calls": options.parallel_tool_calls,
        }
        calls = build_tool_format(
            options.callable_tools, lambda tools: template.render(request | {"tools": tools})
        )
        if not self.generic_template:
            return calls
        reply = self.render_variant()
        parser = GenericToolParser(reply.parser, calls.parser)
        return replace(reply, grammar=calls.grammar, triggers=calls.triggers, parser=parser)


def _iterate_short_conversations(messages: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    yield PROBE_MESSAGES
    # The generation prompt can also depend on the system message and on a final tool result.
    system = messages[:1] if messages[0]["role"] == "system" else []
    tail_start = max((i for i, m in enumerate(messages) if m["role"] != "tool"), default=0)
    tail = messages[tail_start:]
    yield [*system, *(PROBE_MESSAGES if tail[0]["role"] == "assistant" else ()), *tail]
