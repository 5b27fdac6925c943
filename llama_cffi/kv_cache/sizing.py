"""Grows a KV cache on demand, within the memory that each device has free."""

import math
import time

from llama_cffi._native import lib
from llama_cffi._native.memory_usage import DeviceMemoryUsage
from llama_cffi._native.params import CELL_ALIGNMENT, CacheSize
from llama_cffi.errors import OutOfMemoryError
from llama_cffi.kv_cache.manager import KVCacheManager

# The share of a device's free memory that the cache may take. A request that cannot run at all
# without more cells may use the GPU share in host memory too.
_HOST_MEMORY_SHARE, _GPU_MEMORY_SHARE = 0.5, 0.9
_RETRY_INTERVAL_SECONDS = 1.0  # after memory was found to be short


class CacheSizer:
    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self._native = kv_cache.native
        self._initial_size = kv_cache.native.size
        self._retry_time = 0.0

    def reserve_cells(self, cell_count: int, *, required: bool = False) -> bool:
        """Grow to at least `cell_count` cells, by doubling. Return whether there are that many."""
        size, limit = self._native.size, self._native.context_params.max_size.cell_count
        if cell_count <= size.cell_count or not self._native.config.has_attention_cells:
            return True
        if cell_count > limit or not (required or self._can_retry()):
            return False
        if self._kv_cache.has_pending_shift:
            return True  # the next batch applies the shift, and the cache grows if that is full
        doubled = size.cell_count * 2 ** math.ceil(math.log2(cell_count / size.cell_count))
        affordable = int(size.cell_count * self._get_max_scale(required=required))
        target = min(doubled, limit, affordable - affordable % CELL_ALIGNMENT)
        return self._grow(size._replace(cell_count=target) if target >= cell_count else None)

    def add_cells(self, *, required: bool = False) -> bool:
        """Grow after a batch did not fit. Return whether there are more cells."""
        native = self._native
        token_count = sum(len(each.tokens) for each in self._kv_cache.allocated_sequences)
        if 2 * token_count + native.batch_size < native.size.cell_count:
            return False  # another part of the memory is full
        return native.config.has_attention_cells and self.reserve_cells(
            native.size.cell_count + 1, required=required
        )

    def add_sequence_ids(self) -> bool:
        """Double the number of seq_ids. Return whether there are more."""
        size, limit = self._native.size, self._native.context_params.max_size.sequence_count
        if size.sequence_count >= limit or self._kv_cache.has_pending_shift:
            return False
        if not self._can_retry():
            return False
        target = min(limit, 2 * size.sequence_count - 1)  # one of them is for temporary use
        if not self._kv_cache.supports_partial_rollback:  # each has its own state or window
            target = min(target, int(size.sequence_count * self._get_max_scale(required=False)))
        is_larger = target > size.sequence_count
        return self._grow(size._replace(sequence_count=target) if is_larger else None)

    def reset_size(self) -> None:
        """Return an empty cache to its initial size."""
        self._retry_time = 0.0
        if self._native.size != self._initial_size:
            self._kv_cache.resize(self._initial_size)

    def make_shortage_error(self, token_count: int) -> OutOfMemoryError:
        usage = max(self._native.measure_memory(), key=lambda each: each.kv_cache_bytes)
        cell_count, device = self._native.size.cell_count, usage.device
        required_bytes = usage.kv_cache_bytes * token_count // cell_count
        return OutOfMemoryError(
            f"a request of {token_count} tokens needs {required_bytes / 2**20:.0f} MiB of KV "
            f"cache on {device.name}, which could allocate only {cell_count} tokens; use fewer "
            "tokens, or quantise the KV cache with cache_type_k and cache_type_v",
            device.name,
            required_bytes,
            device.free_bytes,
        )

    def _can_retry(self) -> bool:
        return time.monotonic() >= self._retry_time

    def _grow(self, size: CacheSize | None) -> bool:
        if size and self._kv_cache.resize(size):
            return True
        self._retry_time = time.monotonic() + _RETRY_INTERVAL_SECONDS
        return False

    def _get_max_scale(self, *, required: bool) -> float:
        """Return the largest factor on the cache's size that every device has memory for."""
        scales = (
            self._get_device_scale(usage, required=required)
            for usage in self._native.measure_memory()
            if usage.kv_cache_bytes and usage.device.total_bytes
        )
        return min(scales, default=2.0)

    def _get_device_scale(self, usage: DeviceMemoryUsage, *, required: bool) -> float:
        scaling_bytes = usage.kv_cache_bytes
        if self._native.params.flash_attn_type == lib.LLAMA_FLASH_ATTN_TYPE_DISABLED:
            scaling_bytes += usage.compute_bytes  # the attention scores cover every cell
        free_bytes = usage.device.free_bytes
        if usage.device.is_gpu:  # the old cache is freed first
            return (free_bytes + scaling_bytes) * _GPU_MEMORY_SHARE / scaling_bytes
        # In host memory, the copy of the old cells takes the old cache's place for a moment.
        share = _GPU_MEMORY_SHARE if required else _HOST_MEMORY_SHARE
        return min(free_bytes, (free_bytes + scaling_bytes) * share) / scaling_bytes
