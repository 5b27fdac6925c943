"""Converts a chat template's markup to annotated text and to tokens."""

import re
from collections.abc import Iterator

from llama_cffi._native import CopyByReference
from llama_cffi.chat.template import NO_TOKEN, AnnotatedText
from llama_cffi.constraints.tokenizer_info import TokenizerInfo
from llama_cffi.tokenizer import Tokenizer


class SpecialTokenIndex(CopyByReference):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._by_text = {text: token for text, token in tokenizer.special_tokens.items() if text}
        self._special_tokens = frozenset(self._by_text.values())
        marker_tokens = tokenizer.marker_tokens
        self.markers = {text: t for text, t in self._by_text.items() if t in marker_tokens}
        """The tokenizer's marker tokens, by their text."""
        self._tokens_by_prefix: dict[bytes, list[int]] = {}
        longest_first = sorted(self._by_text, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def get_annotation(self, token: int) -> int:
        """Return `token` if it is special, else NO_TOKEN."""
        return token if token in self._special_tokens else NO_TOKEN

    def split_markup(self, markup: str) -> Iterator[tuple[bytes, int]]:
        """Yield (piece, token) for each special token, and (bytes, NO_TOKEN) for other text."""
        for text in filter(None, self._pattern.split(markup)):
            yield text.encode(), self._by_text.get(text, NO_TOKEN)

    def annotate_markup(self, markup: str) -> AnnotatedText:
        annotated = AnnotatedText()
        for data, token in self.split_markup(markup):
            annotated.append(data, token)
        return annotated

    def encode_markup(self, markup: str) -> list[int]:
        """Return tokens that decode to exactly `markup`, with no prefix space."""
        tokenizer_info = TokenizerInfo.from_tokenizer(self.tokenizer)
        return tokenizer_info.encode(markup.encode(), allow_markers=True)

    def find_tokens_extending(self, prefix: bytes) -> list[int]:
        """Return the tokens whose pieces have `prefix` as a proper prefix."""
        if prefix not in self._tokens_by_prefix:
            self._tokens_by_prefix[prefix] = [
                token
                for token, piece in enumerate(TokenizerInfo.from_tokenizer(self.tokenizer).pieces)
                if piece.startswith(prefix) and piece != prefix
            ]
        return self._tokens_by_prefix[prefix]
