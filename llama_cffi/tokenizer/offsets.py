"""Computes each token's byte range by aligning pieces with the text. llama.cpp has no offsets."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.tokenizer import limits
from llama_cffi.tokenizer.decoder import PieceCache
from llama_cffi.tokenizer.encoder import TextEncoder
from llama_cffi.tokenizer.special_tokens import SpecialTokenMatch
from llama_cffi.tokenizer.vocabulary import INVALID_UTF8_BYTE

_SEARCH_WINDOW_BYTES = 64  # the largest gap between consecutive pieces in normalized text
_UNKNOWN_RUN = re.compile(rb"\xff+")
_UNKNOWN_WORD = re.compile(rb"[^ ]+")

type ByteRange = tuple[int, int]


class Span(NamedTuple):
    """A token and its byte range `start:end` in the text. An added token's range is empty."""

    token: int
    start: int
    end: int


class OffsetAligner:
    def __init__(self, encoder: TextEncoder, pieces: PieceCache) -> None:
        self._encoder = encoder
        self._pieces = pieces
        self._vocabulary = pieces.vocabulary
        self._normalize_cached = cache(self._normalize_character)

    def compute_spans(self, text: str, add_special: bool, parse_special: bool) -> list[Span]:
        data = limits.encode_utf8("text", text)
        segments = self._encoder.split_segments(text, data, parse_special)
        leading, trailing = self._encoder.added_special_tokens if add_special else ([], [])
        spans = [Span(token, 0, 0) for token in leading]
        offset = 0
        for segment, tokens in zip(segments, self._encoder.encode_segments(segments), strict=True):
            if isinstance(segment, SpecialTokenMatch):
                spans.append(Span(segment.token, segment.start, segment.end))
                offset = segment.end
                continue
            for token, (start, end) in zip(tokens, self._align(segment.data, tokens), strict=True):
                spans.append(Span(token, offset + start, offset + end))
            offset += len(segment.data)
        return spans + [Span(token, len(data), len(data)) for token in trailing]

    def _align(self, data: bytes, tokens: list[int]) -> Iterator[ByteRange]:
        replaced = self._encoder.replacer.replace_missing(data)
        ranges = self._align_pieces(replaced, tokens)
        if replaced == data:
            return ranges
        source_offsets = _map_replaced_offsets(data, replaced)
        return ((source_offsets[start], source_offsets[end]) for start, end in ranges)

    def _align_pieces(self, data: bytes, tokens: list[int]) -> Iterator[ByteRange]:
        pieces = [self._pieces[token] for token in tokens]
        if self._vocabulary.normalises:
            return self._align_normalized(data, tokens, [piece.strip(b" ") for piece in pieces])
        if self._has_prefix_space(data, b"".join(pieces)):
            pieces[0] = pieces[0][1:]
        if b"".join(pieces) == data:
            return pairwise(accumulate(map(len, pieces), initial=0))
        return _align_with_gaps(data, pieces)

    def _has_prefix_space(self, data: bytes, joined_pieces: bytes) -> bool:
        input_spaces = _count_leading_spaces(data.replace("▁".encode(), b" "))
        has_more_spaces = _count_leading_spaces(joined_pieces) > input_spaces
        return has_more_spaces and self._vocabulary.prefix_at_start

    def _align_normalized(
        self, data: bytes, tokens: list[int], pieces: list[bytes]
    ) -> Iterator[ByteRange]:
        """Find the pieces in the normalized text, and map their ranges back per character."""
        normalized = bytearray()
        source_ranges: list[ByteRange] = []  # one for each byte of `normalized`
        offset = 0
        for character in _split_characters(data.decode()):
            normal_form, size = self._normalize_cached(character), len(character.encode())
            normalized += normal_form
            source_ranges += [(offset, offset + size)] * len(normal_form)
            offset += size
        unknown = _UNKNOWN_WORD if self._vocabulary.kind == "wordpiece" else _UNKNOWN_RUN
        cursor = offset = 0
        for token, piece in zip(tokens, pieces, strict=True):
            while normalized[cursor : cursor + 1] == b" ":
                cursor += 1
            is_unknown = token == self._vocabulary.unknown_token
            if is_unknown and (match := unknown.match(normalized, cursor)):
                start, end = match.span()
            else:
                start = normalized.find(piece, cursor, cursor + len(piece) + _SEARCH_WINDOW_BYTES)
                end = start + len(piece)
            if start < 0 or start == end:
                yield offset, offset
                continue
            cursor = end
            # If one character became several tokens, the first token gets its range.
            yield max(offset, source_ranges[start][0]), source_ranges[end - 1][1]
            offset = source_ranges[end - 1][1]

    def _normalize_character(self, character: str) -> bytes:
        """Return the normalized bytes of `character`, between spaces if it is a word boundary."""
        tokens = self._vocabulary.tokenize(character.encode())
        if self._vocabulary.unknown_token in tokens:
            normal_form = INVALID_UTF8_BYTE
        else:
            normal_form = b"".join(self._pieces[token] for token in tokens).strip(b" ")
        probe_tokens = self._vocabulary.tokenize(f"a{character}a".encode())
        is_boundary = any(self._pieces[token].startswith(b" ") for token in probe_tokens[1:])
        return b" " + normal_form + b" " if is_boundary else normal_form


def _map_replaced_offsets(data: bytes, replaced: bytes) -> list[int]:
    """Return the offset in `data` of each offset in `replaced`, which has as many characters.

    The first byte of a replacement character spans the whole character that it replaces.
    """
    offsets = [0]
    texts = (each.decode(errors="surrogateescape") for each in (data, replaced))
    for original, character in zip(*texts, strict=True):
        start = offsets[-1]
        end = start + len(original.encode(errors="surrogateescape"))
        is_kept = character == original
        offsets += range(start + 1, end + 1) if is_kept else [end] * len(character.encode())
    return offsets


def _split_characters(text: str) -> Iterator[str]:
    """Yield each character, or a whole grapheme cluster if NFC composes it."""
    with lazy_import_lock:
        import regex

    for cluster in regex.findall(r"\X", text):
        composes = len(unicodedata.normalize("NFC", cluster[:32])) < len(cluster) <= 32
        yield from [cluster] if composes else cluster


def _count_leading_spaces(data: bytes) -> int:
    return len(data) - len(data.lstrip(b" "))


def _align_with_gaps(data: bytes, pieces: list[bytes]) -> Iterator[ByteRange]:
    """Align byte by byte, for pieces that differ from the text, as when U+2581 became a space."""
    cursor = 0
    for piece in pieces:
        offsets = []
        for byte in piece:
            if match := _compile_source_pattern(byte).search(data, cursor):
                offsets.append(match.start())
                cursor = match.end()
        yield min(offsets, default=cursor), cursor


@cache
def _compile_source_pattern(byte: int) -> re.Pattern[bytes]:
    return re.compile(" |▁".encode() if byte == ord(" ") else re.escape(bytes([byte])))
