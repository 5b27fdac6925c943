"""Logits processors and Sampler subclasses, run by the engine."""

import numpy as np
import pytest

from llama_cffi import ArgumentError, Sampling, SamplingError
from llama_cffi.sampling import (
    Candidates,
    Chain,
    Greedy,
    LogitBias,
    Penalties,
    Sampler,
    Temperature,
    TopK,
)
from tests.reference import LogitsRecorder, assert_close, compute_reference_logits
from tests.subprocesses import run_python

GREEDY = Sampling(temperature=0)


def make_ban_processor(token):
    def processor(tokens, logits):
        logits[token] = -np.inf

    return processor


def test_bias_and_processors_combine(model):
    ranked = np.argsort(-compute_reference_logits(model, [1, 5])[-1]).tolist()

    def generate_first(**settings):
        return model.generate([1, 5], Sampling(temperature=0, **settings), max_tokens=1).tokens

    assert generate_first() == ranked[:1]
    assert (
        generate_first(logit_bias={ranked[0]: -np.inf})
        == generate_first(processors=[make_ban_processor(ranked[0])])
        == ranked[1:2]
    )
    assert (
        generate_first(logit_bias={ranked[0]: -np.inf}, processors=[make_ban_processor(ranked[1])])
        == ranked[2:3]
    )
    assert generate_first(processors=[lambda _, logits: -np.abs(np.arange(len(logits)) - 77)]) == [
        77
    ]


def test_logits_stored_by_a_processor_keep_their_values(model):
    stored = []
    sampling = Sampling(
        temperature=0, processors=[lambda _, logits: stored.append(logits), make_ban_processor(9)]
    )
    tokens = model.generate([1, 5], sampling, max_tokens=3).tokens
    assert_close(stored, compute_reference_logits(model, [1, 5, *tokens[:-1]])[1:])


@pytest.mark.parametrize("earlier_samplers", [[], [TopK(20)]], ids=["dense", "filtered"])
@pytest.mark.parametrize("filters", [False, True])
def test_arrays_stored_by_a_sampler_keep_their_values(model, earlier_samplers, filters):
    stored = []

    class StoringSampler(Sampler):
        def apply(self, candidates):
            stored.extend((array, array.copy()) for array in (candidates.ids, candidates.logits))
            if filters:
                candidates.keep(np.arange(10))
                stored.append((logits := candidates.by_token(), logits.copy()))

    chain = Chain(*earlier_samplers, StoringSampler(), Temperature(0.5), TopK(3), Greedy())
    assert len(model.generate([1, 5], chain, max_tokens=3).tokens) == 3
    assert len(stored) >= 6
    for array, snapshot in stored:
        np.testing.assert_array_equal(array, snapshot)


def test_builtin_samplers_work_on_the_logits_without_a_copy():
    logits = np.zeros(3, np.float32)
    candidates = Candidates(logits)
    original_by_token, arrays = candidates.by_token, []
    candidates.by_token = lambda: arrays.append(original_by_token()) or arrays[-1]
    assert Chain(Chain(LogitBias({1: 2})), Greedy()).choose(candidates) == 1
    assert [array is logits for array in arrays] == [True, True]


def test_penalties_count_each_token_once_including_cached_prompt_tokens(model):
    prompt, raw, penalised = [7] * 10, LogitsRecorder(), LogitsRecorder()
    chain = Chain(raw, Penalties(frequency=3), penalised, Greedy())
    cached = [model.generate(prompt, chain, max_tokens=3).usage.cached_tokens for _ in range(2)]
    assert cached == [0, 9]
    for (tokens, before), (_, after) in zip(raw.records, penalised.records, strict=True):
        assert_close(after, before - 3 * np.bincount(tokens, minlength=len(before)), 1e-4)


class CountdownSampler(Sampler):
    """Selects 10 + n, 10 + n - 1 and so on."""

    def __init__(self, n):
        self.remaining = n

    def apply(self, candidates):
        candidates.select(10 + self.remaining)

    def accept(self, token):
        self.remaining -= 1


def test_each_request_gets_its_own_copy_of_the_state(model):
    countdown = CountdownSampler(3)
    for sampling in (countdown, Chain(countdown), Sampling(processors=[countdown])):
        outputs = model.generate_many(["a", "b", "c"], sampling, max_tokens=3)
        assert [output.tokens for output in outputs] == [[13, 12, 11]] * 3
    assert countdown.remaining == 3


