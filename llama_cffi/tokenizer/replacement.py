"""Replaces the characters that llama.cpp's BPE tokenizer would silently drop with U+FFFD.

Only BPE drops a byte that has no token. SentencePiece fails, and the other algorithms emit the
unknown token.
"""

from array import array
from functools import lru_cache, partial

from llama_cffi.errors import TokenizerError
from llama_cffi.tokenizer.vocabulary import NativeVocabulary

REPLACEMENT_CHARACTER = "\ufffd"

# Contains every byte value of UTF-8. The continuation bytes are in unassigned code points, so that
# they are also found missing in a vocabulary of whole characters without byte fallback.
_PROBE_CODE_POINTS = (
    *range(0x80),
    *range(0x80, 0x800, 0x40),
    0x800,
    *range(0x1000, 0x10000, 0x1000),
    *(0x10000, 0x40000, 0x80000, 0x100000),
    *range(0xE0080, 0xE00C0),
)
_PROBE = "".join(map(chr, _PROBE_CODE_POINTS)).encode()


class MissingCharacterReplacer:
    def __init__(self, vocabulary: NativeVocabulary) -> None:
        self._is_dropped = lru_cache(maxsize=4096)(partial(_is_dropped, vocabulary))
        self._dropped_bytes = b""
        if vocabulary.kind == "bpe":  # one probe is far cheaper than listing all pieces
            self._dropped_bytes = bytes(set(_PROBE) - set(_round_trip(vocabulary, _PROBE)))

    def may_need_replacement(self, data: bytes) -> bool:
        dropped = self._dropped_bytes
        return bool(dropped) and len(data.translate(None, dropped)) < len(data)

    def replace_missing(self, data: bytes) -> bytes:
        """Return `data` with U+FFFD for each dropped character, or raise if it is dropped too."""
        if not self.may_need_replacement(data):
            return data
        text = data.decode(errors="surrogateescape")
        missing = [
            character
            for character in set(text)
            if self.may_need_replacement(character.encode(errors="ignore"))
            and self._is_dropped(character)
        ]
        if missing and self._is_dropped(REPLACEMENT_CHARACTER):
            raise TokenizerError(
                f"this vocabulary has no token for {min(missing)!r}, nor for its replacement U+FFFD"
            )
        table = dict.fromkeys(map(ord, missing), REPLACEMENT_CHARACTER)
        return text.translate(table).encode(errors="surrogateescape")


def _is_dropped(vocabulary: NativeVocabulary, character: str) -> bool:
    if vocabulary.normalises and character.isspace():  # a word separator, which needs no token
        return False
    return not _round_trip(vocabulary, character.encode()).decode(errors="ignore")


def _round_trip(vocabulary: NativeVocabulary, data: bytes) -> bytes:
    return vocabulary.detokenize(array("i", vocabulary.tokenize(data)), special=True)
