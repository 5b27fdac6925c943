"""Ends a prompt inside a final assistant message, so that the reply continues that message."""

import re
from typing import Any

from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.reply_format import PROBE_ANSWER, PROBE_REASONING, ReplyFormat
from llama_cffi.chat.template import RenderedPrompt
from llama_cffi.errors import ArgumentError, TemplateError


def pop_continued_message(
    messages: list[dict[str, Any]], options: ResolvedChatOptions
) -> dict[str, Any] | None:
    """Remove and return the last message, if the reply continues it."""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last or len(messages) == 1:
        obstacle = "messages to end with an assistant message that follows another and has no calls"
    elif options.has_answer_constraint or options.tool_call_required:
        obstacle = "a reply without schema, regex, grammar or a required tool call"
    else:
        return None if options.continue_final_message is False else messages.pop()
    if options.continue_final_message:
        raise ArgumentError(f"continue_final_message=True requires {obstacle}")
    return None


def append_continuation(
    rendered: RenderedPrompt, message: dict[str, Any], reply_format: ReplyFormat
) -> RenderedPrompt:
    """Return `rendered` with a generation prompt that contains the unfinished `message`."""
    texts: dict[str, str] = {
        PROBE_REASONING: message.get("reasoning_content", ""),
        PROBE_ANSWER: message["content"],
    }
    if not any(texts.values()):
        return rendered
    markup = reply_format.render_continuation(has_reasoning=bool(texts[PROBE_REASONING]))
    if not texts[PROBE_ANSWER] and PROBE_REASONING in markup:  # the reasoning is unfinished
        markup = markup[: markup.index(PROBE_REASONING)] + PROBE_REASONING
    if not markup.endswith(tuple(texts)) or not rendered.text.endswith(rendered.generation_prompt):
        raise TemplateError(f"the chat template cannot continue {message['origin']}")
    parts = [
        (texts.get(text, text), text not in texts)
        for text in re.split(f"({PROBE_REASONING}|{PROBE_ANSWER})", markup)
    ]
    prefix = rendered.get_prefix(len(rendered.text) - len(rendered.generation_prompt))
    return RenderedPrompt([*prefix, *parts], "".join(text for text, _ in parts))
