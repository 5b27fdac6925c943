"""The result types of `Model.chat` and `Model.chat_stream`. They can be pickled."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llama_cffi.results import FinishReason, Timings, TokenLogprob, Usage, check_output_complete


@dataclass(frozen=True)
class ChatCompletion:
    """The assistant's finished reply."""

    message: dict[str, Any]  # OpenAI-shaped, and ready to append to the conversation
    finish_reason: FinishReason
    tokens: list[int]  # every generated token, including markup
    stop_text: str | None
    seed: int
    usage: Usage
    timings: Timings = field(compare=False)
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob | None] | None
    parse: Callable[[str], Any] | None = field(default=None, compare=False, repr=False)
    is_template_stop: bool = field(default=False, repr=False)  # `stop_text` is the format's own end

    @property
    def text(self) -> str:
        return str(self.message["content"] or "")

    @property
    def reasoning(self) -> str:
        return str(self.message.get("reasoning_content", ""))

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return list(self.message.get("tool_calls", ()))

    @cached_property
    def parsed(self) -> Any:
        """The value for `schema=`; None for a tool call. IncompleteOutputError if truncated."""
        if not self.parse or self.finish_reason == "tool_calls":
            return None
        check_output_complete(self.finish_reason, None if self.is_template_stop else self.stop_text)
        return self.parse(self.text)


@dataclass(frozen=True)
class ChatChunk:
    """The output of one step. All texts can be empty, for example while markup is generated."""

    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # OpenAI-shaped deltas
    tokens: list[int]
    logprobs: list[TokenLogprob] | None = None
    completion: ChatCompletion | None = None  # set on the last chunk only

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None
