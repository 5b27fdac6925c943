"""Automatic placement of a model that does not fit the GPU."""

import logging
from dataclasses import replace

import pytest

from llama_cffi._native import fitting, memory_usage
from llama_cffi._native.memory_usage import DeviceMemoryUsage, estimate_model
from llama_cffi._native.system import Device, describe_device
from llama_cffi.sources import resolve
from tests.devices.conftest import GPU_TOLERANCE
from tests.devices.models import EXPERT_BYTES_PER_LAYER
from tests.models.tiny import LAYER_COUNT
from tests.reference import assert_close, compute_reference_logits, make_random_tokens

MIB, GIB = 2**20, 2**30
RESERVE = 512 * MIB


@pytest.fixture
def fit_to_simulated_gpu(monkeypatch):
    """A layer takes 1 GiB, its experts 3 GiB more, and 1,024 tokens of its KV cache 16 MiB."""

    def fit(path, free_bytes, **options):
        gpu = Device("GPU0", "simulated", True, free_bytes, 80 * GIB)

        def estimate_on_gpu(files, options, rpc_devices):
            estimates.append(options)
            estimate = estimate_model(files, {"devices": ["CPU"], "n_ctx": 256}, ())
            gpu_layers = options.get("gpu_layers", -1)
            layer_count = LAYER_COUNT if gpu_layers == -1 else gpu_layers
            cpu_experts = options.get("cpu_experts", 0)
            expert_count = LAYER_COUNT - (LAYER_COUNT if cpu_experts is True else cpu_experts)
            expert_bytes = 3 * GIB * min(layer_count, expert_count) * estimate.has_experts
            usage = DeviceMemoryUsage(
                gpu,
                weight_bytes=layer_count * GIB + expert_bytes,
                kv_cache_bytes=layer_count * options["kv_cache_tokens"] * 2**14,
            )
            return replace(estimate, usages=[usage])

        monkeypatch.setattr(fitting, "choose_gpus", lambda *_: [gpu])
        monkeypatch.setattr(fitting, "describe_device", lambda device: device)
        monkeypatch.setattr(fitting, "estimate_model", estimate_on_gpu)
        monkeypatch.setattr(fitting, "_CONTEXT_BYTES_UPPER_ESTIMATE", 30 * GIB)
        fitted = fitting.fit_to_gpus(resolve(path), options, ())
        return dict(fitted.items() - options.items())

    fit.estimates = estimates = []
    return fit


LAYER_BYTES = GIB + 128 * MIB  # with the KV cache of 8,192 tokens


@pytest.mark.parametrize("layer_count", range(LAYER_COUNT))
def test_as_many_layers_as_fit_are_offloaded(fit_to_simulated_gpu, tiny, layer_count):
    for spare_bytes in (0, LAYER_BYTES - 1):
        free_bytes = RESERVE + layer_count * LAYER_BYTES + spare_bytes
        assert fit_to_simulated_gpu(tiny(), free_bytes) == {"gpu_layers": layer_count}


def test_a_model_that_fits_is_not_split_or_reported(fit_to_simulated_gpu, tiny, caplog):
    assert fit_to_simulated_gpu(tiny(), RESERVE + LAYER_COUNT * LAYER_BYTES) == {}
    assert "do not fit" not in caplog.text


def test_a_model_far_below_the_free_memory_is_not_estimated(fit_to_simulated_gpu, tiny):
    assert fit_to_simulated_gpu(tiny(), 31 * GIB) == {}
    assert not fit_to_simulated_gpu.estimates


@pytest.mark.parametrize("name", ["n_ctx", "kv_cache_tokens"])
def test_an_explicit_cache_size_is_reserved_and_reported(fit_to_simulated_gpu, tiny, caplog, name):
    assert fit_to_simulated_gpu(tiny(), RESERVE + 5 * GIB, **{name: 2**16}) == {"gpu_layers": 2}
    (record,) = [each for each in caplog.records if "do not fit" in each.message]
    assert record.levelno == logging.WARNING
    assert "65536 tokens do not fit the free GPU memory; using gpu_layers=2" in record.message


def test_experts_move_to_the_cpu_before_layers(fit_to_simulated_gpu, moe):
    without_experts = RESERVE + LAYER_COUNT * LAYER_BYTES
    for count in range(LAYER_COUNT):
        placement = fit_to_simulated_gpu(moe, without_experts + count * 3 * GIB)
        assert placement == {"cpu_experts": LAYER_COUNT - count}
    expected = {"cpu_experts": True, "gpu_layers": LAYER_COUNT - 1}
    assert fit_to_simulated_gpu(moe, without_experts - 1) == expected


@pytest.mark.parametrize(
    "options",
    [{"gpu_layers": 99}, {"cpu_experts": 1}, {"tensor_split": (1,)}, {"split_mode": "row"}],
    ids=str,
)
def test_an_explicit_placement_is_kept(fit_to_simulated_gpu, moe, options):
    assert fit_to_simulated_gpu(moe, GIB, **options) == {}


def test_gpu_layers_of_minus_one_fits_around_other_options(fit_to_simulated_gpu, moe):
    placement = fit_to_simulated_gpu(moe, RESERVE + LAYER_BYTES, gpu_layers=-1, cpu_experts=True)
    assert placement == {"gpu_layers": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("has_experts", [False, True])
def test_a_split_model_produces_the_cpu_logits(
    load, load_with_buffer_sizes, tiny, moe, gpu, monkeypatch, caplog, has_experts
):
    path, options = moe if has_experts else tiny(), {"devices": [gpu.name], "n_ctx": 256}
    _, full_sizes = load_with_buffer_sizes(path, **options)
    estimates = memory_usage.estimate_memory(path, options | {"threads": 1})
    required_bytes = next(each.required_bytes for each in estimates if each.device.is_gpu)
    free_bytes = RESERVE + required_bytes - (EXPERT_BYTES_PER_LAYER if has_experts else 100_000)
    for module in (fitting, memory_usage):
        monkeypatch.setattr(
            module, "describe_device", lambda d: replace(describe_device(d), free_bytes=free_bytes)
        )
    model, sizes = load_with_buffer_sizes(path, **options)
    assert f"using {'cpu_experts' if has_experts else 'gpu_layers'}=" in caplog.text
    assert sizes[gpu.name] < full_sizes[gpu.name]
    tokens = make_random_tokens(20)
    expected = compute_reference_logits(load(path, devices=["CPU"]), tokens)
    assert_close(compute_reference_logits(model, tokens), expected, GPU_TOLERANCE)
