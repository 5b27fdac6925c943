import re

import numpy as np
import pytest

from llama_cffi import (
    ArgumentError,
    ArgumentTypeError,
    ContextFullError,
    ContextShift,
    LlamaError,
    Sampling,
)
from tests.forcing import ForcedOutputSampler
from tests.models import write_tiny_model
from tests.reference import (
    LogitsRecorder,
    assert_close,
    compute_reference_logits,
    make_random_tokens,
)
from tests.subprocesses import run_python

GREEDY = Sampling(temperature=0)


def get_prompt_tokens(model, prompt):
    recorder = LogitsRecorder()
    model.generate(prompt, Sampling(processors=[recorder]), max_tokens=1)
    return recorder.records[0][0]


def test_string_prompt_gets_one_bos_and_parses_special_tokens(model):
    bos, eos, text = model.tokenizer.bos, model.tokenizer.eos, model.encode("abc")
    assert get_prompt_tokens(model, "abc") == get_prompt_tokens(model, "<s>abc") == [bos, *text]
    assert get_prompt_tokens(model, "abc</s>") == [bos, *text, eos]
    assert get_prompt_tokens(model, "") == [bos]
    assert get_prompt_tokens(model, text) == get_prompt_tokens(model, np.array(text)) == text


def test_no_bos_is_added_when_add_bos_token_is_false(load, tiny):
    model = load(tiny(), metadata_overrides={"tokenizer.ggml.add_bos_token": False})
    assert get_prompt_tokens(model, "abc") == model.encode("abc")
    with pytest.raises(ArgumentError, match="prompt is empty"):
        model.generate("")


def test_usage_and_timings(model):
    output = model.generate([1, 5, 6], ForcedOutputSampler([7, 8]))
    assert (output.tokens, output.finish_reason) == ([7, 8], "stop")
    usage = output.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) == (3, 2, 0)
    assert all(0 < seconds < np.inf for seconds in vars(output.timings).values())
    assert model.generate([1, 5, 6, 7, 9], max_tokens=0).usage.cached_tokens == 4


def test_generate_many_keeps_the_order(model):
    prompts = [make_random_tokens(1 + seed % 17, seed) for seed in range(40)]
    batched = model.generate_many(iter(prompts), GREEDY, max_tokens=5)
    sequential = [model.generate(prompt, GREEDY, max_tokens=5) for prompt in prompts]
    assert [output.tokens for output in batched] == [output.tokens for output in sequential]
    assert model.generate_many([]) == []


SEED_SCRIPT = """
    import sys
    from llama_cffi import Model, Sampling
    model = Model(sys.argv[1], threads=1)
    for seed in (None, 0):
        print(model.generate("x", Sampling(temperature=1.5, seed=seed), max_tokens=32).tokens)
"""


def test_unseeded_output_differs_between_processes_and_seed_zero_is_reproducible(model):
    (unseeded, zero), (other_unseeded, other_zero) = (
        run_python(SEED_SCRIPT, model.path).splitlines() for _ in range(2)
    )
    assert unseeded != other_unseeded
    in_process = model.generate("x", Sampling(temperature=1.5, seed=0), max_tokens=32)
    assert zero == other_zero == str(in_process.tokens)
    assert in_process.seed == 0


def test_reported_seed_reproduces_the_output(model):
    first = model.generate("x", max_tokens=32)
    assert model.generate("x", Sampling(seed=first.seed), max_tokens=32).tokens == first.tokens


@pytest.mark.parametrize("seed", [2**32 - 1, 2**64 - 1])
def test_maximum_seeds_are_reproducible(model, seed):
    first, second = (model.generate("x", Sampling(seed=seed), max_tokens=32) for _ in range(2))
    assert first.tokens == second.tokens


def test_seeded_output_is_identical_with_a_warm_prefix_cache(load, smol_path):
    model = load(smol_path, n_ctx=1024, batch_size=64)
    prompt = "Once upon a time, in a land far away, there was a king. " * 6

    def generate_seeded():
        return model.generate(prompt, Sampling(seed=1), max_tokens=12, logprobs=0)

    cold = generate_seeded()
    model.generate_many(["Hello", prompt[:300]], max_tokens=3)
    warm = generate_seeded()
    assert warm.logprobs == cold.logprobs
    assert warm.usage.cached_tokens == 64


