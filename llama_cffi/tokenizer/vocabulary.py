"""Wraps llama_vocab, and derives the properties for which llama.cpp has no getter."""

from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import IntFlag
from functools import cached_property
from itertools import pairwise
from typing import Any

from llama_cffi._native import Pointer, ffi, lib, log
from llama_cffi._native.model import NativeModel
from llama_cffi.errors import ClosedError, LoadError, TokenizerError
from llama_cffi.platforms.threads import lazy_import_lock

INVALID_UTF8_BYTE = b"\xff"
"""Valid UTF-8 never contains this byte, so it serves as a separator and as a mask value."""

_KINDS = {
    lib.LLAMA_VOCAB_TYPE_SPM: "sentencepiece",
    lib.LLAMA_VOCAB_TYPE_BPE: "bpe",
    lib.LLAMA_VOCAB_TYPE_WPM: "wordpiece",
    lib.LLAMA_VOCAB_TYPE_UGM: "unigram",
    lib.LLAMA_VOCAB_TYPE_RWKV: "rwkv",
    lib.LLAMA_VOCAB_TYPE_PLAMO2: "plamo",
    lib.LLAMA_VOCAB_TYPE_PLAMO3: "plamo",
}
_DEFAULT_UNKNOWN_TOKENS = {"wordpiece": 100, "unigram": 2}
_TOKEN_ARRAY, _CHAR_ARRAY = ffi.typeof("llama_token[]"), ffi.typeof("char[]")


class Attribute(IntFlag):
    """A token's llama_token_attr flags."""

    UNKNOWN = lib.LLAMA_TOKEN_ATTR_UNKNOWN
    UNUSED = lib.LLAMA_TOKEN_ATTR_UNUSED
    NORMAL = lib.LLAMA_TOKEN_ATTR_NORMAL
    CONTROL = lib.LLAMA_TOKEN_ATTR_CONTROL
    USER_DEFINED = lib.LLAMA_TOKEN_ATTR_USER_DEFINED
    BYTE = lib.LLAMA_TOKEN_ATTR_BYTE
    NORMALIZED = lib.LLAMA_TOKEN_ATTR_NORMALIZED
    LSTRIP = lib.LLAMA_TOKEN_ATTR_LSTRIP
    RSTRIP = lib.LLAMA_TOKEN_ATTR_RSTRIP
    SINGLE_WORD = lib.LLAMA_TOKEN_ATTR_SINGLE_WORD