def test_builtin_and_custom_samplers_chain_in_any_order(model):
    class DropBest(Sampler):
        def apply(self, candidates):
            candidates.keep(candidates.logits < candidates.logits.max())

    class Invert(Sampler):
        def apply(self, candidates):
            candidates.logits *= -1

    ranked = np.argsort(-compute_reference_logits(model, [1, 5])[-1]).tolist()

    def generate_first(*samplers):
        return model.generate([1, 5], Chain(*samplers), max_tokens=1).tokens[0]

    assert generate_first(TopK(3), DropBest(), TopK(1)) == ranked[1]
    assert generate_first(TopK(3), Invert(), TopK(1)) == ranked[2]
    assert generate_first(Invert(), TopK(3), Temperature(0)) == ranked[-1]
    assert generate_first(TopK(2), make_ban_processor(ranked[0]), Temperature(5)) == ranked[1]


@pytest.mark.parametrize("error", [ValueError("custom"), KeyboardInterrupt(), SystemExit(3)])
def test_exception_propagates_unchanged_to_its_own_request_only(model, error):
    def fail_on_step_three(tokens, logits):
        if len(tokens) == 3:
            raise error

    concurrent_stream = model.stream([1], GREEDY, max_tokens=20)
    stream = model.stream([1], Sampling(temperature=0, processors=[fail_on_step_three]))
    chunks = []
    with pytest.raises(type(error)) as raised:
        chunks.extend(stream)
    assert raised.value is error
    assert (len(chunks), list(stream)) == (2, [])
    assert concurrent_stream.result().tokens == model.generate([1], GREEDY, max_tokens=20).tokens


def test_stop_iteration_from_a_sampler_does_not_silently_end_the_stream(model):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(model.stream("x", Chain(lambda *_: next(iter(())))))


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda _, logits: logits * np.nan, "NaN"),
        (lambda _, logits: logits.fill(-np.inf), "every token is masked"),
        (lambda _, logits: logits[:5], r"returned shape \(5,\)"),
        (lambda _, logits: logits > 0, "dtype bool"),
        (lambda _, logits: 3, r"returned shape \(\)"),
    ],
)
def test_invalid_logits_fail_only_their_own_request(model, processor, message, temperature):
    concurrent_stream = model.stream("y", GREEDY, max_tokens=20)
    with pytest.raises(SamplingError, match=message):
        model.generate("x", Sampling(temperature=temperature, processors=[processor]))
    assert len(concurrent_stream.result().tokens) == 20


def test_forced_tokens_need_no_sampling_step(model):
    recorder = LogitsRecorder()

    class PeriodicForcingSampler(Sampler):
        """Forces the tokens 20, 21 and 22 after each sampled token."""

        count = 0

        def apply(self, candidates):
            if forced := self.forced():
                candidates.select(forced[0])

        def accept(self, token):
            self.count += 1

        def forced(self):
            return [20, 21, 22][self.count % 4 - 1 :] if self.count % 4 else []

    chain = Chain(recorder, PeriodicForcingSampler(), Greedy())
    output = model.generate([1], chain, max_tokens=10)
    assert output.tokens[1:4] == output.tokens[5:8] == [20, 21, 22]
    assert [len(tokens) for tokens, _ in recorder.records] == [1, 5, 9]
    recorder.assert_matches_reference(model)
    scored = model.generate([1], chain, max_tokens=10, logprobs=0)
    assert [entry.token for entry in scored.logprobs] == output.tokens


def test_copying_a_sampler_shares_its_model_and_forks_its_sequence(model):
    class SequenceGreedySampler(Sampler):
        def __init__(self, sequence):
            self.model, self.tokenizer, self.sequence = model, model.tokenizer, sequence

        def apply(self, candidates):
            candidates.select(self.sequence.logits.argmax())

        def accept(self, token):
            self.sequence.extend([token])

    sequence = model.context().sequence()
    sequence.extend([1, 7])
    outputs = model.generate_many(["a", "b"], SequenceGreedySampler(sequence), max_tokens=4)
    expected = model.generate([1, 7], GREEDY, max_tokens=4).tokens
    assert [output.tokens for output in outputs] == [expected] * 2
    assert sequence.tokens == [1, 7]


def test_seed_of_a_nested_chain_applies(model):
    assert model.generate("x", Chain(TopK(9), Sampling(seed=4).chain()), max_tokens=1).seed == 4
    with pytest.raises(ArgumentError, match="different seeds"):
        Chain(Chain(seed=1), seed=2)


def test_threads_that_share_a_chain_do_not_crash():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        from llama_cffi.sampling import Chain, Penalties
        chain, logits = Chain(Penalties(1.3)), np.zeros(5000)
        with ThreadPoolExecutor(4) as pool:
            print(len(list(pool.map(lambda _: chain.sample(logits), range(3000)))))
    """
    assert run_python(code) == "3000"
