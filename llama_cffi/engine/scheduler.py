"""Decides which requests hold KV cells, and which tokens go into the next batch."""

from collections import OrderedDict
from itertools import islice

from llama_cffi.adapters import AdapterSet
from llama_cffi.engine.batch_policy import BatchPolicy
from llama_cffi.engine.model_runner import PendingTokenRange
from llama_cffi.engine.request import GenerationRequest, Request
from llama_cffi.kv_cache.manager import KVCacheManager
from llama_cffi.kv_cache.offload import MIN_OFFLOAD_TOKENS
from llama_cffi.kv_cache.radix_tree import RadixTree
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.kv_cache.tiered_cache import CacheHit, CacheLookup, TieredPrefixCache

# The cost of a step, in tokens. Waiting one step for a shared prefix must save this many.
MIN_SHARED_PREFIX_TOKENS = 8
# With this many pending tokens, as after forced tokens, a decoding request is prefilled again.
PREFILL_THRESHOLD_TOKENS = 8
# Cells that admission reserves for a request's output. A longer output can cause preemption.
RESERVED_DECODE_TOKENS = 128
# Memory that cannot roll back is checkpointed this far before the end of a prompt, because the
# next turn of a chat often rewrites the last few tokens.
CHECKPOINT_MARGIN_TOKENS = 4
# A paused stream still joins other requests' batches, until it is this far ahead of its reader.
UNREAD_OUTPUT_TOKENS = 4096
# Switching adapters makes llama.cpp rebuild its graph scheduler, so each set runs this many steps.
ADAPTER_TIME_SLICE_STEPS = 32
# Admission looks past this many waiting requests that do not fit.
_SKIPPED_REQUEST_WINDOW = 4


