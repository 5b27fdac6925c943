"""The drafter interface."""

from collections.abc import Sequence
from typing import NamedTuple

from llama_cffi.engine.model_runner import ScheduledSequence
from llama_cffi.kv_cache.sequence import SequenceState

MAX_DRAFT_TOKENS = 63


class DraftToken(NamedTuple):
    token: int
    acceptance_probability: float  # given that the draft tokens before it are accepted


class Drafter:
    """Proposes draft tokens for one request, on the engine thread."""

    def propose(self, sequence: SequenceState, limit: int) -> Sequence[DraftToken]:
        """Return up to `limit` tokens. In the next call, `sequence` shows which were accepted."""
        raise NotImplementedError

    def close(self, sequence: SequenceState) -> None:
        """Called when the request has finished."""


class DrafterFactory:
    """Creates the drafters of one model, and holds the state that they share."""

    uses_hidden_states = False  # of the target model, which an offloaded prefix does not keep

    def create_drafter(self, *, deterministic: bool) -> Drafter:
        """Return a drafter. A deterministic one may use only its own request's tokens."""
        raise NotImplementedError

    def observe_batch(self, batch: Sequence[ScheduledSequence]) -> None:
        """Called after each batch and before sampling. Drafts are not yet marked as computed."""

    def close(self) -> None:
        """Called when the model closes."""
