"""Adds draft tokens to a scheduled batch, where the cost model expects a speedup."""

from collections.abc import Sequence

from llama_cffi._native.context import NativeContext
from llama_cffi.engine.batch_policy import BatchPolicy
from llama_cffi.engine.model_runner import ScheduledSequence
from llama_cffi.engine.request import GenerationRequest, Request
from llama_cffi.engine.scheduler import Scheduler
from llama_cffi.engine.speculative.base import MAX_DRAFT_TOKENS, Drafter, DrafterFactory, DraftToken
from llama_cffi.engine.speculative.cost import get_step_cost


class SpeculativeDecoder:
    def __init__(
        self,
        native: NativeContext,
        scheduler: Scheduler,
        policy: BatchPolicy,
        factory: DrafterFactory | None,
    ) -> None:
        self._native = native
        self._scheduler = scheduler
        self._policy = policy
        self._factory = factory
        self._step_cost = get_step_cost(native)
        self._drafters: dict[Request, Drafter] = {}

    def add_drafts(
        self, requests: Sequence[Request], batch: list[ScheduledSequence]
    ) -> list[ScheduledSequence]:
        """Return `batch` with drafts. `requests` holds the request of each of its sequences."""
        if not self._factory or len(batch) > self._policy.max_drafting_sequences:
            return batch
        # Recurrent memory needs another pass over the weights for each distinct token count.
        if self._step_cost.shape_change or (self._native.snapshot_count and len(batch) > 1):
            return self._add_equal_drafts(self._factory, requests, batch)
        native = self._native
        token_count = sum(scheduled.token_count for scheduled in batch)
        output_count = sum(scheduled.output_count for scheduled in batch)
        expected_token_count: float = len(batch)
        for index, (request, scheduled) in enumerate(zip(requests, batch, strict=True)):
            budget = min(native.batch_size - token_count, native.max_outputs - output_count)
            limit = self._get_draft_limit(request, scheduled, budget)
            if not (draft := self._propose_draft(self._factory, request, limit)):
                continue
            cost = self._step_cost._replace(context_length=len(request.sequence.tokens))
            length, accepted_count = cost.choose_draft_length(
                draft, token_count, expected_token_count
            )
            is_recurrent = native.config.is_recurrent
            if length and (not is_recurrent or self._scheduler.ensure_free_sequence_id()):
                batch[index] = scheduled._replace(draft=[each.token for each in draft[:length]])
                token_count += length
                output_count += length
                expected_token_count += accepted_count
                if is_recurrent:  # the free seq_id can back up the state of only one sequence
                    break
        return batch

    def allows_padding(self, batch: Sequence[ScheduledSequence]) -> bool:
        """Return whether `batch` has one token for each sequence, and no drafter observes it."""
        return not (self._factory and self._factory.uses_hidden_states) and all(
            scheduled.token_count == 1 and not scheduled.draft for scheduled in batch
        )

    def _add_equal_drafts(
        self, factory: DrafterFactory, requests: Sequence[Request], batch: list[ScheduledSequence]
    ) -> list[ScheduledSequence]:
        """Give every sequence a draft of the same length, padding the shorter ones."""
        native = self._native
        token_count = max(scheduled.token_count for scheduled in batch)
        budget = min(native.batch_size, native.max_outputs) // len(batch) - token_count
        # A free seq_id can back up the state of one sequence. Several must use snapshots.
        if native.config.is_recurrent and not (
            len(batch) == 1 and self._scheduler.ensure_free_sequence_id()
        ):
            budget = min(budget, native.snapshot_count + 1 - token_count)
        limit = min(
            self._get_draft_limit(request, scheduled, budget)
            for request, scheduled in zip(requests, batch, strict=True)
        )
        drafts = [self._propose_draft(factory, request, limit) for request in requests]
        length = self._step_cost.choose_common_length(drafts, limit, requests[0].last_draft_length)
        for request in requests:
            request.last_draft_length = length
        if not length:
            return batch
        return [
            scheduled._replace(draft=([each.token for each in draft] + [0] * length)[:length])
            for scheduled, draft in zip(batch, drafts, strict=True)
        ]

    def _get_draft_limit(self, request: Request, scheduled: ScheduledSequence, budget: int) -> int:
        sequence = request.sequence
        can_draft = isinstance(request, GenerationRequest) and request.is_decoding
        if not (can_draft and scheduled.token_count == sequence.pending_token_count):
            return 0
        context_limit = self._native.n_ctx - len(sequence.tokens) - 1
        output_limit = request.remaining_output_token_count - 1
        return int(min(MAX_DRAFT_TOKENS, budget, context_limit, output_limit))

    def observe_batch(self, batch: Sequence[ScheduledSequence]) -> None:
        if self._factory:
            self._factory.observe_batch(batch)

    def finish_request(self, request: Request) -> None:
        if drafter := self._drafters.pop(request, None):
            drafter.close(request.sequence)

    def close(self) -> None:
        self._drafters.clear()
        if self._factory:
            self._factory.close()

    def _propose_draft(
        self, factory: DrafterFactory, request: Request, limit: int
    ) -> Sequence[DraftToken]:
        if limit <= 0:
            return ()
        if request not in self._drafters:
            self._drafters[request] = factory.create_drafter(
                deterministic=request.sequence.is_seeded
            )
        with request.capture_error():
            return self._drafters[request].propose(request.sequence, limit)
        return ()
