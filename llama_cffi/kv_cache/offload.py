"""Copies KV cells to host memory and to disk, and finds them again by their token prefix.

Attention cells are stored in segments. A segment's key covers the prefix up to its first token, so
the segments of a tier form a radix tree, and a shared prefix is stored once. Recurrent state and
sliding windows are valid at only one length, and are stored separately as checkpoints.
"""

import json
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llama_cffi._native import BUILD
from llama_cffi._native.system import describe_device, get_cpu_device
from llama_cffi.adapters import Adapter
from llama_cffi.checks import require_path
from llama_cffi.errors import LoadError
from llama_cffi.kv_cache.disk_tier import DiskTier
from llama_cffi.kv_cache.keys import PrefixHasher
from llama_cffi.kv_cache.manager import KVCacheManager
from llama_cffi.kv_cache.sequence import SequenceState, count_common_tokens
from llama_cffi.kv_cache.tiers import HostTier, StorageTier
from llama_cffi.options import LoadOptions

DEFAULT_HOST_BYTES = 8 * 2**30
DEFAULT_DISK_BYTES = 16 * 2**30
# A segment is imported whole, so this bounds the waste when only its start matches.
SEGMENT_TOKENS = 512
# Fewer tokens than this are cheaper to prefill than to store and restore.
MIN_OFFLOAD_TOKENS = 16
# A GPU prefills only a few times slower than it copies, and copies scattered cells one by one.
# So there, speculative copies get this share of the time, with bursts up to the limit.
_GPU_TIME_SHARE, _GPU_BURST_SECONDS = 0.05, 2.0

# Entries in different scopes never match each other.
SHARED_SCOPE = ""
DETERMINISTIC_SCOPE = "deterministic"  # cells that equal those of a new context, bit for bit


class Segment(NamedTuple):
    """A stored entry whose cells for the tokens `start:stop` are usable."""

    tier: StorageTier
    key: bytes
    start: int
    stop: int
    stored_tokens: list[int]


class Checkpoint(NamedTuple):
    tier: StorageTier
    key: bytes
    length: int


@dataclass(frozen=True)
class StoredPrefix:
    """What to import, after copying a prefix's first cells from a sequence in the KV cache."""

    length: int
    segments: list[Segment]
    checkpoint: Checkpoint | None


