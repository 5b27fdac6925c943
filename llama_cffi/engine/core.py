"""The engine's state and its step: schedule a batch, run it, sample, and publish the outputs."""

import math
from collections.abc import Iterable, Sequence

from llama_cffi._native.context import KVCacheFullError, NativeContext
from llama_cffi._native.params import choose_max_running_requests
from llama_cffi.engine.batch_policy import BatchPadder, choose_batch_policy
from llama_cffi.engine.model_runner import ModelRunner, ScheduledSequence
from llama_cffi.engine.publisher import OutputPublisher
from llama_cffi.engine.request import GenerationRequest, Request, RequestGroup
from llama_cffi.engine.scheduler import Scheduler
from llama_cffi.engine.speculative.base import DrafterFactory
from llama_cffi.engine.speculative.decoder import SpeculativeDecoder
from llama_cffi.engine.token_sampler import GenerationStep, sample_batch, sample_single_step
from llama_cffi.engine.top_k_switch import DeviceTopKSwitch
from llama_cffi.errors import CancelledError, ClosedError
from llama_cffi.kv_cache.manager import KVCacheManager, NotANumberError
from llama_cffi.kv_cache.tiered_cache import TieredPrefixCache
from llama_cffi.options import LoadOptions
from llama_cffi.sampling import Chain
from llama_cffi.sampling.batch_logits import BatchLogits


