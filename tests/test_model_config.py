import re

import pytest

from build_support.source import find_source
from llama_cffi import ArgumentError
from llama_cffi._native.model_config import CACHELESS_ARCHITECTURES
from tests.devices.models import read_gguf


def test_an_embedding_architecture_without_the_causal_key_cannot_generate(load, tiny, tmp_path):
    path = read_gguf(tiny("gemma3"), "gemma-embedding").write(tmp_path / "embedding.gguf")
    model = load(path)
    assert "gemma-embedding.attention.causal" not in model.metadata
    for call in (lambda: model.generate("x", max_tokens=4), model.context):
        with pytest.raises(ArgumentError, match="gemma-embedding models do not generate text"):
            call()
    assert model.embed("x", pooling="mean").shape == (model.n_embd,)


def test_the_cacheless_architectures_match_llama_cpp():
    source_directory = find_source().tree / "src"
    names = dict(
        re.findall(r'\{ (LLM_ARCH_\w+), +"(.*)"', (source_directory / "llama-arch.cpp").read_text())
    )
    model_source = (source_directory / "llama-model.cpp").read_text()
    cases = model_source.partition("::create_memory(")[2].partition("res = nullptr")[0]
    assert {names[name] for name in re.findall(r"case (\w+):", cases)} == CACHELESS_ARCHITECTURES
