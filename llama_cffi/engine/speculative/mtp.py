"""Drafts from heads that read the target model's hidden states, such as its MTP head."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from llama_cffi._native import lib
from llama_cffi._native.context import NativeContext
from llama_cffi._native.mtp_context import HiddenState, HiddenStateContext, MtpContext
from llama_cffi.engine.model_runner import ScheduledSequence
from llama_cffi.engine.speculative.base import DraftToken
from llama_cffi.engine.speculative.draft_runner import DraftModelRunner, select_greedy_token
from llama_cffi.errors import CancelledError, InferenceError
from llama_cffi.kv_cache.sequence import SequenceState


@dataclass
class HiddenStateHistory:
    """The tokens that the target model has computed, drafts included, and its state after each."""

    sequence: SequenceState
    states: list[HiddenState | None] = field(default_factory=list)  # None where it is unknown


class HiddenStateHead[Context: HiddenStateContext](DraftModelRunner):
    """Hidden states are kept as long as the target's KV cells, and shared where those are.

    So the head can start after any cached prefix, and need not run while drafts are unprofitable.
    """

    uses_hidden_states = True

    def __init__(self, native: Context, target: NativeContext) -> None:
        self.cleanup = ExitStack()  # closes a sidecar's model
        self._native = native
        self._histories: dict[SequenceState, HiddenStateHistory] = {}
        super().__init__(self._native, _estimate_relative_step_cost(native, target))

    def observe_batch(self, batch: Sequence[ScheduledSequence]) -> None:
        first = batch[0].sequence
        row_count = sum(scheduled.token_count + len(scheduled.draft) for scheduled in batch)
        states: list[HiddenState | None] = [None] * row_count
        if first.tokens[first.computed_token_count - 1] >= 0:  # not media, which runs alone
            with suppress(CancelledError, InferenceError):  # from EAGLE-3's encoder
                states = [*self._native.copy_target_hidden_states(row_count)]
        for sequence, token_count, _, draft in batch:
            start, row_count = sequence.computed_token_count - token_count, token_count + len(draft)
            computed = sequence.clone_prefix(sequence.computed_token_count)
            computed.tokens += draft
            computed.deterministic_prefix_length = sequence.deterministic_prefix_length
            all_states = self._find_prefix_states(sequence, start) + states[:row_count]
            self._histories[sequence] = HiddenStateHistory(computed, all_states)
            del states[:row_count]
        self._histories = {
            sequence: history
            for sequence, history in self._histories.items()
            if sequence.seq_id is not None
        }

    def close(self) -> None:
        super().close()
        self._histories.clear()
        self._native.hidden_states = []
        self.cleanup.close()

    def _select_inputs(self, tokens: list[int], states: list[HiddenState | None]) -> list[int]:
        """Return the tokens that have a state, and give their states to the context."""
        # The others are skipped. Attention depends on distances, so little changes.
        inputs = [
            (token, state)
            for token, state in zip(tokens, states, strict=False)
            if token >= 0 and state is not None
        ]
        self._native.hidden_states = [state for _, state in inputs]
        return [token for token, _ in inputs]

    def _assign_sequence(
        self, draft_sequence: SequenceState, sequence: SequenceState, tokens: list[int]
    ) -> bool:
        draft_sequence.adapters, draft_sequence.cache_salt = sequence.adapters, sequence.cache_salt
        return self._assign_tokens(draft_sequence, tokens)

    def _find_prefix_states(self, sequence: SequenceState, length: int) -> list[HiddenState | None]:
        """Return the states of the first `length` tokens, from any sequence that computed them."""
        states = self._get_common_states(sequence, sequence)[:length]
        if len(states) < length:
            # A seeded request reuses only deterministic cells, and needs the states of those.
            sources = sorted(
                self._histories,
                key=lambda each: (
                    self._histories[each].sequence.deterministic_prefix_length < length
                ),
            )
            candidates = (self._get_common_states(each, sequence)[:length] for each in sources)
            states = max(candidates, key=len, default=states)
        return states + [None] * (length - len(states))

    def _get_common_states(
        self, source: SequenceState, sequence: SequenceState
    ) -> list[HiddenState | None]:
        history = self._histories.get(source)
        return history.states[: history.sequence.count_common_prefix(sequence)] if history else []


class AutoregressiveHead(HiddenStateHead[HiddenStateContext]):
    """An MTP or EAGLE-3 head.

    At each position it takes a token and the target's hidden state from the previous position, and
    predicts the next token. For later draft tokens it uses its own hidden state.
    """

    def sync_tokens(self, draft_sequence: SequenceState, sequence: SequenceState) -> bool:
        states = [self._native.initial_state, *self._get_common_states(sequence, sequence)]
        if len(states) < len(sequence.tokens) or states[len(sequence.tokens) - 1] is None:
            return False
        tokens = self._select_inputs(sequence.tokens, states)
        return self._assign_sequence(draft_sequence, sequence, tokens)

    def generate_tokens(self, draft_sequence: SequenceState) -> Generator[DraftToken]:
        length = len(draft_sequence.tokens)
        try:
            # llama.cpp returns the head's hidden state only for a batch of one token.
            self._compute_tokens(draft_sequence, length - 1)
            while len(draft_sequence.tokens) <= self._native.n_ctx:
                logits = self._compute_tokens(draft_sequence, len(draft_sequence.tokens))
                drafted = select_greedy_token(logits[0])
                yield drafted
                draft_sequence.tokens.append(drafted.token)
                self._native.hidden_states.append(self._native.copy_draft_hidden_state())
        finally:  # even accepted tokens are recomputed, with the target's hidden states
            self._kv_cache.truncate(draft_sequence, length)


def _estimate_relative_step_cost(head: NativeContext, target: NativeContext) -> float:
    """A step of the head runs its layers and the output projection."""
    config = target.config
    with target.model.handle.borrow() as model:
        output_share: float = config.n_vocab * config.n_embd / lib.llama_model_n_params(model)
    layer_count = 1 if isinstance(head, MtpContext) else head.config.n_layer
    return output_share + (1 - output_share) * layer_count / (config.n_layer + 1)
