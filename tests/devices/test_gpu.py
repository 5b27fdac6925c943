"""Offloaded models, compared with the same models on the CPU."""

import logging
import re

import numpy as np
import pytest

from llama_cffi import ArgumentError, CancelledError, ControlVector, Sampling
from tests.devices.conftest import GPU_TOLERANCE
from tests.devices.models import EXPERT_BYTES_PER_LAYER
from tests.models import TINY_KINDS, draw_shape, write_tiny_lora, write_tiny_projector
from tests.models.tiny import HIDDEN_SIZE, LAYER_COUNT
from tests.reference import (
    MEMORY_KINDS,
    LogitsRecorder,
    assert_close,
    compute_reference_logits,
    make_random_tokens,
)

pytestmark = pytest.mark.gpu

TOKENS = make_random_tokens(40)
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
GREEDY = Sampling(temperature=0)


def assert_matches_cpu(recorder, on_cpu, **options):
    assert recorder.records
    for tokens, logits in recorder.records:
        assert_close(logits, compute_reference_logits(on_cpu, tokens, **options)[-1], GPU_TOLERANCE)


@pytest.mark.parametrize("kind", TINY_KINDS)
def test_offloaded_layers_produce_the_cpu_logits(load_with_buffer_sizes, load, tiny, gpu, kind):
    model, sizes = load_with_buffer_sizes(tiny(kind), devices=[gpu.name])
    assert model.devices == (gpu.name,)
    assert sizes[gpu.name] > 0.5 * tiny(kind).stat().st_size / 2**20
    expected = compute_reference_logits(load(tiny(kind), devices=["CPU"]), TOKENS)
    assert_close(compute_reference_logits(model, TOKENS), expected, GPU_TOLERANCE)


def test_the_default_is_every_layer_on_a_gpu(load_with_buffer_sizes, tiny, caplog):
    model, sizes = load_with_buffer_sizes(tiny())
    assert f"offloaded {LAYER_COUNT + 1}/{LAYER_COUNT + 1} layers" in caplog.text
    assert "CPU" not in model.devices
    assert set(model.devices) & set(sizes)


def test_partial_offload_produces_the_cpu_logits(load_with_buffer_sizes, load, tiny, gpu):
    (_, full_sizes), (model, partial_sizes) = (
        load_with_buffer_sizes(tiny(), devices=[gpu.name], gpu_layers=n) for n in (-1, 2)
    )
    assert 0 < partial_sizes[gpu.name] < full_sizes[gpu.name] / 2
    expected = compute_reference_logits(load(tiny(), devices=["CPU"]), TOKENS)
    assert_close(compute_reference_logits(model, TOKENS), expected, GPU_TOLERANCE)


def test_the_cpu_cannot_be_listed_with_a_gpu(load, tiny, gpu):
    with pytest.raises(ArgumentError, match="GPUs or the CPU, not both"):
        load(tiny(), devices=[gpu.name, "CPU"])


@pytest.mark.parametrize(
    ("option", "cpu_layer_count"), [(True, LAYER_COUNT), (1, 1), (3, 3), (99, LAYER_COUNT)]
)
def test_experts_stay_on_the_cpu(load_with_buffer_sizes, load, moe, gpu, option, cpu_layer_count):
    _, full_sizes = load_with_buffer_sizes(moe, devices=[gpu.name])
    model, sizes = load_with_buffer_sizes(moe, devices=[gpu.name], cpu_experts=option)
    cpu_expert_bytes = (full_sizes[gpu.name] - sizes[gpu.name]) * 2**20
    assert cpu_expert_bytes / EXPERT_BYTES_PER_LAYER == pytest.approx(cpu_layer_count, abs=0.05)
    assert sizes[gpu.name] > 0
    expected = compute_reference_logits(load(moe, devices=["CPU"]), TOKENS)
    assert_close(compute_reference_logits(model, TOKENS), expected, GPU_TOLERANCE)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_batching_and_prefix_reuse_match_the_cpu(load, tiny, kind):
    model, recorder = load(tiny(kind)), LogitsRecorder()
    sampling = Sampling(temperature=0, processors=[recorder])
    prompts = [TOKENS[:30] + make_random_tokens(n, seed=n) for n in (1, 4, 9)]
    for _ in range(2):
        model.generate_many(prompts, sampling, max_tokens=3)
    assert_matches_cpu(recorder, load(tiny(kind), devices=["CPU"]))


