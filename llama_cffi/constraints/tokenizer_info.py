"""Per-tokenizer data for constraints: token bytes, exact encoding and compiled grammars."""

import codecs
import re
import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from llama_cffi.constraints.process_local_lock import ProcessLocalLock
from llama_cffi.errors import GrammarError, LlamaError
from llama_cffi.tokenizer import Tokenizer

type TokenMask = NDArray[np.bool_]

_CACHE_SIZE = 32

_instances: weakref.WeakKeyDictionary[Tokenizer, TokenizerInfo] = weakref.WeakKeyDictionary()


class TokenizerInfo:
    """One instance exists for each tokenizer, and it references the tokenizer weakly."""

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> TokenizerInfo:
        return _instances.get(tokenizer) or _instances.setdefault(tokenizer, cls(tokenizer))

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer: Tokenizer = weakref.proxy(tokenizer)
        self.pieces = tokenizer.pieces()
        self._special_tokens_by_piece = {
            piece: token
            for token in tokenizer.special_tokens.values()
            if (piece := self.pieces[token])
        }
        self._special_token_patterns: dict[bool, re.Pattern[bytes]] = {}
        unsuppressed = tokenizer.end_tokens.difference(tokenizer.suppressed_tokens)
        self.end_tokens = sorted(
            tokenizer.end_tokens,
            key=lambda token: (token not in unsuppressed, token != tokenizer.eos, token),
        )
        """The end tokens. A terminated constraint forces the first."""
        if not self.end_tokens:
            raise GrammarError("the vocabulary has no end token, so constrained output cannot end")
        self._lock = ProcessLocalLock()
        self._cache = lru_cache(_CACHE_SIZE)(lambda factory, *arguments: factory(self, *arguments))

    def get_or_create[T](self, factory: Callable[..., T], *arguments: Hashable) -> T:
        """Return `factory(self, *arguments)`, through an LRU cache."""
        with self._lock.get_lock():
            value: T = self._cache(factory, *arguments)
        return value

    def clear_cache(self) -> None:
        self._cache.cache_clear()

    @cached_property
    def marker_tokens(self) -> frozenset[int]:
        """The tokenizer's marker tokens and its end tokens, which never match as text."""
        return self.tokenizer.marker_tokens.union(self.end_tokens)

    def encode(self, data: bytes, *, allow_markers: bool = False) -> list[int]:
        """Return tokens that decode to exactly `data`, preferring the canonical tokenization.

        It never raises: the result ends before the first byte that the vocabulary cannot encode.
        """
        tokens = []
        # Split at special tokens first, since the tokenizer can add or strip a space beside one.
        for segment in filter(None, self._get_special_token_pattern(allow_markers).split(data)):
            token = self._special_tokens_by_piece.get(segment)
            if token is not None and (allow_markers or token not in self.marker_tokens):
                tokens.append(token)
                continue
            segment_tokens = self._encode_canonical(segment)
            segment_tokens += self._encode_greedy(segment[self.count_bytes(segment_tokens) :])
            tokens += segment_tokens
            if self.count_bytes(segment_tokens) < len(segment):
                break
        return tokens

    def count_bytes(self, tokens: list[int]) -> int:
        """Return the total length of the pieces of `tokens`."""
        return sum(len(self.pieces[token]) for token in tokens)

    def is_prefix_of_longer_piece(self, data: bytes) -> bool:
        index = bisect_right(self._sorted_pieces, data)
        return index < len(self._sorted_pieces) and self._sorted_pieces[index].startswith(data)

    def _get_special_token_pattern(self, include_markers: bool) -> re.Pattern[bytes]:
        if include_markers not in self._special_token_patterns:
            pieces = [
                piece
                for piece, token in self._special_tokens_by_piece.items()
                if include_markers or token not in self.marker_tokens
            ]
            pattern = b"|".join(map(re.escape, sorted(pieces, key=len, reverse=True))) or b"(?!)"
            self._special_token_patterns[include_markers] = re.compile(b"(%s)" % pattern)
        return self._special_token_patterns[include_markers]

    def _encode_canonical(self, data: bytes) -> list[int]:
        """Tokenize the complete characters of `data`. Return [] if that does not round-trip."""
        with suppress(LlamaError, UnicodeDecodeError, ReferenceError):
            text, byte_count = codecs.utf_8_decode(data)
            # A leading newline absorbs the prefix space, and rarely merges with what follows.
            prefix = "\n" if self.tokenizer.adds_prefix_space else ""
            tokens = self.tokenizer.encode_parts([(prefix + text, False)])
            tokens = tokens[len(self.tokenizer.encode(prefix)) :]
            if b"".join(self.pieces[token] for token in tokens) == data[:byte_count]:
                return tokens
        return []

    def _encode_greedy(self, data: bytes) -> list[int]:
        """Tokenize `data` by longest match, up to the first byte that no piece matches."""
        tokens, offset = [], 0
        while offset < len(data):
            prefixes = (data[offset : offset + length] for length in range(16, 0, -1))
            piece = next((prefix for prefix in prefixes if prefix in self._tokens_by_piece), None)
            if piece is None:
                break
            tokens.append(self._tokens_by_piece[piece])
            offset += len(piece)
        return tokens

    @cached_property
    def _tokens_by_piece(self) -> dict[bytes, int]:
        markers = self.marker_tokens
        return {piece: token for token, piece in enumerate(self.pieces) if token not in markers}

    @cached_property
    def _sorted_pieces(self) -> list[bytes]:
        return sorted(self.pieces)
