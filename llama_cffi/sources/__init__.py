"""Model sources and the model cache. This package does not need the compiled libraries."""

import os
from collections.abc import Buffer, Sequence
from dataclasses import dataclass, field
from typing import Any

from llama_cffi import checks
from llama_cffi.errors import ArgumentError
from llama_cffi.sources.cache_entry import CachedModel
from llama_cffi.sources.content import (
    BufferContent,
    DiskContent,
    FileContent,
    Readable,
    wrap_file_object,
)
from llama_cffi.sources.files import ModelFiles
from llama_cffi.sources.header import TensorInfo, read_header
from llama_cffi.sources.model_cache import RemovalResult, cached, clear, pull, remove, validate
from llama_cffi.sources.remote import HuggingFace, Url, parse_remote
from llama_cffi.sources.shards import sort_shards
from llama_cffi.sources.transfer import offline

type File = str | os.PathLike[str] | Buffer | Readable
type Source = File | Sequence[File] | HuggingFace | Url | ModelFiles

__all__ = [
    "CachedModel",
    "HuggingFace",
    "ModelFiles",
    "ModelInfo",
    "RemovalResult",
    "Source",
    "TensorInfo",
    "Url",
    "cached",
    "clear",
    "inspect",
    "offline",
    "pull",
    "remove",
    "resolve",
    "validate",
]


@dataclass(frozen=True)
class ModelInfo:
    """The metadata and tensor list that `inspect` read from the GGUF headers."""

    name: str
    size: int
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, TensorInfo] = field(repr=False)


def resolve(source: Source | None, *, projector: bool = False) -> ModelFiles:
    """Return the files of `source`, downloading them if needed. None is the default model.

    If `projector` is True, an `hf:` name selects the repository's multimodal projector.
    """
    if isinstance(source, ModelFiles):
        return source
    if remote := parse_remote(source, projector=projector):
        return ModelFiles([DiskContent(file.path) for file in pull(remote).files])
    if isinstance(source, list | tuple):
        if not source:
            raise ArgumentError("the list of shards is empty")
        return ModelFiles(sort_shards([_create_content(shard) for shard in source]))
    content = _create_content(source)
    if isinstance(content, DiskContent) and content.has_own_path:
        return ModelFiles.from_any_shard(content)
    return ModelFiles([content])


def inspect(source: Source | None = None) -> ModelInfo:
    """Return the metadata, including arrays, and the tensor list. Reads only the headers."""
    files = resolve(source)
    headers = [read_header(shard, arrays=True) for shard in files.shards]
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    size = sum(shard.size for shard in files.shards)
    return ModelInfo(files.name, size, headers[0].metadata, tensors)


def _create_content(file: Any) -> FileContent:
    # Order matters: an mmap has `read`, and some file objects implement `os.PathLike`.
    try:
        return BufferContent(memoryview(file))
    except TypeError:
        pass
    if hasattr(file, "read"):
        return wrap_file_object(file)
    if not isinstance(file, str | os.PathLike):
        expected = "a path, a URL, an hf: name, a buffer, a file object or a list of shards"
        raise checks.make_type_error("a model", expected, file)
    if parse_remote(file):
        raise ArgumentError(
            "a list of shards cannot contain a URL or hf: name; pass one shard's name instead"
        )
    return DiskContent.from_user_path(os.fsdecode(file))
