"""Concurrent drafts on hybrid models, which roll back through recurrent state snapshots."""

import pytest

from llama_cffi import Sampling
from tests.models.mtp import write_mtp_model
from tests.reference import LogitsRecorder, make_random_tokens

PROMPTS = [make_random_tokens(20, seed) for seed in range(4)]
GREEDY = Sampling(temperature=0)
OUTPUT_LENGTH = 40


@pytest.fixture(params=["lfm2", "qwen35"])
def path(request, tiny, tmp_path):
    return tiny("lfm2") if request.param == "lfm2" else write_mtp_model(tmp_path / "qwen35.gguf")


@pytest.fixture
def expected(load, path):
    completions = load(path, draft=False).generate_many(PROMPTS, GREEDY, max_tokens=OUTPUT_LENGTH)
    return [each.tokens for each in completions]


@pytest.fixture
def model(load, path, expected):
    """Its drafts are correct, except at every eleventh position."""

    def propose_draft(tokens, limit):
        for prompt, output in zip(PROMPTS, expected, strict=True):
            if tokens[: len(prompt)] == prompt:
                sequence = [5 if i % 11 == 0 else token for i, token in enumerate(prompt + output)]
                return sequence[len(tokens) :][:limit]
        return []

    return load(path, draft=propose_draft)


def test_every_request_drafts_and_rejections_recompute_nothing(model, expected):
    recorder = LogitsRecorder()
    sampling = Sampling(temperature=0, processors=[recorder])
    completions = model.generate_many(PROMPTS, sampling, max_tokens=OUTPUT_LENGTH)
    assert [each.tokens for each in completions] == expected
    for usage in (each.usage for each in completions):
        assert usage.drafted_tokens > usage.accepted_tokens > 15
        assert usage.recomputed_tokens == 0
    recorder.assert_matches_reference(model)


def test_a_sequence_that_ends_at_a_rejection_is_a_valid_prefix(model, expected):
    """Its rollback is still pending when two requests copy it."""

    def stop_at_rejection(tokens, logits):
        if len(tokens) == 33:
            logits[model.tokenizer.eos] = 1e9

    sampling = Sampling(temperature=0, processors=[stop_at_rejection])
    completions = model.generate_many(PROMPTS, sampling, max_tokens=OUTPUT_LENGTH)
    assert all(each.usage.drafted_tokens > each.usage.accepted_tokens for each in completions)
    recorder = LogitsRecorder()
    prompts = [[*PROMPTS[0], *expected[0][:13], token, 9] for token in (7, 8)]
    continued = model.generate_many(prompts, Sampling(processors=[recorder]), max_tokens=1)
    assert [each.usage.cached_tokens for each in continued] == [33, 33]
    recorder.assert_matches_reference(model)