class Scheduler:
    """A request is waiting, running or paused. A paused one keeps its cells until evicted."""

    def __init__(
        self,
        kv_cache: KVCacheManager,
        prefix_cache: TieredPrefixCache,
        policy: BatchPolicy,
        max_running: int,
        *,
        restores_seeded_prefixes: bool = True,
    ) -> None:
        self.max_running = max_running
        self.is_decode_step = False  # of the last batch
        self.deterministic_run_count = 0
        self._policy = policy
        self._consecutive_step_count = 0  # consecutive steps of the last batch's kind
        self._kv_cache = kv_cache
        self._prefix_cache = prefix_cache
        self._restores_seeded_prefixes = restores_seeded_prefixes
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        self._running: dict[Request, None] = {}  # oldest first
        self._paused: dict[Request, None] = {}  # those with cells, longest paused first
        self._running_prompts: RadixTree[Request] = RadixTree()
        self._admission_blocked = False  # from a preemption until a running request leaves
        self._lacks_capacity = False  # no waiting request fits, until the queues change
        self._isolated_request: Request | None = None
        self._runs_deterministic_group = False
        self._active_adapters = AdapterSet()
        self._remaining_adapter_steps = 0

    @property
    def waiting_count(self) -> int:
        return len(self._waiting)

    @property
    def running_count(self) -> int:
        return len(self._running)

    @property
    def needs_prompt_logits(self) -> bool:
        return any(
            request.logits_start_index < len(request.sequence.tokens) - 1
            for request in self._running
        )

    @property
    def can_admit(self) -> bool:
        """New requests join in groups, between runs of decode steps."""
        return (
            self._should_prefill
            or not self._running
            or next(iter(self._waiting)).sequence.seq_id is not None  # it only resumes
        )

    @property
    def _should_prefill(self) -> bool:
        if self.is_decode_step:
            return self._consecutive_step_count >= self._policy.min_decode_steps
        # Only a group's total time matters, and its decode steps are cheaper in a full batch.
        return self._consecutive_step_count < self._policy.max_prefill_steps or not any(
            request.is_decoding and not request.group for request in self._running
        )

    def add_request(self, request: Request) -> None:
        """Queue a new request, or resume a paused one ahead of the new ones."""
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=request.cache_hit is None)
        self._lacks_capacity = False

    def pause_request(self, request: Request) -> None:
        if request in self._paused and request not in self._waiting:
            return
        self._dequeue(request)
        if request.sequence.seq_id is not None:
            self._paused[request] = None
            self._prefix_cache.resident.update_index(request.sequence)

    def finish_request(self, request: Request) -> None:
        """Remove `request`, and give its cells to the prefix cache."""
        self._dequeue(request)
        self._prefix_cache.insert(request.sequence)

    def schedule_batch(self) -> dict[Request, PendingTokenRange]:
        """Admit waiting requests, and return the tokens of the next prefill or decode batch."""
        self._index_prefilled_tokens()
        if self._waiting and self.can_admit:
            self._admit_waiting_requests()
        if not self._running:
            return {}
        adapters = self._choose_adapters()
        decoding: list[Request] = []
        prefilling: list[Request] = []
        for request in self._running:
            if request.sequence.adapters == adapters:
                (prefilling if _is_prefilling(request) else decoding).append(request)
        if prefilling and (self._should_prefill or not decoding):
            self._count_step(is_decode=False)
            return {request: _get_pending_range(request) for request in prefilling}
        self._count_step(is_decode=True)
        decoding += self._list_unread_streams(adapters)
        if len(decoding) <= self._policy.max_ragged_sequences:
            return {request: _get_pending_range(request) for request in decoding}
        return {request: _get_next_token_range(request) for request in decoding}

    def evict_or_preempt_sequence(self) -> bool:
        """Take cells from a request. Return False if one holds all that memory allows."""
        if self._offload_paused_request():
            return True
        if len(self._running) > 1:
            self._prefix_cache.offload(self._preempt_newest_request())
            return True
        return self._prefix_cache.sizer.add_cells(required=True)

    def isolate_oldest_request(self) -> bool:
        """Run the oldest request alone, to attribute NaN to it. Return False if it already was."""
        if self._admission_blocked and list(self._running) == [self._isolated_request]:
            return False
        self._prefix_cache.store.host.clear()  # NaN can have spread to any checkpoint
        for request in self._running:
            request.uses_offloaded_prefixes = False
        while len(self._running) > 1:
            self._prefix_cache.resident.evict(self._preempt_newest_request())
        self._admission_blocked, self._isolated_request = True, next(iter(self._running))
        return True

    def ensure_free_sequence_id(self) -> bool:
        """Return whether a seq_id is free, after evicting a cached prefix if necessary."""
        return self._prefix_cache.ensure_free_sequence_ids(1)

    def _count_step(self, *, is_decode: bool) -> None:
        is_same_kind = is_decode == self.is_decode_step
        self._consecutive_step_count = self._consecutive_step_count + 1 if is_same_kind else 1
        self.is_decode_step = is_decode

    def _choose_adapters(self) -> AdapterSet:
        """A batch has one set of adapters, so the sets get time slices in turn."""
        self._remaining_adapter_steps -= 1
        if self._remaining_adapter_steps > 0 and any(
            request.sequence.adapters == self._active_adapters for request in self._running
        ):
            return self._active_adapters
        adapter_sets = list(dict.fromkeys(request.sequence.adapters for request in self._running))
        is_active = self._active_adapters in adapter_sets
        index = adapter_sets.index(self._active_adapters) + 1 if is_active else 0
        self._active_adapters = adapter_sets[index % len(adapter_sets)]
        self._remaining_adapter_steps = ADAPTER_TIME_SLICE_STEPS
        return self._active_adapters

    def _list_unread_streams(self, adapters: AdapterSet) -> list[Request]:
        """Return the paused streams that can use the spare capacity of this batch."""
        if not self._paused or self._waiting or self._admission_blocked:
            return []
        streams = (
            request
            for request in self._paused
            if isinstance(request, GenerationRequest)
            and request.stream_token_budget > -UNREAD_OUTPUT_TOKENS
            and request.sequence.adapters == adapters
            and not _is_prefilling(request)
        )
        return list(islice(streams, self.max_running - len(self._running)))

    def _index_prefilled_tokens(self) -> None:
        """Make the running prompts' new cells and checkpoints available to other requests."""
        for request in self._running:
            if request.is_prefill_indexed and not request.checkpoint_lengths:
                continue
            sequence, length = request.sequence, request.sequence.computed_token_count
            if length in request.checkpoint_lengths:
                request.checkpoint_lengths.remove(length)
                self._prefix_cache.store_checkpoint(sequence)
            self._prefix_cache.resident.update_index(sequence)
            request.is_prefill_indexed = length >= request.admitted_length

    def _admit_waiting_requests(self) -> None:
        if not self._running:
            self._admission_blocked = self._lacks_capacity = self.is_decode_step = False
            self._consecutive_step_count = 0
            self._start_deterministic_run()
        if self._admission_blocked or self._lacks_capacity:
            return
        pending_count = sum(
            request.sequence.pending_token_count
            for request in self._running
            if _is_prefilling(request)
        )
        output_cell_count = sum(map(self._count_output_cells, self._running))
        too_large: list[Request] = []
        must_retry = False
        for request in list(islice(self._waiting, self.max_running - len(self._running))):
            if pending_count >= self._kv_cache.native.batch_size:
                return  # the batch is full, and a longer prefix may be cached by the next one
            if len(too_large) >= _SKIPPED_REQUEST_WINDOW:
                break
            if request.skipped_admission_count >= self.max_running:
                output_cell_count = self._preempt_until_fit(request)
            if not self._reserve_cells(request, output_cell_count):
                too_large.append(request)
            elif request.sequence.seq_id is not None or self._allocate_with_prefix_match(request):
                self._mark_running(request)
                pending_count += request.sequence.pending_token_count
                output_cell_count += self._count_output_cells(request)
                for other in too_large:
                    other.skipped_admission_count += 1
            elif self._lacks_capacity:
                return
            else:
                must_retry = True  # it waits for a prefill
        self._lacks_capacity = bool(too_large) and not must_retry

    def _preempt_until_fit(self, request: Request) -> int:
        """Keep small requests from starving `request`. Return the others' output cell count."""
        request.skipped_admission_count = 0
        while True:
            output_cell_count = sum(map(self._count_output_cells, self._running))
            if self._reserve_cells(request, output_cell_count):
                return output_cell_count
            self._prefix_cache.offload(self._preempt_newest_request())
            self._admission_blocked = False

    def _start_deterministic_run(self) -> None:
        """Give a seeded request, or a seeded group, an empty cache if it is alone."""
        request = next(iter(self._waiting))
        is_started = request.cache_hit or self._is_in_deterministic_group(request)
        if is_started or not request.sequence.is_seeded:
            return
        if len(self._waiting) == 1 and request.group is None:
            self._paused.clear()
            self.deterministic_run_count += 1
            self._runs_deterministic_group = False
            request.cache_hit = self._prefix_cache.allocate_deterministically(
                request.sequence,
                request.logits_start_index,
                use_store=self._restores_seeded_prefixes,
            )
            length = request.logits_start_index
            length -= length % self._kv_cache.native.batch_size
            if self._kv_cache.native.config.is_recurrent and length > request.cache_hit.token_count:
                request.checkpoint_lengths = {length}  # at a batch boundary, so no batch is split
            self._prefix_cache.sizer.reserve_cells(len(request.sequence.tokens), required=True)
            self._mark_running(request)
        elif request.group and all(other.group is request.group for other in self._waiting):
            self._paused.clear()
            self.deterministic_run_count += 1
            self._runs_deterministic_group = True
            request.group.deterministic_run_number = self.deterministic_run_count
            self._remaining_adapter_steps = 0
            self._prefix_cache.start_deterministic_group()

    def _is_in_deterministic_group(self, request: Request) -> bool:
        run_number = request.group.deterministic_run_number if request.group else None
        return self._runs_deterministic_group and run_number == self.deterministic_run_count

    def _mark_running(self, request: Request) -> None:
        sequence = request.sequence
        del self._waiting[request]
        self._paused.pop(request, None)
        self._running[request] = None
        self._running_prompts.insert(sequence.namespace, sequence.tokens, request)
        self._prefix_cache.resident.update_index(sequence)
        request.admitted_length, request.is_prefill_indexed = len(sequence.tokens), False

    def _count_output_cells(self, request: Request) -> int:
        """Return the cells that `request` uses or reserves beyond the prompt it was admitted on."""
        length = len(request.sequence.tokens)
        reserved_count = min(
            request.remaining_output_token_count,
            RESERVED_DECODE_TOKENS,
            self._kv_cache.native.n_ctx - length,
        )
        generated_count = length - request.admitted_length if request in self._running else 0
        return generated_count + int(reserved_count)

    def _reserve_cells(self, request: Request, output_cell_count: int) -> bool:
        """Return whether `request` fits beside the running ones, after growing the cache."""
        sequence, sizer = request.sequence, self._prefix_cache.sizer
        length, prompts = len(sequence.tokens), self._running_prompts
        matches = prompts.find_matches(sequence.namespace, sequence.tokens, length)
        own_count = length - (matches[-1][0] if matches else 0) + self._count_output_cells(request)
        if sizer.reserve_cells(prompts.token_count + output_cell_count + own_count):
            return True
        if not self._running:
            sizer.reserve_cells(length, required=True)
        return not self._running

    def _allocate_with_prefix_match(self, request: Request) -> bool:
        """Allocate a seq_id for `request` and restore its longest cached prefix.

        Return False if no seq_id is free, or a running request is prefilling a longer prefix.
        """
        sequence, max_length = request.sequence, request.logits_start_index
        if self._runs_deterministic_group and not self._is_in_deterministic_group(request):
            self._runs_deterministic_group = False
            self._prefix_cache.end_deterministic_group()

        def find_prefix() -> CacheLookup:
            use_store = request.uses_offloaded_prefixes
            return self._prefix_cache.find_prefix(sequence, max_length, use_store=use_store)

        lookup = find_prefix()
        if self._should_wait_for_prefill(request, lookup.length):
            return False
        # Exporting and importing a segment need one more seq_id for a moment.
        if self._kv_cache.free_sequence_id_count < 2:
            for source in filter(None, (lookup.resident.attention_source, lookup.resident.source)):
                if self._prefix_cache.resident.is_idle(source):
                    self._prefix_cache.resident.mark_idle(source)
            if not self._ensure_spare_sequence_id():
                self._lacks_capacity = not self._kv_cache.has_pending_shift
                return False
            lookup = find_prefix()
        hit = self._prefix_cache.allocate(sequence, lookup, self._offload_paused_request)
        request.cache_hit = request.cache_hit or hit
        request.highest_computed_length = max(
            request.highest_computed_length, lookup.resident.attention_length
        )
        if not self._kv_cache.supports_partial_rollback:
            self._plan_checkpoints(request, hit, lookup.resident.attention_length)
        return True

    def _should_wait_for_prefill(self, request: Request, cached_length: int) -> bool:
        sequence = request.sequence
        matches = self._running_prompts.find_matches(
            sequence.namespace, sequence.tokens, request.logits_start_index
        )
        if not matches:
            return False
        length, leader = matches[-1]
        if (
            leader.is_prefill_indexed
        ):  # its prefill is over, even if a context shift has removed cells
            return False
        length = sequence.align_to_media_boundary(length)
        saving = length - max(cached_length, leader.sequence.computed_token_count)
        if saving <= 2 or saving * len(self._waiting) < MIN_SHARED_PREFIX_TOKENS:
            return False
        if not self._kv_cache.supports_partial_rollback:
            leader.checkpoint_lengths.add(length)
        return True

    def _ensure_spare_sequence_id(self) -> bool:
        prefix_cache = self._prefix_cache
        while not prefix_cache.ensure_free_sequence_ids(2):
            if not (prefix_cache.sizer.add_sequence_ids() or self._offload_paused_request()):
                # The last request in the queue may take the spare one, to complete a batch.
                return self._kv_cache.has_free_sequence_id and (
                    len(self._waiting) == 1 or not self._running
                )
        return True

    def _plan_checkpoints(self, request: Request, hit: CacheHit, branch_length: int) -> None:
        """Choose the lengths from which a later request is likely to differ from this one."""
        store, sequence = self._prefix_cache.store, request.sequence
        followers = islice((other for other in self._waiting if other is not request), 8)
        lengths = {
            min(sequence.count_common_prefix(other.sequence), other.logits_start_index)
            for other in followers
        }
        # A deterministic group's batches must not depend on earlier requests or on the clock.
        if not self._runs_deterministic_group and store.is_enabled and store.has_time_budget:
            end_length = request.logits_start_index
            if end_length == len(sequence.tokens) - 1:  # otherwise it scores a continuation
                end_length = len(sequence.tokens) - CHECKPOINT_MARGIN_TOKENS
            lengths |= {branch_length, end_length, *request.message_boundaries}
            if not self._kv_cache.native.config.is_recurrent:  # Gemma rewrites only the last token
                lengths.add(request.logits_start_index)
            lengths.add(end_length - self._kv_cache.native.micro_batch_size)
        request.checkpoint_lengths = {
            length
            for length in map(sequence.align_to_media_boundary, lengths)
            if length >= MIN_OFFLOAD_TOKENS and length > hit.token_count
        }

    def _offload_paused_request(self) -> bool:
        if request := next(iter(self._paused), None):
            del self._paused[request]
            self._prefix_cache.offload(request.sequence)
        return request is not None

    def _preempt_newest_request(self) -> SequenceState:
        """Return the request's sequence, which the caller must evict."""
        request = next(reversed(self._running))
        self._dequeue(request)
        self.add_request(request)
        self._admission_blocked = True
        return request.sequence

    def _dequeue(self, request: Request) -> None:
        self._paused.pop(request, None)
        self._waiting.pop(request, None)
        self._lacks_capacity = False
        if request is self._isolated_request:
            self._isolated_request = None
        if request in self._running:
            del self._running[request]
            self._running_prompts.remove(request)
            self._admission_blocked = False


def _is_prefilling(request: Request) -> bool:
    pending_count = len(request.sequence.tokens) - request.sequence.computed_token_count
    return pending_count >= (PREFILL_THRESHOLD_TOKENS if request.is_decoding else 2)


def _get_next_token_range(request: Request) -> PendingTokenRange:
    sequence = request.sequence
    return PendingTokenRange(
        sequence, sequence.computed_token_count + 1, request.logits_start_index
    )


def _get_pending_range(request: Request) -> PendingTokenRange:
    """Return the pending tokens of `request`, up to its next checkpoint."""
    sequence = request.sequence
    stop = len(sequence.tokens)
    for length in request.checkpoint_lengths:
        if sequence.computed_token_count < length < stop:
            stop = length
    return PendingTokenRange(sequence, stop, request.logits_start_index)
