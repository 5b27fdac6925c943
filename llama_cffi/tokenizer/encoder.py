"""Tokenizes text of any length by splitting it into special tokens and plain-text chunks."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

from llama_cffi._native import lib
from llama_cffi.errors import TokenizerError
from llama_cffi.tokenizer import limits
from llama_cffi.tokenizer.decoder import PieceCache
from llama_cffi.tokenizer.replacement import MissingCharacterReplacer
from llama_cffi.tokenizer.special_tokens import SpecialTokenMatch, SpecialTokenMatcher
from llama_cffi.tokenizer.splitting import TextSplitter
from llama_cffi.tokenizer.threads import map_on_threads


class TextChunk(NamedTuple):
    """UTF-8 without special tokens. A continuation of earlier text gets no prefix space."""

    data: bytes
    is_continuation: bool


type Segment = SpecialTokenMatch | TextChunk


class TextEncoder:
    def __init__(self, pieces: PieceCache) -> None:
        self._pieces = pieces
        self._vocabulary = pieces.vocabulary

    def encode(
        self, text: str, add_special: bool, parse_special: bool, threads: int | None = None
    ) -> list[int]:
        data = limits.encode_utf8("text", text)
        is_short = len(text) <= limits.SLOW_RUN_LIMIT  # below every limit, and needs no splitting
        if is_short and not self.replacer.may_need_replacement(data):
            return self._tokenize(data, add_special, parse_special)
        segments = self.split_segments(text, data, parse_special)
        tokens = list(chain.from_iterable(self.encode_segments(segments, threads)))
        return self.add_special_tokens(tokens) if add_special else tokens

    def encode_parts(self, parts: list[tuple[str, bool]]) -> list[int]:
        untrusted_mask = b"".join(
            bytes([not is_trusted]) * len(limits.encode_utf8("a part's text", text))
            for text, is_trusted in parts
        )
        text = "".join(text for text, _ in parts)
        data = limits.encode_utf8("the joined text", text)
        segments = self.split_segments(text, data, True, untrusted_mask)
        tokens: list[int] = []
        for segment, encoded in zip(segments, self.encode_segments(segments), strict=True):
            tokens += self._expand_markers(encoded) if isinstance(segment, TextChunk) else encoded
        return tokens

    def split_segments(
        self, text: str, data: bytes, parse_special: bool, untrusted_mask: bytes = b""
    ) -> list[Segment]:
        """Split `data`, the UTF-8 of `text`, into segments that are tokenized independently."""
        self._vocabulary.check_open()
        if self.replacer.may_need_replacement(data):  # a replacement can join two runs
            text = self.replacer.replace_missing(data).decode()
        limits.check_run_lengths(text, self._vocabulary.get_metadata("pre"))
        matches, rejected_offsets = self.special_token_matcher.find_matches(
            data, parse_special, untrusted_mask
        )
        # llama.cpp always matches user-defined tokens, so split each rejected one in two.
        forced_splits = sorted({_find_next_character(data, start) for start in rejected_offsets})
        segments: list[Segment] = []
        offset = 0
        for match in matches:
            segments += self._split_chunks(data, offset, match.start, forced_splits)
            segments.append(match)
            offset = match.end
        segments += self._split_chunks(data, offset, len(data), forced_splits)
        return segments

    def encode_segments(
        self, segments: list[Segment], threads: int | None = None
    ) -> list[list[int]]:
        sizes = [len(segment.data) if isinstance(segment, TextChunk) else 0 for segment in segments]
        return map_on_threads(self._encode_segment, segments, sizes, threads)

    def add_special_tokens(self, tokens: list[int]) -> list[int]:
        """Return `tokens` between the model's leading and trailing special tokens, such as BOS."""
        leading, trailing = self.added_special_tokens
        return [*leading, *tokens, *trailing]

    @cached_property
    def added_special_tokens(self) -> tuple[list[int], list[int]]:
        """The leading and trailing tokens that `add_special` adds."""
        added = self._vocabulary.tokenize(b"", add_special=True)
        adds_bos = self._vocabulary.call_native(lib.llama_vocab_get_add_bos)
        leading_count = int(adds_bos or self._vocabulary.kind == "wordpiece")
        return added[:leading_count], added[leading_count:]

    @cached_property
    def special_token_matcher(self) -> SpecialTokenMatcher:
        return SpecialTokenMatcher(self._pieces)

    @cached_property
    def replacer(self) -> MissingCharacterReplacer:
        return MissingCharacterReplacer(self._vocabulary)

    @cached_property
    def _forbidden_in_plain_text(self) -> frozenset[int]:
        return self.special_token_matcher.marker_tokens - {self._vocabulary.unknown_token}

    @cached_property
    def _splitter(self) -> TextSplitter:
        return TextSplitter(self._vocabulary)

    def _split_chunks(
        self, data: bytes, start: int, end: int, forced_splits: list[int]
    ) -> Iterator[TextChunk]:
        if start == end:
            return
        is_continuation = start > 0 and not self._vocabulary.prefix_after_special
        first, last = bisect_left(forced_splits, start + 1), bisect_left(forced_splits, end)
        for left, right in pairwise([start, *forced_splits[first:last], end]):
            for chunk in self._splitter.split_text(data[left:right]):
                yield TextChunk(chunk, is_continuation)
                is_continuation = True

    def _encode_segment(self, segment: Segment) -> list[int]:
        if isinstance(segment, SpecialTokenMatch):
            return [segment.token]
        data = self.replacer.replace_missing(segment.data)
        if not (segment.is_continuation and self._vocabulary.prefix_at_start):
            return self._tokenize(data)
        anchor = self._splitter.choose_anchor(data)
        return self._tokenize(anchor + data)[len(self._tokenize(anchor)) :]

    def _expand_markers(self, tokens: list[int]) -> list[int]:
        """Re-encode, per character, each marker token that merging or normalization produced."""
        forbidden = self._forbidden_in_plain_text
        if forbidden.isdisjoint(tokens):
            return tokens
        expanded = []
        for token in tokens:
            if token not in forbidden:
                expanded.append(token)
                continue
            for character in self._pieces[token].decode(errors="replace"):
                encoded = self._encode_segment(TextChunk(character.encode(), is_continuation=True))
                if not forbidden.isdisjoint(encoded):
                    raise TokenizerError(
                        f"untrusted text contains {character!r}, "
                        "which this vocabulary encodes only as a marker token"
                    )
                expanded += encoded
        return expanded

    def _tokenize(
        self, data: bytes, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        try:
            return self._vocabulary.tokenize(data, add_special, parse_special)
        except TokenizerError:
            if self._vocabulary.kind == "sentencepiece":
                self._raise_for_missing_character(data)
            raise

    def _raise_for_missing_character(self, data: bytes) -> None:
        for character in dict.fromkeys(data.decode(errors="replace")):
            try:
                self._vocabulary.tokenize(character.encode())
            except TokenizerError:
                raise TokenizerError(f"this vocabulary has no token for {character!r}") from None


def _find_next_character(data: bytes, offset: int) -> int:
    """Return the offset of the UTF-8 character after the one at `offset`."""
    offset += 1
    while offset < len(data) and data[offset] & 0xC0 == 0x80:
        offset += 1
    return offset
