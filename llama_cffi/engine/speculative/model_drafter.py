"""Decides when running a draft model is profitable, and calibrates its confidence.

Gains and costs are in tokens: a cost is what plain decoding would yield in the same time.
"""

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from statistics import fmean

from llama_cffi._native.context import KVCacheFullError
from llama_cffi.engine.model_runner import ScheduledSequence
from llama_cffi.engine.speculative.base import Drafter, DrafterFactory, DraftToken
from llama_cffi.engine.speculative.cost import StepCost
from llama_cffi.engine.speculative.draft_runner import DraftModelRunner
from llama_cffi.engine.speculative.ngram import NgramDrafterFactory
from llama_cffi.errors import CancelledError, InferenceError
from llama_cffi.kv_cache.sequence import SequenceState, count_common_tokens

_PRIOR_ACCEPTANCE_RATE = 0.96  # of a token not yet drafted, on text that suits the draft model
_HIGHEST_ACCEPTANCE_RATE = 0.995
_EXPECTED_OUTPUT_TOKENS = 128  # a request is assumed to continue for at least this many
# Drafting backs off once a request has lost its credit.
_INITIAL_SPEEDUP_CREDIT, _HIGHEST_SPEEDUP_CREDIT = 3.0, 12.0
_INITIAL_BACKOFF_TOKENS = 128  # each further backoff is four times as long
_PREFILL_RETRY_TOKENS = 32  # the backoff when the draft model's prefill would cost too much


class ModelDrafterFactory(DrafterFactory):
    """Drafts with a model, or with n-grams where those are as good."""

    def __init__(
        self, runner: DraftModelRunner, step_cost: StepCost, end_tokens: frozenset[int]
    ) -> None:
        self.runner, self.step_cost, self.end_tokens = runner, step_cost, end_tokens
        self.uses_hidden_states = runner.uses_hidden_states
        self.stream_count = 1  # in the last batch, and so probably in the next
        self._ngram_factory = NgramDrafterFactory()

    def create_drafter(self, *, deterministic: bool) -> Drafter:
        if deterministic and self.stream_count == 1:
            self.runner.clear_cache()
        return ModelDrafter(self, self._ngram_factory.create_drafter(deterministic=deterministic))

    def observe_batch(self, batch: Sequence[ScheduledSequence]) -> None:
        self.stream_count = len(batch)
        self.runner.observe_batch(batch)

    def close(self) -> None:
        self.runner.close()

    def estimate_prefill_steps(self, token_count: int) -> float:
        """Return the duration of a batch of `token_count` tokens, in single-token steps."""
        return self.step_cost.estimate(token_count) / self.step_cost.estimate(1)

    def estimate_draft_steps(self, token_count: int) -> float:
        """Return the duration of drafting `token_count` tokens, in single-token steps."""
        if token_count and (block_token_count := self.runner.block_token_count):
            return self.estimate_prefill_steps(block_token_count + 1)
        return token_count

    def estimate_cost(self, *, verified_count: int = 0, draft_steps: float = 0) -> float:
        """Return the cost of verifying `verified_count` tokens and of `draft_steps` draft steps."""
        estimate = self.step_cost.estimate
        plain_cost = estimate(self.stream_count)
        verification_cost = estimate(self.stream_count + verified_count) - plain_cost
        drafting_cost = draft_steps * self.runner.relative_step_cost * estimate(1)
        return (verification_cost + drafting_cost) * self.stream_count / plain_cost

    def find_best_draft(
        self, probabilities: Sequence[float], drafted_count: int
    ) -> tuple[float, int]:
        """Return the highest expected profit of any draft length, and that length.

        The first `drafted_count` tokens are already drafted, so their draft steps cost nothing.
        """
        expected_accepted, prefix_probability, options = 0.0, 1.0, [(0.0, 0)]
        completed_steps = self.estimate_draft_steps(drafted_count)
        for length, probability in enumerate(probabilities, 1):
            prefix_probability *= probability
            expected_accepted += prefix_probability
            draft_steps = max(0, self.estimate_draft_steps(length) - completed_steps)
            cost = self.estimate_cost(verified_count=length, draft_steps=draft_steps)
            options.append((expected_accepted - cost, length))
        return max(options)

    def estimate_profit(self, draft: Sequence[DraftToken]) -> float:
        return self.find_best_draft([each.acceptance_probability for each in draft], len(draft))[0]


