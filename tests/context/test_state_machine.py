"""Whatever is done to sequences, in whatever order, their logits are those of a cold run."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.reference import MEMORY_KINDS, assert_close, make_random_tokens

MAX_SEQUENCES = 6
additions = st.builds(make_random_tokens, st.sampled_from([1, 2, 5, 40]), st.integers(0, 3))


class SequenceMachine(RuleBasedStateMachine):
    sequences = Bundle("sequences")
    states = Bundle("states")

    def __init__(self, model, reference):
        super().__init__()
        self.context = model.context(parallel=MAX_SEQUENCES, batch_size=32)
        self.reference = reference
        self.expected = {}

    def compute_cold_logits(self, tokens):
        with self.reference.sequence() as sequence:
            return sequence.extend(tokens, all_logits=True)

    def track(self, sequence, tokens):
        self.expected[sequence] = list(tokens)
        return sequence

    def has_free_sequence(self):
        return len(self.expected) < MAX_SEQUENCES

    @precondition(has_free_sequence)
    @rule(target=sequences, tokens=additions)
    def start(self, tokens):
        sequence = self.context.sequence()
        sequence.extend(tokens)
        return self.track(sequence, tokens)

    @rule(
        batch=st.dictionaries(sequences, additions, min_size=1, max_size=3),
        all_logits=st.booleans(),
    )
    def extend(self, batch, all_logits):
        results = self.context.extend(batch, all_logits=all_logits)
        for sequence, tokens in batch.items():
            self.expected[sequence] += tokens
            rows = self.compute_cold_logits(self.expected[sequence])
            assert_close(results[sequence], rows[-len(tokens) :] if all_logits else rows[-1])

    @precondition(has_free_sequence)
    @rule(target=sequences, sequence=sequences)
    def fork(self, sequence):
        return self.track(sequence.fork(), self.expected[sequence])

    @rule(sequence=sequences, token_count=st.sampled_from([1, 3, 30]))
    def truncate(self, sequence, token_count):
        del self.expected[sequence][-token_count:]
        sequence.truncate(len(self.expected[sequence]))

    @rule(target=states, sequence=sequences)
    def save(self, sequence):
        return sequence.save(), self.expected[sequence].copy()

    @precondition(has_free_sequence)
    @rule(target=sequences, state=states)
    def restore(self, state):
        return self.track(self.context.restore(state[0]), state[1])

    @rule(sequence=consumes(sequences))
    def close(self, sequence):
        sequence.close()
        del self.expected[sequence]

    @rule(sequence=sequences)
    def read(self, sequence):
        tokens = self.expected[sequence]
        assert sequence.tokens == tokens
        if tokens:
            assert_close(sequence.logits, self.compute_cold_logits(tokens)[-1])

    def teardown(self):
        for sequence, tokens in self.expected.items():
            assert_close(sequence.extend([9]), self.compute_cold_logits([*tokens, 9])[-1])
        self.context.close()


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_sequences(load, tiny, kind):
    model = load(tiny(kind))
    reference = model.context(parallel=1)
    run_state_machine_as_test(
        lambda: SequenceMachine(model, reference),
        settings=settings(max_examples=25, stateful_step_count=30),
    )
