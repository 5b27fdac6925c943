"""Draft sidecars that correctly predict the token cycle of `tests.models.mtp`.

Each mispredicts if it is given the hidden states of another position or of another layer.
"""

import numpy as np

from tests.devices.models import read_gguf
from tests.models.mtp import CYCLE_TOKENS, write_mtp_model
from tests.models.tiny import HIDDEN_SIZE, RandomGguf, get_tiny_vocabulary

DFLASH_BLOCK_SIZE = 8
_ROPE_BASE = 100.0
_IDENTITY, _ZEROS = np.eye(HIDDEN_SIZE), np.zeros((HIDDEN_SIZE, HIDDEN_SIZE))


def write_mtp_sidecar(path, metadata=None):
    """Write the MTP model without its main layers."""
    sidecar = read_gguf(write_mtp_model(path), "qwen35")
    head = f"blk.{sidecar.metadata['qwen35.block_count'] - 1}."
    sidecar.tensors = {
        name: values
        for name, values in sidecar.tensors.items()
        if name.startswith(head) or not name.startswith("blk.")
    }
    sidecar.metadata |= metadata or {}
    return sidecar.write(path)


def write_eagle3_sidecar(path, metadata=None):
    """The encoder selects the token's embedding, and the feed-forward layer advances it by one."""
    sidecar = _create_sidecar("eagle3", [4, 0, 2], attention_input_size=2 * HIDDEN_SIZE)
    sidecar.set_hyperparameters({"target_hidden_size": HIDDEN_SIZE, "norm_before_residual": True})
    sidecar.add_norm("blk.0.attn_norm_2")
    sidecar.add_matrix("blk.0.attn_output.weight", HIDDEN_SIZE, HIDDEN_SIZE, gain=0.1)
    sidecar.tensors["blk.0.ffn_down.weight"] = _shift(1)
    sidecar.metadata |= metadata or {}
    return sidecar.write(path)


def write_dflash_sidecar(path, metadata=None):
    """Each mask token attends to the position one block earlier, and advances its embedding."""
    sidecar = _create_sidecar("dflash", [2, 0], attention_input_size=HIDDEN_SIZE)
    sidecar.set_hyperparameters({"block_size": DFLASH_BLOCK_SIZE})
    sidecar.metadata["tokenizer.ggml.mask_token_id"] = CYCLE_TOKENS[0]
    # Queries and keys are constant, so RoPE makes the score peak at a distance of one block.
    angles = -DFLASH_BLOCK_SIZE * _ROPE_BASE ** -np.arange(0, 1, 2 / HIDDEN_SIZE)
    for name, phase in {"attn_q": angles, "attn_k": 0 * angles}.items():
        vector = np.concatenate([np.cos(phase), np.sin(phase)])
        sidecar.tensors[f"blk.0.{name}.weight"] = np.outer(vector, np.ones(HIDDEN_SIZE))
        sidecar.tensors[f"blk.0.{name}_norm.weight"] = np.full(HIDDEN_SIZE, 6.0)
    sidecar.tensors["blk.0.attn_v.weight"] = _IDENTITY
    sidecar.tensors["blk.0.attn_output.weight"] = 10 * _shift(DFLASH_BLOCK_SIZE - 1)
    sidecar.add_norm("enc.output_norm")
    sidecar.metadata |= metadata or {}
    return sidecar.write(path)


def _shift(count):
    return np.roll(_IDENTITY, count, axis=0)


def _create_sidecar(architecture, target_layers, *, attention_input_size):
    """Return one layer that reads target layer 0 and borrows the target's embedding matrices."""
    sidecar = RandomGguf(architecture, seed=0)
    sidecar.set_hyperparameters(
        {
            "context_length": 2048,
            "embedding_length": HIDDEN_SIZE,
            "block_count": 1,
            "feed_forward_length": HIDDEN_SIZE,
            "attention.head_count": 1,
            "attention.head_count_kv": 1,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": _ROPE_BASE,
            "target_layers": target_layers,
        }
    )
    sidecar.metadata |= {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": get_tiny_vocabulary(),
    }
    sidecar.tensors["fc.weight"] = np.hstack(
        [_ZEROS if layer else _IDENTITY for layer in target_layers]
    )
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        sidecar.add_norm(name)
    for name in ("attn_q", "attn_k", "attn_v"):
        sidecar.add_matrix(f"blk.0.{name}.weight", HIDDEN_SIZE, attention_input_size)
    for name, matrix in {"ffn_gate": _IDENTITY, "ffn_up": _IDENTITY, "ffn_down": _ZEROS}.items():
        sidecar.tensors[f"blk.0.{name}.weight"] = matrix
    return sidecar