class ModelDrafter(Drafter):
    def __init__(self, factory: ModelDrafterFactory, ngram_drafter: Drafter) -> None:
        self._factory, self._ngram_drafter = factory, ngram_drafter
        self._draft_sequence = SequenceState()
        self._output_token_count = 0  # since the first draft
        self._previous_length: int | None = None  # of the sequence, at the last call
        self._draft: list[DraftToken] = []
        self._verified_count, self._draft_cost = 0, 0.0
        self._odds_calibration = 1.0  # a factor on the odds that the draft model reports
        self._average_profit = 0.0
        self._speedup_credit = _INITIAL_SPEEDUP_CREDIT
        self._backoff_token_count = _INITIAL_BACKOFF_TOKENS
        self._backoff_end_token_count: float = 0

    def propose(self, sequence: SequenceState, limit: int) -> Sequence[DraftToken]:
        factory, drafted_last_step = self._factory, bool(self._draft)
        factory.step_cost = factory.step_cost._replace(context_length=len(sequence.tokens))
        new_tokens = sequence.tokens[self._previous_length :] if self._previous_length else []
        self._output_token_count += len(new_tokens)
        self._previous_length = len(sequence.tokens)
        if self._draft and new_tokens:  # there are none after a failed batch or a context shift
            self._update_statistics(new_tokens)
        self._draft = []
        ngram_draft = self._ngram_drafter.propose(sequence, limit)
        limit = min(limit, factory.runner.block_token_count or limit)
        if (
            self._output_token_count < self._backoff_end_token_count
            or factory.estimate_profit(ngram_draft) > max(0, self._average_profit)
            or not self._prepare_draft_sequence(sequence, limit)
        ):
            return ngram_draft
        # The prefill after a backoff was amortized over later drafts, so this one is not charged.
        pending_count = self._draft_sequence.pending_token_count
        first_step = factory.estimate_prefill_steps(pending_count) if drafted_last_step else 1
        try:
            with suppress(CancelledError, KVCacheFullError):
                self._generate_draft_tokens(limit)
        except InferenceError:  # the target model can continue without drafts
            self._backoff_end_token_count = math.inf
        self._verified_count, _ = factory.step_cost.choose_draft_length(
            self._draft, factory.stream_count, factory.stream_count
        )
        self._draft_cost = factory.estimate_cost(
            verified_count=self._verified_count,
            draft_steps=first_step + factory.estimate_draft_steps(len(self._draft)) - 1,
        )
        return max(self._draft, ngram_draft, key=factory.estimate_profit)

    def close(self, sequence: SequenceState) -> None:
        self._ngram_drafter.close(sequence)

    def _prepare_draft_sequence(self, sequence: SequenceState, limit: int) -> bool:
        """Return True if drafts of up to `limit` tokens should repay the draft model's prefill."""
        factory = self._factory
        profit, length = factory.find_best_draft([_PRIOR_ACCEPTANCE_RATE] * limit, 0)
        if not (length and factory.runner.sync_tokens(self._draft_sequence, sequence)):
            return False
        draft_count = max(_EXPECTED_OUTPUT_TOKENS, self._output_token_count) / (length + 1)
        prefill_steps = factory.estimate_prefill_steps(self._draft_sequence.pending_token_count)
        if profit * draft_count > factory.estimate_cost(draft_steps=prefill_steps - 1):
            return True
        self._backoff_end_token_count = self._output_token_count + _PREFILL_RETRY_TOKENS
        return False

    def _generate_draft_tokens(self, limit: int) -> None:
        """Extend the draft for as long as a longer one has a higher expected profit."""
        factory, probabilities = self._factory, []
        with closing(factory.runner.generate_tokens(self._draft_sequence)) as tokens:
            for token, confidence in tokens:
                odds = confidence / (1 - min(confidence, _HIGHEST_ACCEPTANCE_RATE))
                odds *= self._odds_calibration
                probabilities.append(min(odds / (1 + odds), _HIGHEST_ACCEPTANCE_RATE))
                self._draft.append(DraftToken(token, probabilities[-1]))
                drafted_count = len(probabilities)
                future = [fmean([_PRIOR_ACCEPTANCE_RATE, *probabilities])] * (limit - drafted_count)
                _, best_length = factory.find_best_draft(probabilities + future, drafted_count)
                if best_length <= drafted_count or token in factory.end_tokens:
                    return

    def _update_statistics(self, new_tokens: list[int]) -> None:
        accepted_count = count_common_tokens(new_tokens, [each.token for each in self._draft])
        for index, drafted in enumerate(self._draft[: min(accepted_count + 1, len(new_tokens))]):
            error = (index < accepted_count) - drafted.acceptance_probability
            self._odds_calibration *= math.exp(error)
        self._odds_calibration = min(max(self._odds_calibration, 0.01), 100)
        profit = min(accepted_count, self._verified_count) - self._draft_cost
        self._average_profit += (profit - self._average_profit) / 4
        self._speedup_credit += profit
        if self._speedup_credit >= _HIGHEST_SPEEDUP_CREDIT:
            self._speedup_credit = _HIGHEST_SPEEDUP_CREDIT
            self._backoff_token_count = _INITIAL_BACKOFF_TOKENS
        elif self._speedup_credit < 0:
            self._backoff_end_token_count = self._output_token_count + self._backoff_token_count
            self._speedup_credit = _INITIAL_SPEEDUP_CREDIT
            self._backoff_token_count *= 4
