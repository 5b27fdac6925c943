"""The base of the draft model and the MTP head: a network with its own KV cache."""

from collections.abc import Generator, Sequence

import numpy as np

from llama_cffi._native.context import KVCacheFullError, NativeContext
from llama_cffi.engine.model_runner import ModelRunner, PendingTokenRange, ScheduledSequence
from llama_cffi.engine.speculative.base import DraftToken
from llama_cffi.kv_cache.manager import KVCacheManager
from llama_cffi.kv_cache.prefix_cache import PrefixCache
from llama_cffi.kv_cache.sequence import SequenceState, count_common_tokens
from llama_cffi.kv_cache.sizing import CacheSizer
from llama_cffi.sampling import Logits


class DraftModelRunner:
    """Each request has a draft sequence here, which keeps its cells until it is evicted."""

    uses_hidden_states = False
    block_token_count = 0  # if one batch drafts a whole block, its length

    def __init__(self, native: NativeContext, relative_step_cost: float) -> None:
        self.relative_step_cost = relative_step_cost  # in steps of the target model
        self._kv_cache = KVCacheManager(native)
        self._prefix_cache = PrefixCache(self._kv_cache)
        self._sizer = CacheSizer(self._kv_cache)
        self._model_runner = ModelRunner(self._kv_cache)

    def sync_tokens(self, draft_sequence: SequenceState, sequence: SequenceState) -> bool:
        """Give `draft_sequence` the tokens of `sequence`. Return False if it cannot draft."""
        raise NotImplementedError

    def generate_tokens(self, draft_sequence: SequenceState) -> Generator[DraftToken]:
        """Yield one greedy token for each step, with the network's own probability."""
        raise NotImplementedError

    def observe_batch(self, batch: Sequence[ScheduledSequence]) -> None:
        """See `DrafterFactory.observe_batch`."""

    def clear_cache(self) -> None:
        """Reset the KV cache, so that the results equal those of a new runner."""
        while self._prefix_cache.evict_oldest():
            pass
        self._kv_cache.clear_cache()

    def close(self) -> None:
        self._kv_cache.native.close()

    def _assign_tokens(self, draft_sequence: SequenceState, tokens: list[int]) -> bool:
        kv_cache, prefix_cache = self._kv_cache, self._prefix_cache
        if not 0 < len(tokens) <= kv_cache.native.n_ctx:
            return False
        max_length = len(tokens) - 1  # the last token is computed for its logits
        kept_count = min(count_common_tokens(draft_sequence.tokens, tokens), max_length)
        kv_cache.truncate(draft_sequence, kept_count)
        draft_sequence.tokens += tokens[kept_count:]
        if not draft_sequence.computed_token_count:
            prefix_cache.evict(draft_sequence)
            match = prefix_cache.find_longest_prefix(draft_sequence, max_length)
            if not kv_cache.has_free_sequence_id:
                prefix_cache.evict_oldest(excluding=match.source)
            prefix_cache.allocate(draft_sequence, match)
        prefix_cache.mark_idle(draft_sequence)
        self._sizer.reserve_cells(len(tokens))
        return True

    def _compute_tokens(self, draft_sequence: SequenceState, stop: int) -> Logits:
        """Compute the tokens up to `stop`. Return a row of logits if that is the last token."""
        logits: Logits = np.empty((0, 0), np.float32)
        is_prefill = draft_sequence.pending_token_count > 1
        pending = PendingTokenRange(draft_sequence, stop, len(draft_sequence.tokens) - 1)
        while draft_sequence.computed_token_count < stop:
            try:
                batch = self._model_runner.build_batch([pending])
                (logits,) = self._model_runner.compute_logits(batch)
            except KVCacheFullError:
                if not self._free_or_add_cells(draft_sequence):
                    raise
        if is_prefill and self._prefix_cache.is_idle(draft_sequence):
            self._prefix_cache.update_index(draft_sequence)
        return logits

    def _free_or_add_cells(self, draft_sequence: SequenceState) -> bool:
        evicted = self._prefix_cache.evict_oldest(excluding=draft_sequence)
        return bool(evicted) or self._sizer.add_cells()


def select_greedy_token(logits: Logits) -> DraftToken:
    token = int(logits.argmax())
    with np.errstate(invalid="ignore"):
        total = float(np.exp(logits - logits[token]).sum())
    return DraftToken(token, 1 / total if total >= 1 else 0)  # corrupt weights give NaN
