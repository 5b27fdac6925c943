"""Random access to the bytes of one file: on disk, in a buffer or behind a file object."""

import io
import mmap
import os
import stat
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, Self

from llama_cffi.errors import ArgumentError, ArgumentTypeError, LoadError
from llama_cffi.platforms import descriptors
from llama_cffi.sources.fingerprint import fingerprint_file, hash_samples, iter_sample_ranges

BLOCK_SIZE = 2**20
_CACHED_BLOCKS_FLOOR, _CACHED_BLOCKS_CEILING = 4, 256


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def seek(self, offset: int, whence: int = ..., /) -> object: ...
    def tell(self) -> int: ...


class FileContent(ABC):
    name: str  # for error messages
    size: int

    @abstractmethod
    def read_chunk(self, offset: int, count: int) -> bytes | memoryview:
        """Return between 1 and `count` bytes at `offset`, which must be less than `size`."""

    def iter_chunks(self, offset: int, count: int) -> Iterator[bytes | memoryview]:
        stop = min(offset + count, self.size)
        while offset < stop:
            chunk = self.read_chunk(offset, min(stop - offset, BLOCK_SIZE))
            if not chunk:
                raise self.create_load_error("the file was truncated while it was being read")
            offset += len(chunk)
            yield chunk

    def read(self, offset: int, count: int) -> bytes:
        return b"".join(self.iter_chunks(offset, count))

    def fingerprint(self) -> str:
        ranges = iter_sample_ranges(self.size, 0, self.size)
        return hash_samples(self.size, (self.read(start, stop - start) for start, stop in ranges))

    def create_load_error(self, reason: str) -> LoadError:
        return LoadError(f"cannot load {self.name!r}: {reason}")


