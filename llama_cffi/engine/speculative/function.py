"""Drafts from a user's function."""

from llama_cffi import checks
from llama_cffi.engine.speculative.base import Drafter, DrafterFactory, DraftToken
from llama_cffi.kv_cache.sequence import SequenceState, count_common_tokens
from llama_cffi.options import DraftFunction


class AcceptanceRateEstimator:
    """An exponential moving average of a drafter's acceptance rate, from an optimistic prior."""

    def __init__(self) -> None:
        self._accepted_weight, self._rejected_weight = 4.0, 0.25
        self._draft_start_index = 0
        self._draft: list[int] = []

    @property
    def acceptance_rate(self) -> float:
        return self._accepted_weight / (self._accepted_weight + self._rejected_weight)

    def record_draft(self, sequence: SequenceState, draft: list[int]) -> None:
        """Record `draft` even if it is not verified, so that the rate can recover."""
        self._draft_start_index, self._draft = len(sequence.tokens), draft

    def update_rate(self, sequence: SequenceState) -> None:
        """Compare the recorded draft with the tokens that `sequence` has gained since."""
        new_tokens = sequence.tokens[self._draft_start_index :]
        accepted_count = count_common_tokens(new_tokens, self._draft)
        rejected_count = accepted_count < min(len(new_tokens), len(self._draft))
        decay = 0.95 ** (accepted_count + rejected_count)
        self._accepted_weight = self._accepted_weight * decay + accepted_count
        self._rejected_weight = self._rejected_weight * decay + rejected_count
        self._draft = []


class FunctionDrafterFactory(DrafterFactory):
    def __init__(self, function: DraftFunction, n_vocab: int) -> None:
        self._function, self._n_vocab = function, n_vocab

    def create_drafter(self, *, deterministic: bool) -> Drafter:
        return FunctionDrafter(self._function, self._n_vocab)


class FunctionDrafter(Drafter):
    """Calls a user's `function(tokens, limit)`."""

    def __init__(self, function: DraftFunction, n_vocab: int) -> None:
        self._function, self._n_vocab = function, n_vocab
        self._estimator = AcceptanceRateEstimator()

    def propose(self, sequence: SequenceState, limit: int) -> list[DraftToken]:
        self._estimator.update_rate(sequence)
        proposed = self._function([token for token in sequence.tokens if token >= 0], limit)
        tokens = checks.require_token_ids("a draft", proposed, self._n_vocab)[:limit]
        self._estimator.record_draft(sequence, tokens)
        return [DraftToken(token, self._estimator.acceptance_rate) for token in tokens]
