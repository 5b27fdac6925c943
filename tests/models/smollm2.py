"""A tiny SmolLM2 checkpoint, for download and conversion tests."""

import json
from pathlib import Path

import numpy as np

from tests.models.converted import SMOL_135M, get_checkpoint

_HIDDEN_SIZE, _INTERMEDIATE_SIZE, _VOCAB_SIZE = 64, 96, 300
_SHAPES = {
    "embed_tokens": (_VOCAB_SIZE, _HIDDEN_SIZE),
    "layers.0.input_layernorm": (_HIDDEN_SIZE,),
    "layers.0.self_attn.q_proj": (_HIDDEN_SIZE, _HIDDEN_SIZE),
    "layers.0.self_attn.k_proj": (_HIDDEN_SIZE // 2, _HIDDEN_SIZE),
    "layers.0.self_attn.v_proj": (_HIDDEN_SIZE // 2, _HIDDEN_SIZE),
    "layers.0.self_attn.o_proj": (_HIDDEN_SIZE, _HIDDEN_SIZE),
    "layers.0.post_attention_layernorm": (_HIDDEN_SIZE,),
    "layers.0.mlp.gate_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
    "layers.0.mlp.up_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
    "layers.0.mlp.down_proj": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
    "norm": (_HIDDEN_SIZE,),
}


def write_tiny_checkpoint(directory, edit=None) -> Path:
    """Write the real model's config, scaled down, with random weights.

    `edit` may first modify the parts: config, tokenizer, tokenizer_config and shapes.
    """
    parts = {
        name: json.loads((get_checkpoint(SMOL_135M) / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    }
    parts["config"] |= {
        "hidden_size": _HIDDEN_SIZE,
        "intermediate_size": _INTERMEDIATE_SIZE,
        "vocab_size": _VOCAB_SIZE,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    bpe = parts["tokenizer"]["model"]
    bpe["vocab"] = {piece: token for piece, token in bpe["vocab"].items() if token < _VOCAB_SIZE}
    bpe["merges"] = [merge for merge in bpe["merges"] if merge.replace(" ", "") in bpe["vocab"]]
    parts["shapes"] = {f"model.{name}.weight": shape for name, shape in _SHAPES.items()}
    if edit:
        edit(parts)

    directory.mkdir(parents=True, exist_ok=True)
    (directory / "model.safetensors").write_bytes(_serialize_random_tensors(parts.pop("shapes")))
    for name, content in parts.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory


def _serialize_random_tensors(shapes):
    random = np.random.default_rng(0)
    header, data = {}, b""
    for name, shape in shapes.items():
        bfloat16 = (random.standard_normal(shape, np.float32).view(np.uint32) >> 16).astype("<u2")
        offsets = [len(data), len(data) + bfloat16.nbytes]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += bfloat16.tobytes()
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data
