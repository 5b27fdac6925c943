"""Samplers that activate and combine constraints. Each raises on accepting a forbidden token."""

import contextlib
import re
from collections.abc import Mapping, Sequence

import numpy as np

from llama_cffi.chat.reasoning import ReasoningTracker
from llama_cffi.chat.special_tokens import SpecialTokenIndex
from llama_cffi.chat.template import AnnotatedText
from llama_cffi.constraints import Constraint, Grammar
from llama_cffi.errors import SamplingError, TemplateError
from llama_cffi.sampling import Candidates, Sampler, Setup

_TRIGGER_WINDOW_BYTES = 256  # longer than any trigger match


class UnionSampler(Sampler):
    """Allows the tokens that any branch allows, and drops each branch that rejects a token."""

    def __init__(self, *branches: Sampler) -> None:
        self._branches = list(branches)

    def start(self, setup: Setup) -> None:
        for branch in self._branches:
            branch.start(setup)

    def apply(self, candidates: Candidates) -> None:
        if len(self._branches) == 1:
            return self._branches[0].apply(candidates)
        logits = candidates.by_token()
        union = np.full_like(logits, -np.inf)
        for branch in self._branches:
            with contextlib.suppress(SamplingError):
                branch.apply(branch_candidates := Candidates(logits.copy()))
                np.maximum(union, branch_candidates.by_token(), out=union)
        logits[:] = union
        return None

    def accept(self, token: int) -> None:
        for branch in self._branches.copy():
            try:
                branch.accept(token)
            except SamplingError:
                if len(self._branches) == 1:
                    raise
                self._branches.remove(branch)

    def forced(self) -> Sequence[int]:
        return self._branches[0].forced() if len(self._branches) == 1 else ()

    def _precompute(self) -> None:
        if len(self._branches) == 1:  # among several, a failing branch must not fail the request
            self._branches[0]._precompute()


class ForcedPrefixSampler(Sampler):
    """Forces `tokens`, then delegates to `next_sampler`."""

    def __init__(self, tokens: list[int], next_sampler: Sampler) -> None:
        self._tokens = tokens
        self._next_sampler = next_sampler

    def start(self, setup: Setup) -> None:
        self._next_sampler.start(setup)

    def apply(self, candidates: Candidates) -> None:
        if self._tokens:
            candidates.keep(candidates.ids == self._tokens[0])
        else:
            self._next_sampler.apply(candidates)

    def accept(self, token: int) -> None:
        if not self._tokens:
            self._next_sampler.accept(token)
        elif token == self._tokens[0]:
            self._tokens = self._tokens[1:]
        else:
            raise SamplingError(f"the chat format does not allow token {token} here")

    def forced(self) -> Sequence[int]:
        return self._tokens or self._next_sampler.forced()

    def _precompute(self) -> None:
        if not self._tokens:
            self._next_sampler._precompute()


class ReasoningThenAnswerSampler(Sampler):
    """Allows free reasoning, forces the answer prefix of its end tag, then applies `answer`."""

    def __init__(
        self,
        tracker: ReasoningTracker,
        answer_prefixes: Mapping[str, str],
        answer: Sampler,
        special_tokens: SpecialTokenIndex,
    ) -> None:
        self._tracker = tracker
        self._answer_prefixes = answer_prefixes
        self._next_sampler = answer
        self._special_tokens = special_tokens
        # Any other marker could end the reply, or be parsed as a tool call.
        end_tags = "".join(answer_prefixes)
        other_markers = (
            token for text, token in special_tokens.markers.items() if text not in end_tags
        )
        self._banned_tokens = special_tokens.tokenizer.end_tokens.union(other_markers)

    def start(self, setup: Setup) -> None:
        self._next_sampler.start(setup)

    def apply(self, candidates: Candidates) -> None:
        if self._tracker.phase == "after":
            return self._next_sampler.apply(candidates)
        # Mask the tokens that would span the end tag and the start of the answer.
        remaining_tag = self._tracker.get_remaining_end_tag()
        spanning_tokens = self._special_tokens.find_tokens_extending(remaining_tag)
        candidates.by_token()[[*self._banned_tokens, *spanning_tokens]] = -np.inf
        return None

    def accept(self, token: int) -> None:
        if self._tracker.phase == "after":
            return self._next_sampler.accept(token)
        if token in self._banned_tokens:
            raise SamplingError(f"token {token} is not allowed in reasoning before a constraint")
        self._tracker.push(self._special_tokens.tokenizer.piece(token))
        end_tag = self._tracker.closing_bytes.decode(errors="replace")
        if prefix := self._answer_prefixes.get(end_tag):
            prefix_tokens = self._special_tokens.encode_markup(prefix)
            self._next_sampler = ForcedPrefixSampler(prefix_tokens, self._next_sampler)
        return None

    def forced(self) -> Sequence[int]:
        return self._next_sampler.forced() if self._tracker.phase == "after" else ()

    def _precompute(self) -> None:
        if self._tracker.phase == "after":
            self._next_sampler._precompute()


