"""Generated variants of the tiny models."""

import math
import os
import re

import gguf
import numpy as np

from tests.models import write_tiny_model
from tests.models.tiny import (
    FEED_FORWARD_SIZE,
    HEAD_SIZE,
    HIDDEN_SIZE,
    LAYER_COUNT,
    RandomGguf,
    get_value_type,
)

EXPERT_COUNT = 8
EXPERT_BYTES_PER_LAYER = 3 * EXPERT_COUNT * FEED_FORWARD_SIZE * HIDDEN_SIZE * 4


def read_gguf(path, architecture):
    """Return the metadata and tensors of `path`, so that they can be modified and rewritten."""
    reader = gguf.GGUFReader(path)
    model = RandomGguf(architecture, seed=1)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    original_architecture = fields.pop("general.architecture").contents()
    model.metadata = {
        re.sub(rf"^{original_architecture}\.", f"{architecture}.", key): field.contents()
        for key, field in fields.items()
    }
    model.metadata["general.architecture"] = architecture
    model.tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    return model


def _build_llama_variant(path, hyperparameters):
    model = read_gguf(write_tiny_model("llama", path), "llama")
    model.set_hyperparameters(hyperparameters)
    return model


def write_moe_model(path):
    """Write a model that routes every token to every expert, so rounding cannot change routing."""
    model = _build_llama_variant(
        path, {"expert_count": EXPERT_COUNT, "expert_used_count": EXPERT_COUNT}
    )
    for layer in range(LAYER_COUNT):
        model.add_matrix(f"blk.{layer}.ffn_gate_inp.weight", EXPERT_COUNT, HIDDEN_SIZE)
        for projection in ("gate", "up", "down"):
            rows, columns = model.tensors.pop(f"blk.{layer}.ffn_{projection}.weight").shape
            name = f"blk.{layer}.ffn_{projection}_exps.weight"
            model.add_matrix(name, EXPERT_COUNT * rows, columns)
            model.tensors[name] = model.tensors[name].reshape(EXPERT_COUNT, rows, columns)
    return model.write(path)


def write_one_layer_model(path):
    """Write a draft model for the tiny llama."""
    model = _build_llama_variant(path, {"block_count": 1})
    for name in list(model.tensors):
        if name.startswith("blk.") and not name.startswith("blk.0."):
            del model.tensors[name]
    return model.write(path)


def write_sparse_model(
    path, n_bytes, *, layers=LAYER_COUNT, width=HIDDEN_SIZE, head_size=HEAD_SIZE
):
    """Write a llama with about `n_bytes` of zero weights, as a sparse file."""
    ffn_size = n_bytes // (layers * 3 * width * 4) // 8 * 8
    sizes = {"block_count": layers, "embedding_length": width, "feed_forward_length": ffn_size}
    head_sizes = {f"attention.{part}_length": head_size for part in ("key", "value")}
    model = _build_llama_variant(path, sizes | head_sizes)
    writer = gguf.GGUFWriter(path, "llama")
    writer.kv_data[0] = {k: gguf.GGUFValue(v, get_value_type(v)) for k, v in model.metadata.items()}
    new_dimensions = {FEED_FORWARD_SIZE: ffn_size, HIDDEN_SIZE: width}
    shapes = {}
    for name, values in model.tensors.items():
        shape = [new_dimensions.get(size, size) for size in values.shape]
        if match := re.search(r"attn_(q|k|v|output)", name):
            axis = int(match[1] == "output")
            shape[axis] = values.shape[axis] // HEAD_SIZE * head_size
        shapes |= {re.sub(r"\d+", str(layer), name): shape for layer in range(layers)}
    tensor_bytes = {name: 4 * math.prod(shape) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype("f4"), tensor_bytes[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + writer.data_alignment + sum(tensor_bytes.values()))
    return path
