"""Matches special tokens in text as llama.cpp does, in linear time and except in untrusted text."""

from collections import defaultdict
from typing import NamedTuple

from llama_cffi.tokenizer.decoder import CONTROL_OR_UNKNOWN, PieceCache
from llama_cffi.tokenizer.vocabulary import INVALID_UTF8_BYTE, Attribute

_WHITESPACE = b" \t\n\v\f\r"


class SpecialTokenMatch(NamedTuple):
    """A special token and its byte range, which includes the whitespace that the token strips."""

    start: int
    end: int
    token: int


class _SpecialToken(NamedTuple):
    match_order: int
    token: int
    piece: bytes
    needs_parse_special: bool
    strips_left: bool
    strips_right: bool


class SpecialTokenMatcher:
    def __init__(self, pieces: PieceCache) -> None:
        marker_tokens = set()
        # Thousands of tokens can share their first two bytes, so one search excludes them all.
        self._by_prefix: dict[bytes, list[_SpecialToken]] = defaultdict(list)
        for order, (token, attributes) in enumerate(pieces.vocabulary.special_tokens.items()):
            piece = pieces[token]
            needs_parse_special = bool(int(attributes) & int(CONTROL_OR_UNKNOWN))
            strips = Attribute.LSTRIP in attributes, Attribute.RSTRIP in attributes
            if piece:
                special = _SpecialToken(order, token, piece, needs_parse_special, *strips)
                self._by_prefix[piece[:2]].append(special)
            if needs_parse_special or not _is_plain_text(piece.decode(errors="replace")):
                marker_tokens.add(token)
        self.marker_tokens = frozenset(marker_tokens)

    def find_matches(
        self, data: bytes, parse_special: bool, untrusted_mask: bytes = b""
    ) -> tuple[list[SpecialTokenMatch], list[int]]:
        """Return the sorted matches, and the offsets of rejected user-defined marker tokens.

        A marker token is rejected if `untrusted_mask` is 1 at any of its bytes.
        """
        matches, rejected_offsets = [], []
        unmatched = bytearray(data)
        groups = (group for prefix, group in self._by_prefix.items() if prefix in data)
        for special in sorted(special for group in groups for special in group):
            if special.needs_parse_special and not parse_special:
                continue
            is_marker = special.token in self.marker_tokens
            start = unmatched.find(special.piece)
            while start >= 0:
                end = start + len(special.piece)
                if is_marker and untrusted_mask.find(1, start, end) >= 0:
                    if not special.needs_parse_special:
                        rejected_offsets.append(start)
                    end = start + 1
                else:
                    start, end = _include_stripped_whitespace(special, unmatched, start, end)
                    unmatched[start:end] = INVALID_UTF8_BYTE * (end - start)
                    matches.append(SpecialTokenMatch(start, end, special.token))
                start = unmatched.find(special.piece, end)
        return sorted(matches), sorted(rejected_offsets)


def _is_plain_text(text: str) -> bool:
    """Return True for whitespace, one character or words: user-defined tokens, but not markup."""
    characters = "".join(text.replace("▁", " ").split())
    return len(characters) <= 1 or characters.isalnum()


def _include_stripped_whitespace(
    special: _SpecialToken, data: bytearray, start: int, end: int
) -> tuple[int, int]:
    while special.strips_left and start > 0 and data[start - 1] in _WHITESPACE:
        start -= 1
    while special.strips_right and end < len(data) and data[end] in _WHITESPACE:
        end += 1
    return start, end
