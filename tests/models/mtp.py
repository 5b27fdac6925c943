"""A tiny Qwen3.5 whose multi-token-prediction (MTP) head correctly predicts the main model.

The main model generates a cycle of tokens, each embedded on its own axis of the hidden state.
The head advances that hidden state by one step and gives its input token a low weight, so it
mispredicts if given the hidden state of another position. Low-gain random layers make every logit
depend on all earlier tokens and on their positions.
"""

import numpy as np

from tests.models.tiny import (
    FEED_FORWARD_SIZE,
    HEAD_COUNT,
    HEAD_SIZE,
    HIDDEN_SIZE,
    RandomGguf,
    get_tiny_vocabulary,
)

CYCLE_TOKENS = list(range(100, 100 + HIDDEN_SIZE))
_MAIN_LAYER_COUNT = 8
_LOW_GAIN = 0.15


def get_cycle_tokens(start, count):
    return [CYCLE_TOKENS[index % len(CYCLE_TOKENS)] for index in range(start, start + count)]


def write_mtp_model(path, *, head_tensors=True, metadata=None):
    """Write the model. Its main layers alternate between recurrent and attention."""
    pieces = get_tiny_vocabulary()
    model = RandomGguf("qwen35", seed=0)
    model.set_hyperparameters(
        {
            "context_length": 2048,
            "embedding_length": HIDDEN_SIZE,
            "block_count": _MAIN_LAYER_COUNT + 1,
            "nextn_predict_layers": 1,
            "full_attention_interval": 2,
            "feed_forward_length": FEED_FORWARD_SIZE,
            "attention.head_count": HEAD_COUNT,
            "attention.head_count_kv": 1,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_sections": [4, 6, 6, 0],
            "ssm.conv_kernel": 4,
            "ssm.inner_size": HIDDEN_SIZE,
            "ssm.state_size": HEAD_SIZE,
            "ssm.time_step_rank": HEAD_COUNT,
            "ssm.group_count": 1,
        }
    )
    model.metadata |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": pieces}
    model.metadata |= metadata or {}
    identity, cyclic_shift = np.eye(HIDDEN_SIZE), np.roll(np.eye(HIDDEN_SIZE), 1, axis=0)
    model.add_matrix("token_embd.weight", len(pieces), HIDDEN_SIZE, gain=np.sqrt(HIDDEN_SIZE))
    model.tensors["token_embd.weight"][CYCLE_TOKENS] = np.sqrt(HIDDEN_SIZE) * identity
    model.tensors["output.weight"] = np.zeros((len(pieces), HIDDEN_SIZE))
    model.tensors["output.weight"][CYCLE_TOKENS] = 2 * cyclic_shift
    model.add_norm("output_norm")
    for layer in range(_MAIN_LAYER_COUNT):
        _add_block(model, f"blk.{layer}", _add_delta_net if layer % 2 == 0 else _add_attention)
    if head_tensors:
        head = f"blk.{_MAIN_LAYER_COUNT}"
        _add_block(model, head, _add_attention)
        model.add_norm(f"{head}.nextn.enorm")
        model.add_norm(f"{head}.nextn.hnorm")
        model.tensors[f"{head}.nextn.eh_proj.weight"] = np.hstack([0.3 * identity, cyclic_shift])
    return model.write(path)


def _add_block(model, block, add_mixer):
    model.add_norm(f"{block}.attn_norm")
    add_mixer(model, block)
    model.add_norm(f"{block}.post_attention_norm")
    model.add_matrix(f"{block}.ffn_gate.weight", FEED_FORWARD_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.ffn_up.weight", FEED_FORWARD_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.ffn_down.weight", HIDDEN_SIZE, FEED_FORWARD_SIZE, gain=_LOW_GAIN)


def _add_attention(model, block):
    model.add_matrix(
        f"{block}.attn_q.weight", 2 * HIDDEN_SIZE, HIDDEN_SIZE
    )  # with a gate for each head
    model.add_matrix(f"{block}.attn_k.weight", HEAD_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.attn_v.weight", HEAD_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.attn_output.weight", HIDDEN_SIZE, HIDDEN_SIZE, gain=4 * _LOW_GAIN)
    model.add_norm(f"{block}.attn_q_norm", HEAD_SIZE)
    model.add_norm(f"{block}.attn_k_norm", HEAD_SIZE)


def _add_delta_net(model, block):
    channels = 2 * HEAD_SIZE + HIDDEN_SIZE
    model.add_matrix(f"{block}.attn_qkv.weight", channels, HIDDEN_SIZE)
    model.add_matrix(f"{block}.attn_gate.weight", HIDDEN_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.ssm_conv1d.weight", channels, 4)
    model.add_bias(f"{block}.ssm_dt", HEAD_COUNT)
    model.tensors[f"{block}.ssm_a"] = np.full(HEAD_COUNT, -0.05)
    model.add_matrix(f"{block}.ssm_alpha.weight", HEAD_COUNT, HIDDEN_SIZE)
    model.add_matrix(f"{block}.ssm_beta.weight", HEAD_COUNT, HIDDEN_SIZE)
    model.add_norm(f"{block}.ssm_norm", HEAD_SIZE)
    model.add_matrix(f"{block}.ssm_out.weight", HIDDEN_SIZE, HIDDEN_SIZE, gain=_LOW_GAIN)
