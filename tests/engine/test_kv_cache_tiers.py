"""Prefixes survive in host memory and on disk, and the KV cache grows with demand."""

import math
import tracemalloc

import numpy as np
import pytest

from llama_cffi import ArgumentError, ControlVector, OutOfMemoryError, Sampling
from llama_cffi._native import params
from llama_cffi._native.context import NativeContext
from llama_cffi.kv_cache.sizing import CacheSizer
from tests.engine.harness import EngineDriver
from tests.models import write_tiny_model
from tests.reference import (
    MEMORY_KINDS,
    LogitsRecorder,
    assert_close,
    compute_reference_logits,
    make_random_tokens,
)

GREEDY = Sampling(temperature=0)
every_memory_kind = pytest.mark.parametrize("kind", MEMORY_KINDS)


@pytest.fixture
def small_initial_cache(monkeypatch):
    monkeypatch.setattr(params, "_INITIAL_CPU_CACHE", (0, 256, 256))
    monkeypatch.setattr(params, "_INITIAL_GPU_CACHE", (0, 256, 256))


def get_cache_size(model):
    return model._engine.native.size


def record_greedy(recorder):
    return Sampling(temperature=0, processors=[recorder])


@every_memory_kind
def test_conversations_in_turn_compute_no_token_twice(load, tiny, kind):
    model, recorder = load(tiny(kind), n_ctx=1024, parallel=1, draft=False), LogitsRecorder()
    conversations = [make_random_tokens(600, seed) for seed in range(3)]
    for turn in range(3):
        for tokens in conversations:
            output = model.generate(tokens, record_greedy(recorder), max_tokens=20)
            if turn:
                assert output.usage.cached_tokens == len(tokens) - 31
                assert output.usage.host_cached_tokens > 590
            assert output.usage.recomputed_tokens < 4
            tokens += output.tokens + make_random_tokens(30, turn)
    recorder.assert_matches_reference(model)


def test_a_shared_prefix_is_stored_once(load, tiny):
    model, prefix = load(tiny(), parallel=2), make_random_tokens(1000)
    host = model._engine.core.prefix_cache.store.host

    def store_prompts(seeds):
        prompts = [prefix + make_random_tokens(20, seed) for seed in seeds]
        model.generate_many(prompts, GREEDY, max_tokens=1)
        return host.used_bytes

    first_size = store_prompts(range(1, 8))
    assert 0 < first_size < store_prompts(range(8, 28)) < 1.5 * first_size


def test_the_host_tier_evicts_the_oldest_prefix_at_its_limit(load, tiny):
    model = load(tiny(), n_ctx=256, prefix_cache_bytes=10**9)
    prompts = [make_random_tokens(200, seed) for seed in range(10, 15)]
    model.generate_many(prompts[:2], GREEDY, max_tokens=1)
    limit = int(model._engine.core.prefix_cache.store.host.used_bytes * 2.5)
    model = load(tiny(), n_ctx=256, prefix_cache_bytes=limit)
    model.generate_many(prompts[:4], GREEDY, max_tokens=1)
    assert 0 < model._engine.core.prefix_cache.store.host.used_bytes <= limit
    cached = [model.generate(prompts[i], GREEDY, max_tokens=1).usage.cached_tokens for i in (2, 0)]
    assert cached == [199, 0]


@pytest.mark.parametrize("other", ["adapters", "cache_salt"])
def test_offloaded_prefixes_are_keyed_by_adapters_and_salt(load, tiny, tmp_path, other):
    model = load(tiny(), n_ctx=256, prefix_cache_directory=tmp_path)
    values = ["a", "b"]
    if other == "adapters":
        vector = ControlVector({1: np.ones(model.n_embd)})
        values = [{vector: 0.5}, {vector: 0.25}]
    cached = [
        model.generate([5] * 200, GREEDY, max_tokens=1, **{other: value}).usage.cached_tokens
        for value in (values[0], values[1], None, values[0])
    ]
    assert cached == [0, 0, 0, 199]


@every_memory_kind
def test_a_seeded_request_displaces_no_prefix_for_good(load, tiny, kind):
    model, prompt = load(tiny(kind), draft=False), make_random_tokens(200)
    first = model.generate(prompt, GREEDY, max_tokens=10)
    model.generate(make_random_tokens(50, 1), Sampling(seed=1), max_tokens=5)
    second = model.generate([*prompt, *first.tokens, 5], GREEDY, max_tokens=1)
    assert second.usage.cached_tokens == 209


