"""A streaming reader for the bfloat16 tensors of a safetensors file."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_BFLOAT16_BITS = np.dtype("<u2")


@dataclass(frozen=True)
class SafetensorsTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]

    def iter_row_slices(self, rows_per_slice: int) -> Iterator[NDArray[np.float32]]:
        """Yield the tensor as float32 slices of at most `rows_per_slice` rows."""
        row_count, *row_shape = self.shape
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, row_count, rows_per_slice):
                shape = (min(rows_per_slice, row_count - start), *row_shape)
                bits = np.frombuffer(file.read(_count_bytes(shape)), _BFLOAT16_BITS)
                # A bfloat16 is the upper half of a float32.
                yield (bits.astype(np.uint32) << 16).view(np.float32).reshape(shape)


def read_tensors(path: Path) -> dict[str, SafetensorsTensor]:
    """Return the tensors by name. Raises `ValueError` for a corrupt file or another dtype."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        data_start = file.tell() + header_size
        if data_start > file_size:
            raise ValueError(f"{path.name} has an incomplete header")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)

    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}, not BF16")
        tensor = SafetensorsTensor(
            path, data_start + entry["data_offsets"][0], tuple(entry["shape"])
        )
        if tensor.offset + _count_bytes(tensor.shape) > file_size:
            raise ValueError(f"{path.name} is truncated")
        tensors[name] = tensor
    return tensors


def _count_bytes(shape: tuple[int, ...]) -> int:
    return math.prod(shape) * _BFLOAT16_BITS.itemsize
