"""A loaded model's tensors, read from its files because llama.cpp does not expose them."""

from collections.abc import Sequence
from functools import cached_property

from llama_cffi.errors import LoadError
from llama_cffi.sources.content import FileContent
from llama_cffi.sources.files import ModelFiles
from llama_cffi.sources.header import TensorInfo, read_header
from llama_cffi.sources.identity import ModelIdentity

# The embedding tables that BERT reranking reads in Python, and the tensors that identify it.
_RERANKER_TABLES = ("token_embd.weight", "token_types.weight")
_RERANKER_MARKER_TENSORS = {"cls.weight", "token_types.weight"}


class StoredTensors:
    """Reads files on disk on demand. Keeps no reference to a buffer or a file object."""

    def __init__(self, files: ModelFiles, identity: ModelIdentity) -> None:
        self._name, self._shards = files.name, identity.get_open_shards() or []
        self._copied_tables: dict[str, bytes] = {}
        if not self._shards:
            locations = _locate_tensors(files.shards)
            self.infos = {name: tensor for name, (_, tensor) in locations.items()}
            if locations.keys() >= _RERANKER_MARKER_TENSORS:
                self._copied_tables = {n: _read_tensor(*locations[n]) for n in _RERANKER_TABLES}

    @cached_property
    def infos(self) -> dict[str, TensorInfo]:
        return {name: tensor for name, (_, tensor) in _locate_tensors(self._shards).items()}

    def read(self, name: str) -> bytes:
        if name in self._copied_tables:
            return self._copied_tables[name]
        if not self._shards:
            raise LoadError(f"{self._name} can no longer be read; load it from a path")
        return _read_tensor(*_locate_tensors(self._shards)[name])


def _locate_tensors(shards: Sequence[FileContent]) -> dict[str, tuple[FileContent, TensorInfo]]:
    return {t.name: (shard, t) for shard in shards for t in read_header(shard).tensors}


def _read_tensor(shard: FileContent, tensor: TensorInfo) -> bytes:
    if tensor.n_bytes is None:
        reason = f"{tensor.name} has ggml type {tensor.ggml_type}, unknown to the gguf package"
        raise shard.create_load_error(reason)
    return shard.read(tensor.offset, tensor.n_bytes)
