"""The default drafter: proposes what followed the previous occurrence of the last few tokens."""

from collections import deque
from itertools import takewhile
from operator import itemgetter

from llama_cffi.engine.speculative.base import Drafter, DrafterFactory, DraftToken
from llama_cffi.kv_cache.sequence import SequenceState, count_common_tokens

_NGRAM_SIZES = (6, 2)  # the longer n-gram disambiguates occurrences of the shorter one
_MATCH_WINDOW_TOKENS = 64
_HISTORY_TOKENS = 2**14  # of earlier requests, in each of two generations


class NgramIndex:
    """Tokens, with the index of the token that last followed each n-gram."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._continuation_indexes: dict[tuple[object, ...], int] = {}

    def extend(self, tokens: list[int], cache_salt: str) -> None:
        start = len(self.tokens)
        self.tokens += tokens
        for size in _NGRAM_SIZES:
            for index in range(max(start, size), len(self.tokens)):
                self._continuation_indexes[cache_salt, *self.tokens[index - size : index]] = index

    def find_continuation(
        self, suffix: list[int], cache_salt: str, limit: int
    ) -> tuple[int, list[int]]:
        """Return the length of an earlier match of the end of `suffix`, and what followed it."""
        for size in _NGRAM_SIZES:
            if index := self._continuation_indexes.get((cache_salt, *suffix[-size:])):
                preceding = self.tokens[max(0, index - len(suffix)) : index]
                match_length = count_common_tokens(preceding[::-1], suffix[::-1])
                return match_length, self.tokens[index : index + limit]
        return 0, []


class NgramDrafterFactory(DrafterFactory):
    def __init__(self) -> None:
        self.history = deque([NgramIndex()], maxlen=2)

    def create_drafter(self, *, deterministic: bool) -> Drafter:
        return NgramDrafter(self, use_history=not deterministic)

    def add_to_history(self, tokens: list[int], cache_salt: str) -> None:
        if len(self.history[-1].tokens) > _HISTORY_TOKENS:
            self.history.append(NgramIndex())
        # No request has this token, so neither a match nor a draft crosses into the next request.
        self.history[-1].extend([*tokens, -1], cache_salt)


class NgramDrafter(Drafter):
    """A match of length n continues with probability n / (n + prior). The prior is learned."""

    def __init__(self, factory: NgramDrafterFactory, *, use_history: bool) -> None:
        self._factory = factory
        self._use_history = use_history
        self._index = NgramIndex()
        self._prompt_length: int | None = None
        self._last_draft: list[DraftToken] = []
        self._rejection_prior = 2.5

    def propose(self, sequence: SequenceState, limit: int) -> list[DraftToken]:
        suffix, cache_salt = sequence.tokens[-_MATCH_WINDOW_TOKENS:], sequence.cache_salt
        self._index_new_tokens(sequence)
        match_length, tokens = self._index.find_continuation(suffix, cache_salt, limit)
        if 0 < len(tokens) < limit:  # the continuation reaches the end, so the text is periodic
            tokens = (tokens * limit)[:limit]
        for index in self._factory.history if self._use_history else ():
            match_length, tokens = max(
                (match_length, tokens),
                index.find_continuation(suffix, cache_salt, limit),
                key=itemgetter(0),
            )
        self._last_draft = [
            DraftToken(token, length / (length + self._rejection_prior))
            for length, token in enumerate(takewhile(lambda each: each >= 0, tokens), match_length)
        ]
        return self._last_draft

    def close(self, sequence: SequenceState) -> None:
        if self._prompt_length is not None:
            start = max(0, self._prompt_length - _MATCH_WINDOW_TOKENS)
            self._factory.add_to_history(sequence.tokens[start:], sequence.cache_salt)

    def _index_new_tokens(self, sequence: SequenceState) -> None:
        tokens, indexed_count = sequence.tokens, len(self._index.tokens)
        if self._prompt_length is None:
            self._prompt_length = len(tokens)
        if tokens[max(0, indexed_count - 8) : indexed_count] != self._index.tokens[-8:]:
            self._index, self._last_draft = NgramIndex(), []  # the context was shifted
            self._prompt_length = indexed_count = 0
        new_tokens = tokens[indexed_count:]
        # Every draft token updates the prior, even one that the cost model did not verify.
        for token, drafted in zip(new_tokens, self._last_draft, strict=False):
            is_accepted = token == drafted.token
            self._rejection_prior *= 1.3 ** (drafted.acceptance_probability - is_accepted)
            if not is_accepted:
                break
        self._rejection_prior = min(max(self._rejection_prior, 0.3), 30)
        self._index.extend(new_tokens, sequence.cache_salt)
