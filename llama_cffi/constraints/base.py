"""The base class of constraints: logit masking, end tokens and token validation."""

import copy
from collections.abc import Callable, Sequence
from typing import Protocol, Self

import numpy as np

from llama_cffi import checks
from llama_cffi.constraints.tokenizer_info import TokenizerInfo, TokenMask
from llama_cffi.errors import ArgumentError, GrammarError, SamplingError
from llama_cffi.sampling import Candidates, Sampler, Setup

MAX_SOURCE_BYTES = 2**20
MAX_REQUIRED_CHARACTERS = 2**18  # llguidance processes forced text in one uninterruptible call


class Matcher(Protocol):
    """A parser state. It ignores end tokens, and rejected input leaves it unchanged."""

    @property
    def is_accepting(self) -> bool:
        """Whether the input so far is a complete match."""

    @property
    def is_terminated(self) -> bool:
        """Whether the input so far is a complete match that cannot be extended."""

    def compute_token_mask(self) -> TokenMask:
        """Return a new array that is True for each token that can come next."""

    def compute_forced_tokens(self) -> list[int]:
        """Return the tokens that must come next."""

    def consume_token(self, token: int) -> bool:
        """Advance by `token` and return True, or return False if it is not allowed."""

    def consume_bytes(self, data: bytes) -> bool:
        """Advance by `data` and return True, or return False if it is not allowed."""

    def copy(self) -> Self: ...


class Constraint(Sampler):
    """Masks every token after which the output is not a prefix of a valid text."""

    _kind = "constraint"  # for error messages
    _tokenizer_info: TokenizerInfo
    _initial_matcher: Matcher | None = None  # never advanced
    _matcher: Matcher | None = None
    _precomputed_mask: TokenMask | None = None  # for the current state of `_matcher`

    @property
    def parse(self) -> Callable[[str], object]:
        """`parse(text)` returns the value of complete output: None, except for a schema."""
        # Results store this callable, so it must be picklable and must not reference a matcher.
        return _parse_as_none

    def detach_validation(self) -> Callable[[str], object] | None:
        """Return a function that raises OutputError for invalid complete output, or None.

        None means that masking alone guarantees valid output. Otherwise the caller must call the
        function, because the constraint stops validating the output when it accepts an end token.
        """
        return None

    @property
    def complete(self) -> bool:
        """Whether the output so far is a complete match, so that an end token is allowed."""
        return self._get_matcher().is_accepting

    def start(self, setup: Setup) -> None:
        self._tokenizer_info = TokenizerInfo.from_tokenizer(setup.tokenizer_for(f"a {self._kind}"))
        self._initial_matcher = self._compile_matcher(self._tokenizer_info)
        self.reset()

    def apply(self, candidates: Candidates) -> None:
        matcher = self._get_matcher()
        mask, self._precomputed_mask = self._precomputed_mask, None
        if mask is None:
            mask = matcher.compute_token_mask()
        if candidates.n_vocab != len(mask):
            raise ArgumentError(
                f"logits has {candidates.n_vocab} elements, but the vocabulary size is {len(mask)}"
            )
        mask[self._tokenizer_info.end_tokens] = matcher.is_accepting
        logits = candidates.by_token()
        np.copyto(logits, -np.inf, where=~mask)
        if logits.max() == -np.inf:
            raise SamplingError(f"every token that the {self._kind} allows is masked")

    def accept(self, token: int) -> None:
        matcher, pieces = self._get_matcher(), self._tokenizer_info.pieces
        token = checks.require_integer("token", token, 0, len(pieces) - 1)
        self._precomputed_mask = None
        is_end_token = token in self._tokenizer_info.end_tokens
        if not (matcher.is_accepting if is_end_token else matcher.consume_token(token)):
            raise SamplingError(
                f"the {self._kind} does not allow token {token} ({pieces[token]!r}) "
                "at this position"
            )

    def accept_text(self, data: bytes) -> None:
        """Advance by `data`, which need not end on a token or character boundary."""
        if not isinstance(data, bytes):
            raise checks.make_type_error("data", "bytes", data)
        self._precomputed_mask = None
        if not self._get_matcher().consume_bytes(data):
            raise SamplingError(f"the {self._kind} does not allow {data[:60]!r} at this position")

    def forced(self) -> Sequence[int]:
        matcher = self._get_matcher()
        if matcher.is_terminated:
            return self._tokenizer_info.end_tokens[:1]
        return matcher.compute_forced_tokens()

    def reset(self) -> None:
        self._precomputed_mask = None
        self._matcher = self._initial_matcher and self._initial_matcher.copy()

    def __deepcopy__(self, memo: object) -> Self:
        duplicate = copy.copy(self)
        duplicate._matcher = self._matcher and self._matcher.copy()
        return duplicate

    def _precompute(self) -> None:
        """Compute the mask for the next `apply`, while the model is still computing the logits."""
        if self._precomputed_mask is None:
            self._precomputed_mask = self._get_matcher().compute_token_mask()

    def _compile_matcher(self, tokenizer_info: TokenizerInfo) -> Matcher:
        """Return a matcher in its initial state. It is only copied, so requests can share it."""
        raise NotImplementedError

    def _get_matcher(self) -> Matcher:
        if self._matcher is None:
            raise ArgumentError(
                f"the {self._kind} was not started: call start(), or use it in a Chain or a request"
            )
        return self._matcher


def _parse_as_none(text: str) -> None:
    return None


def check_source_size(kind: str, size: int, limit: int = MAX_SOURCE_BYTES) -> None:
    """Raise GrammarError if the source of a constraint has more than `limit` bytes."""
    if size > limit:
        raise GrammarError(f"the {kind} is larger than the limit of {limit:,} bytes")
