"""The hyperparameters and capabilities of a loaded model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from llama_cffi._native import Pointer, lib
from llama_cffi.sources.sidecars import SIDECAR_ARCHITECTURES

# Their position embedding table has n_ctx_train rows.
_LEARNED_POSITION_ARCHITECTURES = ("bert", "gpt2", "starcoder")
# Their memory (llama_kv_cache_dsv4, llama_memory_hybrid_idx) copies only whole sequences.
_WHOLE_SEQUENCE_ARCHITECTURES = ("deepseek4", "deepseek41", "glm5-next", "qwen4exp")
# These load LongRoPE factors whatever rope.scaling.type says.
_LONG_ROPE_ARCHITECTURES = ("minicpm3", "phi3", "phimoe")
# llama_model::create_memory gives these no KV cache, even if the file lacks attention.causal.
CACHELESS_ARCHITECTURES = frozenset(
    (
        *("bert", "clef", "dream", "eurobert", "gemma-embedding", "gemma-embedding2"),
        *("jina-bert-v2", "jina-bert-v3", "kokoro", "llada", "llada-moe", "modern-bert"),
        *("neo-bert", "nomic-bert", "nomic-bert-moe", "rnd1", "tiny-voca", "wavtokenizer-dec"),
    )
)


@dataclass(frozen=True)
class ModelConfig:
    """The properties of a model that determine how it is run."""

    n_vocab: int
    n_embd: int
    n_layer: int
    max_key_width: int  # an upper estimate of the key elements per token and layer
    kv_element_count: int  # an estimate of the key and value elements per token, in all layers
    n_ctx_train: int
    long_rope_threshold: int  # LongRoPE switches factors in a KV cache larger than this; or 0
    sliding_window: int  # in tokens; 0 without sliding-window attention
    is_recurrent: bool  # recurrent or hybrid: its state cannot be rolled back
    has_attention_cells: bool  # False for a purely recurrent model
    supports_range_copy: bool  # llama_memory_seq_cp takes a position range
    has_learned_positions: bool
    is_non_causal: bool  # an encoder or bidirectional attention: the input must fit one pass
    decoder_start_token: int | None  # None unless it is an encoder-decoder model
    can_generate: bool
    n_bytes: int
    file_type: int  # a llama_ftype
    on_gpu: bool

    @classmethod
    def from_model(cls, model: Pointer, metadata: Mapping[str, str], *, on_gpu: bool) -> Self:
        architecture = metadata["general.architecture"]
        # A sidecar's encoder and attention mode are internal to its drafter.
        is_sidecar = architecture in SIDECAR_ARCHITECTURES
        is_causal = is_sidecar or (
            metadata.get(f"{architecture}.attention.causal") != "false"
            and architecture not in CACHELESS_ARCHITECTURES
        )
        has_encoder = lib.llama_model_has_encoder(model) and not is_sidecar
        has_decoder = lib.llama_model_has_decoder(model)
        n_embd = lib.llama_model_n_embd(model)
        return cls(
            n_vocab=lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model)),
            n_embd=n_embd,
            n_layer=lib.llama_model_n_layer(model),
            max_key_width=max(n_embd, _read_key_width(metadata, architecture)),
            kv_element_count=_estimate_kv_element_count(model, metadata, architecture),
            long_rope_threshold=_read_long_rope_threshold(metadata, architecture),
            n_ctx_train=lib.llama_model_n_ctx_train(model),
            sliding_window=lib.llama_model_n_swa(model),
            is_recurrent=lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model),
            has_attention_cells=not lib.llama_model_is_recurrent(model),
            supports_range_copy=architecture not in _WHOLE_SEQUENCE_ARCHITECTURES,
            has_learned_positions=architecture in _LEARNED_POSITION_ARCHITECTURES,
            is_non_causal=has_encoder or not is_causal,
            decoder_start_token=_get_start_token(model) if has_encoder and has_decoder else None,
            can_generate=is_causal and has_decoder and not lib.llama_model_is_diffusion(model),
            n_bytes=lib.llama_model_size(model),
            file_type=lib.llama_model_ftype(model),
            on_gpu=on_gpu,
        )


def _read_key_width(metadata: Mapping[str, str], architecture: str) -> int:
    """Return key_length * head_count_kv, omitting a factor that is absent or an array."""
    keys = (f"{architecture}.attention.{key}" for key in ("key_length", "head_count_kv"))
    return math.prod(int(value) for key in keys if (value := metadata.get(key, "")).isdigit())


def _estimate_kv_element_count(
    model: Pointer, metadata: Mapping[str, str], architecture: str
) -> int:
    head_size = lib.llama_model_n_embd(model) // max(1, lib.llama_model_n_head(model))
    if (key_length := metadata.get(f"{architecture}.attention.key_length", "")).isdigit():
        head_size = int(key_length)
    return int(2 * lib.llama_model_n_layer(model) * lib.llama_model_n_head_kv(model) * head_size)


def _read_long_rope_threshold(metadata: Mapping[str, str], architecture: str) -> int:
    length = metadata.get(f"{architecture}.rope.scaling.original_context_length", "")
    is_long_rope = (
        architecture in _LONG_ROPE_ARCHITECTURES
        or metadata.get(f"{architecture}.rope.scaling.type") == "longrope"
    )
    return int(length) if is_long_rope and length.isdigit() else 0


def _get_start_token(model: Pointer) -> int:
    token: int = lib.llama_model_decoder_start_token(model)
    return token if token >= 0 else lib.llama_vocab_bos(lib.llama_model_get_vocab(model))
