"""The benchmarks' models, which are converted or generated once and cached."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import llama_cffi
from build_support.cache import compute_cache_key, ensure_cache_directory
from tests.models import MINILM, SMOL_135M, SMOL_360M, get_converted_model
from tests.models.tiny import RandomGguf

SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class ModelShape(NamedTuple):
    hidden_size: int
    layer_count: int
    feed_forward_size: int
    head_count: int
    kv_head_count: int
    vocabulary_size: int


RANDOM_MODELS = {
    "small": ModelShape(256, 2, 512, 4, 2, 1024),
    # Its steps are as short as a GPU's, so it shows the host's overhead on any machine.
    "one-layer": ModelShape(256, 1, 512, 4, 2, 128256),
    "1b": ModelShape(2048, 16, 8192, 32, 8, 128256),
    "8b": ModelShape(4096, 32, 14336, 32, 8, 128256),
}
_CONVERTED_MODELS = {
    "smollm2-135m": (SMOL_135M, "q8_0"),
    "smollm2-360m": (SMOL_360M, "q8_0"),
    "minilm": (MINILM, "f16"),
}
MODEL_NAMES = [*RANDOM_MODELS, *_CONVERTED_MODELS, "smollm2-1.7b"]


def get_model_path(name):
    """Return the GGUF file for one of MODEL_NAMES. Any other name is a path."""
    if name in RANDOM_MODELS:
        return _get_random_model(RANDOM_MODELS[name])
    if name in _CONVERTED_MODELS:
        return get_converted_model(*_CONVERTED_MODELS[name])
    if name == "smollm2-1.7b":
        directory = ensure_cache_directory("peers", f"{name}-q4_k_m", _quantize_smollm2_into)
        return directory / "model.gguf"
    return Path(name).resolve()


def get_onnx_embedding_model():
    from huggingface_hub import hf_hub_download

    from llama_cffi.sources.hub_client import clamp_client_timeouts

    def download(directory):
        clamp_client_timeouts()
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=directory)

    return ensure_cache_directory("peers", "minilm-onnx", download) / "onnx" / "model.onnx"


def _quantize_smollm2_into(directory):
    llama_cffi.quantize(get_converted_model(SMOL_1_7B, "f16"), directory / "model.gguf", "q4_k_m")


def _get_random_model(shape):
    def populate(directory):
        _write_random_model(shape, unquantized := directory / "f16.gguf")
        # Q4_K_M would make the output matrix Q6_K, and that is nearly all of a one-layer model.
        options = {"pure": True} if shape.layer_count == 1 else {}
        llama_cffi.quantize(unquantized, directory / "model.gguf", "q4_k_m", **options)
        unquantized.unlink()

    key = f"random-{compute_cache_key(map(str, shape))}"
    return ensure_cache_directory("peers", key, populate) / "model.gguf"


def _write_random_model(shape, path):
    """Write a random F16 Llama. Its layers have identical weights, which does not affect speed."""
    model, hidden_size = RandomGguf("llama", seed=0), shape.hidden_size
    model.set_hyperparameters(
        {
            "context_length": 8192,
            "embedding_length": hidden_size,
            "block_count": shape.layer_count,
            "feed_forward_length": shape.feed_forward_size,
            "attention.head_count": shape.head_count,
            "attention.head_count_kv": shape.kv_head_count,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
    )
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [
        f"\N{LOWER ONE EIGHTH BLOCK}w{token}" for token in range(len(pieces), shape.vocabulary_size)
    ]
    model.metadata |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": pieces}

    def create_matrix(row_count, column_count):
        values = model.random.standard_normal((row_count, column_count), np.float32)
        return (values / column_count**0.5).astype(np.float16)

    kv_size = hidden_size // shape.head_count * shape.kv_head_count
    ffn_size = shape.feed_forward_size
    layer = {"attn_norm": np.ones(hidden_size), "ffn_norm": np.ones(hidden_size)}
    layer |= dict.fromkeys(("attn_q", "attn_output"), create_matrix(hidden_size, hidden_size))
    layer |= dict.fromkeys(("attn_k", "attn_v"), create_matrix(kv_size, hidden_size))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), create_matrix(ffn_size, hidden_size))
    layer["ffn_down"] = create_matrix(hidden_size, ffn_size)
    for index in range(shape.layer_count):
        model.tensors |= {f"blk.{index}.{name}.weight": tensor for name, tensor in layer.items()}
    model.tensors["token_embd.weight"] = create_matrix(shape.vocabulary_size, hidden_size)
    model.add_norm("output_norm", hidden_size)
    model.write(path)
