"""Renders and tokenizes conversations. It needs only a tokenizer, not a loaded model."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from llama_cffi.chat import generic_tools
from llama_cffi.chat.adaptation import Messages, adapt_messages, append_to_system_message
from llama_cffi.chat.completeness import find_missing_text, find_missing_tool, get_fingerprint
from llama_cffi.chat.continuation import append_continuation, pop_continued_message
from llama_cffi.chat.escaping import MarkerPrefixMatcher, SpecialTokenEscaper
from llama_cffi.chat.messages import Message, normalize_messages
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.probing import TemplateProbe
from llama_cffi.chat.reply_format import ReplyFormat
from llama_cffi.chat.special_tokens import SpecialTokenIndex
from llama_cffi.chat.template import ChatTemplate, TemplateOutput
from llama_cffi.chat.tool_definitions import ToolDefinitions, adapt_tool_definitions
from llama_cffi.chat.tool_validation import ToolCallValidator
from llama_cffi.checks import INT32_MAX
from llama_cffi.errors import TemplateError
from llama_cffi.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llama_cffi.media import MediaChunk, Projector


@dataclass(frozen=True)
class RenderedConversation:
    """A conversation's prompt, with the data needed to constrain and parse its reply."""

    prompt: list[int | MediaChunk]
    message_boundaries: list[int]  # indexes in `prompt` at which to checkpoint the KV cache
    template_output: TemplateOutput
    reply_format: ReplyFormat
    special_token_index: SpecialTokenIndex
    tool_call_validator: ToolCallValidator


class ChatPromptBuilder:
    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        projector: Projector | None = None,
        n_ctx: int = INT32_MAX,
        *,
        needs_checkpoints: bool = False,
    ) -> None:
        if not re.search(r"\{[{%]", source):
            raise TemplateError(
                "chat_template is not Jinja source; pass its text, not a name or path"
            )
        self.template = ChatTemplate(source, tokenizer)
        self.special_token_index = SpecialTokenIndex(tokenizer)
        self._generic_template = ChatTemplate(generic_tools.FORMAT_TEMPLATE, tokenizer)
        self._probe = TemplateProbe(self.template)
        self._marker_matcher = MarkerPrefixMatcher(self.special_token_index.markers)
        self._projector = projector
        self._n_ctx = n_ctx
        self._needs_checkpoints = needs_checkpoints
        self._renders_response_schema = "DSML" in source and "response_format" in source

    def render_conversation(
        self,
        messages: Iterable[Message],
        options: ResolvedChatOptions,
        schema_text: str | None = None,
    ) -> RenderedConversation:
        tokenizer = self.special_token_index.tokenizer
        escaper = SpecialTokenEscaper(
            tokenizer, self._marker_matcher, self._projector, self._n_ctx, options.cache_salt
        )
        tools = escaper.escape_json("tools", options.tools)
        variables = escaper.escape_json(
            "chat_template_kwargs", self._get_variables(options, schema_text)
        )
        history = normalize_messages(messages, escaper)
        validator = ToolCallValidator(options.callable_tools)

        continued_message = pop_continued_message(history, options)
        history = adapt_messages(history, self._probe)
        is_generic = bool(tools) and not self._probe.supports("tool_calls")
        definitions = self._define_tools(tools, is_generic=is_generic)
        if definitions.system_text:
            history = append_to_system_message(history, definitions.system_text)
        request = {
            "messages": history,
            "tools": definitions.template_tools,
            "enable_thinking": options.reasoning,
            "arguments": variables,
        }
        rendered = self.template.render_prompt(request)
        text = rendered.text
        if missing := find_missing_text(history, text, tools) or find_missing_tool(tools, text):
            raise TemplateError(f"the chat template omits {missing} from the prompt")

        reply_format = ReplyFormat.from_request(self.template, request, rendered.generation_prompt)
        if is_generic:
            reply_format = replace(reply_format, generic_template=self._generic_template)
        output = reply_format.build_output(options, calls_only=options.tool_call_required)
        if continued_message:
            rendered = append_continuation(rendered, continued_message, reply_format)
            output = replace(output, generation_prompt=rendered.generation_prompt)

        prompt = escaper.encode_prompt(rendered.parts)
        boundaries = []
        if self._needs_checkpoints and (offset := _find_last_user_text(history, rendered.text)) > 0:
            prefix_length = len(escaper.encode_parts(rendered.get_prefix(offset)))
            boundaries.append(min(prefix_length, len(prompt) - 1))
        return RenderedConversation(
            prompt, boundaries, output, reply_format, self.special_token_index, validator
        )

    def close(self) -> None:
        self.template.close()
        self._generic_template.close()

    def _get_variables(
        self, options: ResolvedChatOptions, schema_text: str | None
    ) -> dict[str, Any]:
        """Return the template's variables, with the defaults of llama-server."""
        variables: dict[str, Any] = {"preserve_reasoning": True}
        if schema_text and self._renders_response_schema:
            variables["response_format"] = json.loads(schema_text)
        return variables | options.template_kwargs

    def _define_tools(self, tools: list[dict[str, Any]], *, is_generic: bool) -> ToolDefinitions:
        if is_generic:
            return ToolDefinitions([], generic_tools.describe_tools(tools))
        return adapt_tool_definitions(tools, self.template) if tools else ToolDefinitions([], "")


def _find_last_user_text(messages: Messages, prompt: str) -> int:
    """Return the offset in `prompt` of the last user message's text, or -1.

    Templates drop the reasoning of the turns before a new user message, so the next conversation
    shares its prefix only up to here.
    """
    cursor, last_offset = 0, -1
    for message in messages:
        offset = prompt.find(fingerprint := get_fingerprint(message["content"]), cursor)
        if offset >= 0 and message["role"] != "system":
            cursor = offset + len(fingerprint)
            last_offset = offset if message["role"] == "user" else last_offset
    return last_offset
