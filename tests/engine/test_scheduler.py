"""Admission, preemption and batching, through the real engine step."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llama_cffi import Model
from llama_cffi.engine.request import RequestGroup
from tests.engine.harness import EngineDriver
from tests.reference import MEMORY_KINDS


@pytest.fixture
def create_driver(load, tiny):
    return lambda kind="llama", **options: EngineDriver(load(tiny(kind), draft=False, **options))


prompts = st.builds(
    lambda shared_length, suffix: [7] * shared_length + suffix,
    st.sampled_from([0, 10, 30]),
    st.lists(st.integers(3, 5), min_size=1, max_size=20),
)
request_arguments = st.tuples(
    prompts,
    st.sampled_from([1, 5, 100]),
    st.sampled_from([None, 1]),
    st.sampled_from([2, math.inf]),
)
actions = st.one_of(
    st.tuples(st.just("add"), request_arguments),
    st.tuples(st.sampled_from(["step", "resume", "cancel"]), st.integers(1, 9)),
)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(actions, min_size=5, max_size=20), st.integers(1, 4), st.sampled_from([4, 16, 64]))
def test_every_request_finishes_with_the_logits_of_a_cold_run(
    tiny, kind, script, parallel, batch_size
):
    options = {"n_ctx": 256, "parallel": parallel, "batch_size": batch_size}
    with Model(tiny(kind), threads=1, draft=False, **options) as model:
        driver, requests = EngineDriver(model), []
        for action, argument in [("add", ([7, 8], 2, None, math.inf)), *script]:
            if action == "add":
                prompt, max_tokens, seed, budget = argument
                requests.append(
                    driver.add_request(prompt, max_tokens, seed=seed, token_budget=budget)
                )
            elif action == "step":
                driver.run_steps(argument)
            elif action == "resume":
                driver.core.add_token_budget(requests[argument % len(requests)], argument, [])
            elif len(requests) > 1:
                driver.core.remove_requests([requests.pop(argument % len(requests))])
        driver.run_until_idle()
        assert all(each.finished or each.stream_token_budget <= 0 for each in requests)
        for request in requests:
            driver.core.add_token_budget(request, math.inf, [])
        driver.run_until_idle()
        assert {each.output.completion.finish_reason for each in requests} == {"length"}
        driver.recorder.assert_matches_reference(model)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_a_prefix_of_concurrent_prompts_is_computed_and_stored_once(create_driver, kind):
    driver = create_driver(kind, n_ctx=400, parallel=8, batch_size=64)
    for question in range(8):
        driver.add_request([7] * 200 + [10 + question] * 5, max_tokens=4)
    driver.run_until_idle()
    assert driver.computed_token_count == 200 + 8 * (5 + 3)
    assert max(map(len, driver.batches)) == 8


def test_a_long_prefill_does_not_stall_a_running_stream(create_driver):
    driver = create_driver(parallel=2, batch_size=32)
    stream = driver.add_request([1], max_tokens=100)
    driver.run_steps()
    driver.add_request([5] * 300)
    for step in range(2, 10):
        driver.run_steps(2)
        assert len(stream.sequence.tokens) == 1 + step


def test_cached_prefixes_stay_until_their_cells_are_needed(create_driver):
    driver = create_driver(n_ctx=256, parallel=4, prefix_cache_bytes=0)

    def count_cached_tokens(token):
        return driver.run_request([token] * 100, max_tokens=1).cached_tokens

    assert [count_cached_tokens(token) for token in (10, 11, 11, 10)] == [0, 0, 99, 99]
    assert [count_cached_tokens(token) for token in (12, 10, 11)] == [0, 99, 0]


@pytest.mark.parametrize("kind", MEMORY_KINDS[1:])
def test_memory_without_rollback_resumes_a_chat_from_a_checkpoint(create_driver, kind):
    driver = create_driver(kind, n_ctx=400, parallel=2, batch_size=64)
    driver.run_request([7] * 100 + [8, 8], max_tokens=20)
    assert 90 <= driver.run_request([7] * 100 + [9] * 30).cached_tokens <= 100


def test_a_seeded_request_reuses_only_whole_batches_that_ran_alone(create_driver):
    driver = create_driver(n_ctx=400, parallel=2, batch_size=16)
    assert driver.run_request([3] * 40, seed=1).cached_tokens == 0
    assert driver.run_request([3] * 40, seed=1).cached_tokens == 32
    assert driver.run_request([4] * 40).cached_tokens == 0  # in cells after the first prompt's
    assert driver.run_request([4] * 40, seed=1).cached_tokens == 0


def test_neither_a_large_request_nor_small_ones_wait_for_the_other(create_driver):
    driver = create_driver(n_ctx=512, parallel=4, batch_size=512)
    first = driver.add_request([3] * 200, max_tokens=100)
    driver.run_steps()
    large = driver.add_request([4] * 300)
    for token in range(10, 20):
        small = driver.add_request([token], max_tokens=1)
        driver.run_steps(4)
        assert small.finished
    assert large.finished
    assert not first.finished
    driver.run_until_idle()
    assert first.output.completion.usage.recomputed_tokens == 0
    driver.recorder.assert_matches_reference(driver.model)


def test_a_group_is_queued_behind_a_long_queue_of_streams(create_driver):
    driver = create_driver(parallel=1)
    for token in range(10, 18):
        driver.add_request([token], max_tokens=1)
    (request,) = driver.model._input_processor.create_generation_requests(
        [[5]], None, {"max_tokens": 1}
    )
    request.stream_token_budget = math.inf
    driver.core.add_group(RequestGroup(iter([request]), request.output_queue))
    for token in range(20, 29):
        driver.add_request([token], max_tokens=1)
        driver.run_steps()
    assert request.finished