@pytest.mark.parametrize("kind", ["llama", "mamba", "lfm2"])
def test_seeded_conversations_in_turn_are_restored_bit_for_bit(load, tiny, kind):
    def run_turn(model, prompt):
        return model.generate(prompt, Sampling(seed=1), max_tokens=5, logprobs=0)

    warm, prompts = load(tiny(kind), batch_size=64), [make_random_tokens(600, s) for s in (1, 2)]
    for prompt in prompts:
        run_turn(warm, prompt)
    output = run_turn(warm, prompts[0] + [5] * 50)
    assert output.usage.cached_tokens == output.usage.host_cached_tokens == 576
    cold = run_turn(load(tiny(kind), batch_size=64), prompts[0] + [5] * 50)
    assert output.logprobs == cold.logprobs


@every_memory_kind
@pytest.mark.parametrize("seed", [None, 1])
def test_a_group_computes_its_shared_prefix_once(load, tiny, kind, seed):
    model, prefix = load(tiny(kind), parallel=4), make_random_tokens(300)
    prompts = [prefix + [index + 3] * 8 for index in range(24)]
    outputs = model.generate_many(prompts, Sampling(seed=seed), max_tokens=1)
    assert sum(308 - output.usage.cached_tokens for output in outputs) == 300 + 24 * 8


@every_memory_kind
@pytest.mark.usefixtures("small_initial_cache")
def test_seeded_results_do_not_depend_on_the_size_or_contents_of_the_cache(load, tiny, kind):
    prompts = [make_random_tokens(100) + make_random_tokens(60, seed) for seed in range(1, 8)]

    def run_seeded(model):
        group = model.generate_many(prompts, Sampling(seed=1), max_tokens=8, logprobs=0)
        lone = model.generate(prompts[0], Sampling(seed=1), max_tokens=150, logprobs=0)
        return [output.logprobs for output in (*group, lone)]

    expected, warm = run_seeded(load(tiny(kind))), load(tiny(kind))
    warm.generate_many([prompt * 2 for prompt in prompts * 2], max_tokens=20)
    assert run_seeded(warm) == expected
    lone = load(tiny(kind)).generate(prompts[0], Sampling(seed=1), max_tokens=150, logprobs=0)
    assert lone.logprobs == expected[-1]


@every_memory_kind
@pytest.mark.usefixtures("small_initial_cache")
def test_the_cache_grows_under_running_requests(load, tiny, kind):
    model, recorder = load(tiny(kind), draft=False), LogitsRecorder()
    assert model.n_ctx == model.n_ctx_train
    initial_size = get_cache_size(model)
    prompts = [make_random_tokens(20, seed) for seed in range(10)]
    outputs = model.generate_many(prompts, record_greedy(recorder), max_tokens=60)
    assert get_cache_size(model) > initial_size
    assert sum(output.usage.recomputed_tokens for output in outputs) < 10
    recorder.assert_matches_reference(model)


@every_memory_kind
@pytest.mark.usefixtures("small_initial_cache")
def test_failed_growth_leaves_running_requests_intact(load, tiny, kind, monkeypatch):
    model, recorder = load(tiny(kind), draft=False), LogitsRecorder()
    initial_size, create_context = get_cache_size(model), NativeContext._create_context

    def fail_if_larger(native, context_params):
        size = context_params.struct.n_ctx, context_params.struct.n_seq_max
        return size <= initial_size and create_context(native, context_params)

    with monkeypatch.context() as patch:
        patch.setattr(NativeContext, "_create_context", fail_if_larger)
        prompts = [make_random_tokens(20, seed) for seed in range(6)]
        outputs = model.generate_many(prompts, record_greedy(recorder), max_tokens=140)
    assert model._engine.native.recreation_count
    assert get_cache_size(model) == initial_size
    assert [len(output.tokens) for output in outputs] == [140] * 6
    recorder.assert_matches_reference(model)


@pytest.mark.usefixtures("small_initial_cache")
def test_a_request_that_memory_cannot_hold(model, monkeypatch):
    monkeypatch.setattr(CacheSizer, "_get_max_scale", lambda *_, **__: 1.0)
    with pytest.raises(OutOfMemoryError, match=r"a request of 300 tokens .* only 256 tokens"):
        model.generate([5] * 300)
    output = model.generate([5] * 200, GREEDY)
    assert (len(output.tokens), output.finish_reason) == (57, "length")


