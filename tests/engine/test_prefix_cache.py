"""After reuse, cancel and eviction, the logits are those of a cold run, on each kind of memory."""

import threading

import numpy as np
import pytest

from llama_cffi import CancelledError, Sampling
from llama_cffi.sampling import Chain
from tests.forcing import ForcedOutputSampler
from tests.reference import MEMORY_KINDS, LogitsRecorder, make_random_tokens

pytestmark = pytest.mark.parametrize("kind", MEMORY_KINDS)

A, B, C = (
    make_random_tokens(120, seed=1),
    make_random_tokens(30, seed=2),
    make_random_tokens(30, seed=3),
)


def create_greedy_sampling(recorder):
    return Sampling(temperature=0, processors=[recorder])


def test_prompts_that_share_a_prefix(load, tiny, kind):
    model, recorder = load(tiny(kind)), LogitsRecorder()
    cached = [
        model.generate(prompt, create_greedy_sampling(recorder), max_tokens=6).usage.cached_tokens
        for prompt in (A + B, A + C, A + C, A + B[:5], A[:50])
    ]
    recorder.assert_matches_reference(model)
    assert cached[0] == 0
    assert cached[2] >= len(A + C) - 9
    assert cached[3] >= len(A)


def test_continuing_a_completion_reuses_all_of_it(load, tiny, kind):
    model, recorder = load(tiny(kind)), LogitsRecorder()
    first = model.generate(A, create_greedy_sampling(recorder), max_tokens=20)
    second = model.generate(A + first.tokens + B, create_greedy_sampling(recorder), max_tokens=5)
    assert second.usage.cached_tokens == len(A) + 19
    recorder.assert_matches_reference(model)


def test_a_change_before_the_sliding_window(load, tiny, kind):
    model, recorder = load(tiny(kind), parallel=1, batch_size=32), LogitsRecorder()
    prompt = make_random_tokens(900)
    for changed_index in (None, 450, 880):
        if changed_index:
            prompt[changed_index] = 260
        model.generate(prompt, create_greedy_sampling(recorder), max_tokens=3)
    recorder.assert_matches_reference(model)


def test_more_half_read_streams_than_seq_ids_or_cells(load, tiny, kind):
    model, recorder = load(tiny(kind), n_ctx=256, parallel=2), LogitsRecorder()
    prompts = [A[:40] + make_random_tokens(30, seed) for seed in range(7)]
    streams = [
        model.stream(prompt, create_greedy_sampling(recorder), max_tokens=90) for prompt in prompts
    ]
    chunks = list(zip(*streams, strict=True))
    assert len(chunks) == 90
    recorder.assert_matches_reference(model)


def test_requests_that_outgrow_the_cache_together(load, tiny, kind):
    model, recorder = load(tiny(kind), n_ctx=512), LogitsRecorder()
    prompts = [make_random_tokens(10, seed) for seed in range(3)]
    outputs = model.generate_many(prompts, create_greedy_sampling(recorder), max_tokens=300)
    assert [len(output.tokens) for output in outputs] == [300] * 3
    recorder.assert_matches_reference(model)


def test_cancelling_during_prefill(load, tiny, kind):
    model, recorder = load(tiny(kind), batch_size=256, micro_batch_size=64), LogitsRecorder()
    cancelled = 0
    for seed, delay in enumerate(np.geomspace(1e-4, 2e-2, 6)):
        prompt = make_random_tokens(1500, seed)
        stream = model.stream(prompt)
        threading.Timer(delay, stream.cancel).start()
        try:
            stream.result()
        except CancelledError:
            cancelled += 1
        model.generate(prompt[:700], create_greedy_sampling(recorder), max_tokens=2)
    assert cancelled
    recorder.assert_matches_reference(model)


@pytest.mark.parametrize("flash_attention", [True, False])
def test_a_seeded_request_gets_identical_logits_on_a_warm_model(load, tiny, kind, flash_attention):
    def run_seeded(model):
        recorder = LogitsRecorder()
        model.generate(A + B, Sampling(seed=5, processors=[recorder]), max_tokens=30)
        return np.array([logits for _, logits in recorder.records])

    options = {"batch_size": 64, "flash_attention": flash_attention}
    expected = run_seeded(load(tiny(kind), **options))
    warm = load(tiny(kind), **options)
    warm.generate_many([C, A + C, A[:70], B], max_tokens=9)
    np.testing.assert_array_equal(run_seeded(warm), expected)
    warm.generate(A[:100] + C, max_tokens=9)
    np.testing.assert_array_equal(run_seeded(warm), expected)


def test_batches_larger_than_a_micro_batch(load, tiny, kind):
    model, recorder = (
        load(tiny(kind), n_ctx=256, batch_size=128, micro_batch_size=4),
        LogitsRecorder(),
    )
    for seed in range(12):
        prompts = [A[: 7 * seed] + make_random_tokens(40, seed + n) for n in (0, 50)]
        model.generate_many(prompts, create_greedy_sampling(recorder), max_tokens=2)
    recorder.assert_matches_reference(model)


def test_a_seeded_stream_does_not_depend_on_its_reader(load, tiny, kind):
    model = load(tiny(kind))
    arguments = ([*A, 260], Chain(ForcedOutputSampler(A), seed=1))
    whole = model.generate(*arguments, logprobs=0)
    stream = model.stream(*arguments, logprobs=0)
    assert [each for chunk in stream for each in chunk.logprobs] == whole.logprobs
    assert stream.result().usage.drafted_tokens == whole.usage.drafted_tokens > 0


def test_seeded_turns_reuse_whole_batches_with_identical_logits(load, tiny, kind):
    def run_turn(model, prompt):
        return model.generate(prompt, Sampling(seed=1), max_tokens=5, logprobs=0)

    warm = load(tiny(kind), batch_size=32)
    for prompt, cached in ((A, 0), ([*A, 9], 96), (A + B, 96), (A + B + C, 128)):
        output = run_turn(warm, prompt)
        assert output.logprobs == run_turn(load(tiny(kind), batch_size=32), prompt).logprobs
        assert output.usage.cached_tokens == (0 if kind == "gemma3" else cached)


def test_requests_share_prefixes_and_drafts_only_within_a_cache_salt(load, tiny, kind):
    model = load(tiny(kind))

    def run_request(cache_salt):
        return model.generate(A, ForcedOutputSampler(B), cache_salt=cache_salt).usage

    run_request("first")
    for other in (run_request("second"), run_request(None)):
        assert (other.cached_tokens, other.accepted_tokens) == (0, 0)
    same = run_request("first")
    assert same.cached_tokens > 100
    assert same.accepted_tokens > 10
