"""Memory estimates, compared with the buffer sizes that llama.cpp logs during a real load."""

import logging
import re

import pytest

from llama_cffi import LoadError
from llama_cffi._native.memory_usage import estimate_memory
from tests import models
from tests.devices.models import write_sparse_model
from tests.reference import MEMORY_KINDS

MIB = 2**20
CPU_OPTIONS = {"devices": ["CPU"], "threads": 1}


def estimate_cpu_bytes(path, **options):
    (estimate,) = estimate_memory(path, CPU_OPTIONS | options)
    assert estimate.device.name == "CPU"
    return estimate.required_bytes


@pytest.fixture
def measure_cpu_bytes(load, caplog):
    def load_and_sum_buffer_sizes(path, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "llama_cffi.native"):
            load(path, **CPU_OPTIONS, **options)
        sizes = re.findall(r"(?:model|KV|RS|compute) buffer size = +([\d.]+) MiB", caplog.text)
        return sum(map(float, sizes)) * MIB

    return load_and_sum_buffer_sizes


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_the_estimate_matches_the_allocated_buffers(tiny, measure_cpu_bytes, kind):
    expected = measure_cpu_bytes(tiny(kind), n_ctx=1024)
    assert estimate_cpu_bytes(tiny(kind), n_ctx=1024) == pytest.approx(expected, rel=0.03)


def test_the_estimate_includes_a_draft_model(tiny, draft, measure_cpu_bytes):
    expected = measure_cpu_bytes(tiny(), draft=draft, n_ctx=1024)
    assert estimate_cpu_bytes(tiny(), draft=draft, n_ctx=1024) == pytest.approx(expected, rel=0.03)


def test_the_estimate_includes_a_projector(tiny, tmp_path):
    projector = models.write_tiny_projector("gemma3", tmp_path / "projector.gguf")
    without, including = (
        estimate_cpu_bytes(tiny("gemma3"), batch_size=64, mmproj=mmproj)
        for mmproj in (None, projector)
    )
    assert including - without == projector.stat().st_size


def test_the_estimate_for_an_embedding_model_grows_with_n_ctx(tiny):
    options = {"metadata_overrides": {"llama.attention.causal": False}}
    short, long = (estimate_cpu_bytes(tiny(), n_ctx=n_ctx, **options) for n_ctx in (256, 2048))
    assert tiny().stat().st_size < short < long / 2


def test_a_model_larger_than_memory_can_be_estimated(tmp_path):
    path = write_sparse_model(tmp_path / "large.gguf", 2**38, layers=256, width=1024)
    assert estimate_cpu_bytes(path, n_ctx=256) == pytest.approx(2**38, rel=0.02)


def test_an_invalid_file_or_context_raises_load_error(tiny):
    with pytest.raises(LoadError, match="unknown model architecture"):
        estimate_cpu_bytes(tiny().read_bytes().replace(b"llama", b"xxxxx"))
    with pytest.raises(LoadError, match="requires flash_attn"):
        estimate_cpu_bytes(tiny(), cache_type_v="q8_0", flash_attention=False)
