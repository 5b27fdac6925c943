"""Models that are split over several files."""

import re
import struct
from bisect import bisect_right
from collections.abc import Sequence

from llama_cffi.sources.content import FileContent
from llama_cffi.sources.header import GgufHeader, check_not_truncated, read_header

_SHARD_NAME_PATTERN = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL | re.ASCII)
_SPLIT_COUNT_KEY = struct.pack("<Q11sI", 11, b"split.count", 2)  # the key and its type, uint16


def list_shard_names(name: str) -> list[str]:
    """Return the names of all shards, given the name of any one."""
    match = _SHARD_NAME_PATTERN.fullmatch(name)
    if not match or not "00000" < match[2] <= match[3]:
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[3]}.gguf" for n in range(int(match[3]))]


def strip_shard_suffix(name: str) -> str:
    """Return `name` without its `-00001-of-00002` suffix."""
    return f"{match[1]}.gguf" if (match := _SHARD_NAME_PATTERN.fullmatch(name)) else name


def sort_shards(shards: Sequence[FileContent]) -> list[FileContent]:
    """Sort by `split.no`. Raises `LoadError` unless the shards form exactly one model."""
    shards_by_number: dict[int, FileContent] = {}
    headers = [read_header(shard) for shard in shards]
    shard_count = headers[0].shard_number_and_count[1]
    for shard, header in zip(shards, headers, strict=True):
        number, count = header.shard_number_and_count
        if count == 1 and len(shards) > 1:
            raise shard.create_load_error("it is a complete model, not a shard")
        if count != shard_count or number > shard_count:
            raise shard.create_load_error(
                f"it is not a shard of the same model as {shards[0].name!r}"
            )
        if number in shards_by_number:
            raise shard.create_load_error(f"shard {number} of {shard_count} is given twice")
        shards_by_number[number] = shard
    if len(shards_by_number) < shard_count:
        missing = next(
            number for number in range(1, shard_count + 1) if number not in shards_by_number
        )
        raise shards[0].create_load_error(f"shard {missing} of {shard_count} is missing")
    return [shards_by_number[number] for number in sorted(shards_by_number)]


class MergedShards(FileContent):
    """Shards presented as one GGUF file, since llama.cpp accepts several files only by path."""

    def __init__(self, shards: Sequence[FileContent]) -> None:
        headers = [read_header(shard) for shard in shards]
        self.name = shards[0].name
        self._parts: list[tuple[FileContent, int]] = []
        alignment, starts, size = headers[0].alignment, [], 0
        for shard, header in zip(shards, headers, strict=True):
            check_not_truncated(shard, header)
            self._parts.append((shard, header.data_start))
            starts.append(size)
            size += max(0, shard.size - header.data_start)
            size += -size % alignment
        self._header = _build_merged_header(shards[0], headers, starts)
        data_start = len(self._header) + -len(self._header) % alignment
        self._starts = [data_start + start for start in starts]
        self.size = data_start + size

    def read_chunk(self, offset: int, count: int) -> bytes | memoryview:
        padding = b"\0"
        index = bisect_right(self._starts, offset) - 1
        if index < 0:
            return self._header[offset : offset + count] or padding
        shard, data_start = self._parts[index]
        shard_offset = data_start + offset - self._starts[index]
        return shard.read_chunk(shard_offset, count) if shard_offset < shard.size else padding


def _build_merged_header(first: FileContent, headers: list[GgufHeader], starts: list[int]) -> bytes:
    merged = bytearray(first.read(0, headers[0].metadata_end))
    struct.pack_into("<Q", merged, 8, sum(len(header.tensors) for header in headers))
    # Set split.count to 1, or llama.cpp would look for more shards next to a copy of this.
    if (key_offset := merged.find(_SPLIT_COUNT_KEY)) >= 0:
        struct.pack_into("<H", merged, key_offset + len(_SPLIT_COUNT_KEY), 1)
    for header, start in zip(headers, starts, strict=True):
        for tensor in header.tensors:
            name, shape = tensor.name.encode(), tensor.shape
            offset = start + tensor.offset - header.data_start
            layout = f"<Q{len(name)}sI{len(shape)}QIQ"
            merged += struct.pack(
                layout, len(name), name, len(shape), *shape, tensor.ggml_type, offset
            )
    return bytes(merged)