class OffloadStore:
    def __init__(self, kv_cache: KVCacheManager, options: LoadOptions) -> None:
        self._kv_cache = kv_cache
        if (host_bytes := options.get("prefix_cache_bytes")) is None:
            host_bytes = min(DEFAULT_HOST_BYTES, describe_device(get_cpu_device()).free_bytes // 4)
        self.host = HostTier(host_bytes)
        self.disk: DiskTier | None = None
        if (directory := options.get("prefix_cache_directory")) is not None:
            self.disk = DiskTier(
                require_path("prefix_cache_directory", directory),
                options.get("prefix_cache_directory_bytes") or DEFAULT_DISK_BYTES,
            )
        self._adapter_ids: weakref.WeakKeyDictionary[Adapter, str] = weakref.WeakKeyDictionary()
        self._host_checkpoint_lengths: set[int] = set()  # spares hashing the other lengths
        self._on_gpu = kv_cache.native.config.on_gpu
        self._budget_exhausted_time = 0.0

    @property
    def is_enabled(self) -> bool:
        return bool(self.host.capacity_bytes or self.disk)

    @property
    def has_time_budget(self) -> bool:
        """Whether to make a copy that no unfinished request needs."""
        return not self._on_gpu or time.monotonic() >= self._budget_exhausted_time

    def can_hold(self, sequence: SequenceState) -> bool:
        """Return whether `sequence` is small enough to survive in host memory beside another."""
        size = self._kv_cache.native.get_state_size(sequence.allocated_seq_id)
        return size <= self.host.capacity_bytes // 2

    def store_sequence(
        self, sequence: SequenceState, tier: StorageTier, scope: str, length: int
    ) -> None:
        """Store whatever `tier` lacks of the first `length` computed tokens."""
        if length < MIN_OFFLOAD_TOKENS:
            return
        if not (hasher := self._create_hashers(sequence, scope).get(tier)):
            return
        with self._charge_time_budget(), suppress(MemoryError):
            self._store_checkpoint(sequence, tier, hasher, length)
            if self._kv_cache.supports_segments:
                self._store_segments(sequence, tier, hasher, length)

    def store_checkpoint(self, sequence: SequenceState, scope: str) -> None:
        """Store the recurrent state or the sliding window at the sequence's computed length."""
        hashers = self._create_hashers(sequence, scope)
        with self._charge_time_budget(), suppress(MemoryError):
            for tier, hasher in hashers.items():
                self._store_checkpoint(sequence, tier, hasher, sequence.computed_token_count)

    def find_prefix(
        self, sequence: SequenceState, scope: str, *, start: int, stop: int, min_length: int
    ) -> StoredPrefix | None:
        """Return the longest restorable prefix with a length from `min_length` to `stop`.

        The KV cache already has the attention cells of the first `start` tokens.
        """
        if min_length > stop:
            return None
        kv_cache = self._kv_cache
        hashers = self._create_hashers(sequence, scope)
        segments: list[Segment] = []
        length = start if kv_cache.supports_segments else stop
        for tier, hasher in hashers.items():
            for segment in _walk_segments(sequence, tier, hasher, stop) if length < stop else ():
                if segment.stop > length:
                    segments.append(segment._replace(start=max(segment.start, length)))
                    length = segment.stop
        checkpoint = None
        if not kv_cache.supports_partial_rollback:
            checkpoint = self._find_checkpoint(hashers, length, min_length)
            length = checkpoint.length if checkpoint else 0
            segments = [
                segment._replace(stop=min(segment.stop, length))
                for segment in segments
                if segment.start < length
            ]
        return StoredPrefix(length, segments, checkpoint) if length >= min_length else None

    def flush(self) -> None:
        if self.disk:
            self.disk.flush()

    def close(self) -> None:
        self.host.clear()
        if self.disk:
            self.disk.close()

    def _create_hashers(
        self, sequence: SequenceState, scope: str
    ) -> dict[StorageTier, PrefixHasher]:
        """Return the tiers that take `sequence` in `scope`, fastest first, with their keys."""
        hashers: dict[StorageTier, PrefixHasher] = {}
        if self.host.capacity_bytes:
            adapter_ids = sorted(
                f"{self._adapter_ids.setdefault(adapter, os.urandom(16).hex())}*{scale!r}"
                for adapter, scale in sequence.adapters.scales
            )
            hashers[self.host] = PrefixHasher(sequence, scope, adapter_ids)
        # Bit-exact results also depend on the hardware, which a directory can outlive.
        if self.disk and scope == SHARED_SCOPE:
            with suppress(LoadError):  # a file that was overwritten in place has no content hash
                adapter_ids = sequence.adapters.content_hashes
                hashers[self.disk] = PrefixHasher(sequence, self._disk_scope, adapter_ids)
        return hashers

    @cached_property
    def _disk_scope(self) -> str:
        native = self._kv_cache.native
        # The backend decides whether automatic flash attention is on, which transposes the cells.
        identity = [native.model.content_hash, native.describe_cache_layout(), BUILD["backend"]]
        return json.dumps(identity, sort_keys=True)

    def _find_checkpoint(
        self, hashers: dict[StorageTier, PrefixHasher], max_length: int, min_length: int
    ) -> Checkpoint | None:
        # Each miss is a token that must be prefilled, which costs far more than the probe.
        for length in range(max_length, min_length - 1, -1):
            for tier, hasher in hashers.items():
                if tier is self.host and length not in self._host_checkpoint_lengths:
                    continue
                if tier.get_tokens(key := hasher.get_checkpoint_key(length)) is not None:
                    return Checkpoint(tier, key, length)
        return None

    def _store_checkpoint(
        self, sequence: SequenceState, tier: StorageTier, hasher: PrefixHasher, length: int
    ) -> None:
        if self._kv_cache.supports_partial_rollback or length != sequence.computed_token_count:
            return
        if tier.get_tokens(key := hasher.get_checkpoint_key(length)) is None:
            self._host_checkpoint_lengths.add(length)
            tier.put(key, [], self._kv_cache.export_checkpoint(sequence))
        tier.mark_used([key])

    def _store_segments(
        self, sequence: SequenceState, tier: StorageTier, hasher: PrefixHasher, length: int
    ) -> None:
        segments = list(_walk_segments(sequence, tier, hasher, length))
        keys = [segment.key for segment in segments]
        tier.mark_used(keys)
        start, stored_bytes = segments[-1].stop if segments else 0, 0
        while start < length and self._kv_cache.has_free_sequence_id:
            stop = sequence.align_to_media_boundary(min(length, start + SEGMENT_TOKENS))
            if stop == start:
                stop += sequence.media[start].n_tokens
            state = self._kv_cache.export_segment(sequence, start, stop)
            stored_bytes += state.nbytes
            key = hasher.get_segment_key(start)
            # Past the capacity it would evict its own first segments, which the rest depend on.
            if stored_bytes > tier.capacity_bytes or not tier.put(
                key, sequence.tokens[start:stop], state
            ):
                break
            keys.append(key)
            start = stop
        tier.mark_used(keys)

    @contextmanager
    def _charge_time_budget(self) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        earliest_time = start_time - _GPU_BURST_SECONDS / _GPU_TIME_SHARE
        cost = (time.monotonic() - start_time) / _GPU_TIME_SHARE
        self._budget_exhausted_time = max(self._budget_exhausted_time, earliest_time) + cost


def _walk_segments(
    sequence: SequenceState, tier: StorageTier, hasher: PrefixHasher, stop: int
) -> Iterator[Segment]:
    """Yield the consecutive segments of `tier` that match the first `stop` tokens."""
    start = 0
    while start < stop and (tokens := tier.get_tokens(key := hasher.get_segment_key(start))):
        expected = sequence.tokens[start : min(stop, start + len(tokens))]
        end = sequence.align_to_media_boundary(start + count_common_tokens(tokens, expected))
        if end <= start:
            return
        yield Segment(tier, key, start, end, tokens)
        start = end
