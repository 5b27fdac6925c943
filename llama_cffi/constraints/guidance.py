"""The llguidance backend for schemas and regexes. Its matcher reports errors without raising."""

import copy
import json
import weakref
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from llama_cffi.constraints.tokenizer_info import TokenizerInfo, TokenMask
from llama_cffi.errors import GrammarError, SamplingError
from llama_cffi.platforms.threads import call_with_stack_size

PARSER_LIMITS: dict[str, Any] = {
    "max_items_in_row": 20_000,
    "step_max_items": 200_000,
    "verbose_errors": False,
}
# llguidance resolves references recursively, which can overflow a default-sized stack.
STACK_BYTES = 2**29  # address space; only the pages that the recursion reaches are committed

_SPECIAL_TOKEN_PREFIX = b"\xff"  # llguidance never matches such a token as text
# Fixed whitespace is forced without sampling, and the model cannot emit it without end.
_JSON_FORMAT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_UNICODE_ESCAPES = {"json_allowed_escapes": '"\\bfnrt'}
_MESSAGES_BY_ERROR_PREFIX = {
    "NoExtensionBias": "no token can come next",
}

_llguidance_tokenizers = weakref.WeakKeyDictionary[TokenizerInfo, LLTokenizer]()


def build_schema_grammar(schema: dict[str, Any], *, allow_unicode_escapes: bool = True) -> str:
    options = _JSON_FORMAT if allow_unicode_escapes else _JSON_FORMAT | _NO_UNICODE_ESCAPES
    return json.dumps({"grammars": [{"json_schema": schema | {"x-guidance": options}}]})


def build_regex_grammar(regex: str) -> str:
    return LLMatcher.grammar_from_regex(regex)


def get_grammar_error(grammar: str) -> str | None:
    """Return llguidance's first error or warning for `grammar`, or None if it is fully enforced."""
    limits = LLParserLimits(**PARSER_LIMITS)
    _, messages = call_with_stack_size(
        STACK_BYTES, lambda: LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    )
    return format_error_message(messages[0]) if messages else None


def format_error_message(message: str) -> str:
    """Return an llguidance error message as one short line."""
    for prefix, replacement in _MESSAGES_BY_ERROR_PREFIX.items():
        if message.startswith(prefix):
            return replacement
    if message.startswith("regex parse error"):  # the whole pattern precedes the reason
        message = message.rpartition("error: ")[2]
    return " ".join(message.replace("<non-verbose/>", "").split())[:200]


class GuidanceMatcher:
    """Adapts llguidance's LLMatcher to the Matcher protocol."""

    def __init__(self, tokenizer_info: TokenizerInfo, grammar: str) -> None:
        self._tokenizer_info = tokenizer_info
        # The new thread also keeps KeyboardInterrupt out of llguidance's calls to the tokenizer.
        self._matcher = call_with_stack_size(
            STACK_BYTES, lambda: _create_matcher(tokenizer_info, grammar)
        )

    @property
    def is_accepting(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def is_terminated(self) -> bool:
        return self._matcher.is_stopped() and self.is_accepting

    def compute_token_mask(self) -> TokenMask:
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_on_error()
        n_vocab = len(self._tokenizer_info.pieces)
        return np.unpackbits(bitmask, count=n_vocab, bitorder="little").view(bool)

    def compute_forced_tokens(self) -> list[int]:
        tokens = [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()
        self._raise_on_error()
        return tokens

    def consume_token(self, token: int) -> bool:
        return token not in self._tokenizer_info.marker_tokens and self._consume_tokens([token])

    def consume_bytes(self, data: bytes) -> bool:
        tokens = self._tokenizer_info.encode(data)
        is_fully_encoded = self._tokenizer_info.count_bytes(tokens) == len(data)
        return is_fully_encoded and self._consume_tokens(tokens)

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate._matcher = self._matcher.deep_copy()
        return duplicate

    def _consume_tokens(self, tokens: list[int]) -> bool:
        is_valid = self._matcher.validate_tokens(tokens) == len(tokens)
        if is_valid and tokens:
            self._matcher.consume_tokens(tokens)
        self._raise_on_error()
        return is_valid

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            reason = format_error_message(self._matcher.get_error())
            raise SamplingError(f"constraint matching failed: {reason}")


def _create_matcher(tokenizer_info: TokenizerInfo, grammar: str) -> LLMatcher:
    tokenizer = _get_llguidance_tokenizer(tokenizer_info)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))
    # Some errors, such as recursion with no base case, appear only with the first mask.
    probe = matcher.deep_copy()
    probe.compute_bitmask()
    if probe.is_error():
        reason = format_error_message(probe.get_error())
        raise GrammarError(f"the constraint cannot be enforced: {reason}")
    return matcher


class _TokenizerAdapter(SimpleNamespace):
    """The interface that llguidance's TokenizerWrapper expects."""

    def __call__(self, data: bytes) -> list[int]:
        tokens: list[int] = self.tokenizer_info.encode(data)
        return tokens


def _get_llguidance_tokenizer(tokenizer_info: TokenizerInfo) -> LLTokenizer:
    if tokenizer_info not in _llguidance_tokenizers:
        pieces = tokenizer_info.pieces.copy()
        for token in tokenizer_info.marker_tokens:
            pieces[token] = _SPECIAL_TOKEN_PREFIX + pieces[token]
        adapter = _TokenizerAdapter(
            # Weak, because the garbage collector cannot trace a cycle through a Rust object.
            tokenizer_info=weakref.proxy(tokenizer_info),
            tokens=pieces,
            eos_token_id=tokenizer_info.end_tokens[0],
            bos_token_id=None,
        )
        _llguidance_tokenizers[tokenizer_info] = LLTokenizer(TokenizerWrapper(adapter))
    return _llguidance_tokenizers[tokenizer_info]
