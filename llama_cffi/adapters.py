"""LoRA adapters and control vectors, which each request can enable with its own scale."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llama_cffi import checks
from llama_cffi._native import CopyByReference, Handle, Pointer, lib, log
from llama_cffi._native.model import NativeModel
from llama_cffi.errors import ArgumentError, LoadError
from llama_cffi.sources import ModelFiles, Source, resolve
from llama_cffi.sources.header import check_not_truncated, read_header
from llama_cffi.sources.identity import ModelIdentity

_NUMPY_DTYPES = {lib.GGML_TYPE_F16: "<f2", lib.GGML_TYPE_F32: "<f4", lib.GGML_TYPE_F64: "<f8"}


class Lora(CopyByReference):
    """A LoRA adapter returned by `Model.load_lora`. It is freed with that model."""

    def __init__(self, model: NativeModel, source: Source) -> None:
        if source is None:
            raise checks.make_type_error("a LoRA", "a GGUF file", source)
        files = resolve(source)
        self.name, self.path = files.name, files.path
        self.model = model
        with closing(ModelIdentity(files)) as identity:
            with identity, files.one_path() as path, log.capture_log():
                pointer = model.call_exclusively(partial(_load_lora, files, path))
            # The weights are copied, so the file may be overwritten while the adapter is in use.
            self.content_hash = identity.content_hash
            self.legacy_fingerprint = identity.legacy_fingerprint
        self.handle = Handle("LoRA", pointer, lambda _: None)  # llama_model_free frees it

    def __repr__(self) -> str:
        return f"<Lora {self.name!r}>"


class ControlVector:
    """Vectors that are added to the outputs of layers, keyed by layer number starting at 1."""

    def __init__(self, directions: Mapping[int, ArrayLike]) -> None:
        if not isinstance(directions, Mapping):
            raise checks.make_type_error("directions", "a mapping of layers to vectors", directions)
        self.directions = {
            checks.require_integer("a control vector's layer", layer, 1): _convert_direction(vector)
            for layer, vector in directions.items()
        }
        digest = hashlib.sha256()
        for layer, vector in sorted(self.directions.items()):
            if not np.isfinite(vector).all():
                raise ArgumentError(f"directions[{layer}] contains NaN or infinity")
            vector.flags.writeable = False
            digest.update(layer.to_bytes(4, "little") + vector.astype("<f4").tobytes())
        self.content_hash = self.legacy_fingerprint = digest.hexdigest()

    @classmethod
    def load(cls, source: Source) -> Self:
        """Read a GGUF file with tensors named direction.1, direction.2 and so on."""
        if source is None:
            raise checks.make_type_error("a control vector", "a GGUF file", source)
        file = resolve(source).merge_shards()
        check_not_truncated(file, header := read_header(file))
        if not header.tensors:
            raise file.create_load_error("it is not a control vector: it has no tensors")
        directions = {}
        for tensor in header.tensors:
            match = re.fullmatch(r"direction\.(\d{1,9})", tensor.name)
            if not match or tensor.ggml_type not in _NUMPY_DTYPES:
                raise file.create_load_error(
                    f"it is not a control vector: {tensor.name!r} is not a float direction.N tensor"
                )
            data = file.read(tensor.offset, tensor.n_bytes or 0)
            directions[int(match[1])] = np.frombuffer(data, _NUMPY_DTYPES[tensor.ggml_type])
        return cls(directions)


type Adapter = Lora | ControlVector
type Adapters = Mapping[Adapter, float] | Iterable[Adapter]


@dataclass(frozen=True)
class AdapterSet:
    """Adapters with their scales. Only sequences with equal sets share KV cells or a batch."""

    scales: frozenset[tuple[Adapter, float]] = frozenset()

    @classmethod
    def from_adapters(cls, adapters: Adapters | None, model: NativeModel) -> Self:
        if adapters is None:
            return cls()
        keys = adapters.keys() if isinstance(adapters, Mapping) else adapters
        adapter_list = checks.require_list("adapters", keys, "Lora and ControlVector objects")
        for adapter in adapter_list:
            _check_compatible(adapter, model)
        scales = adapters if isinstance(adapters, Mapping) else dict.fromkeys(adapter_list, 1.0)
        pairs = [
            (adapter, checks.require_number("an adapter's scale", scale))
            for adapter, scale in scales.items()
        ]
        return cls(frozenset((adapter, scale) for adapter, scale in pairs if scale))

    @property
    def content_hashes(self) -> list[str]:
        """Each adapter's content hash and scale, equal in every process for the same files."""
        return sorted(f"{adapter.content_hash}*{scale!r}" for adapter, scale in self.scales)

    @property
    def legacy_fingerprints(self) -> list[str]:
        """The equivalent of `content_hashes` in version 1 of the saved sequence format."""
        return sorted(f"{adapter.legacy_fingerprint}*{scale!r}" for adapter, scale in self.scales)

    @property
    def loras(self) -> list[tuple[Handle, float]]:
        pairs = self._sort_adapters()
        return [(adapter.handle, scale) for adapter, scale in pairs if isinstance(adapter, Lora)]

    def sum_control_vectors(self, n_layer: int, n_embd: int) -> NDArray[np.float32] | None:
        """Return the scaled sum, with a row for each layer but the first, or None if it is 0."""
        total = np.zeros((n_layer - 1, n_embd), np.float32)
        for adapter, scale in self._sort_adapters():
            if isinstance(adapter, ControlVector):
                for layer, vector in adapter.directions.items():
                    total[layer - 1] += scale * vector
        return total if total.any() else None

    def _sort_adapters(self) -> list[tuple[Adapter, float]]:
        """Return the pairs in a reproducible order, since the order of a sum affects rounding."""
        return sorted(self.scales, key=lambda pair: (pair[0].legacy_fingerprint, pair[1]))


def _load_lora(files: ModelFiles, path: Path, model: Pointer) -> Pointer:
    if not (pointer := lib.shim_load_lora(model, os.fsencode(path))):
        reason = log.pop_error_message()
        files.check()
        raise LoadError(f"cannot load {files.name!r} as a LoRA for this model: {reason}")
    if lib.llama_adapter_get_alora_n_invocation_tokens(pointer):
        lib.llama_adapter_lora_free(pointer)
        raise LoadError(
            f"cannot load {files.name!r}: it is an activated LoRA (it has the key "
            "adapter.alora.invocation_tokens), and adapters can only apply from the first token"
        )
    return pointer


def _convert_direction(vector: ArrayLike) -> NDArray[np.float32]:
    try:
        return np.array(vector, np.float32)
    except TypeError, ValueError:
        raise checks.make_type_error("a direction", "an array of numbers", vector) from None


def _check_compatible(adapter: Adapter, model: NativeModel) -> None:
    if isinstance(adapter, Lora):
        if adapter.model is not model:
            raise ArgumentError(f"{adapter!r} was loaded for another model")
        return
    if not isinstance(adapter, ControlVector):
        raise checks.make_type_error("an adapter", "a Lora or a ControlVector", adapter)
    config = model.config
    for layer, vector in adapter.directions.items():
        if layer >= config.n_layer or vector.shape != (config.n_embd,):
            raise ArgumentError(
                f"the control vector has shape {vector.shape} for layer {layer}; this model "
                f"takes shape ({config.n_embd},) for layers 1 to {config.n_layer - 1}"
            )
