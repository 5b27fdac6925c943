"""Models for tests: trained ones converted once, and tiny random ones written on demand."""

from tests.models.converted import (
    FLAN_T5,
    MINILM,
    MINILM_RERANKER,
    SMOL_135M,
    SMOL_360M,
    get_checkpoint,
    get_converted_model,
    get_embedding_model,
    get_reranker_model,
    get_small_vision_projector,
    get_vision_model,
    get_vision_projector,
)
from tests.models.projectors import draw_shape, write_photo, write_tiny_projector
from tests.models.tiny import TINY_KINDS, get_tiny_vocabulary, write_tiny_lora, write_tiny_model

__all__ = [
    "FLAN_T5",
    "MINILM",
    "MINILM_RERANKER",
    "SMOL_135M",
    "SMOL_360M",
    "TINY_KINDS",
    "draw_shape",
    "get_checkpoint",
    "get_converted_model",
    "get_embedding_model",
    "get_reranker_model",
    "get_small_vision_projector",
    "get_tiny_vocabulary",
    "get_vision_model",
    "get_vision_projector",
    "write_photo",
    "write_tiny_lora",
    "write_tiny_model",
    "write_tiny_projector",
]
