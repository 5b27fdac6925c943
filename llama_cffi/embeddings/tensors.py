"""Row lookup in a model's stored embedding matrices."""

import numpy as np
from numpy.typing import NDArray

from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.sources.stored_tensors import StoredTensors


class EmbeddingTable:
    """A matrix kept in its stored type, whose rows are dequantized on access."""

    def __init__(self, tensors: StoredTensors, name: str) -> None:
        tensor = tensors.infos[name]
        self._rows = np.frombuffer(tensors.read(name), np.uint8).reshape(tensor.n_rows, -1)
        self._ggml_type = tensor.ggml_type

    def __getitem__(self, indexes: list[int]) -> NDArray[np.float32]:
        with lazy_import_lock:
            from gguf import GGMLQuantizationType, dequantize

        return dequantize(self._rows[indexes], GGMLQuantizationType(self._ggml_type))
