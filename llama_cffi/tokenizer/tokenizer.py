"""The public tokenizer API."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from types import MappingProxyType
from typing import Self

from llama_cffi import checks
from llama_cffi._native import CopyByReference, Pointer, ffi, lib
from llama_cffi._native.model import NativeModel
from llama_cffi.errors import TokenizerError
from llama_cffi.sources import Source
from llama_cffi.tokenizer.decoder import Decoder, PieceCache
from llama_cffi.tokenizer.encoder import TextEncoder
from llama_cffi.tokenizer.offsets import OffsetAligner, Span
from llama_cffi.tokenizer.threads import map_on_threads
from llama_cffi.tokenizer.vocabulary import Attribute, NativeVocabulary

_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]


class Tokenizer(CopyByReference):
    """A model's vocabulary, loaded without its tensors. Thread-safe."""

    n_vocab: int
    kind: str  # bpe, sentencepiece, wordpiece, unigram, rwkv, plamo or other
    bos: int | None
    eos: int | None
    adds_bos: bool

    def __init__(self, source: Source | None = None) -> None:
        self._attach(NativeModel.load_vocabulary(source), owns_model=True)

    @classmethod
    def from_native_model(cls, native_model: NativeModel) -> Self:
        """Return the tokenizer of a loaded model. It closes only with the model."""
        tokenizer = cls.__new__(cls)
        tokenizer._attach(native_model, owns_model=False)
        return tokenizer

    def _attach(self, native_model: NativeModel, owns_model: bool) -> None:
        self._owns_model = owns_model
        self._vocabulary = vocabulary = NativeVocabulary(native_model)
        self._pieces = PieceCache(vocabulary)
        self._encoder = TextEncoder(self._pieces)
        self.n_vocab = vocabulary.size
        self.kind = vocabulary.kind
        self.bos = vocabulary.get_named_token(lib.llama_vocab_bos)
        self.eos = vocabulary.get_named_token(lib.llama_vocab_eos)
        self.adds_bos = vocabulary.call_native(lib.llama_vocab_get_add_bos)

    def encode(
        self,
        text: str,
        *,
        add_special: bool = False,
        parse_special: bool = False,
        strict: bool = False,
    ) -> list[int]:
        """Return the token ids of `text`.

        `add_special` adds the model's leading and trailing tokens, such as BOS. `parse_special`
        matches control tokens in `text`. `strict` rejects text that does not round-trip.
        Otherwise a character with one of `missing_bytes` is encoded as U+FFFD.
        """
        return self._encode(text, add_special, parse_special, strict, threads=None)

    def encode_batch(
        self,
        texts: Iterable[str],
        *,
        add_special: bool = False,
        parse_special: bool = False,
        strict: bool = False,
        threads: int | None = None,
    ) -> list[list[int]]:
        """Return `encode` of each text. `threads` defaults to the number of usable cores."""
        self._vocabulary.check_open()
        batch = checks.require_list("texts", texts, "strings")
        for text in batch:
            if not isinstance(text, str):
                raise checks.make_type_error("each text", "a string", text)
        if threads is not None:
            threads = checks.require_integer("threads", threads, 1, 1024)
        inner_threads = threads if len(batch) == 1 else 1

        def encode_text(index: int) -> list[int]:
            try:
                return self._encode(batch[index], add_special, parse_special, strict, inner_threads)
            except TokenizerError as error:
                raise TokenizerError(f"texts[{index}]: {error}") from None

        return map_on_threads(encode_text, range(len(batch)), list(map(len, batch)), threads)

    def encode_parts(self, parts: Iterable[tuple[str, bool]]) -> list[int]:
        """Return the token ids of the concatenated (text, is_trusted) parts, without BOS or EOS.

        A marker token is matched only if all of its text is in trusted parts.
        """
        pairs = checks.require_list("parts", parts, "(text, is_trusted) pairs")
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise checks.make_type_error("each part", "a (text, is_trusted) pair", pair)
            checks.require_bool("is_trusted", pair[1])
        return self._encoder.encode_parts(pairs)

    def encode_with_offsets(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> list[Span]:
        """Return the tokens of `encode`, each with its byte range in `text.encode()`."""
        checks.require_bool("add_special", add_special)
        checks.require_bool("parse_special", parse_special)
        return OffsetAligner(self._encoder, self._pieces).compute_spans(
            text, add_special, parse_special
        )

    def decode(self, tokens: Iterable[int], *, special: bool = True) -> str:
        """Return the text, with U+FFFD for invalid UTF-8. `special=False` omits control tokens."""
        return self.decode_bytes(tokens, special=special).decode(errors="replace")

    def decode_bytes(self, tokens: Iterable[int], *, special: bool = True) -> bytes:
        """Return the bytes that `decode` decodes as UTF-8."""
        checks.require_bool("special", special)
        ids = checks.require_token_list("tokens", tokens)
        try:
            return self._vocabulary.detokenize(array("i", ids), special)
        except (TypeError, OverflowError, TokenizerError) as error:
            native_error = error
        checks.require_token_ids("tokens", ids, self.n_vocab)  # slower, but names the bad id
        raise native_error

    def decoder(self, *, continuation: bool = False, special: bool = True) -> Decoder:
        """Return an incremental decoder. `continuation=True` keeps the first token's space."""
        self._vocabulary.check_open()
        return Decoder(
            self._pieces,
            checks.require_bool("continuation", continuation),
            checks.require_bool("special", special),
        )

    def first_loss(self, text: str, *, parse_special: bool = False) -> int | None:
        """Return the first index at which `text` does not round-trip, or None."""
        return self._find_first_mismatch(text, self.encode(text, parse_special=parse_special))

    def piece(self, token: int) -> bytes:
        """Return the bytes of `token`, which can be a partial UTF-8 character."""
        self._vocabulary.check_open()
        return self._pieces[checks.require_integer("token", token)]

    def pieces(self) -> list[bytes]:
        """Return the `piece` of every token, indexed by token id."""
        return self._vocabulary.list_pieces()

    def with_bos[Part](self, tokens: list[Part]) -> list[Part | int]:
        """Return a copy with BOS prepended, if `adds_bos` is set and it is not already first."""
        if not self.adds_bos or self.bos is None:
            return [*tokens]
        return self.deduplicate_bos([self.bos, *tokens])

    def deduplicate_bos[Part](self, tokens: list[Part]) -> list[Part]:
        """Return a copy without the first token, if the first two tokens are both BOS."""
        return tokens[1:] if tokens[:2] == [self.bos, self.bos] else tokens[:]

    def attributes(self, token: int) -> Attribute:
        return self._vocabulary.get_attributes(
            checks.require_integer("token", token, high=self.n_vocab - 1)
        )

    @cached_property
    def special_tokens(self) -> Mapping[str, int]:
        """The control, user-defined and unknown tokens, by their text."""
        tokens = sorted(self._vocabulary.special_tokens)
        return MappingProxyType({self._pieces[t].decode(errors="replace"): t for t in tokens})

    @property
    def marker_tokens(self) -> frozenset[int]:
        """The special tokens that structure a prompt: all but user-defined plain text."""
        return self._encoder.special_token_matcher.marker_tokens

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends generation."""
        return frozenset(self._vocabulary.list_tokens(lib.shim_end_tokens))

    @cached_property
    def suppressed_tokens(self) -> tuple[int, ...]:
        """The tokens that the model's metadata excludes from sampling."""
        count = ffi.new("int32_t *")
        with self.raw() as vocab:
            tokens = lib.llama_vocab_get_suppress_tokens(vocab, count)
            listed = [tokens[index] for index in range(count[0])]
        return tuple(token for token in listed if 0 <= token < self.n_vocab)

    @property
    def adds_prefix_space(self) -> bool:
        """Whether encoding inserts a prefix space, which decoding removes."""
        return self._vocabulary.prefix_at_start

    @property
    def normalises(self) -> bool:
        """Whether encoding normalizes text, for example by folding case or whitespace."""
        return self._vocabulary.normalises

    @cached_property
    def missing_bytes(self) -> frozenset[int]:
        """The byte values that can occur in UTF-8 and have no single-byte token."""
        return frozenset(b for b in _UTF8_BYTES if not self._vocabulary.has_piece(bytes([b])))

    @contextmanager
    def raw(self) -> Iterator[Pointer]:
        """Yield the llama_vocab pointer, which is valid inside the `with` block."""
        with self._vocabulary.keep_alive():
            yield self._vocabulary.pointer

    def close(self) -> None:
        if self._owns_model:
            self._vocabulary.closed = True
            self._vocabulary.native_model.handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Tokenizer({self._vocabulary.native_model.name!r})"

    def _encode(
        self, text: str, add_special: bool, parse_special: bool, strict: bool, threads: int | None
    ) -> list[int]:
        checks.require_bool("add_special", add_special)
        checks.require_bool("parse_special", parse_special)
        if not checks.require_bool("strict", strict):
            return self._encoder.encode(text, add_special, parse_special, threads)
        tokens = self._encoder.encode(text, False, parse_special, threads)
        if (index := self._find_first_mismatch(text, tokens)) is not None:
            raise TokenizerError(
                f"this vocabulary cannot represent {text[index : index + 1]!r} at index {index}"
            )
        return self._encoder.add_special_tokens(tokens) if add_special else tokens

    def _find_first_mismatch(self, text: str, tokens: list[int]) -> int | None:
        # Unlike U+FFFD, an escaped byte never equals a character of the text.
        decoded = self.decode_bytes(tokens).decode(errors="surrogateescape")
        if decoded == text:
            return None
        pairs = enumerate(zip(text, decoded, strict=False))
        last_index = min(len(decoded), len(text) - 1)
        return next(
            (index for index, (original, actual) in pairs if original != actual), last_index
        )
