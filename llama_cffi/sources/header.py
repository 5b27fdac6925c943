"""GGUF header parsing, and diagnosis of files that fail to load.

The `gguf` package accepts only paths, and takes seconds to parse a vocabulary.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any

from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.sources.content import FileContent

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 2**28
MAX_ITEMS = 2**22  # array elements, metadata keys or tensors

_STRING, _ARRAY = 8, 9
_STRUCT_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
_STRUCT_FORMATS |= {10: "Q", 11: "q", 12: "d"}
_READ_AHEAD_BYTES = 2**16


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in ggml's order: the row length comes first
    ggml_type: int
    offset: int  # in bytes, from the start of its shard

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def n_bytes(self) -> int | None:
        """None for a type that is newer than the `gguf` package."""
        with lazy_import_lock:
            from gguf import GGML_QUANT_SIZES

        for type_id, (values, size) in GGML_QUANT_SIZES.items():
            if type_id == self.ggml_type:
                return math.prod(self.shape) // values * size
        return None


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    metadata_end: int
    data_start: int
    alignment: int

    @property
    def shard_number_and_count(self) -> tuple[int, int]:
        """This shard's 1-based number, and the model's shard count."""
        return self.metadata.get("split.no", 0) + 1, self.metadata.get("split.count") or 1


def describe_invalid_magic(start: bytes) -> str | None:
    """Describe a non-GGUF file from its first bytes. Return None for a GGUF file."""
    if start.startswith(MAGIC):
        return None
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html")):
        return "it is an HTML page, not a GGUF file"
    return f"it is not a GGUF file (it starts with {start[:4]!r})"


def check_magic(content: FileContent) -> None:
    if reason := describe_invalid_magic(content.read(0, 256)):
        raise content.create_load_error(reason)


def check_not_truncated(content: FileContent, header: GgufHeader) -> None:
    if header.tensors:
        last = max(header.tensors, key=lambda tensor: tensor.offset)
        if (end := last.offset + (last.n_bytes or 0)) > content.size:
            raise content.create_load_error(
                f"it is truncated: it has {content.size:,} of {end:,} bytes"
            )


def read_header(content: FileContent, *, arrays: bool = False) -> GgufHeader:
    """Parse the header. Array values are omitted from the metadata unless `arrays` is True."""
    check_magic(content)
    reader = _HeaderReader(content)
    if (version := reader.read_integer("I")) not in (2, 3):
        raise content.create_load_error(
            f"it has GGUF version {version}, but only 2 and 3 are supported"
        )
    tensor_count, key_count = reader.read_count(), reader.read_count()
    metadata = {}
    for _ in range(key_count):
        key, type_id = reader.read_string(), reader.read_integer("I")
        if type_id != _ARRAY:
            metadata[key] = reader.read_values(type_id, 1)[0]
        elif arrays:
            metadata[key] = reader.read_values(reader.read_integer("I"), reader.read_count())
        else:
            reader.read_values(reader.read_integer("I"), reader.read_count())
    metadata_end = reader.offset
    tensor_records = [reader.read_tensor_info() for _ in range(tensor_count)]
    for key, minimum in {"general.alignment": 1, "split.no": 0, "split.count": 0}.items():
        if type(metadata.get(key, minimum)) is not int or metadata.get(key, minimum) < minimum:
            raise content.create_load_error(
                f"it is corrupt: {key} must be an integer of at least {minimum}"
            )
    alignment = metadata.get("general.alignment", 32)
    start = reader.offset + -reader.offset % alignment
    tensors = [
        TensorInfo(name, shape, type_id, start + offset)
        for name, shape, type_id, offset in tensor_records
    ]
    return GgufHeader(metadata, tensors, metadata_end, start, alignment)


class _HeaderReader:
    def __init__(self, content: FileContent) -> None:
        self._content = content
        self._buffer = b""
        self._start = self.offset = len(MAGIC)

    def read_bytes(self, count: int) -> bytes:
        stop = self.offset + count
        if stop > self._start + len(self._buffer):
            if stop > MAX_HEADER_BYTES:
                raise self._content.create_load_error("it is corrupt: its header exceeds 256 MiB")
            if stop > self._content.size:
                raise self._content.create_load_error("it is truncated: it ends within its header")
            self._start = self.offset
            self._buffer = self._content.read(self.offset, max(count, _READ_AHEAD_BYTES))
        data = self._buffer[self.offset - self._start : stop - self._start]
        self.offset = stop
        return data

    def read_numbers(self, struct_format: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(
            f"<{count}{struct_format}",
            self.read_bytes(count * struct.calcsize(f"<{struct_format}")),
        )

    def read_integer(self, struct_format: str) -> int:
        return int(self.read_numbers(struct_format, 1)[0])

    def read_count(self) -> int:
        if (count := self.read_integer("Q")) > MAX_ITEMS:
            raise self._content.create_load_error(
                f"it is corrupt: its header has a count of {count}, above {MAX_ITEMS}"
            )
        return count

    def read_string(self) -> str:
        return self.read_bytes(int.from_bytes(self.read_bytes(8), "little")).decode(
            errors="replace"
        )

    def read_values(self, type_id: int, count: int) -> list[Any]:
        if type_id == _STRING:
            return [self.read_string() for _ in range(count)]
        if type_id not in _STRUCT_FORMATS:
            raise self._content.create_load_error(
                f"it is corrupt: its header has a value of unknown type {type_id}"
            )
        return list(self.read_numbers(_STRUCT_FORMATS[type_id], count))

    def read_tensor_info(self) -> tuple[str, tuple[int, ...], int, int]:
        name, dimension_count = self.read_string(), self.read_integer("I")
        if dimension_count > 4:
            raise self._content.create_load_error(
                f"it is corrupt: a tensor has {dimension_count} dimensions"
            )
        return (
            name,
            self.read_numbers("Q", dimension_count),
            self.read_integer("I"),
            self.read_integer("Q"),
        )
