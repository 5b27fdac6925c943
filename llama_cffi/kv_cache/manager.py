"""Tracks which tokens each seq_id of a KV cache holds, and what each memory kind can roll back.

Cached cells may be discarded at any time: the sequence keeps its tokens, which are recomputed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llama_cffi._native.context import ALL_SEQUENCES, NativeContext
from llama_cffi._native.params import CacheSize
from llama_cffi._native.system import describe_device, get_cpu_device
from llama_cffi.errors import InferenceError
from llama_cffi.kv_cache.sequence import SequenceState, count_common_tokens


class NotANumberError(InferenceError):
    """The logits are NaN. Any cell can be the cause, even a free one: masking does not stop NaN."""


class KVCacheManager:
    def __init__(self, native: NativeContext) -> None:
        self.native = native
        self.epoch = 0  # incremented whenever the context loses its state
        self.has_pending_shift = False  # llama.cpp rotates shifted keys during the next batch
        self._sequences_by_id: list[SequenceState | None] = [None] * native.max_sequences
        self._draft_backups: dict[SequenceState, SequenceState] = {}
        self._shifting_sequence: SequenceState | None = None
        self._snapshot_seq_ids: set[int] = set()  # whose recurrent state may be a snapshot

    @property
    def allocated_sequences(self) -> list[SequenceState]:
        return [sequence for sequence in self._sequences_by_id if sequence]

    @property
    def has_free_sequence_id(self) -> bool:
        return None in self._sequences_by_id

    @property
    def free_sequence_id_count(self) -> int:
        return self._sequences_by_id.count(None)

    @property
    def supports_segments(self) -> bool:
        """Whether ranges of attention cells can be copied. If not, a checkpoint has all state."""
        return self.native.config.has_attention_cells and self.native.config.supports_range_copy

    @property
    def supports_partial_rollback(self) -> bool:
        """Whether every prefix of a cached sequence can be reused."""
        config = self.native.config
        return config.supports_range_copy and not (config.is_recurrent or config.sliding_window)

    @property
    def is_interruptible(self) -> bool:
        """Whether aborting a batch leaves the sequences outside that batch intact."""
        # A batch also moves the recurrent states, and rotates the shifted keys, of other sequences.
        return not (self.native.config.is_recurrent or self.has_pending_shift)

    def allocate_sequence_id(self, sequence: SequenceState) -> None:
        """Give `sequence` the lowest free seq_id. One must be free."""
        seq_id = self._sequences_by_id.index(None)
        self._sequences_by_id[seq_id] = sequence
        sequence.seq_id = seq_id

    def free_sequence(self, sequence: SequenceState) -> None:
        """Release the cells and the seq_id of `sequence`. It keeps its tokens."""
        if (seq_id := sequence.seq_id) is not None:
            self.roll_back(sequence, 0)
            self._snapshot_seq_ids.discard(seq_id)
            sequence.seq_id = None
            self._sequences_by_id[seq_id] = None

    def get_valid_length(self, sequence: SequenceState, length: int) -> int:
        """Return how many of the first `length` tokens have the attention cells of a cold run."""
        if sequence.shifted_from is not None:
            length = min(length, sequence.shifted_from)
        return sequence.align_to_media_boundary(min(length, sequence.computed_token_count))

    def get_reusable_length(self, sequence: SequenceState, length: int) -> int:
        """Return how many of the first `length` tokens have cells that another sequence can use."""
        length = self.get_valid_length(sequence, length)
        return length if self._can_roll_back(sequence, length) else 0

    def copy_prefix(self, source: SequenceState, target: SequenceState, length: int) -> None:
        """Allocate a seq_id for `target` that shares the first `length` cells of `source`."""
        self._restore_snapshot(source)
        self.allocate_sequence_id(target)
        self.native.copy_sequence(source.allocated_seq_id, target.allocated_seq_id)
        self._inherit_prefix(source, target, length)

    def unshare_sliding_window(self, sequence: SequenceState) -> None:
        """Give `sequence` its own copy of its sliding window.

        llama.cpp never reuses a shared cell, and sizes the window cache for unshared windows.
        """
        has_window_cache = self.native.config.sliding_window and not self.native.params.swa_full
        if not (has_window_cache and self.supports_segments):
            return
        if not self.import_checkpoint(sequence, self.export_checkpoint(sequence)):
            self.roll_back(sequence, 0)

    def transfer_sequence_id(
        self, source: SequenceState, target: SequenceState, length: int
    ) -> None:
        """Move the seq_id of `source`, with its first `length` cells, to `target`."""
        target.seq_id = source.allocated_seq_id
        self._sequences_by_id[target.seq_id] = target
        self._inherit_prefix(source, target, length)
        source.seq_id = None
        source.computed_token_count = source.deterministic_prefix_length = 0

    def mark_computed(self, sequence: SequenceState, token_count: int) -> None:
        """Record that a batch has added the cells of the next `token_count` tokens."""
        # Kernels round differently for each batch size, and attention sums cells in index order.
        # Only a sequence that is alone in the cache gets the lowest cells, in order.
        if (
            token_count == self.native.batch_size
            and sequence.deterministic_prefix_length == sequence.computed_token_count
            and len(self.allocated_sequences) == 1
        ):
            sequence.deterministic_prefix_length += token_count
        sequence.computed_token_count += token_count
        self._snapshot_seq_ids.discard(sequence.allocated_seq_id)

    def roll_back(self, sequence: SequenceState, length: int) -> None:
        """Keep the cells of at most `length` tokens; of none, if the memory cannot roll back."""
        if sequence.seq_id is None:
            return
        length = sequence.align_to_media_boundary(min(length, sequence.computed_token_count))
        if not (
            self._can_roll_back(sequence, length)
            and self.native.remove_positions(sequence.seq_id, sequence.get_position(length))
        ):
            self.native.remove_positions(sequence.seq_id)
            length = 0
        sequence.computed_token_count = length
        if length < sequence.deterministic_prefix_length:
            sequence.deterministic_prefix_length = length - length % self.native.batch_size
        if sequence.shifted_from is not None and length <= sequence.shifted_from:
            sequence.shifted_from = None

    def truncate(self, sequence: SequenceState, length: int) -> None:
        """Keep only the first `length` tokens of `sequence`."""
        self.roll_back(sequence, length)
        del sequence.tokens[length:]
        sequence.media = {start: chunk for start, chunk in sequence.media.items() if start < length}

    def shift_context(self, sequence: SequenceState, start: int, stop: int) -> None:
        """Remove `tokens[start:stop]`, and shift the positions of the later cells down."""
        # Recomputing the last token gives new logits and makes llama.cpp apply the shift.
        self.roll_back(sequence, len(sequence.tokens) - 1)
        if self._can_shift(sequence, stop):
            for other in self.allocated_sequences:
                if other is not sequence and other.count_common_prefix(sequence) > stop:
                    self.roll_back(other, stop)  # its shared cells would be shifted too
            self._shifting_sequence, self.has_pending_shift = sequence, True
            self.native.remove_positions(sequence.allocated_seq_id, start, stop)
            self.native.shift_positions(sequence.allocated_seq_id, stop, start - stop)
            sequence.computed_token_count -= stop - start
            sequence.deterministic_prefix_length = 0
            earlier_shift = sequence.shifted_from
            sequence.shifted_from = start if earlier_shift is None else min(start, earlier_shift)
        else:
            self.roll_back(sequence, start)
        del sequence.tokens[start:stop]
        self._shifting_sequence = None

    def needs_draft_backup(self, token_count: int) -> bool:
        """Whether rejecting drafts among `token_count` tokens of one sequence takes a seq_id."""
        return self.native.config.is_recurrent and token_count > self.native.snapshot_count + 1

    def prepare_draft_rollback(self, sequence: SequenceState, token_count: int) -> None:
        """Make it possible to reject the drafts among the next `token_count` tokens."""
        if self.needs_draft_backup(token_count):
            backup = sequence.clone_prefix(sequence.computed_token_count)
            self._draft_backups[sequence] = backup
            self.copy_prefix(sequence, backup, sequence.computed_token_count)

    def commit_accepted_tokens(self, sequence: SequenceState, draft: Sequence[int]) -> None:
        """Keep the cells of the accepted tokens in `draft`, and remove the rejected ones."""
        accepted_count = count_common_tokens(
            sequence.tokens[sequence.computed_token_count :], draft
        )
        # The last token stays pending, because the next step needs its logits.
        kept_count = min(accepted_count, max(0, sequence.pending_token_count - 1))
        backup = self._draft_backups.pop(sequence, None)
        if backup and kept_count < len(draft):
            self.free_sequence(sequence)
            self.transfer_sequence_id(backup, sequence, backup.computed_token_count)
            return
        if backup:
            self.free_sequence(backup)
        sequence.computed_token_count += kept_count
        if self.native.config.is_recurrent and kept_count < len(draft):
            self._snapshot_seq_ids.add(sequence.allocated_seq_id)
        self.roll_back(sequence, sequence.computed_token_count)

    def discard_draft_backups(self) -> None:
        while self._draft_backups:
            self.free_sequence(self._draft_backups.popitem()[1])

    def import_sequence(self, sequence: SequenceState, state: memoryview) -> bool:
        """Load the cells of all tokens into an allocated, empty sequence. Return if they fit."""
        if is_imported := self.native.import_state(sequence.allocated_seq_id, state):
            sequence.computed_token_count = len(sequence.tokens)
        else:
            self.roll_back(sequence, 0)
        return is_imported

    def export_checkpoint(self, sequence: SequenceState) -> memoryview:
        return self.native.export_state(sequence.allocated_seq_id, partial=self.supports_segments)

    def export_segment(self, sequence: SequenceState, start: int, stop: int) -> memoryview:
        """Return the attention cells of `tokens[start:stop]`. A seq_id must be free."""
        native, positions = self.native, map(sequence.get_position, (start, stop))
        with self._borrow_sequence_id() as seq_id:
            if not native.config.is_recurrent:
                native.copy_sequence(sequence.allocated_seq_id, seq_id, *positions)
            else:  # the copy includes the recurrent state, which an empty one then replaces
                empty_state = native.export_state(seq_id, partial=True)
                native.copy_sequence(sequence.allocated_seq_id, seq_id, *positions)
                native.import_state(seq_id, empty_state, partial=True)
            return native.export_state(seq_id)

    # The next three assemble a prefix in an allocated sequence. The caller then sets its
    # `computed_token_count`, or rolls it back to 0.

    def copy_attention_cells(self, source: SequenceState, target: SequenceState, stop: int) -> None:
        seq_ids = source.allocated_seq_id, target.allocated_seq_id
        self.native.copy_sequence(*seq_ids, 0, target.get_position(stop))

    def import_segment(
        self, sequence: SequenceState, state: memoryview, start: int, stop: int
    ) -> bool:
        """Add the cells in `state` for `tokens[start:stop]`. A seq_id must be free."""
        with self._borrow_sequence_id() as seq_id:
            if is_imported := self.native.import_state(seq_id, state):
                positions = map(sequence.get_position, (start, stop))
                self.native.copy_sequence(seq_id, sequence.allocated_seq_id, *positions)
            return is_imported

    def import_checkpoint(self, sequence: SequenceState, state: memoryview) -> bool:
        seq_id = sequence.allocated_seq_id
        return self.native.import_state(seq_id, state, partial=self.supports_segments)

    def resize(self, size: CacheSize) -> bool:
        """Move all sequences to a context of `size`. Return False if it cannot be allocated."""
        native = self.native
        assert not self.has_pending_shift  # an exported state would lack that rotation
        state = None
        if self.allocated_sequences:
            if native.get_state_size(ALL_SEQUENCES) > describe_device(get_cpu_device()).free_bytes:
                return False
            try:
                state = native.export_state(ALL_SEQUENCES)
            except MemoryError:
                return False
        is_resized = native.recreate(size)
        self.epoch += 1
        self._sequences_by_id += [None] * (native.max_sequences - len(self._sequences_by_id))
        del self._sequences_by_id[native.max_sequences :]
        if state is not None and not native.import_state(ALL_SEQUENCES, state):
            self.clear_cache()
            raise InferenceError("llama.cpp could not import the KV cache into a larger context")
        return is_resized

    def clear_cache(self, *, zero_data: bool = False) -> None:
        """Remove every cell. Sequences keep their seq_ids."""
        for sequence in self.allocated_sequences:
            self.roll_back(sequence, 0)
        self.native.clear_cache(zero_data=zero_data)
        self.has_pending_shift = False
        self.epoch += 1

    def reconcile_bookkeeping(self) -> None:
        """Make the bookkeeping agree with the KV cache, after an interrupt at any point."""
        for seq_id, sequence in enumerate(self._sequences_by_id):
            if sequence is None or sequence.seq_id != seq_id:
                self.native.remove_positions(seq_id)
                self._sequences_by_id[seq_id] = None
                continue
            stored_end = self.native.get_max_position(seq_id) + 1
            is_intact = stored_end >= sequence.get_position(sequence.computed_token_count)
            if sequence is self._shifting_sequence:
                sequence.computed_token_count = 0
            elif not is_intact:
                sequence.computed_token_count = stored_end if self.supports_partial_rollback else 0
            self.roll_back(sequence, sequence.computed_token_count)
        self._shifting_sequence = None

    @contextmanager
    def _borrow_sequence_id(self) -> Iterator[int]:
        seq_id = self._sequences_by_id.index(None)
        try:
            yield seq_id
        finally:
            self.native.remove_positions(seq_id)

    def _restore_snapshot(self, sequence: SequenceState) -> None:
        """Apply a rollback that llama.cpp defers to the next batch, since a copy would lose it."""
        if (seq_id := sequence.allocated_seq_id) in self._snapshot_seq_ids:
            self._snapshot_seq_ids.remove(seq_id)
            if not self.import_checkpoint(sequence, self.export_checkpoint(sequence)):
                raise InferenceError(f"cannot restore the recurrent state of seq_id {seq_id}")

    def _inherit_prefix(self, source: SequenceState, target: SequenceState, length: int) -> None:
        target.computed_token_count = source.computed_token_count
        target.deterministic_prefix_length = source.deterministic_prefix_length
        target.shifted_from = source.shifted_from
        self.roll_back(target, length)

    def _can_roll_back(self, sequence: SequenceState, length: int) -> bool:
        config = self.native.config
        if config.is_recurrent:
            return length in (0, sequence.computed_token_count)
        if not (config.sliding_window and length):
            return True
        # llama.cpp reuses cells that have left the window, yet reports success for any rollback.
        window_start = max(0, sequence.get_position(length) - config.sliding_window + 1)
        seq_id = sequence.allocated_seq_id
        return 0 <= self.native.get_min_position(
            seq_id
        ) <= window_start or self.native.get_max_position(seq_id) + 1 == sequence.get_position(
            length
        )

    def _can_shift(self, sequence: SequenceState, stop: int) -> bool:
        if not (self.native.can_shift and sequence.computed_token_count > stop):
            return False
        # A shift brings early positions back into a sliding window, so their cells must exist.
        return self.native.get_min_position(sequence.allocated_seq_id) == 0
