"""Finds the longest prefix of a sequence that the KV cache already holds."""

from collections import OrderedDict
from typing import NamedTuple

from llama_cffi.kv_cache.manager import KVCacheManager
from llama_cffi.kv_cache.radix_tree import RadixTree
from llama_cffi.kv_cache.sequence import SequenceState


class PrefixMatch(NamedTuple):
    source: SequenceState | None = None
    length: int = 0  # of the prefix that can be copied from `source` as it is
    # The longest prefix with attention cells. Memory without rollback also needs a checkpoint.
    attention_source: SequenceState | None = None
    attention_length: int = 0


class PrefixCache:
    """Indexes allocated sequences, and owns the idle ones, which it evicts in LRU order."""

    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self._tree: RadixTree[SequenceState] = RadixTree()
        self._idle: OrderedDict[SequenceState, None] = OrderedDict()

    def get_oldest(self, excluding: SequenceState | None = None) -> SequenceState | None:
        return next((each for each in self._idle if each is not excluding), None)

    def is_idle(self, sequence: SequenceState) -> bool:
        return sequence in self._idle

    def update_index(self, sequence: SequenceState) -> None:
        """Make the computed tokens of `sequence` available to later matches."""
        length = self._kv_cache.get_valid_length(sequence, sequence.computed_token_count)
        self._tree.insert(sequence.namespace, sequence.tokens[:length], sequence)

    def find_longest_prefix(self, sequence: SequenceState, max_length: int) -> PrefixMatch:
        kv_cache = self._kv_cache
        while matches := self._tree.find_matches(sequence.namespace, sequence.tokens, max_length):
            length, longest = matches[-1]
            if self._has_cells(longest, sequence, length):
                break
            self.update_index(longest)  # it was rolled back or shifted after it was indexed
        else:
            return PrefixMatch()
        for common_length, source in reversed(matches):
            reusable_length = kv_cache.get_reusable_length(source, common_length)
            if reusable_length and (
                source is longest or self._has_cells(source, sequence, common_length)
            ):
                break
        else:
            reusable_length = 0
        attention_length = kv_cache.get_valid_length(longest, length)
        return PrefixMatch(
            source if reusable_length else None, reusable_length, longest, attention_length
        )

    def allocate(self, sequence: SequenceState, match: PrefixMatch) -> None:
        """Allocate a seq_id for `sequence` with the cells of `match`. One must be free."""
        if not match.source:
            self._kv_cache.allocate_sequence_id(sequence)
            return
        self._kv_cache.copy_prefix(match.source, sequence, match.length)
        self._kv_cache.unshare_sliding_window(sequence)
        if match.source in self._idle:
            self._idle.move_to_end(match.source)

    def mark_idle(self, sequence: SequenceState) -> None:
        """Make `sequence` evictable, as the most recently used entry."""
        self.update_index(sequence)
        self._idle[sequence] = None
        self._idle.move_to_end(sequence)

    def insert(self, sequence: SequenceState) -> None:
        """Take ownership of a finished sequence, and evict the entries that it makes redundant."""
        kv_cache = self._kv_cache
        self._tree.remove(sequence)
        length = kv_cache.get_reusable_length(sequence, sequence.computed_token_count)
        kv_cache.truncate(sequence, length)
        matches = self._tree.find_matches(sequence.namespace, sequence.tokens, length)
        related = [other for _, other in matches if other in self._idle]
        if not length or any(self._is_redundant(sequence, other) for other in related):
            kv_cache.free_sequence(sequence)
            return
        for other in related:
            if self._is_redundant(other, sequence):
                self.evict(other)
        self.mark_idle(sequence)

    def evict(self, sequence: SequenceState) -> None:
        """Free the cells and the seq_id of any sequence, idle or not."""
        self._kv_cache.free_sequence(sequence)
        self._tree.remove(sequence)
        self._idle.pop(sequence, None)

    def evict_oldest(self, excluding: SequenceState | None = None) -> bool:
        """Evict the least recently used idle sequence. Return False if there is none."""
        if oldest := self.get_oldest(excluding):
            self.evict(oldest)
        return oldest is not None

    def _has_cells(self, source: SequenceState, sequence: SequenceState, length: int) -> bool:
        aligned_length = source.align_to_media_boundary(length)
        return (
            self._kv_cache.get_valid_length(source, length) == aligned_length
            and source.namespace == sequence.namespace
            and source.tokens[:length] == sequence.tokens[:length]
        )

    def _is_redundant(self, shorter: SequenceState, longer: SequenceState) -> bool:
        length = len(shorter.tokens)
        return (
            (self._kv_cache.supports_partial_rollback or longer.computed_token_count == length)
            and longer.deterministic_prefix_length >= shorter.deterministic_prefix_length
            and self._has_cells(longer, shorter, length)
        )