class SingleCallGrammar(Grammar):
    """A tool call grammar that ends the reply as soon as the first call is complete."""

    _was_incomplete = False  # a grammar that scans prose for a call is complete before the call

    def apply(self, candidates: Candidates) -> None:
        if self._is_call_complete():
            candidates.select(self._tokenizer_info.end_tokens[0])
        else:
            super().apply(candidates)

    def accept(self, token: int) -> None:
        self._was_incomplete = not self.complete
        super().accept(token)

    def forced(self) -> Sequence[int]:
        return self._tokenizer_info.end_tokens[:1] if self._is_call_complete() else super().forced()

    def _is_call_complete(self) -> bool:
        return self._was_incomplete and self.complete


class EagerGrammarSampler(Sampler):
    """Applies a grammar from the first token. Its root rule includes the generation prompt."""

    def __init__(
        self, grammar: Constraint, generation_prompt: str, special_tokens: SpecialTokenIndex
    ) -> None:
        self._grammar = grammar
        self._generation_prompt = generation_prompt
        self._special_tokens = special_tokens

    def start(self, setup: Setup) -> None:
        self._grammar.start(setup)
        try:
            _replay_text(
                self._grammar,
                self._special_tokens.annotate_markup(self._generation_prompt),
                0,
                self._special_tokens,
            )
        except SamplingError as error:
            raise TemplateError(f"the chat template's tool grammar is invalid: {error}") from None

    def apply(self, candidates: Candidates) -> None:
        self._grammar.apply(candidates)

    def accept(self, token: int) -> None:
        self._grammar.accept(token)

    def forced(self) -> Sequence[int]:
        return self._grammar.forced()

    def _precompute(self) -> None:
        self._grammar._precompute()


class LazyGrammarSampler(Sampler):
    """Allows free text until a trigger pattern outside the reasoning activates the grammar."""

    def __init__(
        self,
        grammar: Constraint,
        triggers: list[str],
        tracker: ReasoningTracker,
        special_tokens: SpecialTokenIndex,
    ) -> None:
        self._grammar = grammar
        self._triggers = [re.compile(pattern.rstrip().encode()) for pattern in triggers]
        self._tracker = tracker
        self._special_tokens = special_tokens
        self._text = AnnotatedText()
        self._search_start = 0
        self._is_active = False

    def start(self, setup: Setup) -> None:
        self._grammar.start(setup)

    def apply(self, candidates: Candidates) -> None:
        if self._is_active:
            self._grammar.apply(candidates)

    def accept(self, token: int) -> None:
        if self._is_active:
            return self._grammar.accept(token)
        piece, was_reasoning = (
            self._special_tokens.tokenizer.piece(token),
            self._tracker.phase == "inside",
        )
        self._text.append(piece, self._special_tokens.get_annotation(token))
        self._tracker.push(piece)
        if was_reasoning:  # in some formats the trigger is also a reasoning end tag
            self._search_start = len(self._text) - len(self._tracker.closing_bytes)
        self._search_start = max(self._search_start, len(self._text) - _TRIGGER_WINDOW_BYTES)
        for pattern in self._triggers:
            if not self._is_active and (
                match := pattern.search(self._text.data, self._search_start)
            ):
                self._try_activate(match.start(match.lastindex or 0))
        return None

    def forced(self) -> Sequence[int]:
        return self._grammar.forced() if self._is_active else ()

    def _precompute(self) -> None:
        if self._is_active:
            self._grammar._precompute()

    def _try_activate(self, start: int) -> None:
        try:
            _replay_text(self._grammar, self._text, start, self._special_tokens)
            self._is_active = True
        except SamplingError:  # the trigger's last token continues with text outside the grammar
            self._grammar.reset()
            self._search_start = start + 1


def _replay_text(
    grammar: Constraint, text: AnnotatedText, start: int, special_tokens: SpecialTokenIndex
) -> None:
    """Feed `text[start:]` to `grammar`, with special tokens as ids, which rules can reference."""
    for offset in range(start, len(text)):
        token = text.tokens[offset]
        if token >= 0 and token not in special_tokens.tokenizer.end_tokens:
            grammar.accept_text(bytes(text.data[start:offset]))
            grammar.accept(token)
            start = offset + len(special_tokens.tokenizer.piece(token))
    grammar.accept_text(bytes(text.data[start:]))
