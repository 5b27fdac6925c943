"""Converts the engine's chunks to chat chunks and to the final chat completion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llama_cffi.chat.parsing import IncrementalReplyParser, MessageDelta
from llama_cffi.chat.results import ChatChunk, ChatCompletion
from llama_cffi.chat.tool_validation import ToolCallValidator
from llama_cffi.errors import ToolCallError
from llama_cffi.results import Chunk, Completion, FinishReason


@dataclass
class ChatOutputProcessor:
    """Processes the output of one chat request."""

    parser: IncrementalReplyParser
    template_stops: list[str]
    parse: Callable[[str], Any] | None
    tool_call_validator: ToolCallValidator
    completion: ChatCompletion | None = None
    # The tokens and characters that `parser` has consumed; None after an interrupt inside it.
    _consumed_counts: tuple[int, int] | None = (0, 0)

    def process_chunk(self, chunk: Chunk) -> ChatChunk:
        if chunk.completion is None:
            delta = self._push_chunk(chunk)
        else:
            delta = self._finish_reply(chunk, chunk.completion)
        return ChatChunk(
            delta.text,
            delta.reasoning,
            delta.tool_calls,
            chunk.tokens,
            chunk.logprobs,
            self.completion,
        )

    def process_completion(self, completion: Completion) -> ChatCompletion:
        """Return the validated reply, parsing `completion` unless its last chunk was processed."""
        if self.completion is None:
            self._finish_reply(Chunk(completion.text, completion.tokens), completion)
        return self.get_validated_completion()

    def get_validated_completion(self) -> ChatCompletion:
        """Return the finished reply. Raise ToolCallError if a call violates its tool's schema."""
        assert self.completion
        for call in self.completion.tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if error := self.tool_call_validator.get_validation_error(name, arguments):
                message = f"the model's call to {name!r} is invalid: {error}"
                raise ToolCallError(message, self.completion)
        return self.completion

    def _push_chunk(self, chunk: Chunk) -> MessageDelta:
        counts, self._consumed_counts = self._consumed_counts, None
        if counts is None:  # the last chunk delivers the rest
            return MessageDelta()
        delta = self.parser.push(chunk.text, chunk.tokens)
        self._consumed_counts = counts[0] + len(chunk.tokens), counts[1] + len(chunk.text)
        return delta

    def _finish_reply(self, last_chunk: Chunk, completion: Completion) -> MessageDelta:
        text, tokens = last_chunk.text, last_chunk.tokens
        counts, self._consumed_counts = self._consumed_counts, None
        if counts != (len(completion.tokens) - len(tokens), len(completion.text) - len(text)):
            self.parser.reset_input()  # an interrupt lost a chunk, so parse the whole output
            text, tokens = completion.text, completion.tokens
        is_template_stop = completion.stop_text in self.template_stops
        matched_user_stop = completion.stop_text is not None and not is_template_stop
        is_truncated = completion.finish_reason == "length" or matched_user_stop
        delta, message, has_incomplete_call = self.parser.finish(
            text, tokens, is_truncated=is_truncated
        )
        finish_reason: FinishReason = completion.finish_reason
        if has_incomplete_call:
            finish_reason = "length"
        elif "tool_calls" in message:
            finish_reason = "tool_calls"
        self.completion = ChatCompletion(
            message=message,
            finish_reason=finish_reason,
            tokens=completion.tokens,
            stop_text=completion.stop_text,
            seed=completion.seed,
            usage=completion.usage,
            timings=completion.timings,
            logprobs=completion.logprobs,
            prompt_logprobs=completion.prompt_logprobs,
            parse=self.parse,
            is_template_stop=is_template_stop,
        )
        return delta
