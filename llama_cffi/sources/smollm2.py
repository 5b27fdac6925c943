"""Validation of SmolLM2 checkpoints, and their mapping to GGUF metadata and tensor names."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llama_cffi.errors import LoadError
from llama_cffi.sources.safetensors import SafetensorsTensor, read_tensors

JSON_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
WEIGHTS_FILE = "model.safetensors"
FILES = (*JSON_FILES, WEIGHTS_FILE)

# The converter assumes these values. Others would give a model that loads but has wrong logits.
_EXPECTED_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "rope_scaling": None,
    "rope_interleaved": False,
    "tie_word_embeddings": True,
}
_EXPECTED_TOKENIZER = {
    "normalizer": None,
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [
            {"type": "Digits", "individual_digits": True},
            {
                "type": "ByteLevel",
                "add_prefix_space": False,
                "trim_offsets": True,
                "use_regex": True,
            },
        ],
    },
    "post_processor": None,
}
_EXPECTED_TOKENIZER_MODEL = {"type": "BPE", "byte_fallback": False, "ignore_merges": False}

_SPECIAL_TOKEN_KEYS = {
    "bos_token": gguf.Keys.Tokenizer.BOS_ID,
    "eos_token": gguf.Keys.Tokenizer.EOS_ID,
    "unk_token": gguf.Keys.Tokenizer.UNK_ID,
    "pad_token": gguf.Keys.Tokenizer.PAD_ID,
}

_HEADS_PER_SLICE = 16

type _Json = dict[str, Any]


@dataclass(frozen=True)
class CheckpointWeight:
    """A tensor with the name and row order that llama.cpp expects."""

    name: str
    tensor: SafetensorsTensor
    head_size: int

    def iter_row_slices(self) -> Iterator[NDArray[np.float32]]:
        uses_rope = self.name.endswith(("attn_q.weight", "attn_k.weight"))
        for rows in self.tensor.iter_row_slices(self.head_size * _HEADS_PER_SLICE):
            if uses_rope:
                # RoPE rotates pairs of a head's dimensions. Transformers pairs the first half
                # with the second, and llama.cpp pairs adjacent dimensions.
                halves = rows.reshape(-1, 2, self.head_size // 2, rows.shape[1])
                yield halves.swapaxes(1, 2).reshape(rows.shape)
            else:
                yield rows


def check_config(directory: Path, name: str) -> None:
    """Raise `LoadError` unless the JSON files describe a SmolLM2 model. Reads no weights."""
    with _translate_checkpoint_errors(name):
        _read_configs(directory)


def read_checkpoint(directory: Path, writer: gguf.GGUFWriter) -> list[CheckpointWeight]:
    """Add the checkpoint's metadata to `writer`, and return its weights without reading them."""
    with _translate_checkpoint_errors(str(directory)):
        config, tokenizer, tokenizer_config = _read_configs(directory)
        _add_hyperparameters(writer, config)
        _add_vocabulary(writer, tokenizer, tokenizer_config, config["vocab_size"])
        return _map_weights(read_tensors(directory / WEIGHTS_FILE), config)


def _read_configs(directory: Path) -> tuple[_Json, _Json, _Json]:
    config, tokenizer, tokenizer_config = (
        json.loads((directory / name).read_bytes()) for name in JSON_FILES
    )
    _require_values(config, _EXPECTED_CONFIG)
    _require_values(tokenizer, _EXPECTED_TOKENIZER)
    _require_values(tokenizer["model"], _EXPECTED_TOKENIZER_MODEL)
    return config, tokenizer, tokenizer_config


@contextmanager
def _translate_checkpoint_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise LoadError(
            f"cannot convert {name}, which is not a complete SmolLM2 checkpoint ({reason}); "
            "for other models, use llama.cpp's convert_hf_to_gguf.py"
        ) from error


def _require_values(settings: _Json, expected: _Json) -> None:
    for key, value in expected.items():
        if settings.get(key) != value:
            raise ValueError(f"{key} is {json.dumps(settings.get(key))}")


def _get_head_size(config: _Json) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _add_hyperparameters(writer: gguf.GGUFWriter, config: _Json) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(_get_head_size(config))
    writer.add_value_length(_get_head_size(config))
    writer.add_rope_dimension_count(_get_head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: _Json, settings: _Json, size: int) -> None:
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    if sorted(ids.values()) != list(range(size)):
        raise ValueError(f"the tokenizer does not have the model's {size} tokens")
    control_tokens = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    if len(control_tokens & ids.keys()) != len(tokenizer["added_tokens"]):
        raise ValueError("tokens were added to the tokenizer")
    pieces = sorted(ids, key=ids.get)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(pieces)
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if piece in control_tokens else gguf.TokenType.NORMAL
            for piece in pieces
        ]
    )
    # Newer tokenizer files hold each merge as a pair.
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    for role, key in _SPECIAL_TOKEN_KEYS.items():
        if piece := settings.get(role):
            writer.add_uint32(key, ids[piece])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_bool("tokenizer.ggml.clean_spaces", settings["clean_up_tokenization_spaces"])
    if template := settings.get("chat_template"):
        writer.add_chat_template(template)


def _map_weights(tensors: dict[str, SafetensorsTensor], config: _Json) -> list[CheckpointWeight]:
    weights = []
    for source, target, shape in _iter_expected_tensors(config):
        tensor = tensors.pop(f"model.{source}.weight")
        if tensor.shape != shape:
            raise ValueError(f"{source} has the shape {tensor.shape}, not {shape}")
        weights.append(CheckpointWeight(f"{target}.weight", tensor, _get_head_size(config)))
    if tensors:
        raise ValueError(f"{min(tensors)} is an extra tensor")
    return weights


def _iter_expected_tensors(config: _Json) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yield the Transformers name, GGUF name and shape of every tensor."""
    hidden_size, intermediate_size = config["hidden_size"], config["intermediate_size"]
    kv_size = config["num_key_value_heads"] * _get_head_size(config)
    block = [
        ("input_layernorm", "attn_norm", (hidden_size,)),
        ("self_attn.q_proj", "attn_q", (hidden_size, hidden_size)),
        ("self_attn.k_proj", "attn_k", (kv_size, hidden_size)),
        ("self_attn.v_proj", "attn_v", (kv_size, hidden_size)),
        ("self_attn.o_proj", "attn_output", (hidden_size, hidden_size)),
        ("post_attention_layernorm", "ffn_norm", (hidden_size,)),
        ("mlp.gate_proj", "ffn_gate", (intermediate_size, hidden_size)),
        ("mlp.up_proj", "ffn_up", (intermediate_size, hidden_size)),
        ("mlp.down_proj", "ffn_down", (hidden_size, intermediate_size)),
    ]
    yield "embed_tokens", "token_embd", (config["vocab_size"], hidden_size)
    for layer in range(config["num_hidden_layers"]):
        for source, target, shape in block:
            yield f"layers.{layer}.{source}", f"blk.{layer}.{target}", shape
    yield "norm", "output_norm", (hidden_size,)
