"""The engine's prefix cache across its tiers: the KV cache, host memory and disk."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

from llama_cffi.kv_cache.manager import KVCacheManager
from llama_cffi.kv_cache.offload import (
    DETERMINISTIC_SCOPE,
    MIN_OFFLOAD_TOKENS,
    SHARED_SCOPE,
    OffloadStore,
    StoredPrefix,
)
from llama_cffi.kv_cache.prefix_cache import PrefixCache, PrefixMatch
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.kv_cache.sizing import CacheSizer
from llama_cffi.kv_cache.tiers import StorageTier
from llama_cffi.options import LoadOptions

# About how many tokens can be imported in the time that it takes to prefill one.
_CPU_IMPORT_RATIO, _GPU_IMPORT_RATIO = 64, 8


@dataclass(frozen=True)
class CacheLookup:
    resident: PrefixMatch
    stored: StoredPrefix | None  # only if it is worth restoring instead

    @property
    def length(self) -> int:
        return self.stored.length if self.stored else self.resident.length


@dataclass(frozen=True)
class CacheHit:
    """The tokens that a request found computed, and how many came from each lower tier."""

    token_count: int
    host_token_count: int = 0
    disk_token_count: int = 0


class TieredPrefixCache:
    def __init__(self, kv_cache: KVCacheManager, options: LoadOptions) -> None:
        self.resident = PrefixCache(kv_cache)
        self.store = OffloadStore(kv_cache, options)
        self.sizer = CacheSizer(kv_cache)
        self._kv_cache = kv_cache
        self._scope = SHARED_SCOPE
        self._scope_numbers = count()

    def find_prefix(
        self, sequence: SequenceState, max_length: int, *, use_store: bool = True
    ) -> CacheLookup:
        match = self.resident.find_longest_prefix(sequence, max_length)
        stored = None
        if use_store and self.store.is_enabled:
            stored = self.store.find_prefix(
                sequence,
                self._scope,
                start=match.attention_length,
                stop=max_length,
                min_length=match.length + MIN_OFFLOAD_TOKENS,
            )
        if stored:
            ratio = _GPU_IMPORT_RATIO if self._kv_cache.native.config.on_gpu else _CPU_IMPORT_RATIO
            imported_count = sum(len(segment.stored_tokens) for segment in stored.segments)
            if imported_count > (stored.length - match.length) * ratio:
                stored = None
        return CacheLookup(match, stored)

    def allocate(
        self, sequence: SequenceState, lookup: CacheLookup, evict_paused: Callable[[], bool]
    ) -> CacheHit:
        """Allocate a seq_id for `sequence`, with the prefix of `lookup`. One must be free."""
        if lookup.stored and self._kv_cache.free_sequence_id_count >= 2:
            self._kv_cache.allocate_sequence_id(sequence)
            if hit := self._restore_prefix(sequence, lookup.stored, lookup.resident, evict_paused):
                return hit
            self._kv_cache.free_sequence(sequence)
            # The attempt may have evicted the resident match.
            match = self.resident.find_longest_prefix(sequence, lookup.stored.length)
            lookup = CacheLookup(match, None)
        self.resident.allocate(sequence, lookup.resident)
        return CacheHit(sequence.computed_token_count)

    def insert(self, sequence: SequenceState) -> None:
        """Take ownership of a finished sequence. It goes to disk now, to survive a crash."""
        if self.store.disk and sequence.seq_id is not None and self.store.has_time_budget:
            self._store_sequence(sequence, self.store.disk, SHARED_SCOPE)
        self.resident.insert(sequence)

    def import_sequence(self, sequence: SequenceState, state: memoryview) -> bool:
        """Add an exported sequence as a cached prefix. Return whether it fit."""
        kv_cache = self._kv_cache
        if not self.ensure_free_sequence_ids(1):
            return False
        self.sizer.reserve_cells(len(sequence.tokens))
        kv_cache.allocate_sequence_id(sequence)
        is_imported = self._retry_after_eviction(lambda: kv_cache.import_sequence(sequence, state))
        self.ensure_free_sequence_ids(1)
        self.insert(sequence)
        return is_imported

    def offload(self, sequence: SequenceState) -> None:
        """Move any allocated sequence out of the KV cache, into host memory."""
        is_idle = self.resident.is_idle(sequence)
        if not is_idle or self.store.has_time_budget:
            self._copy_to_host(sequence)
        if not is_idle and self._scope != SHARED_SCOPE:
            self._store_sequence(sequence, self.store.host, self._scope)
        self.resident.evict(sequence)

    def store_checkpoint(self, sequence: SequenceState) -> None:
        scopes = {SHARED_SCOPE, self._scope}
        is_deterministic = sequence.deterministic_prefix_length == sequence.computed_token_count
        if sequence.is_seeded and is_deterministic:
            scopes.add(DETERMINISTIC_SCOPE)
        for scope in sorted(scopes):
            self.store.store_checkpoint(sequence, scope)

    def ensure_free_sequence_ids(self, free_count: int) -> bool:
        """Offload idle sequences until `free_count` seq_ids are free. Return whether they are."""
        while self._kv_cache.free_sequence_id_count < free_count:
            if not (oldest := self.resident.get_oldest()):
                return False
            self.offload(oldest)
        return True

    def evict_or_grow(self) -> bool:
        """Offload an idle sequence or grow the KV cache. Return False if neither is possible."""
        oldest = self.resident.get_oldest()
        if not (oldest and self.store.can_hold(oldest)) and self.sizer.add_cells():
            return True
        if oldest:
            self.offload(oldest)
        return oldest is not None

    def start_deterministic_group(self) -> None:
        """Offload everything, and hide it from lookups until `end_deterministic_group`."""
        self._offload_all()
        self._kv_cache.clear_cache()
        self.sizer.reset_size()  # growth compacts the cells, so it must happen at the same steps
        self._scope = f"group {next(self._scope_numbers)}"

    def end_deterministic_group(self) -> None:
        self._scope = SHARED_SCOPE

    def allocate_deterministically(
        self, sequence: SequenceState, max_length: int, *, use_store: bool
    ) -> CacheHit:
        """Leave `sequence` alone in the cache, with only cells that a new context would compute.

        Attention sums depend on KV cell order, so seeded logits are reproducible only in an
        otherwise empty cache.
        """
        kv_cache, batch_size = self._kv_cache, self._kv_cache.native.batch_size
        self._scope = SHARED_SCOPE
        # The cell indexes of a sliding window depend on every earlier batch, and on its size.
        has_window = kv_cache.native.config.sliding_window
        max_length = 0 if has_window else max_length - max_length % batch_size
        source, length = self._find_deterministic_source(sequence, max_length)
        self._offload_all(excluding=source)
        if source:
            self._copy_to_host(source)
        stored = None
        if use_store:
            stored = self._find_deterministic_stored(sequence, max_length, length + batch_size)
        if source and not stored:
            kv_cache.transfer_sequence_id(source, sequence, length)
            self.resident.evict(source)
            return CacheHit(sequence.computed_token_count)
        if source:
            self.resident.evict(source)
        kv_cache.clear_cache()
        if has_window:
            self.sizer.reset_size()
        kv_cache.allocate_sequence_id(sequence)
        hit = self._restore_prefix(sequence, stored, PrefixMatch()) if stored else None
        if hit and hit.token_count % batch_size == 0:
            sequence.deterministic_prefix_length = hit.token_count
            return hit
        kv_cache.roll_back(sequence, 0)
        return CacheHit(0)

    def _find_deterministic_source(
        self, sequence: SequenceState, max_length: int
    ) -> tuple[SequenceState | None, int]:
        kv_cache, source, length = self._kv_cache, None, 0
        for other in kv_cache.allocated_sequences:
            if other.deterministic_prefix_length > length:
                common_length = min(other.count_common_prefix(sequence), max_length)
                usable = min(other.deterministic_prefix_length, common_length)
                usable -= usable % kv_cache.native.batch_size
                if usable > length and kv_cache.get_reusable_length(other, usable) == usable:
                    source, length = other, usable
        return source, length

    def _find_deterministic_stored(
        self, sequence: SequenceState, stop: int, min_length: int
    ) -> StoredPrefix | None:
        while True:
            stored = self.store.find_prefix(
                sequence, DETERMINISTIC_SCOPE, start=0, stop=stop, min_length=min_length
            )
            if not stored or not (remainder := stored.length % self._kv_cache.native.batch_size):
                return stored
            stop = stored.length - remainder

    def _offload_all(self, excluding: SequenceState | None = None) -> None:
        while oldest := self.resident.get_oldest(excluding):
            self.offload(oldest)
        for sequence in self._kv_cache.allocated_sequences:
            if sequence is not excluding:
                self.offload(sequence)

    def _copy_to_host(self, sequence: SequenceState) -> None:
        self._store_sequence(sequence, self.store.host, SHARED_SCOPE)
        if sequence.is_seeded and not self._kv_cache.native.config.sliding_window:
            length = sequence.deterministic_prefix_length
            self.store.store_sequence(sequence, self.store.host, DETERMINISTIC_SCOPE, length)

    def _store_sequence(self, sequence: SequenceState, tier: StorageTier, scope: str) -> None:
        length = self._kv_cache.get_valid_length(sequence, sequence.computed_token_count)
        self.store.store_sequence(sequence, tier, scope, length)

    def _restore_prefix(
        self,
        sequence: SequenceState,
        stored: StoredPrefix,
        match: PrefixMatch,
        evict_paused: Callable[[], bool] | None = None,
    ) -> CacheHit | None:
        """Fill an allocated, empty sequence. After None, the caller must roll it back."""
        kv_cache, checkpoint, length = self._kv_cache, stored.checkpoint, 0
        if match.attention_source and kv_cache.supports_segments:
            length = min(match.attention_length, stored.length)
            kv_cache.copy_attention_cells(match.attention_source, sequence, length)
        self.sizer.reserve_cells(stored.length)
        # First, so that offloading other sequences to free cells does not evict them.
        for tier in {segment.tier for segment in stored.segments}:
            tier.mark_used([segment.key for segment in stored.segments if segment.tier is tier])
        token_counts: Counter[StorageTier] = Counter()
        for tier, key, start, stop, stored_tokens in stored.segments:
            state = tier.get_state(key, stored_tokens)
            if state is None or not self._retry_after_eviction(
                partial(kv_cache.import_segment, sequence, state, start, stop), evict_paused
            ):
                break
            token_counts[tier] += stop - start
            length = stop
        if checkpoint:
            is_complete = length == checkpoint.length or not kv_cache.supports_segments
            state = checkpoint.tier.get_state(checkpoint.key, []) if is_complete else None
            if state is None or not self._retry_after_eviction(
                partial(kv_cache.import_checkpoint, sequence, state), evict_paused
            ):
                return None
            checkpoint.tier.mark_used([checkpoint.key])
            length = checkpoint.length
            if not stored.segments:
                token_counts[checkpoint.tier] += length - match.length
        sequence.computed_token_count = length
        host_count = token_counts[self.store.host]
        return CacheHit(length, host_count, token_counts.total() - host_count)

    def _retry_after_eviction(
        self, import_state: Callable[[], bool], evict_paused: Callable[[], bool] | None = None
    ) -> bool:
        """Call `import_state` until it succeeds, or no more cells can be made available."""
        has_grown = False
        while not import_state():
            if oldest := self.resident.get_oldest():
                self.offload(oldest)
            elif not has_grown and self.sizer.add_cells():
                has_grown = True  # doubling is enough, so a further failure has another cause
            elif not (evict_paused and evict_paused()):
                return False
        return True
