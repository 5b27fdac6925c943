"""Splits plain text into chunks whose concatenated tokens equal those of the whole text.

A merge only produces pieces of the vocabulary, so no merge crosses two adjacent characters that
occur together in no piece. That condition is sufficient for SentencePiece. The other algorithms
first pre-tokenize with lookaround regexes, all of which restart at a single space between letters.
"""

import re
from collections.abc import Iterator
from functools import lru_cache, partial

from llama_cffi.tokenizer.vocabulary import NativeVocabulary

MIN_CHUNK_LENGTH = 8192
"""The minimum number of characters in each chunk but the last."""

_ANY_CHARACTER = re.compile(r"(?s).(?=.)")
_WORD_END = re.compile(r"[^\W\d_](?= [^\W\d_])")
# Matches the character before a candidate boundary, by tokenizer.ggml.model. Others are not split.
_BOUNDARY_PATTERNS = {
    "llama": _ANY_CHARACTER,
    "gpt2": _WORD_END,
    "gemma4": _WORD_END,
    "bert": _WORD_END,
}


class TextSplitter:
    def __init__(self, vocabulary: NativeVocabulary) -> None:
        self._vocabulary = vocabulary
        self._boundary_pattern = _BOUNDARY_PATTERNS.get(vocabulary.get_metadata("model") or "")
        self._can_merge = lru_cache(maxsize=4096)(partial(_can_merge, vocabulary))

    def split_text(self, data: bytes) -> Iterator[bytes]:
        if len(data) <= MIN_CHUNK_LENGTH or not self._boundary_pattern:
            yield data
            return
        text, start = data.decode(errors="surrogateescape"), 0
        while start < len(text):
            matches = self._boundary_pattern.finditer(text, start + MIN_CHUNK_LENGTH)
            candidates = (match.end() for match in matches)
            boundaries = (end for end in candidates if not self._can_merge(text[end - 1 : end + 1]))
            end = next(boundaries, len(text))
            yield text[start:end].encode(errors="surrogateescape")
            start = end

    def choose_anchor(self, data: bytes) -> bytes:
        """Return a prefix character that absorbs the prefix space and cannot merge with `data`."""
        first_character = data[:4].decode(errors="replace")[0]
        for anchor in map(chr, range(ord("!"), ord("~") + 1)):
            has_token = self._vocabulary.has_piece(anchor.encode())
            if has_token and not self._can_merge(anchor + first_character):
                return anchor.encode()
        return b"\n"


def _can_merge(vocabulary: NativeVocabulary, character_pair: str) -> bool:
    left, right = (c.encode(errors="surrogateescape") for c in character_pair.replace("▁", " "))
    if vocabulary.kind == "bpe":  # a byte-level piece can contain a partial character
        left, right = left[-1:], right[:1]
    return left + right in vocabulary.joined_pieces
