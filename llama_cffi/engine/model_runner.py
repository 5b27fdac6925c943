"""Builds batches and runs them on the model. The engine and `Context` both compute through it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from llama_cffi._native.context import BatchSpan, KVCacheFullError
from llama_cffi._native.params import MAX_OUTPUTS
from llama_cffi.adapters import AdapterSet
from llama_cffi.errors import CancelledError, InferenceError
from llama_cffi.kv_cache.manager import KVCacheManager, NotANumberError
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.sampling import Logits
from llama_cffi.sampling.batch_logits import BatchLogits, HostLogits
from llama_cffi.sampling.device import DeviceLogits


class PendingTokenRange(NamedTuple):
    """The tokens of `sequence` to compute, up to `stop`, with logits from `logits_start_index`."""

    sequence: SequenceState
    stop: int
    logits_start_index: int


class ScheduledSequence(NamedTuple):
    """The next `token_count` tokens of `sequence`. The last `output_count` of them give logits."""

    sequence: SequenceState
    token_count: int
    output_count: int
    draft: Sequence[int] = ()  # draft tokens that follow them, each of which gives logits too


class ModelRunner:
    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self._native = kv_cache.native
        self._applied_adapters: AdapterSet | None = AdapterSet()
        self._recreation_count = self._native.recreation_count
        self._encoder_output_key: object = None

    def build_batch(self, ranges: Iterable[PendingTokenRange]) -> list[ScheduledSequence]:
        """Return as much of `ranges`, in order, as fits the token and output limits of a batch."""
        native = self._native
        token_budget, output_budget = native.batch_size, native.max_outputs
        batch: list[ScheduledSequence] = []
        adapters = None
        for sequence, stop, logits_start_index in ranges:
            start = sequence.computed_token_count
            if sequence.media:
                if chunk := sequence.media.get(start):
                    return [ScheduledSequence(sequence, chunk.n_tokens, 0)]  # media runs alone
                stop = min([stop, *(index for index in sequence.media if index > start)])
            # Adapters apply to a whole batch, and the context holds only one encoder output.
            if not batch:
                adapters = sequence.adapters
            elif sequence.encoder_tokens or sequence.adapters != adapters:
                continue
            first_output = max(start, logits_start_index)
            # MAX_OUTPUTS keeps a lone sequence's batches independent of the cache's size.
            output_stop = first_output + min(output_budget, MAX_OUTPUTS)
            stop = min(stop, start + token_budget, output_stop)
            if stop > start:
                output_count = max(0, stop - first_output)
                batch.append(ScheduledSequence(sequence, stop - start, output_count))
                token_budget -= stop - start
                output_budget -= output_count
        if batch and native.device_top_k and native.config.is_recurrent:
            # It would split unequal token counts into several micro-batches, so run only the first.
            count = min(scheduled.token_count for scheduled in batch)
            batch = [
                ScheduledSequence(sequence, count, output_count * (token_count == count))
                for sequence, token_count, output_count, _ in batch
            ]
        # Recurrent memory needs another pass for each seq_id that is out of order.
        batch.sort(key=attrgetter("sequence.seq_id"))
        return batch

    def execute_batch(
        self,
        batch: Sequence[ScheduledSequence],
        overlapped_work: Callable[[], object] | None = None,
    ) -> BatchLogits:
        """Run `batch`, calling `overlapped_work` while the device computes.

        The caller must then commit each draft. After any failure, the bookkeeping still matches
        the KV cache.
        """
        try:
            self._prepare_context(batch)
            logits = self._decode(batch, overlapped_work)
            if logits.has_nan:
                raise NotANumberError("the model computed NaN; is an adapter's scale too high?")
            for scheduled in batch:
                self._kv_cache.mark_computed(scheduled.sequence, scheduled.token_count)
        except BaseException as error:
            self._recover_from_failure(batch, error)
            raise
        self._kv_cache.has_pending_shift = False
        return logits

    def compute_logits(self, batch: Sequence[ScheduledSequence]) -> list[Logits]:
        """Run `batch`, and return each sequence's logits, which the next batch overwrites."""
        logits = self.execute_batch(batch)
        assert isinstance(logits, HostLogits)
        row_ends = accumulate(scheduled.output_count for scheduled in batch)
        return [logits.logits[start:end] for start, end in pairwise([0, *row_ends])]

    def _prepare_context(self, batch: Sequence[ScheduledSequence]) -> None:
        native, sequence = self._native, batch[0].sequence
        for scheduled in batch:
            if scheduled.draft:
                self._kv_cache.prepare_draft_rollback(
                    scheduled.sequence, scheduled.token_count + len(scheduled.draft)
                )
        if self._recreation_count != native.recreation_count:  # a new context has no adapters
            self._recreation_count, self._applied_adapters = native.recreation_count, AdapterSet()
        if (adapters := sequence.adapters) != self._applied_adapters:
            control = adapters.sum_control_vectors(native.config.n_layer, native.config.n_embd)
            self._applied_adapters = None  # unknown, if an interrupt follows the call
            native.set_adapters(adapters.loras, control)
            self._applied_adapters = adapters
        if not sequence.encoder_tokens:
            return
        key = (self._kv_cache.epoch, sequence.seq_id, sequence.encoder_tokens, adapters)
        if key != self._encoder_output_key:
            self._encoder_output_key = None
            native.encode(
                sequence.allocated_seq_id, sequence.computed_token_count, sequence.encoder_tokens
            )
            self._encoder_output_key = key

    def _decode(
        self, batch: Sequence[ScheduledSequence], overlapped_work: Callable[[], object] | None
    ) -> BatchLogits:
        native, first = self._native, batch[0].sequence
        if chunk := first.media.get(first.computed_token_count):
            if overlapped_work:
                overlapped_work()
            chunk.encode()
            seq_id = first.allocated_seq_id
            position = first.get_position(first.computed_token_count)
            native.run_batch(
                lambda context: chunk.evaluate(context, seq_id, position, native.batch_size)
            )
            return HostLogits(np.empty((0, 0), np.float32))
        tokens: list[int] = []
        spans, row_count = [], 0
        for sequence, token_count, output_count, draft in batch:
            start = sequence.computed_token_count
            tokens += sequence.tokens[start : start + token_count]
            if draft:
                tokens += draft
                token_count, output_count = token_count + len(draft), output_count + len(draft)
            position = sequence.get_position(start) if sequence.media else start
            spans.append(BatchSpan(sequence.allocated_seq_id, position, token_count, output_count))
            row_count += output_count
        logits = native.decode(tokens, spans, overlapped_work)
        if native.device_top_k and row_count:
            return DeviceLogits(native.device_top_k, row_count, native.config.n_vocab)
        return HostLogits(logits)

    def _recover_from_failure(
        self, batch: Sequence[ScheduledSequence], error: BaseException
    ) -> None:
        kv_cache = self._kv_cache
        kv_cache.discard_draft_backups()
        if isinstance(error, KVCacheFullError):  # llama.cpp shifts before it looks for cells
            kv_cache.has_pending_shift = False
        was_aborted = isinstance(error, CancelledError)
        if isinstance(error, InferenceError) or (was_aborted and not kv_cache.is_interruptible):
            kv_cache.clear_cache(zero_data=True)
        else:
            for sequence, *_ in batch:
                kv_cache.roll_back(sequence, sequence.computed_token_count)
