"""Whole-batch sampling, on the host and on the device, agrees with the per-row path."""

import math
import re
import threading
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import pytest

from llama_cffi import ControlVector, InferenceError, Sampling, SamplingError
from llama_cffi.sampling.batch import BatchedSampler, sample_rows
from llama_cffi.sampling.batch_logits import HostLogits, TopTokens
from llama_cffi.stops import StopMatcher
from tests.engine.harness import EngineDriver, use_gpu_policy
from tests.models import write_tiny_model
from tests.reference import MEMORY_KINDS, LogitsRecorder, assert_close, make_random_tokens

PROMPTS = [make_random_tokens(5 + seed % 3, seed) for seed in range(10)]
BANNED = dict.fromkeys(range(3, 200), -math.inf)
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 1.5, "top_k": 7, "top_p": 1, "min_p": 0},
    {"top_k": 200, "top_p": 0.7, "min_p": 0.001},
    {"repeat_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.3, "repeat_last_n": 9},
    {"temperature": 0, "presence_penalty": -3},
    {"logit_bias": {20: 9.0, 21: -2.0}},
    {"logit_bias": BANNED, "temperature": 0, "repeat_penalty": 3},
]


@pytest.fixture(params=["cpu", "gpu"])
def load_with_policy(request, load, tiny):
    def load_model(kind="llama", **options):
        with use_gpu_policy() if request.param == "gpu" else nullcontext():
            return load(tiny(kind), **options)

    return load_model


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: ",".join(each))
@pytest.mark.parametrize("prompt_count", [1, 10])
def test_both_paths_choose_the_same_tokens_for_a_seed(load_with_policy, settings, prompt_count):
    model, sampling = load_with_policy(), Sampling(seed=3, **settings)
    batched, per_row = (
        model.generate_many(PROMPTS[:prompt_count], each, max_tokens=12, logprobs=3)
        for each in (sampling, sampling.chain())
    )
    for actual, expected in zip(batched, per_row, strict=True):
        assert actual.tokens == expected.tokens
        assert actual.logprobs == expected.logprobs


@pytest.mark.parametrize("settings", [{}, SETTINGS[2], SETTINGS[3]], ids=str)
def test_both_paths_have_the_same_distribution(settings):
    row = np.float32(np.random.default_rng(0).normal(size=50_000) * 3)
    sampling, draw_count = Sampling(**settings), 4000
    weights = np.exp(np.float64(sampling.chain().transform(row)))
    sampler = BatchedSampler(sampling, 1, {})
    ids, logits = HostLogits(row[None]).find_top_tokens([0], sampler.candidate_count)
    top = TopTokens(np.repeat(ids, draw_count, 0), np.repeat(logits, draw_count, 0))
    observed = Counter(sample_rows(top, [sampler] * draw_count))
    expected = {
        token: draw_count * weights[token] / weights.sum() for token in weights.nonzero()[0]
    }
    assert observed.keys() <= expected.keys()
    chi_squared = sum((observed[token] - count) ** 2 / count for token, count in expected.items())
    assert chi_squared < len(expected) + 4 * math.sqrt(2 * len(expected))


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_the_device_gives_the_logprobs_and_rows_of_the_host(load, tiny, kind):
    greedy, recorder = Sampling(temperature=0), LogitsRecorder()
    expected = load(tiny(kind)).generate_many(PROMPTS, greedy, max_tokens=6, logprobs=150)
    with use_gpu_policy():
        driver = EngineDriver(load(tiny(kind)))
    requests = [
        driver.add_request(prompt, 6, sampling=greedy, logprobs=150 if index else 2)
        for index, prompt in enumerate(PROMPTS)
    ]
    driver.add_request(PROMPTS[0], 6, sampling=Sampling(processors=[recorder]))
    driver.run_until_idle()
    assert bool(driver.model._engine.native.device_top_k) == (kind != "mamba")
    recorder.assert_matches_reference(driver.model)
    for request, output in zip(requests, expected, strict=True):
        for actual, entry in zip(request.output.completion.logprobs, output.logprobs, strict=True):
            assert actual.token == entry.token
            top_logprobs = [each.logprob for each in entry.top[: len(actual.top)]]
            assert_close([each.logprob for each in actual.top], top_logprobs)


def test_prompt_logprobs_and_drafts_work_after_the_device_reduced_the_logits(load, tiny):
    with use_gpu_policy():
        model = load(tiny(), draft=lambda tokens, limit: [5] * limit)
    expected = load(tiny()).score(PROMPTS[0], [PROMPTS[1]])[0].logprobs
    model.generate_many(PROMPTS, max_tokens=3)
    assert model._engine.native.device_top_k
    assert_close(model.score(PROMPTS[0], [PROMPTS[1]])[0].logprobs, expected)
    model.generate_many(PROMPTS, max_tokens=3)
    output = model.generate([1], Sampling(logit_bias={5: 99}), max_tokens=200)
    assert output.tokens == [5] * 200
    assert output.usage.accepted_tokens > 100


