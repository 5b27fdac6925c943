import struct
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from llama_cffi import ArgumentError, ControlVector, InferenceError, LoadError, Sampling, StateError
from tests.devices.models import read_gguf
from tests.models import write_tiny_lora
from tests.reference import (
    LogitsRecorder,
    assert_close,
    compute_reference_logits,
    make_random_tokens,
)

PROMPT = make_random_tokens(40)


@pytest.fixture
def loras(model, tmp_path):
    return [
        model.load_lora(write_tiny_lora(tmp_path / f"{seed}.gguf", seed=seed)) for seed in (1, 2)
    ]


@pytest.fixture
def vector(model):
    return ControlVector({1: np.random.default_rng(0).normal(0, 1, model.n_embd)})


def test_requests_with_different_adapters_share_no_prefix_or_batch(model, loras, vector):
    first, second = loras
    adapter_options = [
        None,
        [first],
        [second],
        {second: 0.5},
        loras,
        [vector],
        {vector: -2, first: 1},
    ]
    recorders = [LogitsRecorder() for _ in adapter_options]
    for expected_cached in (0, len(PROMPT) - 1):
        streams = [
            model.stream(PROMPT, Sampling(temperature=0, processors=[r]), max_tokens=5, adapters=c)
            for r, c in zip(recorders, adapter_options, strict=True)
        ]
        assert {stream.result().usage.cached_tokens for stream in streams} == {expected_cached}
    for recorder, adapters in zip(recorders, adapter_options, strict=True):
        recorder.assert_matches_reference(model, adapters=adapters)
    first_logits = np.array([recorder.records[0][1] for recorder in recorders])
    distances = np.abs(first_logits[:, None] - first_logits).max(-1)
    assert (distances + np.eye(len(adapter_options)) > 0.1).all()
    assert model.generate(PROMPT, max_tokens=0, adapters={first: 0}).usage.cached_tokens


def test_a_control_vector_is_added_to_its_layers_output(model, vector):
    with model.context(hidden_layers=[1, 2]) as context:
        baseline, steered = context.sequence(), context.sequence(adapters={vector: 3})
        context.extend({baseline: PROMPT, steered: PROMPT})
        differences = {n: steered.hidden_states[n] - baseline.hidden_states[n] for n in (1, 2)}
    assert_close(differences[1], 0)
    assert_close(differences[2], np.tile(3 * vector.directions[1], (len(PROMPT), 1)))


def test_a_control_vector_loads_from_a_file(model, vector, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "vector.gguf", "controlvector")
    writer.add_tensor("direction.1", vector.directions[1].copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    loaded = ControlVector.load(tmp_path / "vector.gguf")
    expected = compute_reference_logits(model, PROMPT, adapters=[vector])
    assert_close(compute_reference_logits(model, PROMPT, adapters=[loaded]), expected)
    with pytest.raises(LoadError, match="not a control vector"):
        ControlVector.load(model.path)


def test_a_saved_sequence_needs_the_same_adapters(model, loras):
    with model.context() as context:
        sequence = context.sequence(adapters=loras[:1])
        sequence.extend(PROMPT)
        state = sequence.save()
        for other in (None, loras[1:], {loras[0]: 0.5}):
            with pytest.raises(StateError, match="other adapters"):
                context.restore(state, adapters=other)
        restored = context.restore(state, adapters=[model.load_lora(loras[0].path)])
        assert_close(restored.extend([5]), sequence.extend([5]))


def test_adapters_load_during_generation(model, loras):
    with ThreadPoolExecutor(1) as pool:
        generation = pool.submit(model.generate, "x", Sampling(temperature=0), max_tokens=400)
        for _ in range(5):
            model.generate("y", max_tokens=2, adapters=[model.load_lora(loras[0].path)])
        assert len(generation.result().tokens) == 400


def test_incompatible_adapters_are_rejected(model, loras, load, tiny):
    with pytest.raises(LoadError, match="as a LoRA"):
        model.load_lora(tiny())
    with pytest.raises(LoadError, match="arch"):
        load(tiny("mamba")).load_lora(loras[0].path)
    with pytest.raises(ArgumentError, match="another model"):
        load(tiny()).generate("x", adapters=loras)
    for directions in ({1: [0.0]}, {model.n_layer: np.ones(model.n_embd)}):
        with pytest.raises(ArgumentError, match="this model takes"):
            model.generate("x", adapters=[ControlVector(directions)])


def test_an_activated_lora_is_rejected(model, loras, tmp_path):
    adapter = read_gguf(loras[0].path, "llama")
    adapter.metadata["adapter.alora.invocation_tokens"] = [5, 6]
    data = adapter.write(tmp_path / "activated.gguf").read_bytes()
    # gguf writes a list of int as an INT32 array, but the key requires UINT32.
    int32, uint32 = (
        b"invocation_tokens" + struct.pack("<II", gguf.GGUFValueType.ARRAY, element_type)
        for element_type in (gguf.GGUFValueType.INT32, gguf.GGUFValueType.UINT32)
    )
    with pytest.raises(LoadError, match=r"activated LoRA.*adapter\.alora\.invocation_tokens"):
        model.load_lora(data.replace(int32, uint32))
    assert len(model.generate(PROMPT, max_tokens=2, adapters=loras).tokens) == 2


def test_a_lora_works_after_its_file_is_overwritten(model, loras):
    expected = compute_reference_logits(model, PROMPT, adapters=loras[:1])
    write_tiny_lora(loras[0].path, seed=3)
    with model.context() as context:
        sequence = context.sequence(adapters=loras[:1])
        assert_close(sequence.extend(PROMPT, all_logits=True), expected)
        with pytest.raises(StateError, match="adapters"):
            context.restore(sequence.save(), adapters=[model.load_lora(loras[0].path)])


@pytest.mark.parametrize("flash_attention", [True, False])
def test_an_adapter_that_produces_nan_fails_only_its_request(load, tiny, tmp_path, flash_attention):
    model, recorder = load(tiny(), flash_attention=flash_attention, batch_size=64), LogitsRecorder()
    lora = model.load_lora(write_tiny_lora(tmp_path / "lora.gguf"))
    sampling = Sampling(temperature=0, processors=[recorder])
    other_stream = model.stream(PROMPT, sampling, max_tokens=60)
    with pytest.raises(InferenceError, match="NaN"):
        model.generate(make_random_tokens(300), adapters={lora: 1e6})
    assert len(other_stream.result().tokens) == 60
    model.generate(make_random_tokens(100, seed=5), sampling, max_tokens=2)
    recorder.assert_matches_reference(model)


def test_an_iterator_of_adapters_applies_to_every_prompt(model, loras):
    first, second = model.generate_many(
        [PROMPT, PROMPT], Sampling(temperature=0), max_tokens=5, adapters=iter(loras)
    )
    assert first.tokens == second.tokens