class DiskContent(FileContent):
    """A file that llama.cpp can open and memory-map by path."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        self.name = str(path) if name is None else name
        self.has_own_path = True
        try:
            file_stat = path.stat()
        except (OSError, ValueError) as error:
            raise self.translate_os_error(error) from None
        if stat.S_ISDIR(file_stat.st_mode):
            raise self.create_load_error(
                "it is a directory of safetensors; "
                "convert it to GGUF with llama.cpp's convert_hf_to_gguf.py"
                if any(path.glob("*.safetensors"))
                else "it is a directory, not a GGUF file"
            )
        if not stat.S_ISREG(file_stat.st_mode):  # Opening a FIFO could block forever.
            raise self.create_load_error("it is not a regular file")
        self.size = file_stat.st_size

    @classmethod
    def from_user_path(cls, user_path: str) -> Self:
        # Unlike Path.expanduser, this leaves "~name.gguf" unchanged if the user does not exist.
        expanded = user_path if "\0" in user_path else os.path.expanduser(user_path)  # noqa: PTH111
        return cls(Path(expanded), user_path)

    @classmethod
    def from_descriptor(cls, descriptor: int, name: str) -> Self:
        """Take ownership of `descriptor`, which is closed when the result is garbage-collected."""
        file = cls.__new__(cls)
        weakref.finalize(file, os.close, descriptor).atexit = False  # atexit handlers may read it
        cls.__init__(file, descriptors.get_descriptor_path(descriptor), name)
        file.has_own_path = False
        return file

    def read_chunk(self, offset: int, count: int) -> bytes:
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(offset)
                return file.read(count)
        except OSError as error:
            raise self.translate_os_error(error) from None

    def fingerprint(self) -> str:
        try:
            return fingerprint_file(self.path)
        except OSError as error:
            raise self.translate_os_error(error) from None

    def translate_os_error(self, error: Exception) -> LoadError:
        if isinstance(error, FileNotFoundError):
            return self.create_load_error("no such file")
        return self.create_load_error(getattr(error, "strerror", None) or "it is not a valid path")


class BufferContent(FileContent):
    def __init__(self, view: memoryview) -> None:
        if not view.c_contiguous:
            raise ArgumentError("a model buffer must be C-contiguous")
        self._view = view.cast("B") if view.nbytes else memoryview(b"")
        self.size = view.nbytes
        self.name = f"<{self.size} bytes>"

    def read_chunk(self, offset: int, count: int) -> memoryview:
        return self._view[offset : offset + count]


class FileObjectContent(FileContent):
    """A file object, read through a block cache because each read may be a network request."""

    def __init__(self, file: Readable) -> None:
        self._file = file
        self.name = _get_display_name(file)
        file.seek(0, os.SEEK_END)
        self.size = file.tell()
        self._blocks: dict[int, mmap.mmap] = {}
        self._consumed_bytes: Counter[int] = Counter()  # by block offset; capped at the block size
        self._unconsumed_bytes = self.size
        self._samples: dict[int, bytes] = {}  # fingerprint samples, by block offset
        self._on_block: Callable[[int, mmap.mmap], None] | None = None

    @contextmanager
    def observe_blocks(self, on_block: Callable[[int, mmap.mmap], None]) -> Iterator[None]:
        """Call `on_block(offset, block)` whenever a block is accessed within the context."""
        self._on_block = on_block
        try:
            yield
        finally:
            self._on_block = None

    def read_chunk(self, offset: int, count: int) -> memoryview:
        block_offset = offset % BLOCK_SIZE
        start = offset - block_offset
        block = self._get_block(start)
        if self._on_block:
            self._on_block(start, block)
        chunk = memoryview(block)[block_offset : block_offset + count]
        new_byte_count = min(len(chunk), len(block) - self._consumed_bytes[start])
        self._consumed_bytes[start] += new_byte_count
        self._unconsumed_bytes -= new_byte_count
        return chunk

    def fingerprint(self) -> str:
        starts = range(0, self.size, BLOCK_SIZE)
        for start in starts:
            if start not in self._samples and any(self._iter_sample_ranges(start)):
                self._get_block(start)
        return hash_samples(self.size, (self._samples.get(start, b"") for start in starts))

    def _iter_sample_ranges(self, start: int) -> Iterator[tuple[int, int]]:
        return iter_sample_ranges(self.size, start, min(start + BLOCK_SIZE, self.size))

    def _get_block(self, start: int) -> mmap.mmap:
        if start not in self._blocks:
            self._evict_blocks()
            self._blocks[start] = block = self._read_block(
                start, min(BLOCK_SIZE, self.size - start)
            )
            ranges = self._iter_sample_ranges(start)
            self._samples[start] = b"".join(
                block[low - start : high - start] for low, high in ranges
            )
        return self._blocks[start]

    def _evict_blocks(self) -> None:
        """Evict the most-consumed blocks until another one fits.

        llama.cpp reads tensors in size order when it repacks them, so a block that holds several
        is needed again later. The capacity follows the memory that the model has not filled yet.
        """
        capacity = min(
            (self._unconsumed_bytes + self.size // 16) // BLOCK_SIZE, _CACHED_BLOCKS_CEILING
        )
        while len(self._blocks) >= max(capacity, _CACHED_BLOCKS_FLOOR):
            del self._blocks[max(self._blocks, key=self._consumed_bytes.__getitem__)]

    def _read_block(self, offset: int, count: int) -> mmap.mmap:
        self._file.seek(offset)
        # Unlike heap memory, an anonymous mapping returns to the OS as soon as it is freed.
        block = mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
        while count:
            data = self._file.read(count)
            if not isinstance(data, bytes | bytearray | memoryview) or len(data) > count:
                raise ArgumentTypeError(f"read(n) of {self.name} must return at most n bytes")
            if not data:
                raise self.create_load_error(
                    f"it is truncated: read() reached EOF before byte {self.size}"
                )
            block.write(data)
            count -= len(data)
        return block


def wrap_file_object(file: Any) -> FileContent:
    if isinstance(file, io.TextIOBase):
        raise ArgumentTypeError('a model file object must be opened in binary mode, "rb"')
    if getattr(file, "closed", False) is True:
        raise ArgumentError("the model file object is closed")
    if isinstance(file, io.IOBase) and not file.readable():
        raise ArgumentError("the model file object is not open for reading")
    can_seek = hasattr(file, "seek") and hasattr(file, "tell")
    if not can_seek or (hasattr(file, "seekable") and not file.seekable()):
        raise ArgumentError("a model file object must be seekable; read it into bytes instead")
    # Having `fileno` is not enough: a gzip file's descriptor refers to the compressed data.
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    if type(raw) is not io.FileIO or not descriptors.supports_descriptor_paths():
        return FileObjectContent(file)
    file.flush()
    return DiskContent.from_descriptor(os.dup(file.fileno()), _get_display_name(file))


def _get_display_name(file: object) -> str:
    name = getattr(file, "name", None)
    # The name of a remote file may be a URL that contains a token.
    return name if isinstance(name, str) and "://" not in name else f"<{type(file).__name__}>"
