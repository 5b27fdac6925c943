"""Real models in F32, against Hugging Face Transformers."""

import functools

import numpy as np
import pytest

from llama_cffi import ArgumentError, ContextFullError, Model, Sampling
from tests.models import FLAN_T5, SMOL_135M, get_checkpoint, get_converted_model
from tests.reference import assert_close

GREEDY = Sampling(temperature=0)
F32_OPTIONS = {"threads": 1, "cache_type_k": "f32", "cache_type_v": "f32", "flash_attention": False}


@functools.cache
def load_reference(repository, class_name):
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    directory = get_checkpoint(repository)
    model = getattr(transformers, class_name).from_pretrained(directory, dtype=torch.float32)
    return model, functools.partial(
        transformers.AutoTokenizer.from_pretrained(directory), return_tensors="pt"
    )


@pytest.fixture(scope="module")
def smol():
    with Model(get_converted_model(SMOL_135M, "f32"), n_ctx=256, **F32_OPTIONS) as model:
        yield model, *load_reference(SMOL_135M, "AutoModelForCausalLM")


def test_greedy_output_is_identical(smol, load):
    model, reference_model, tokenize = smol
    prompts = ["Once upon a time", "Count: 1, 2, 3, 4, 1, 2, 3, 4, 1, 2, 3, 4, 1,"]
    expected = []
    for prompt in prompts:
        inputs = tokenize(prompt)
        output = reference_model.generate(**inputs, do_sample=False, max_new_tokens=20)
        expected.append(output[0, inputs.input_ids.shape[1] :].tolist())
    default_model = load(model.path, n_ctx=256)
    non_speculative_model = load(model.path, n_ctx=256, draft=False)
    sequential = [default_model.generate(prompt, GREEDY, max_tokens=20) for prompt in prompts]
    assert [result.tokens for result in sequential] == expected
    assert sequential[1].usage.accepted_tokens
    assert [
        result.tokens
        for result in non_speculative_model.generate_many(prompts, GREEDY, max_tokens=20)
    ] == expected


def test_scores_and_prompt_logprobs(smol):
    model, reference_model, tokenize = smol
    prompt, answers = "The capital of France is", [" Paris.", " Rome, of course"]
    start = len(model.encode(prompt))
    for answer, score in zip(answers, model.score(prompt, answers), strict=True):
        ids = tokenize(prompt + answer).input_ids
        rows, tokens = (
            reference_model(ids).logits[0, :-1].log_softmax(-1).numpy(),
            ids[0, 1:].numpy(),
        )
        expected = rows[np.arange(len(tokens)), tokens]
        assert score.tokens == tokens[start - 1 :].tolist()
        assert_close(score.logprobs, expected[start - 1 :])
        assert score.greedy == (rows.argmax(1) == tokens)[start - 1 :].tolist()
        first, *rest = model.generate(
            prompt + answer, max_tokens=0, prompt_logprobs=0
        ).prompt_logprobs
        assert first is None
        assert_close([result.logprob for result in rest], expected)


def test_hidden_states(smol):
    model, reference_model, tokenize = smol
    ids = tokenize("Hidden states of chosen layers").input_ids
    expected = reference_model(ids, output_hidden_states=True).hidden_states
    with model.context(hidden_layers=[0, 7, 29]) as context:
        sequence = context.sequence()
        sequence.extend(ids[0].tolist())
        assert list(sequence.hidden_states) == [0, 7, 29]
        for layer, states in sequence.hidden_states.items():
            np.testing.assert_allclose(states, expected[layer][0].numpy(), rtol=0.01, atol=0.01)


def test_an_encoder_decoder_model(load):
    model = load(get_converted_model(FLAN_T5, "f32"))
    reference_model, tokenize = load_reference(FLAN_T5, "AutoModelForSeq2SeqLM")
    prompts = ["Translate to German: How old are you?", "What is the capital of Italy?"]
    expected = [
        reference_model.generate(**tokenize(p), max_new_tokens=20)[0, 1:-1].tolist()
        for p in prompts
    ]
    outputs = model.generate_many(prompts * 2, GREEDY)
    assert [result.tokens for result in outputs] == expected * 2
    assert outputs[0].text == model.decode(expected[0]) == outputs[0].text.strip()
    assert outputs[0].usage.prompt_tokens == tokenize(prompts[0]).input_ids.shape[1]

    predictions = [model.predict(prompt, GREEDY) for prompt in prompts]
    steps = [[prediction.next() for prediction in predictions] for _ in range(2)]
    assert steps == [[[*tokens, None][step] for tokens in expected] for step in range(2)]
    assert model.score(prompts[0], [expected[0]])[0].is_greedy

    with model.context() as context:
        with pytest.raises(ArgumentError, match="source= is required"):
            context.sequence()
        sequences = [context.sequence(source=model.encode(p, add_special=True)) for p in prompts]
        assert [result.logits.argmax() for result in sequences] == [
            tokens[0] for tokens in expected
        ]
    with pytest.raises(ContextFullError):
        model.generate("word " * 600)