def test_a_failure_ends_only_its_own_request(load_with_policy):
    model = load_with_policy()
    driver = EngineDriver(model)
    healthy = [driver.add_request(prompt, 5, sampling=Sampling()) for prompt in PROMPTS]
    all_banned = Sampling(logit_bias=dict.fromkeys(range(model.n_vocab), -math.inf))
    masked = driver.add_request([1], sampling=all_banned)
    overflow = {ControlVector({1: np.full(model.n_embd, 1e38)}): 1e3}
    with np.errstate(over="ignore"):
        not_a_number = driver.add_request([1], sampling=Sampling(), adapters=overflow)
        with pytest.raises(InferenceError, match="NaN") as raised:
            driver.run_until_idle()
    assert driver.core.batch_requests == [not_a_number]
    driver.core.fail_requests(raised.value)
    driver.run_until_idle()
    assert isinstance(masked.output_queue.get(), SamplingError)
    assert [len(request.output.completion.tokens) for request in healthy] == [5] * 10


def test_stops_cut_the_output_at_the_same_token_on_both_paths(load_with_policy):
    model, sampling = load_with_policy(), Sampling(seed=2, logit_bias={100: 6, 101: 6})
    expected = model.generate([1], sampling.chain(), max_tokens=200, stop="abab")
    stream = model.stream([1], sampling, max_tokens=200, stop="abab")
    assert "".join(chunk.text for chunk in stream) == expected.text
    assert (stream.result().tokens, stream.result().stop_text) == (expected.tokens, "abab")


def test_a_slow_stop_pattern_does_not_block_other_requests(model, monkeypatch):
    monkeypatch.setattr("llama_cffi.engine.output_processor._SLOW_STOP_SECONDS", -1)
    search, release = StopMatcher._search_with_budget, threading.Event()

    def search_after_release(matcher, *arguments, **options):
        if matcher._emitted_length:
            assert release.wait(30)
        return search(matcher, *arguments, **options)

    monkeypatch.setattr(StopMatcher, "_search_with_budget", search_after_release)
    sampling = Sampling(seed=2, logit_bias={100: 9, 101: 9})
    stream = model.stream([1], sampling, max_tokens=200, stop=re.compile("b{4}"))
    assert len(model.generate([1], Sampling(temperature=0), max_tokens=50).tokens) == 50
    release.set()
    assert stream.result().stop_text == "bbbb"
    assert "bbbb" not in stream.result().text


def test_decode_batches_keep_their_shape_under_steady_mixed_traffic(load, tiny):
    with use_gpu_policy():
        driver = EngineDriver(load(tiny()))
    generator, active, shapes, finished_count = np.random.default_rng(0), [], [], 0
    sampling = Sampling(logit_bias={2: -math.inf})
    while finished_count < 160:
        finished_count += sum(request.finished for request in active)
        active = [request for request in active if not request.finished]
        while len(active) < 64:
            prompt = generator.integers(3, 259, generator.integers(8, 64)).tolist()
            active.append(
                driver.add_request(prompt, generator.integers(16, 192), sampling=sampling)
            )
        driver.run_steps()
        counts = tuple(span.n_tokens for span in driver.batches[-1])
        shapes.append((driver.core.scheduler.is_decode_step, counts))
    decode_steps = [(previous, shape) for previous, shape in pairwise(shapes) if shape[0]]
    assert all(len(set(counts)) == 1 for _, (_, counts) in decode_steps)
    assert sum(previous == shape for previous, shape in decode_steps) >= 0.9 * len(decode_steps)


def test_adapters_switch_rarely(load, tiny):
    driver = EngineDriver(load(tiny(), draft=False))
    for scale in (0.1, 0.2):
        driver.add_request(
            [1], 64, adapters={ControlVector({1: np.ones(driver.model.n_embd)}): scale}
        )
    driver.run_until_idle()
    assert sum(a[0].seq_id != b[0].seq_id for a, b in pairwise(driver.batches)) <= 4


def test_the_device_orders_equal_logits_by_token_id(load, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.models.tiny.LOGIT_STD", 1e-60)  # every logit underflows to 0
    monkeypatch.setattr("tests.models.tiny._CONTROL_TOKENS", {})
    with use_gpu_policy():
        model = load(write_tiny_model("llama", tmp_path / "constant.gguf"))
    output, *_ = model.generate_many(PROMPTS, Sampling(temperature=0), max_tokens=1, logprobs=9)
    tokens = [entry.token for entry in (output.end or output.logprobs[0]).top]
    assert model._engine.native.device_top_k
    assert tokens == sorted(tokens)