def test_explicit_sizes(load, tiny):
    assert get_cache_size(load(tiny(), n_ctx=512)).cell_count == 512
    model = load(tiny(), n_ctx=256, kv_cache_tokens=1024)
    assert (model.n_ctx, get_cache_size(model).cell_count) == (256, 1024)
    assert load(tiny(), kv_cache_tokens=512).n_ctx == 512
    with pytest.raises(ArgumentError, match=r"kv_cache_tokens must be at least n_ctx \(512\)"):
        load(tiny(), n_ctx=512, kv_cache_tokens=256)


def test_a_causal_embedding_model_gets_no_generation_cache_until_it_generates(load, tmp_path):
    metadata = {"llama.pooling_type": 3}
    model = load(write_tiny_model("llama", tmp_path / "embedder.gguf", metadata=metadata))
    assert model.embed(["one"]).shape == (1, model.n_embd)
    assert model._engine is None
    assert len(model.generate([1, 5], GREEDY, max_tokens=2).tokens) == 2


@every_memory_kind
def test_streams_read_in_turn_compute_each_token_once(load, tiny, kind):
    model = load(tiny(kind), n_ctx=512, parallel=3, draft=False)
    prompts = [make_random_tokens(60, seed) for seed in range(20, 32)]
    streams = [model.stream(prompt, GREEDY, max_tokens=70) for prompt in prompts]
    assert len(list(zip(*streams, strict=True))) == 70
    assert sum(stream.result().usage.recomputed_tokens for stream in streams) < 12


def test_unread_streams_join_the_batches_of_a_stream_that_is_read(load, tiny):
    driver = EngineDriver(load(tiny(), draft=False))
    streams = [driver.add_request([token], 100, token_budget=32) for token in range(10, 14)]
    driver.run_until_idle()
    assert len(driver.batches) == 32
    driver.core.add_token_budget(streams[0], math.inf, [])
    driver.run_until_idle()
    assert len(driver.batches) == 100
    assert all(stream.finished for stream in streams)


@every_memory_kind
@pytest.mark.parametrize("options", [{}, {"cache_type_k": "f32"}], ids=["imported", "recomputed"])
def test_a_restored_sequence_seeds_the_prefix_cache(load, tiny, kind, options):
    tokens, recorder = make_random_tokens(100), LogitsRecorder()
    sequence = load(tiny(kind)).context().sequence()
    sequence.extend(tokens)
    model = load(tiny(kind))
    model.cache_sequence(model.context(**options).restore(sequence.save()), cache_salt="a")
    output = model.generate([*tokens, 5], record_greedy(recorder), max_tokens=3, cache_salt="a")
    assert output.usage.cached_tokens == 100
    recorder.assert_matches_reference(model)
    with pytest.raises(ArgumentError, match="another Model"):
        model.cache_sequence(sequence)


def test_queued_prompts_hold_no_sampler(model):
    tracemalloc.start()
    try:
        prompts = [[5, 6, 7, index % 200] for index in range(10_000)]
        requests = model._input_processor.create_generation_requests(prompts, None, {})
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated_bytes / len(requests) < 2048


@pytest.mark.usefixtures("small_initial_cache")
def test_growth_keeps_a_context_shift_that_is_still_due(load, one_layer):
    options = {"context_shift": True, "metadata_overrides": {"llama.context_length": 64}}
    driver = EngineDriver(load(one_layer, draft=False, **options))
    shifting = driver.add_request(make_random_tokens(60), max_tokens=20)
    while not driver.core.kv_cache.has_pending_shift:
        driver.run_steps()
    for seed in range(1, 7):
        driver.add_request(make_random_tokens(50, seed), max_tokens=12)
    while not shifting.finished:
        tokens = shifting.sequence.tokens.copy()
        driver.run_steps()
    assert get_cache_size(driver.model).cell_count > 256
    assert shifting.output.completion.usage.recomputed_tokens == 0
    _, logits = [record for record in driver.recorder.records if len(record[0]) > 64][-1]
    assert_close(logits, compute_reference_logits(driver.model, tokens)[-1])


def test_shared_prefixes_do_not_fill_the_sliding_window_cache(load, tiny):
    overrides = {"gemma3.attention.sliding_window": 256}
    model = load(tiny("gemma3"), draft=False, metadata_overrides=overrides)
    initial_size = get_cache_size(model)
    prompts = [[*make_random_tokens(250, seed), end] for seed in (1, 2) for end in (5, 6)]
    outputs = model.generate_many(prompts, GREEDY, max_tokens=300)
    assert get_cache_size(model) == initial_size
    assert [output.usage.recomputed_tokens for output in outputs] == [0] * 4
