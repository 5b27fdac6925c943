"""Random models of about 1 MB, one for each llama.cpp memory type (KV cache or recurrent state).

Their logits have a standard deviation near 2 and depend on all earlier tokens, so a wrong token in
the cache is detectable. Control tokens always have logit 0, so greedy decoding never emits EOS.
"""

import string
from pathlib import Path

import gguf
import numpy as np

HIDDEN_SIZE = 64
LAYER_COUNT = 4
HEAD_COUNT = 2
HEAD_SIZE = HIDDEN_SIZE // HEAD_COUNT
FEED_FORWARD_SIZE = 160
LOGIT_STD = 2.0
TRAINED_LENGTH = 2048
LEARNED_POSITIONS = 64
SLIDING_WINDOW = 16
YES_TOKEN, NO_TOKEN = 260, 261

_CONTROL_TOKENS = {
    "<unk>": gguf.TokenType.UNKNOWN,
    "<s>": gguf.TokenType.CONTROL,
    "</s>": gguf.TokenType.CONTROL,
}
_BYTE_TOKENS = {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
# SentencePiece merges two pieces at a time, so each long piece needs its prefixes.
_MERGED_PIECES = ["ab", "abc", ".\n", "on", "one", "▁t", "▁tw", "▁two"]
_PIECES = dict.fromkeys(["▁", *string.ascii_lowercase, ".", *_MERGED_PIECES], gguf.TokenType.NORMAL)
_TOKEN_TYPES = _CONTROL_TOKENS | _BYTE_TOKENS | _PIECES


def get_tiny_vocabulary(*, byte_fallback=True):
    """Return the pieces of a tiny model, indexed by token id."""
    return [piece for piece in _TOKEN_TYPES if byte_fallback or piece not in _BYTE_TOKENS]


def write_tiny_model(kind, path, *, seed=0, metadata=None, byte_fallback=True) -> Path:
    """Write a model of one of `TINY_KINDS`, or "qwen2vl" (M-RoPE), or "qwen3" (a reranker).

    `metadata` adds or replaces GGUF keys, and a value of None removes one.
    """
    pieces = get_tiny_vocabulary(byte_fallback=byte_fallback)
    model = RandomGguf(kind, seed)
    model.set_hyperparameters(
        {
            "context_length": TRAINED_LENGTH,
            "embedding_length": HIDDEN_SIZE,
            "block_count": LAYER_COUNT,
            "feed_forward_length": FEED_FORWARD_SIZE,
            "attention.head_count": HEAD_COUNT,
            "attention.head_count_kv": 1,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
    )
    model.metadata |= {
        "general.name": f"tiny-{kind}",
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.scores": [-float(token) for token in range(len(pieces))],
        "tokenizer.ggml.token_type": [int(_TOKEN_TYPES[piece]) for piece in pieces],
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": True,
    }
    # With low-norm embeddings, the layers' outputs dominate the residual stream.
    model.add_matrix("token_embd.weight", len(pieces), HIDDEN_SIZE)
    model.add_matrix("output.weight", len(pieces), HIDDEN_SIZE, gain=LOGIT_STD)
    model.tensors["output.weight"][: len(_CONTROL_TOKENS)] = 0
    (_BUILDERS | _SPECIAL_PURPOSE_BUILDERS)[kind](model)
    model.metadata |= metadata or {}
    return model.write(path)


def write_tiny_lora(path, *, seed=0) -> Path:
    """Write an adapter for the "llama" kind that changes its logits by about their magnitude."""
    rank = 4
    adapter = RandomGguf("llama", seed)
    adapter.metadata |= {
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(rank),
    }
    for block in _BLOCKS:
        for target, rows in {"attn_v": HEAD_SIZE, "ffn_up": FEED_FORWARD_SIZE}.items():
            adapter.add_matrix(f"{block}.{target}.weight.lora_a", rank, HIDDEN_SIZE)
            adapter.add_matrix(f"{block}.{target}.weight.lora_b", rows, rank, gain=0.5)
    return adapter.write(path)


class RandomGguf:
    def __init__(self, architecture, seed):
        self.architecture = architecture
        self.random = np.random.default_rng(seed)
        self.metadata = {}
        self.tensors = {}

    def set_hyperparameters(self, settings):
        self.metadata |= {f"{self.architecture}.{key}": value for key, value in settings.items()}

    def add_matrix(self, name, rows, columns, gain=1.0):
        """Add random weights that scale the standard deviation of their input by `gain`."""
        self.tensors[name] = self.random.normal(0, gain / np.sqrt(columns), (rows, columns))

    def add_norm(self, name, size=HIDDEN_SIZE):
        self.tensors[f"{name}.weight"] = np.ones(size)

    def add_bias(self, name, size=HIDDEN_SIZE):
        self.tensors[f"{name}.bias"] = np.zeros(size)

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.kv_data[0] = {
            key: gguf.GGUFValue(value, get_value_type(value))
            for key, value in ({"general.architecture": self.architecture} | self.metadata).items()
            if value is not None
        }
        for name, values in self.tensors.items():
            writer.add_tensor(name, values if values.dtype == "f2" else values.astype("f4"))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(path)


def get_value_type(value):
    # gguf would store every int as signed, but llama.cpp requires unsigned counts and ids.
    if type(value) is int and value >= 0:
        return gguf.GGUFValueType.UINT32
    return gguf.GGUFValueType.get_type(value)


_BLOCKS = [f"blk.{layer}" for layer in range(LAYER_COUNT)]


def _add_attention(model, block, *, head_norms=False):
    model.add_norm(f"{block}.attn_norm")
    model.add_matrix(f"{block}.attn_q.weight", HIDDEN_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.attn_k.weight", HEAD_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.attn_v.weight", HEAD_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.attn_output.weight", HIDDEN_SIZE, HIDDEN_SIZE)
    if head_norms:
        model.add_norm(f"{block}.attn_q_norm", HEAD_SIZE)
        model.add_norm(f"{block}.attn_k_norm", HEAD_SIZE)


def _add_feed_forward(model, block, *, gated=True):
    model.add_norm(f"{block}.ffn_norm")
    model.add_matrix(f"{block}.ffn_up.weight", FEED_FORWARD_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.ffn_down.weight", HIDDEN_SIZE, FEED_FORWARD_SIZE)
    if gated:
        model.add_matrix(f"{block}.ffn_gate.weight", FEED_FORWARD_SIZE, HIDDEN_SIZE)


def _add_short_convolution(model, block, length):
    model.add_norm(f"{block}.attn_norm")
    model.add_matrix(f"{block}.shortconv.in_proj.weight", 3 * HIDDEN_SIZE, HIDDEN_SIZE)
    model.add_matrix(f"{block}.shortconv.conv.weight", HIDDEN_SIZE, length)
    model.add_matrix(f"{block}.shortconv.out_proj.weight", HIDDEN_SIZE, HIDDEN_SIZE)


def _build_llama(model):
    model.add_norm("output_norm")
    for block in _BLOCKS:
        _add_attention(model, block)
        _add_feed_forward(model, block)


def _build_gemma3(model):
    """Alternate sliding-window and full-attention layers."""
    model.set_hyperparameters(
        {"attention.sliding_window": SLIDING_WINDOW, "attention.sliding_window_pattern": 2}
    )
    model.add_norm("output_norm")
    for block in _BLOCKS:
        _add_attention(model, block, head_norms=True)
        model.add_norm(f"{block}.post_attention_norm")
        _add_feed_forward(model, block)
        model.add_norm(f"{block}.post_ffw_norm")


def _build_mamba(model):
    inner, state, kernel, rank = 2 * HIDDEN_SIZE, 16, 4, 4
    model.set_hyperparameters(
        {
            "feed_forward_length": 0,
            "attention.head_count": 0,
            "attention.head_count_kv": 0,
            "ssm.inner_size": inner,
            "ssm.state_size": state,
            "ssm.conv_kernel": kernel,
            "ssm.time_step_rank": rank,
        }
    )
    model.add_norm("output_norm")
    for block in _BLOCKS:
        model.add_norm(f"{block}.attn_norm")
        model.add_matrix(f"{block}.ssm_in.weight", 2 * inner, HIDDEN_SIZE)
        model.add_matrix(f"{block}.ssm_conv1d.weight", inner, kernel)
        model.add_bias(f"{block}.ssm_conv1d", inner)
        model.add_matrix(f"{block}.ssm_x.weight", rank + 2 * state, inner)
        model.add_matrix(f"{block}.ssm_dt.weight", inner, rank)
        model.add_bias(f"{block}.ssm_dt", inner)
        # Decay rates, with time constants from 1 to 1,000 tokens.
        model.tensors[f"{block}.ssm_a"] = -np.tile(np.geomspace(1, 1e-3, state), (inner, 1))
        model.tensors[f"{block}.ssm_d"] = np.ones(inner)
        model.add_matrix(f"{block}.ssm_out.weight", HIDDEN_SIZE, inner)


def _build_lfm2(model):
    """Alternate recurrent and attention layers."""
    convolution_length = 3
    # llama.cpp treats a layer with no KV heads as recurrent.
    key_value_heads = [layer % 2 for layer in range(LAYER_COUNT)]
    model.set_hyperparameters(
        {"attention.head_count_kv": key_value_heads, "shortconv.l_cache": convolution_length}
    )
    model.add_norm("token_embd_norm")  # This architecture's name for the output norm.
    for block, has_attention in zip(_BLOCKS, key_value_heads, strict=True):
        if has_attention:
            _add_attention(model, block, head_norms=True)
        else:
            _add_short_convolution(model, block, convolution_length)
        _add_feed_forward(model, block)


def _build_gpt2(model):
    model.set_hyperparameters(
        {
            "context_length": LEARNED_POSITIONS,
            "attention.head_count_kv": HEAD_COUNT,
            "attention.layer_norm_epsilon": 1e-5,
        }
    )
    model.add_matrix("position_embd.weight", LEARNED_POSITIONS, HIDDEN_SIZE)
    model.add_norm("output_norm")
    model.add_bias("output_norm")
    for block in _BLOCKS:
        model.add_norm(f"{block}.attn_norm")
        model.add_matrix(f"{block}.attn_qkv.weight", 3 * HIDDEN_SIZE, HIDDEN_SIZE)
        model.add_matrix(f"{block}.attn_output.weight", HIDDEN_SIZE, HIDDEN_SIZE)
        _add_feed_forward(model, block, gated=False)
        for part in ("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down"):
            model.add_bias(f"{block}.{part}", len(model.tensors[f"{block}.{part}.weight"]))


def _build_qwen2vl(model):
    model.set_hyperparameters({"rope.dimension_sections": [4, 6, 6, 0]})
    _build_llama(model)


def _build_qwen3_reranker(model):
    """Follow the converter: the classifier head is the output rows of "yes" and "no"."""
    model.set_hyperparameters({"pooling_type": 4, "classifier.output_labels": ["yes", "no"]})
    model.metadata["tokenizer.chat_template.rerank"] = "<s>one {query}.\ntwo {document}</s>abc"
    model.tensors["cls.output.weight"] = model.tensors["output.weight"][[YES_TOKEN, NO_TOKEN]]
    model.add_norm("output_norm")
    for block in _BLOCKS:
        _add_attention(model, block, head_norms=True)
        _add_feed_forward(model, block)


_SPECIAL_PURPOSE_BUILDERS = {"qwen2vl": _build_qwen2vl, "qwen3": _build_qwen3_reranker}
_BUILDERS = {
    "llama": _build_llama,
    "gemma3": _build_gemma3,
    "mamba": _build_mamba,
    "lfm2": _build_lfm2,
    "gpt2": _build_gpt2,
}
TINY_KINDS = tuple(_BUILDERS)
