"""The batch shapes that each kind of device rewards.

llama.cpp attends per sequence only if all sequences of a batch have equal token counts, and
otherwise over all their cells. On a GPU, each new shape also rebuilds the graph and restarts the
warm-up of CUDA graphs.
"""

from bisect import bisect_left
from dataclasses import dataclass

from llama_cffi._native.model_config import ModelConfig
from llama_cffi.engine.model_runner import ScheduledSequence
from llama_cffi.kv_cache.manager import KVCacheManager
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.kv_cache.tiered_cache import TieredPrefixCache

_PADDING_RESET_TOKENS = 32


@dataclass(frozen=True)
class BatchPolicy:
    # While both kinds of work are pending, they alternate in runs of this many steps.
    max_prefill_steps: int
    min_decode_steps: int
    max_ragged_sequences: int  # up to this many sequences may decode unequal token counts
    max_drafting_sequences: int  # a larger batch gains too little from drafts
    padded_sizes: tuple[int, ...]  # of a decode batch; empty for no padding
    device_top_k_rows: int | None  # from this many rows on, the device reduces the logits
    overlaps_output: bool  # whether a batch runs asynchronously


CPU_POLICY = BatchPolicy(
    max_prefill_steps=1,
    min_decode_steps=1,
    max_ragged_sequences=8,
    max_drafting_sequences=8,
    padded_sizes=(),
    device_top_k_rows=None,  # NumPy scans a row faster than ggml's CPU kernel
    overlaps_output=False,
)
GPU_POLICY = BatchPolicy(
    max_prefill_steps=8,
    min_decode_steps=16,
    max_ragged_sequences=1,
    max_drafting_sequences=4,
    padded_sizes=(1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256),
    device_top_k_rows=8,
    overlaps_output=True,
)


def choose_batch_policy(config: ModelConfig) -> BatchPolicy:
    return GPU_POLICY if config.on_gpu else CPU_POLICY


class BatchPadder:
    """Fills a decode batch up to the next padded size, with dummy sequences."""

    def __init__(
        self, kv_cache: KVCacheManager, prefix_cache: TieredPrefixCache, sizes: tuple[int, ...]
    ) -> None:
        self._kv_cache = kv_cache
        self._prefix_cache = prefix_cache
        self._sizes = sizes
        self._sequences: list[SequenceState] = []

    def create_padding(self, batch: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """`batch` has one token for each sequence."""
        native, sequences = self._kv_cache.native, self._sequences
        size = self._sizes[bisect_left(self._sizes, len(batch))] if self._sizes else 0
        count = max(0, min(size, native.batch_size, native.max_outputs) - len(batch))
        self.release_sequences(count)
        while len(sequences) < count:
            if not self._prefix_cache.ensure_free_sequence_ids(2):
                self._prefix_cache.sizer.add_sequence_ids()
                if self._kv_cache.free_sequence_id_count < 2:
                    break
            sequences.append(SequenceState())
            self._kv_cache.allocate_sequence_id(sequences[-1])
        for sequence in sequences:
            if sequence.computed_token_count >= _PADDING_RESET_TOKENS:
                self._kv_cache.roll_back(sequence, 0)
            sequence.adapters = batch[0].sequence.adapters
            sequence.tokens = [0] * (sequence.computed_token_count + 1)
        return [ScheduledSequence(sequence, 1, 1) for sequence in sequences]

    def release_sequences(self, kept_count: int = 0) -> bool:
        """Free all but `kept_count` padding sequences. Return whether any was freed."""
        has_excess = len(self._sequences) > kept_count
        while len(self._sequences) > kept_count:
            self._kv_cache.free_sequence(self._sequences.pop())
        return has_excess