class EngineCore:
    """Single-threaded. `Engine` runs it on a thread of its own."""

    def __init__(
        self,
        native: NativeContext,
        options: LoadOptions,
        shift_range: tuple[int, int] | None,
        drafter_factory: DrafterFactory | None,
    ) -> None:
        self.policy = policy = choose_batch_policy(native.config)
        self.kv_cache = KVCacheManager(native)
        self.prefix_cache = TieredPrefixCache(self.kv_cache, options)
        self.scheduler = Scheduler(
            self.kv_cache,
            self.prefix_cache,
            policy,
            choose_max_running_requests(options, native.config),
            restores_seeded_prefixes=not (drafter_factory and drafter_factory.uses_hidden_states),
        )
        self.unfinished_requests: set[Request] = set()
        self.batch_requests: Sequence[Request] = ()  # of the step that is running
        self._native = native
        self._shift_range = shift_range
        self._groups: list[RequestGroup] = []  # those with requests still to enqueue
        self._model_runner = ModelRunner(self.kv_cache)
        self._padder = BatchPadder(self.kv_cache, self.prefix_cache, policy.padded_sizes)
        self._top_k_switch = DeviceTopKSwitch(native, policy)
        self._publisher = OutputPublisher()
        self._speculative_decoder = SpeculativeDecoder(
            native, self.scheduler, policy, drafter_factory
        )

    def add_group(self, group: RequestGroup) -> None:
        self._groups.append(group)
        self._enqueue_group_requests()

    def add_request(self, request: Request) -> None:
        self.unfinished_requests.add(request)
        if isinstance(request, GenerationRequest):
            if request.logprob_options.prompt_top_count is None:
                with request.capture_error():
                    self._create_step(request).add_forced_tokens()
            self._publisher.add_request(request)
        self._resume_request(request)

    def add_token_budget(self, request: Request, token_count: float, tokens: list[int]) -> None:
        """Append `tokens` to `request`, and let it sample `token_count` more."""
        if request not in self.unfinished_requests:
            return
        was_paused = request.stream_token_budget <= 0
        request.stream_token_budget += token_count
        if tokens and isinstance(chain := request.sampling.sampler, Chain):
            with request.capture_error():
                request.append_tokens(tokens)
                chain.observe(tokens)
        if was_paused:
            self._resume_request(request)

    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request in self.unfinished_requests:
                self.unfinished_requests.remove(request)
                if isinstance(request, GenerationRequest):
                    self._publisher.remove_request(request)
                self._speculative_decoder.finish_request(request)
                self.scheduler.finish_request(request)

    def fail_requests(self, error: BaseException) -> None:
        """Fail the requests of the current batch, or all of them if there is no batch."""
        self._publisher.publish_outputs()
        for request in list(self.batch_requests or self.unfinished_requests):
            if request in self.unfinished_requests:
                request.fail(error)
                self.remove_requests([request])

    def run_step(self) -> bool:
        """Run one batch. Return False if there was nothing to compute."""
        self._enqueue_group_requests()
        if not self.policy.overlaps_output:
            self._publisher.publish_outputs()
        self._remove_stopped_requests()
        requests, batch = self._schedule_batch()
        if not batch:
            self._publisher.publish_outputs()
            self._remove_stopped_requests()
            return bool(self._groups)
        self.batch_requests = requests
        if (logits := self._execute_batch(batch)) is None:
            return True
        self._speculative_decoder.observe_batch(batch)
        self._sample_tokens(requests, batch, logits)
        if not self.policy.overlaps_output:
            self._publisher.publish_outputs()
        for request in requests:
            self._update_request_status(request)
        return True

    def close(self) -> None:
        self._publisher.publish_outputs()
        for request in self.unfinished_requests:
            request.output_queue.put(ClosedError("the model is closed"))
            if isinstance(request, GenerationRequest):
                self._publisher.remove_request(request)
        for group in self._groups:
            group.output_queue.put(ClosedError("the model is closed"))
        self.unfinished_requests.clear()
        self._groups.clear()
        self.prefix_cache.store.close()
        self._speculative_decoder.close()
        self._native.close()

    def _enqueue_group_requests(self) -> None:
        if self._groups:
            self._groups = [group for group in self._groups if self._enqueue_next_requests(group)]

    def _enqueue_next_requests(self, group: RequestGroup) -> bool:
        """Keep a bounded part of `group` in the waiting queue. Return whether it has more."""
        waiting = group.waiting_requests
        while waiting and (waiting[0].cache_hit or waiting[0].finished):
            waiting.popleft()
        while not group.cancelled and len(waiting) < 2 * self.scheduler.max_running:
            try:
                request = next(group.requests, None)
            except BaseException as error:  # creating a request runs users' samplers
                group.output_queue.put(error)
                request = None
            if not request:
                waiting.clear()
                return False
            waiting.append(request)
            self.add_request(request)
        return not group.cancelled

    def _remove_stopped_requests(self) -> None:
        while self._publisher.finished_requests:
            self.remove_requests([self._publisher.finished_requests.popleft()])

    def _schedule_batch(self) -> tuple[list[Request], list[ScheduledSequence]]:
        """Return the batch, which ends with any padding, and the requests of its other entries."""
        if self.scheduler.waiting_count and self.scheduler.can_admit:
            self._padder.release_sequences()  # admission may need their seq_ids
        pending_ranges = self.scheduler.schedule_batch()
        if not pending_ranges:
            return [], []
        top_k_on_device = self._top_k_switch.update(self.scheduler)
        batch = self._model_runner.build_batch(pending_ranges.values())
        requests_by_sequence = {request.sequence: request for request in pending_ranges}
        requests = [requests_by_sequence[scheduled.sequence] for scheduled in batch]
        for request in requests:
            if not request.is_decoding and isinstance(request, GenerationRequest):
                request.output.record_scheduled_time()
        if self.scheduler.is_decode_step:
            if not top_k_on_device:
                batch = self._speculative_decoder.add_drafts(requests, batch)
            if self.policy.padded_sizes and self._speculative_decoder.allows_padding(batch):
                batch += self._padder.create_padding(batch)
        return requests, batch

    def _execute_batch(self, batch: list[ScheduledSequence]) -> BatchLogits | None:
        """Return the logits, or None if the batch failed in a way that the next step can retry.

        Drafts and padding are removed from `batch` if the KV cache has no cells for them.
        """
        overlapped_work = self._do_overlapped_work if self.policy.overlaps_output else None
        while True:
            try:
                return self._model_runner.execute_batch(batch, overlapped_work)
            except CancelledError:
                return None
            except NotANumberError:
                if self.scheduler.isolate_oldest_request():
                    return None
                raise
            except KVCacheFullError:
                pass
            if self.prefix_cache.evict_or_grow():
                continue  # with the same batch, so that seeded results do not depend on the size
            if not (self._padder.release_sequences() or any(each.draft for each in batch)):
                break
            batch[:] = [each._replace(draft=()) for each in batch[: len(self.batch_requests)]]
        if not self.scheduler.evict_or_preempt_sequence():
            self._end_request_without_memory(self.batch_requests[0])
        return None

    def _do_overlapped_work(self) -> None:
        """Process the previous step's output and compute token masks, while the device runs."""
        self._publisher.publish_outputs()
        for request in self.batch_requests:
            if isinstance(chain := request.sampling.sampler, Chain) and not request.finished:
                with request.capture_error():
                    chain._precompute()

    def _end_request_without_memory(self, request: Request) -> None:
        if isinstance(request, GenerationRequest) and request.is_decoding:  # it has output to keep
            self._create_step(request).finish("length")
            self._publisher.add_request(request)
        else:
            request.fail(self.prefix_cache.sizer.make_shortage_error(len(request.sequence.tokens)))
        self.remove_requests([request])

    def _sample_tokens(
        self, requests: list[Request], batch: list[ScheduledSequence], logits: BatchLogits
    ) -> None:
        batched_steps, stop_row = [], 0
        for request, (_, token_count, output_count, draft) in zip(requests, batch, strict=False):
            request.record_scheduled_tokens(token_count)
            rows = range(stop_row, stop_row := stop_row + output_count + len(draft))
            if not rows or request.cancelled or request.finished:
                continue
            sampler = request.sampling.sampler
            try:
                if not isinstance(request, GenerationRequest):
                    sample_single_step(request, logits.get_row(rows[0]))
                elif (step := self._create_step(request, draft)).process_prompt_rows(logits, rows):
                    if isinstance(sampler, Chain):
                        step.sample_with_chain(sampler, logits)
                    else:
                        batched_steps.append((step, sampler))
            except BaseException as error:  # users' samplers may raise anything
                if isinstance(request, GenerationRequest):  # it may have accepted draft tokens
                    self._publisher.add_request(request)
                    self._publisher.publish_outputs()
                request.fail(error)
        sample_batch(batched_steps, logits)
        for request, scheduled in zip(requests, batch, strict=False):
            if scheduled.draft:
                self.kv_cache.commit_accepted_tokens(request.sequence, scheduled.draft)
            if scheduled.output_count and isinstance(request, GenerationRequest):
                self._publisher.add_request(request)

    def _create_step(self, request: GenerationRequest, draft: Sequence[int] = ()) -> GenerationStep:
        if self._shift_range and not request.sequence.media:
            return GenerationStep(request, math.inf, draft)
        return GenerationStep(request, self._native.n_ctx - len(request.sequence.tokens), draft)

    def _resume_request(self, request: Request) -> None:
        if request.stream_token_budget > 0:
            self.scheduler.add_request(request)
        self._update_request_status(request)

    def _update_request_status(self, request: Request) -> None:
        if request.finished:
            self.remove_requests([request])
            return
        sequence = request.sequence
        while self._shift_range and len(sequence.tokens) > self._native.n_ctx:
            self.kv_cache.shift_context(sequence, *self._shift_range)
            request.logits_start_index = len(sequence.tokens) - 1
            request.highest_computed_length = sequence.computed_token_count
        if request.stream_token_budget <= 0:
            self.scheduler.pause_request(request)
