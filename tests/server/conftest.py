import contextlib

import pytest

from tests.chat.formats import (
    QWEN3,
    ForcedTextSampler,
    find_markers,
    read_template,
    write_model_with_markers,
)
from tests.forcing import encode_byte_tokens
from tests.models import write_tiny_lora, write_tiny_model, write_tiny_projector
from tests.server.harness import CHATML, add_sampler, force_output, run_test_server


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """Two tiny models with a chat template, and a LoRA for the first."""
    directory = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(["llama.gguf", "other.gguf"]):
        write_tiny_model(
            "llama", directory / name, seed=seed, metadata={"tokenizer.chat_template": CHATML}
        )
    write_tiny_lora(directory / "lora.gguf")
    return directory


@pytest.fixture(scope="session")
def server(model_directory):
    """The server that most tests share. Its default model is llama.gguf."""
    with run_test_server(models=model_directory, default_model="llama.gguf") as server:
        yield server


@pytest.fixture
def start_server(model_directory):
    """`start_server(**settings)` starts a server for this test only."""
    with contextlib.ExitStack() as servers:
        yield lambda **settings: servers.enter_context(
            run_test_server(
                **{"models": model_directory, "default_model": "llama.gguf", **settings}
            )
        )


@pytest.fixture
def force_text(server, monkeypatch):
    """`force_text(text)` makes the default model generate `text`, one token per byte."""
    return lambda text: force_output(
        monkeypatch, server.get_model(), encode_byte_tokens(text.encode())
    )


@pytest.fixture
def force_tool_model_output(multi_model_server, monkeypatch):
    """`force_tool_model_output(text)` makes tools.gguf generate `text`, markers included."""
    model = multi_model_server.get_model("tools.gguf")
    return lambda text: add_sampler(monkeypatch, model, lambda: ForcedTextSampler(model, text))


@pytest.fixture(scope="session")
def multi_model_server(tmp_path_factory):
    """A server for tool-calling, vision, audio, embedding and reranking models."""
    directory = tmp_path_factory.mktemp("multi_model")
    write_model_with_markers(
        find_markers(QWEN3),
        directory / "tools.gguf",
        **{"tokenizer.chat_template": read_template(QWEN3)},
    )
    for name, kind in {"vision-Q8_0": "gemma3", "audio": "qwen2a"}.items():
        write_tiny_model(
            "llama", directory / f"{name}.gguf", metadata={"tokenizer.chat_template": CHATML}
        )
        write_tiny_projector(kind, directory / f"mmproj-{name.split('-')[0]}-f16.gguf")
    write_tiny_model("llama", directory / "embedder.gguf", metadata={"llama.pooling_type": 1})
    write_model_with_markers(
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"],
        directory / "coder.gguf",
    )
    write_tiny_model("gpt2", directory / "learned-positions.gguf")
    write_tiny_model("qwen3", directory / "reranker.gguf")
    with run_test_server(models=directory, load_options={"n_ctx": 2048}) as server:
        yield server
