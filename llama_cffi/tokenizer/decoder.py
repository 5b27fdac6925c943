"""Incremental detokenization."""

import codecs

from llama_cffi import checks
from llama_cffi.tokenizer.vocabulary import Attribute, NativeVocabulary

CONTROL_OR_UNKNOWN = Attribute.CONTROL | Attribute.UNKNOWN
"""Attributes of the tokens that `special=False` omits and that only `parse_special` matches."""


class PieceCache(dict[int, bytes]):
    """Maps token ids to pieces, fetching each on first access."""

    def __init__(self, vocabulary: NativeVocabulary) -> None:
        self.vocabulary = vocabulary

    def __missing__(self, token: int) -> bytes:
        checks.require_integer("token", token, high=self.vocabulary.size - 1)
        piece = self[token] = self.vocabulary.get_piece(token)
        return piece


class Decoder:
    """Detokenizes a stream of tokens. Use each decoder on one thread at a time."""

    def __init__(self, pieces: PieceCache, continuation: bool, special: bool) -> None:
        self._pieces = pieces
        self._vocabulary = pieces.vocabulary
        self._include_special = special
        self._strip_space = not continuation and self._vocabulary.prefix_at_start
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """Return the text that `token` completes. A partial UTF-8 character is buffered."""
        self._vocabulary.check_open()
        if type(token) is not int:
            token = checks.require_integer("token", token)
        piece = self._pieces[token]
        if attributes := self._vocabulary.special_tokens.get(token):
            self._strip_space = self._vocabulary.prefix_after_special
            if attributes & CONTROL_OR_UNKNOWN and not self._include_special:
                return ""
        elif self._strip_space:
            self._strip_space = False
            piece = piece.removeprefix(b" ")
        return self._utf8_decoder.decode(piece)

    def flush(self) -> str:
        """End the stream, and return U+FFFD if a partial character is buffered."""
        return self._utf8_decoder.decode(b"", final=True)
