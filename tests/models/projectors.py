"""Random one-layer projectors for the tiny models, and test images."""

from pathlib import Path

import numpy as np

from tests.models.tiny import HIDDEN_SIZE, RandomGguf

_ENCODER_SIZE = 32
_PATCH_SIZE = 4
_IMAGE_SIZE = 32
_MEL_BINS = 80


def write_tiny_projector(kind, path) -> Path:
    """Write a projector of one of four kinds.

    "gemma3" yields 16 tokens with non-causal attention, "qwen2vl" one token per 8 x 8 pixels
    (with M-RoPE, on the model of that kind), and "qwen2a" 750 per 30 seconds of audio.
    "gemma4uv" yields one non-causal token per 12 x 12 pixels, up to 1,120.
    """
    projector = RandomGguf("clip", seed=0)
    modality = "audio" if kind == "qwen2a" else "vision"
    projector.set_hyperparameters(
        {
            "projector_type": "qwen2vl_merger" if kind == "qwen2vl" else kind,
            f"has_{modality}_encoder": True,
            f"{modality}.embedding_length": _ENCODER_SIZE,
            f"{modality}.feed_forward_length": _ENCODER_SIZE,
            f"{modality}.block_count": 1,
            f"{modality}.projection_dim": HIDDEN_SIZE,
            f"{modality}.attention.head_count": 1,
            f"{modality}.attention.layer_norm_epsilon": 1e-5,
        }
    )
    block = f"{modality[0]}.blk.0"
    for name in ("attn_q", "attn_v", "attn_out", "ffn_up", "ffn_down"):
        _add_linear(projector, f"{block}.{name}", _ENCODER_SIZE, _ENCODER_SIZE)
    projector.add_matrix(f"{block}.attn_k.weight", _ENCODER_SIZE, _ENCODER_SIZE)
    for name in (f"{block}.ln1", f"{block}.ln2", f"{modality[0]}.post_ln"):
        projector.add_norm(name, _ENCODER_SIZE)
        projector.add_bias(name, _ENCODER_SIZE)
    builders = {"gemma3": _build_gemma3, "gemma4uv": _build_gemma4uv}
    (builders | {"qwen2vl": _build_qwen2vl, "qwen2a": _build_qwen2a})[kind](projector)
    return projector.write(path)


def draw_shape(color, shape, size=256):
    """Return a Pillow image of a circle, square or triangle on a white background."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (size, size), "white")
    draw, center, radius = ImageDraw.Draw(image), (size / 2, size / 2), size * 0.38
    if shape == "circle":
        draw.circle(center, radius, fill=color)
    else:
        draw.regular_polygon((center, radius), {"triangle": 3, "square": 4}[shape], fill=color)
    return image


def write_photo(path) -> Path:
    """Write a JPEG of a red circle."""
    draw_shape("red", "circle").save(path, "JPEG")
    return Path(path)


def _add_linear(projector, name, rows, columns):
    projector.add_matrix(f"{name}.weight", rows, columns)
    projector.add_bias(name, rows)


def _add_conv_kernel(projector, name, *shape):
    projector.add_matrix(name, _ENCODER_SIZE, np.prod(shape))
    projector.tensors[name] = (
        projector.tensors[name].reshape(_ENCODER_SIZE, *shape).astype(np.float16)
    )


def _add_patch_embedding(projector):
    projector.set_hyperparameters(
        {
            "vision.image_size": _IMAGE_SIZE,
            "vision.patch_size": _PATCH_SIZE,
            "vision.image_mean": [0.5] * 3,
            "vision.image_std": [0.5] * 3,
        }
    )
    _add_conv_kernel(projector, "v.patch_embd.weight", 3, _PATCH_SIZE, _PATCH_SIZE)


def _build_gemma3(projector):
    _add_patch_embedding(projector)
    projector.set_hyperparameters({"vision.projector.scale_factor": 2})
    projector.add_matrix("v.position_embd.weight", (_IMAGE_SIZE // _PATCH_SIZE) ** 2, _ENCODER_SIZE)
    projector.add_norm("mm.soft_emb_norm", _ENCODER_SIZE)
    projector.add_matrix("mm.input_projection.weight", _ENCODER_SIZE, HIDDEN_SIZE)


def _build_gemma4uv(projector):
    _add_patch_embedding(projector)
    patch_values = 3 * (3 * _PATCH_SIZE) ** 2
    _add_linear(projector, "v.patch_embd", _ENCODER_SIZE, patch_values)
    for number, size in enumerate((patch_values, _ENCODER_SIZE, _ENCODER_SIZE), 1):
        projector.add_norm(f"v.patch_norm.{number}", size)
        projector.add_bias(f"v.patch_norm.{number}", size)
    projector.tensors["v.position_embd.weight"] = projector.random.normal(
        size=(2, 64, _ENCODER_SIZE)
    )
    projector.add_matrix("mm.input_projection.weight", HIDDEN_SIZE, _ENCODER_SIZE)


def _build_qwen2vl(projector):
    _add_patch_embedding(projector)
    projector.add_bias("v.blk.0.attn_k", _ENCODER_SIZE)
    _add_conv_kernel(projector, "v.patch_embd.weight.1", 3, _PATCH_SIZE, _PATCH_SIZE)
    _add_linear(projector, "mm.0", 4 * _ENCODER_SIZE, 4 * _ENCODER_SIZE)
    _add_linear(projector, "mm.2", HIDDEN_SIZE, 4 * _ENCODER_SIZE)


def _build_qwen2a(projector):
    projector.set_hyperparameters({"audio.num_mel_bins": _MEL_BINS})
    for name, channels in {"a.conv1d.1": _MEL_BINS, "a.conv1d.2": _ENCODER_SIZE}.items():
        _add_conv_kernel(projector, f"{name}.weight", channels, 3)
        projector.add_bias(name, (_ENCODER_SIZE, 1))
    projector.add_matrix("a.position_embd.weight", 1500, _ENCODER_SIZE)
    _add_linear(projector, "mm.a.fc", HIDDEN_SIZE, _ENCODER_SIZE)