class NativeVocabulary:
    def __init__(self, native_model: NativeModel) -> None:
        self.native_model = native_model
        self.closed = False
        with native_model.handle.borrow() as model:
            self.pointer = lib.llama_model_get_vocab(model)
            vocab_type = lib.llama_vocab_type(self.pointer)
            if vocab_type == lib.LLAMA_VOCAB_TYPE_NONE:
                raise LoadError(f"{native_model.name} has no vocabulary")
            self.kind = _KINDS.get(vocab_type, "other")
            self.size: int = lib.llama_vocab_n_tokens(self.pointer)

    def check_open(self) -> None:
        self._check_tokenizer_open()
        self.native_model.handle.check_open()

    def keep_alive(self) -> AbstractContextManager[object]:
        """Return a context manager inside which `pointer` is valid."""
        self._check_tokenizer_open()
        return self.native_model.handle.borrow()

    def call_native(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self.keep_alive():
            return function(self.pointer, *arguments)

    def get_metadata(self, name: str) -> str | None:
        return self.native_model.metadata.get(f"tokenizer.ggml.{name}")

    @cached_property
    def normalises(self) -> bool:
        """Whether encoding normalizes text, for example by folding case or whitespace."""
        return (
            self.kind in ("wordpiece", "unigram")
            or self.get_metadata("model") == "whitespace"
            or self.get_metadata("pre") in ("soprano", "mmbert")
        )

    def tokenize(
        self, text: bytes, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        """Call llama_tokenize once. Its time is superlinear, so callers split long text first."""
        tokens: list[int] = self._read_array(
            _TOKEN_ARRAY,
            len(text) + 4,
            lambda buffer, capacity: lib.shim_tokenize(
                self.pointer, text, len(text), buffer, capacity, add_special, parse_special
            ),
        )
        return tokens

    def detokenize(
        self, tokens: array[int], special: bool, strip_prefix_spaces: bool = True
    ) -> bytes:
        """Return the concatenated pieces, optionally without the prefix spaces of encoding."""
        ids = ffi.from_buffer(_TOKEN_ARRAY, tokens)
        strip_flags = (
            strip_prefix_spaces and self.prefix_at_start,
            strip_prefix_spaces and self.prefix_after_special,
        )
        text: bytes = self._read_array(
            _CHAR_ARRAY,
            8 * len(tokens) + 64,
            lambda buffer, capacity: lib.shim_join_pieces(
                self.pointer, ids, len(ids), buffer, capacity, special, *strip_flags
            ),
        )
        return text

    def get_piece(self, token: int) -> bytes:
        return self.detokenize(array("i", [token]), special=True, strip_prefix_spaces=False)

    def get_attributes(self, token: int) -> Attribute:
        return Attribute(self.call_native(lib.llama_vocab_get_attr, token))

    def get_named_token(self, getter: Callable[[Pointer], int]) -> int | None:
        token: int = self.call_native(getter)
        return token if 0 <= token < self.size else None

    def list_tokens(self, list_function: Callable[[Pointer, Pointer, int], int]) -> list[int]:
        tokens: list[int] = self._read_array(
            _TOKEN_ARRAY,
            self.size,
            lambda buffer, capacity: list_function(self.pointer, buffer, capacity),
        )
        return tokens

    @cached_property
    def special_tokens(self) -> dict[int, Attribute]:
        """The control, user-defined and unknown tokens, in llama.cpp's matching order."""
        tokens = self.list_tokens(lib.shim_special_tokens)
        with self.keep_alive():
            return {t: Attribute(lib.llama_vocab_get_attr(self.pointer, t)) for t in tokens}

    @cached_property
    def unknown_token(self) -> int | None:
        """The token that encoding emits for an out-of-vocabulary character."""
        if self.normalises and (token_id := self.get_metadata("unknown_token_id")):
            return int(token_id)
        return _DEFAULT_UNKNOWN_TOKENS.get(self.kind)

    @cached_property
    def joined_pieces(self) -> bytes:
        """All pieces for substring search: delimited by 0xFF, with U+2581 replaced by a space."""
        joined = self._join_all_pieces(INVALID_UTF8_BYTE)
        return INVALID_UTF8_BYTE + joined.replace("▁".encode(), b" ")

    def list_pieces(self) -> list[bytes]:
        with lazy_import_lock:
            import numpy as np

        # A piece can contain any byte, so locate the separators by comparing two listings.
        first, second = self._join_all_pieces(b"\0"), self._join_all_pieces(b"\1")
        ends = np.flatnonzero(np.frombuffer(first, np.uint8) != np.frombuffer(second, np.uint8))
        pieces = [first[before + 1 : end] for before, end in pairwise([-1, *ends.tolist()])]
        with self.keep_alive():
            flags = np.array([lib.llama_vocab_get_attr(self.pointer, t) for t in range(self.size)])
        for token in np.flatnonzero(flags & lib.LLAMA_TOKEN_ATTR_UNUSED).tolist():
            pieces[token] = self.get_piece(token)  # listed by text, but their piece is empty
        return pieces

    def has_piece(self, piece: bytes) -> bool:
        return INVALID_UTF8_BYTE + piece + INVALID_UTF8_BYTE in self.joined_pieces

    @cached_property
    def prefix_at_start(self) -> bool:
        """Whether encoding inserts a prefix space at the start of the text."""
        try:
            tokens = self.tokenize(b"a")
        except TokenizerError:  # only SentencePiece fails on a missing token
            return self.get_metadata("add_space_prefix") != "false"
        return bool(tokens) and self.get_piece(tokens[0]).startswith(b" ")

    @cached_property
    def prefix_after_special(self) -> bool:
        """Whether encoding also inserts a prefix space after each special token."""
        if self.prefix_at_start and self.kind == "bpe":
            return self.get_metadata("metaspace.prepend_scheme") != "first"
        return self.prefix_at_start

    def _join_all_pieces(self, separator: bytes) -> bytes:
        listed: bytes = self._read_array(
            _CHAR_ARRAY,
            16 * self.size,
            lambda buffer, capacity: lib.shim_list_pieces(
                self.pointer, separator, buffer, capacity
            ),
        )
        return listed

    def _read_array(
        self, array_type: Pointer, capacity: int, fill: Callable[[Pointer, int], int]
    ) -> Any:
        """Return what `fill` writes. A negative result is the capacity to retry with."""
        with self.keep_alive():
            while True:
                buffer = ffi.new(array_type, capacity)
                count = fill(buffer, capacity)
                if count >= 0:
                    return ffi.unpack(buffer, count)
                if count == lib.SHIM_TOKENIZER_FAILED:
                    raise TokenizerError(f"the tokenizer failed: {log.pop_error_message()}")
                capacity = -count

    def _check_tokenizer_open(self) -> None:
        if self.closed:
            raise ClosedError("the tokenizer is closed")
