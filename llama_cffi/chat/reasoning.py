"""Tracks a reply's reasoning block and enforces its token budget."""

import codecs
from collections.abc import Sequence
from typing import Literal

from llama_cffi.chat.special_tokens import SpecialTokenIndex
from llama_cffi.chat.template import TemplateOutput
from llama_cffi.sampling import Candidates, Sampler


class ReasoningTracker:
    """Tracks whether a reply is before, inside or after its leading reasoning block."""

    def __init__(self, output: TemplateOutput) -> None:
        self._start_tag = output.reasoning_start.strip().encode()
        self._end_tags = [end.encode() for end in output.reasoning_ends]
        self._reopening_markup = output.generation_prompt.encode() + output.reasoning_start.encode()
        self._buffer = b""
        self.phase: Literal["before", "inside", "after"] = "before"
        self.closing_bytes = b""
        """The end tag that closed the block, and the rest of the token that completed it."""
        prompt_suffix = output.generation_prompt.encode()
        if self._start_tag:
            _, is_opened, prompt_suffix = prompt_suffix.rpartition(self._start_tag)
        if not self._end_tags or any(end in prompt_suffix for end in self._end_tags):
            self.phase = "after"
        elif not self._start_tag or is_opened:
            self.phase = "inside"

    def push(self, data: bytes) -> None:
        if self.phase == "after":
            return
        text = self._buffer + data
        if self.phase == "before":
            self._buffer = text = _remove_marker_spaces(text.lstrip())
            if not text.startswith(self._start_tag):
                self.phase = "before" if self._start_tag.startswith(text) else "after"
                return
            self.phase, text = "inside", text.removeprefix(self._start_tag)
        if offsets := [text.index(end) for end in self._end_tags if end in text]:
            self.phase, self.closing_bytes = "after", text[min(offsets) :]
        self._buffer = text[-max(map(len, self._end_tags)) :]

    def push_with_reopening(self, data: bytes) -> None:
        """Like `push`, but a later message in the reply can open another block, as in gpt-oss."""
        if self.phase != "after":
            return self.push(data)
        self._buffer = _remove_marker_spaces(self._buffer + data)[-len(self._reopening_markup) :]
        if self._start_tag and self._buffer == self._reopening_markup:
            self.phase, self._buffer = "inside", b""
        return None

    def get_remaining_end_tag(self) -> bytes:
        """Return the bytes that close the block, completing a partial end tag if there is one."""
        completions = (
            (length, end[length:])
            for end in self._end_tags
            for length in range(len(end))
            if self._buffer.endswith(end[:length])
        )
        return max(completions, key=lambda option: option[0])[1]


def _remove_marker_spaces(text: bytes) -> bytes:
    """Remove the space that LLM-jp generates after each marker."""
    return text.replace(b"|> ", b"|>")


class ReasoningBudgetSampler(Sampler):
    """Forces the reasoning end tag once the block has `token_budget` tokens."""

    def __init__(
        self, tracker: ReasoningTracker, token_budget: int, special_tokens: SpecialTokenIndex
    ) -> None:
        self._tracker = tracker
        self._remaining_token_count = token_budget
        self._special_tokens = special_tokens
        self._partial_character = b""

    def forced(self) -> Sequence[int]:
        if (
            self._tracker.phase != "inside"
            or self._remaining_token_count > 0
            or self._partial_character
        ):
            return ()
        return self._special_tokens.encode_markup(self._tracker.get_remaining_end_tag().decode())

    def apply(self, candidates: Candidates) -> None:
        if forced := self.forced():
            candidates.select(forced[0])

    def accept(self, token: int) -> None:
        self._remaining_token_count -= self._tracker.phase == "inside"
        piece = self._special_tokens.tokenizer.piece(token)
        self._tracker.push_with_reopening(piece)
        data = self._partial_character + piece
        self._partial_character = data[codecs.utf_8_decode(data, "replace")[1] :]
