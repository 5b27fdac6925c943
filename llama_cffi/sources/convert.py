"""Conversion of a SmolLM2 checkpoint to GGUF, without PyTorch."""

import math
import os
from contextlib import closing
from pathlib import Path
from typing import Literal, get_args

import gguf
import numpy as np

from llama_cffi.sources.progress_bar import ProgressBar
from llama_cffi.sources.smollm2 import CheckpointWeight, read_checkpoint

type Precision = Literal["F32", "Q8_0"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision.__value__)

_FILE_TYPES = {"F32": gguf.LlamaFileType.ALL_F32, "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}


def convert_checkpoint(checkpoint: Path, output: Path, precision: Precision, *, name: str) -> None:
    """Write and fsync `output`. The caller must delete it after a failure.

    Raises `LoadError`, before writing anything, unless `checkpoint` is a SmolLM2 model.
    """
    with closing(gguf.GGUFWriter(output, "llama")) as writer:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_name(name)
        writer.add_file_type(_FILE_TYPES[precision])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        weights = read_checkpoint(checkpoint, writer)
        for weight in weights:
            shape, tensor_type = weight.tensor.shape, _get_tensor_type(weight, precision)
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, tensor_type))
            writer.add_tensor_info(weight.name, shape, np.dtype(np.float32), size, tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    # GGUFWriter needs each tensor fully in memory, and its `ndarray.tofile` can miss ENOSPC.
    with output.open("ab") as file:
        writer.write_padding(file, file.tell())
        for weight in ProgressBar(
            weights, f"Converting to {precision}", unit="tensor", disable=None
        ):
            for rows in weight.iter_row_slices():
                file.write(gguf.quantize(rows, _get_tensor_type(weight, precision)).tobytes())
            writer.write_padding(file, file.tell())
        file.flush()
        os.fsync(file.fileno())


def _get_tensor_type(weight: CheckpointWeight, precision: Precision) -> gguf.GGMLQuantizationType:
    is_norm = len(weight.tensor.shape) == 1
    return gguf.GGMLQuantizationType["F32" if is_norm else precision]
