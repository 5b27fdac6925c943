"""Drafts change how many steps a request takes, and nothing else."""

from collections import Counter

import numpy as np
import pytest

from llama_cffi import ArgumentError, Sampling
from llama_cffi.engine.speculative.base import DraftToken
from llama_cffi.engine.speculative.cost import CPU_COST
from llama_cffi.sampling import Chain, Greedy, Sampler
from tests.forcing import ForcedOutputSampler, encode_byte_tokens
from tests.reference import (
    MEMORY_KINDS,
    LogitsRecorder,
    compute_reference_logits,
    make_random_tokens,
)

PROMPT = make_random_tokens(50)
GREEDY = Sampling(temperature=0)


def create_oracle_drafter(answer, wrong_indexes=()):
    """Return a draft function that proposes `answer`, except at `wrong_indexes`."""
    draft = [
        (token + 1) % 295 if index in wrong_indexes else token for index, token in enumerate(answer)
    ]
    return lambda tokens, limit: draft[len(tokens) - len(PROMPT) :][:limit]


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@pytest.mark.parametrize(
    "wrong_indexes", [(), range(80), (20, 21, 50)], ids=["right", "wrong", "mixed"]
)
def test_the_output_is_that_of_plain_decoding(load, tiny, kind, wrong_indexes):
    plain = load(tiny(kind), draft=False).generate(PROMPT, GREEDY, max_tokens=80)
    model, recorder = (
        load(tiny(kind), draft=create_oracle_drafter(plain.tokens, wrong_indexes), batch_size=40),
        LogitsRecorder(),
    )
    sampling = Sampling(temperature=0, processors=[recorder])
    drafted = model.generate(PROMPT, sampling, max_tokens=80)
    assert drafted.tokens == plain.tokens
    assert len(recorder.records) == 80
    assert plain.usage.drafted_tokens == 0 < drafted.usage.drafted_tokens
    if not wrong_indexes:
        assert drafted.usage.accepted_tokens == drafted.usage.drafted_tokens > 65
    elif len(wrong_indexes) == 80:
        assert drafted.usage.accepted_tokens == 0
        assert drafted.usage.drafted_tokens < 80  # it backs off
    # Rejected draft tokens must not be left in the cells that the next request reuses.
    model.generate(PROMPT + drafted.tokens + [9], sampling, max_tokens=2)
    recorder.assert_matches_reference(model)


def test_a_draft_that_crosses_a_stop_or_the_end_of_the_context(load, tiny):
    answer = encode_byte_tokens(b"abcdefghijklmnopqrstuvwxyz")
    model = load(tiny(), draft=create_oracle_drafter(answer), n_ctx=len(PROMPT) + 20)
    stopped = model.generate(PROMPT, ForcedOutputSampler(answer), stop="de")
    assert (stopped.text, stopped.tokens) == ("abc", answer[:5])
    assert stopped.usage.drafted_tokens > stopped.usage.accepted_tokens > 0
    full = model.generate(PROMPT, ForcedOutputSampler(answer))
    assert (full.tokens, full.finish_reason) == (answer[:20], "length")


def test_samplers_accept_only_sampled_tokens(load, tiny):
    accepted_tokens = []

    class RecordingSampler(Sampler):
        def apply(self, candidates):
            pass

        def accept(self, token):
            accepted_tokens.append(token)

    model = load(tiny(), draft=lambda tokens, limit: [5] * limit)
    output = model.generate(PROMPT, Chain(RecordingSampler(), Greedy()), max_tokens=20)
    assert output.usage.drafted_tokens
    assert accepted_tokens == output.tokens


def test_sampled_output_keeps_its_distribution(load, tiny):
    """The draft is always token 10, so any bias toward drafts would make it too frequent."""
    tokens = [10, 11, 12]

    def keep_three_tokens(history, logits):
        kept = logits[tokens] / 4
        logits[:] = -np.inf
        logits[tokens] = kept

    model = load(tiny(), draft=lambda history, limit: [10] * limit)
    run_count = 600
    outputs = [
        model.generate([1], Chain(keep_three_tokens, seed=seed), max_tokens=9)
        for seed in range(run_count)
    ]
    assert all(output.usage.drafted_tokens for output in outputs)

    def compute_probabilities(history):
        weights = np.exp(compute_reference_logits(model, history)[-1][tokens] / 4)
        return dict(zip(tokens, weights / weights.sum(), strict=True))

    expected = Counter()
    for first, p in compute_probabilities([1]).items():
        for second, q in compute_probabilities([1, first]).items():
            for third, r in compute_probabilities([1, first, second]).items():
                expected[second, third] += run_count * p * q * r
    observed = Counter(tuple(output.tokens[1:3]) for output in outputs)
    chi_squared = sum((observed[pair] - count) ** 2 / count for pair, count in expected.items())
    assert chi_squared < 26.1  # 8 degrees of freedom, p = 0.001


def test_text_is_drafted_from_the_prompt(model):
    passage = make_random_tokens(100)
    output = model.generate([*passage, 260], ForcedOutputSampler(passage))
    assert output.tokens == passage
    assert output.usage.accepted_tokens > 75


def test_text_is_drafted_from_earlier_requests_unless_there_is_a_seed(model):
    passage = make_random_tokens(100)
    assert model.generate("a", ForcedOutputSampler(passage)).usage.drafted_tokens == 0
    assert model.generate("b", ForcedOutputSampler(passage)).usage.accepted_tokens > 75
    assert (
        model.generate("c", Chain(ForcedOutputSampler(passage), seed=1)).usage.drafted_tokens == 0
    )


def test_a_faulty_drafter_fails_its_request(load, tiny):
    model = load(tiny(), draft=lambda tokens, limit: [10**6] if len(tokens) > 5 else [])
    with pytest.raises(ArgumentError, match="a draft has the token id 1000000"):
        model.generate([1] * 9, GREEDY, max_tokens=9)
    assert len(model.generate([1], GREEDY, max_tokens=4).tokens) == 4


def test_unlikely_tokens_and_full_batches_get_no_draft():
    def choose_length(probability, tokens):
        return CPU_COST.choose_draft_length([DraftToken(1, probability)] * 31, tokens, tokens)[0]

    assert choose_length(0.3, tokens=1) == 0
    assert choose_length(0.99, tokens=1) >= 15
    assert choose_length(0.8, tokens=1) > choose_length(0.8, tokens=16) == 0


def test_a_long_context_favours_drafts_that_fill_an_attention_tile():
    cost, draft = (
        CPU_COST._replace(per_cell=0.001, context_length=4000),
        [DraftToken(1, 0.98)] * 63,
    )
    assert cost.choose_draft_length(draft, 1, 1)[0] < 32
    assert cost._replace(has_tiled_attention=True).choose_draft_length(draft, 1, 1)[0] == 63
