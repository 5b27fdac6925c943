"""The bookkeeping for one sequence in a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count
from operator import ne
from typing import TYPE_CHECKING, NamedTuple, Self

from llama_cffi import checks
from llama_cffi.adapters import AdapterSet
from llama_cffi.errors import ArgumentError

if TYPE_CHECKING:
    from llama_cffi.media import MediaChunk

MAX_CACHE_SALT_LENGTH = 1024


class CacheNamespace(NamedTuple):
    """Everything besides the tokens that must be equal for two sequences to share KV cells."""

    adapters: AdapterSet
    encoder_tokens: tuple[int, ...]
    cache_salt: str


@dataclass(eq=False, slots=True)
class SequenceState:
    """A list of tokens, of which the first `computed_token_count` are in the KV cache."""

    tokens: list[int] = field(default_factory=list)
    adapters: AdapterSet = field(default_factory=AdapterSet)
    encoder_tokens: tuple[int, ...] = ()  # the encoder's input, in an encoder-decoder model
    cache_salt: str = ""
    is_seeded: bool = False  # if it runs alone, its logits must equal those of a new process
    # Keyed by start index. In `tokens`, a chunk is its negative content id, once for each cell.
    media: dict[int, MediaChunk] = field(default_factory=dict)
    computed_token_count: int = 0
    seq_id: int | None = None
    # The cells from this index on were computed with tokens that a context shift has removed.
    shifted_from: int | None = None
    # This many cells have the values and the cell indexes that a new context would give them.
    deterministic_prefix_length: int = 0

    @property
    def pending_token_count(self) -> int:
        return len(self.tokens) - self.computed_token_count

    @property
    def allocated_seq_id(self) -> int:
        assert self.seq_id is not None
        return self.seq_id

    @property
    def namespace(self) -> CacheNamespace:
        return CacheNamespace(self.adapters, self.encoder_tokens, self.cache_salt)

    def clone_prefix(self, length: int) -> Self:
        """Return a sequence of the first `length` tokens, with no seq_id and nothing computed."""
        return replace(
            self,
            tokens=self.tokens[:length],
            media={start: chunk for start, chunk in self.media.items() if start < length},
            computed_token_count=0,
            seq_id=None,
            deterministic_prefix_length=0,
        )

    def count_common_prefix(self, other: SequenceState) -> int:
        """Return the number of leading tokens whose KV cells the two sequences can share."""
        if self.namespace != other.namespace:
            return 0
        return count_common_tokens(self.tokens, other.tokens)

    def get_position(self, index: int) -> int:
        """Return the position of token `index`. An image can take fewer positions than cells."""
        return index - sum(
            chunk.n_tokens - chunk.n_positions
            for start, chunk in self.media.items()
            if start < index
        )

    def align_to_media_boundary(self, index: int) -> int:
        """Return the highest index up to `index` that is not inside a media chunk."""
        for start, chunk in self.media.items():
            if start < index < start + chunk.n_tokens:
                return start
        return index


def require_cache_salt(cache_salt: object) -> str:
    if cache_salt is None:
        return ""
    if not isinstance(cache_salt, str):
        raise checks.make_type_error("cache_salt", "a string", cache_salt)
    if len(cache_salt) > MAX_CACHE_SALT_LENGTH:
        raise ArgumentError(
            f"cache_salt takes up to {MAX_CACHE_SALT_LENGTH} characters, not {len(cache_salt)}"
        )
    return cache_salt


def count_common_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest common prefix."""
    mismatch_indexes = compress(count(), map(ne, first, second, strict=False))
    return next(mismatch_indexes, min(len(first), len(second)))
