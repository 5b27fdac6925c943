"""Tokenization and truncation of the texts to embed or rerank."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from llama_cffi import checks
from llama_cffi.errors import ArgumentError, ContextFullError
from llama_cffi.tokenizer import Tokenizer

type Text = str | Sequence[int]
type Tokens = tuple[int, ...]


class TruncationWarning(UserWarning):
    """Texts were truncated because of `truncate=True`."""


class TextTooLongError(ContextFullError):
    """A text exceeds the model's maximum input length."""

    def __init__(self, n_tokens: int, n_ctx: int, name: str = "the text", hint: str = "") -> None:
        super().__init__(n_tokens, n_ctx)
        self.name, self.hint = name, hint

    def __str__(self) -> str:
        return (
            f"{self.name} has {self.n_tokens} tokens, but the model accepts at most {self.n_ctx}"
            f"{self.hint}"
        )


class Input(NamedTuple):
    """The input tokens of one text, and the number of tokens that truncation dropped."""

    tokens: Tokens
    n_dropped: int = 0


class InputEncoder:
    """Tokenizes texts, adds the model's special tokens and enforces `max_tokens`."""

    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens

    @cached_property
    def prefix_tokens(self) -> list[int]:
        """The special tokens before every text, such as BOS or [CLS]."""
        tokens = self.tokenizer.encode("a", add_special=True)
        return tokens[: tokens.index(self.tokenizer.encode("a")[0])]

    @cached_property
    def suffix_tokens(self) -> list[int]:
        """The special tokens after every text, such as EOS or [SEP]."""
        return self.tokenizer.encode("", add_special=True)[len(self.prefix_tokens) :]

    def encode_plain_text(self, text: str) -> list[int]:
        """Tokenize `text` without adding or parsing control and marker tokens."""
        return self.tokenizer.encode_parts([(text, False)])

    def encode_input(self, name: str, text: object, truncate: bool) -> Input:
        """Return the input for a string or a token list. Errors refer to it as `name`."""
        suffix = self.suffix_tokens
        if isinstance(text, str):
            tokens = [*self.prefix_tokens, *self.encode_plain_text(text), *suffix]
            tokens = tokens or [self._get_empty_text_token(name)]
        elif isinstance(text, bytes) or not hasattr(text, "__iter__"):
            raise checks.make_type_error(name, "a string or a list of token ids", text)
        elif not (tokens := checks.require_token_ids(name, text, self.tokenizer.n_vocab)):
            raise ArgumentError(f"{name} has no tokens")
        has_suffix = tokens[len(tokens) - len(suffix) :] == suffix
        return self.enforce_max_tokens(name, tokens, suffix if has_suffix else [], truncate)

    def enforce_max_tokens(
        self, name: str, tokens: list[int], suffix: list[int], truncate: bool
    ) -> Input:
        """Raise if `tokens` is too long, or with `truncate` drop the excess before `suffix`."""
        excess = len(tokens) - self.max_tokens
        if excess <= 0:
            return Input(tuple(tokens))
        if not truncate:
            hint = "; split it, or pass truncate=True"
            raise TextTooLongError(len(tokens), self.max_tokens, name, hint)
        return Input((*tokens[: self.max_tokens - len(suffix)], *suffix), excess)

    def _get_empty_text_token(self, name: str) -> int:
        """Return EOS or BOS: a model that adds no special tokens still needs one input token."""
        for token in (self.tokenizer.eos, self.tokenizer.bos):
            if token is not None:
                return token
        raise ArgumentError(f"{name} is empty, and this model has no EOS or BOS token to embed")