@pytest.mark.parametrize(
    "options", [{"flash_attention": False}, {"flash_attention": True}], ids=str
)
def test_both_attention_kernels_match_the_cpu(load, tiny, options):
    expected = compute_reference_logits(load(tiny(), devices=["CPU"]), TOKENS)
    assert_close(compute_reference_logits(load(tiny(), **options), TOKENS), expected, GPU_TOLERANCE)


def test_a_cancelled_request_leaves_the_kv_cache_valid(load, tiny):
    model, recorder, prompt = load(tiny(), batch_size=16), LogitsRecorder(), make_random_tokens(200)
    stream = model.stream(prompt, max_tokens=1000)
    stream.cancel()
    with pytest.raises(CancelledError):
        stream.result()
    model.generate(prompt, Sampling(processors=[recorder]), max_tokens=1)
    assert_matches_cpu(recorder, load(tiny(), devices=["CPU"]))


def test_embeddings_match_the_cpu(load, tiny):
    texts = ["one two", "abc", "two one abc."]
    on_gpu, on_cpu = (load(tiny(), devices=devices) for devices in (None, ["CPU"]))
    assert_close(on_gpu.embed(texts, pooling="mean"), on_cpu.embed(texts, pooling="mean"))


def test_adapters_match_the_cpu(load, tiny, tmp_path):
    path = write_tiny_lora(tmp_path / "lora.gguf")
    vector = ControlVector({1: np.random.default_rng(0).normal(0, 0.2, HIDDEN_SIZE)})
    on_gpu, on_cpu = (
        compute_reference_logits(model, TOKENS, adapters={model.load_lora(path): 1.0, vector: 1.0})
        for model in (load(tiny()), load(tiny(), devices=["CPU"]))
    )
    assert_close(on_gpu, on_cpu, GPU_TOLERANCE)
    assert np.abs(on_gpu - compute_reference_logits(load(tiny()), TOKENS)).max() > 1


def test_a_draft_model_defaults_to_the_target_devices(load_with_buffer_sizes, tiny, draft, gpu):
    options = {"devices": [gpu.name], "gpu_layers": -1}
    no_draft, no_draft_sizes = load_with_buffer_sizes(tiny(), draft=False, **options)
    gpu_draft, gpu_draft_sizes = load_with_buffer_sizes(tiny(), draft=draft, **options)
    cpu_draft, cpu_draft_sizes = load_with_buffer_sizes(
        tiny(), draft=draft, draft_devices=["CPU"], **options
    )
    assert cpu_draft_sizes[gpu.name] == no_draft_sizes[gpu.name] < gpu_draft_sizes[gpu.name]
    outputs = [
        model.generate(TOKENS, GREEDY, max_tokens=6) for model in (no_draft, gpu_draft, cpu_draft)
    ]
    assert outputs[0].tokens == outputs[1].tokens == outputs[2].tokens


def test_a_projector_defaults_to_the_model_device(load, tiny, gpu, tmp_path, caplog):
    projector = write_tiny_projector("gemma3", tmp_path / "projector.gguf")
    message = {"role": "user", "content": [{"type": "image", "data": draw_shape("red", "circle")}]}

    def run_image_chat(**options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "llama_cffi.native"):
            model = load(tiny("gemma3"), mmproj=projector, chat_template=TEMPLATE, **options)
        model.chat([message], Sampling(processors=[recorder := LogitsRecorder()]), max_tokens=1)
        return re.search(r"using (\S+) backend", caplog.text)[1], recorder.records[0][1]

    device, expected = run_image_chat(devices=["CPU"])
    assert device == "CPU"
    for options, expected_device in [
        ({"devices": [gpu.name]}, gpu.name),
        ({"devices": [gpu.name], "mmproj_device": "CPU"}, "CPU"),
        ({"devices": ["CPU"], "mmproj_device": gpu.name}, gpu.name),
    ]:
        device, logits = run_image_chat(**options)
        assert device == expected_device
        assert_close(logits, expected, GPU_TOLERANCE)