def test_prompt_lengths_at_the_context_limit(load, tiny):
    model = load(tiny(), n_ctx=20)
    assert model.n_ctx == 20
    for length in (1, 19):
        output = model.generate([5] * length, GREEDY)
        assert (len(output.tokens), output.finish_reason) == (20 - length, "length")
    for length in (20, 21):
        with pytest.raises(ContextFullError, match=f"{length} tokens .* context of 20") as raised:
            model.stream([5] * length)
        assert (raised.value.n_tokens, raised.value.n_ctx) == (length, 20)


def test_learned_positions_end_at_the_trained_length(load, tiny):
    assert len(load(tiny("gpt2")).generate([5], GREEDY).tokens) == 63
    with pytest.raises(ArgumentError, match="only 64 learned positions"):
        load(tiny("gpt2"), n_ctx=65)


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_context_shift_exceeds_n_ctx_without_corrupting_other_requests(load, tiny, kind):
    model = load(tiny(kind), n_ctx=256, context_shift=ContextShift(keep=4, discard=50))
    prompt, recorder = make_random_tokens(100), LogitsRecorder()
    sampling = Sampling(temperature=0, processors=[recorder])
    concurrent_prediction = model.predict(prompt, sampling)
    concurrent_prediction.next()
    shifted = model.generate(prompt, GREEDY, max_tokens=600)
    assert len(shifted.tokens) == 600
    concurrent_prediction.next()
    model.generate(prompt[:4] + shifted.tokens[-240:-200], sampling, max_tokens=2)
    recorder.assert_matches_reference(model)


def test_context_shift_puts_tokens_at_their_new_positions(load, one_layer):
    model, recorder = load(one_layer, n_ctx=32, context_shift=ContextShift(2, 10)), LogitsRecorder()
    model.generate(
        make_random_tokens(30), Sampling(temperature=0, processors=[recorder]), max_tokens=6
    )
    tokens, logits = recorder.records[-1]
    assert_close(logits, compute_reference_logits(model, tokens[:2] + tokens[12:])[-1])


def test_context_shift_arguments_are_validated(load, tiny):
    with pytest.raises(ArgumentError, match="cannot keep 100 tokens"):
        load(tiny(), n_ctx=64, context_shift=ContextShift(keep=100))
    with pytest.raises(ArgumentError, match="discard must be at least 1"):
        ContextShift(discard=-1)
    for kind in ("mamba", "lfm2", "gpt2"):
        with pytest.raises(ArgumentError, match="cannot shift"):
            load(tiny(kind), context_shift=True)


def test_metadata_can_suppress_tokens_and_set_default_sampling(load, tiny, tmp_path):
    first = load(tiny()).generate("x", GREEDY, max_tokens=1).tokens
    metadata = {"tokenizer.ggml.suppress_tokens": first, "general.sampling.temp": 0.0}
    model = load(write_tiny_model("llama", tmp_path / "suppressing.gguf", metadata=metadata))
    assert model.default_sampling == GREEDY
    assert first[0] not in model.generate("x", max_tokens=20).tokens


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ([b"x"], {}, ArgumentTypeError, "list of token ids, not bytes"),
        ([None], {}, ArgumentTypeError, "not NoneType"),
        ([[1.5]], {}, ArgumentTypeError, "only token ids"),
        ([[-1]], {}, ArgumentError, "token id -1"),
        ([[]], {}, ArgumentError, "empty"),
        (["\ud800"], {}, ValueError, "surrogate"),
        (["x", 0.5], {}, ArgumentTypeError, "a Sampling or a Sampler"),
        (["x"], {"max_tokens": -1}, ArgumentError, "max_tokens must be at least 0"),
        (["x"], {"max_tokens": 1.0}, ArgumentTypeError, "max_tokens must be an integer"),
        (["x"], {"logprobs": 10**6}, ArgumentError, "logprobs must be at most"),
        (["x"], {"temperature": 1}, ArgumentTypeError, "unknown option 'temperature'"),
        (["x", Sampling(logit_bias={10**6: 1})], {}, ArgumentError, "token id 1000000"),
    ],
)
def test_invalid_arguments_raise_and_leave_the_model_usable(
    model, arguments, options, error, message
):
    with pytest.raises(error, match=re.escape(message)) as raised:
        model.generate(*arguments, **options)
    assert isinstance(raised.value, LlamaError)
    assert model.generate("x", ForcedOutputSampler([9])).tokens == [9]


def test_generate_many_rejects_a_single_string(model):
    with pytest.raises(ArgumentTypeError, match="list of prompts"):
        model.generate_many("abc")
