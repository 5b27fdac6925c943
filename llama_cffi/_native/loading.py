"""Passes a model's files to llama.cpp by the method that copies the least data."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from llama_cffi._native import Pointer, ffi, lib, log, shutdown
from llama_cffi.errors import LoadError
from llama_cffi.platforms import descriptors
from llama_cffi.platforms.shutdown import is_shutting_down
from llama_cffi.sources import ModelFiles
from llama_cffi.sources.content import DiskContent, FileContent
from llama_cffi.sources.files import has_standard_shard_paths
from llama_cffi.sources.header import read_header


@contextmanager
def suppress_disabled_debug_log() -> Iterator[None]:
    """Drop disabled debug messages in C: a load logs thousands, and callbacks are slow."""
    lib.shim_drop_debug_log(not log.logger.isEnabledFor(logging.DEBUG))
    try:
        yield
    finally:
        lib.shim_drop_debug_log(False)


def load_model(files: ModelFiles, params: Pointer) -> Pointer:
    """Return the model or NULL. Call it inside `log.capture_log`, which re-raises read errors."""
    shards = files.disk_shards
    if not shards:
        return _load_stream(files.merge_shards(), params)
    if has_standard_shard_paths(shards):
        return lib.shim_load_model(os.fsencode(shards[0].path), params)
    return _load_shards(shards, params)


def make_load_error(files: ModelFiles, reason: str) -> LoadError:
    """Return the error for a failed load: a cause found in the headers, or else `reason`."""
    try:
        files.check()
    except LoadError as error:
        return error
    first_shard = files.shards[0]
    metadata = read_header(first_shard).metadata
    if metadata.get("general.architecture") == "clip":
        return first_shard.create_load_error("it is a projector, not a model; give it as mmproj")
    if metadata.get("general.type") == "adapter":
        return first_shard.create_load_error("it is an adapter, not a model; give it to load_lora")
    if match := re.search(r"unknown model architecture: '.*?'", reason):
        return first_shard.create_load_error(match[0])
    return first_shard.create_load_error(reason)


def _load_shards(shards: list[DiskContent], params: Pointer) -> Pointer:
    """Load by descriptor, since llama.cpp interprets file names that look like shard names."""
    with ExitStack() as open_files:
        files = [open_files.enter_context(shard.path.open("rb")) for shard in shards]
        paths = [descriptors.get_descriptor_path(file.fileno()) for file in files]
        c_paths = [ffi.new("char[]", os.fsencode(path)) for path in paths]
        return lib.shim_load_shards(c_paths, len(c_paths), params)


def _load_stream(content: FileContent, params: Pointer) -> Pointer:
    def read_chunk(_: Pointer, output: Pointer, offset: int, count: int) -> int:
        if log.has_callback_error() or is_shutting_down():
            return 0
        with shutdown.mark_user_code():
            chunk = content.read_chunk(offset, count)
        ffi.memmove(output, chunk, len(chunk))
        return len(chunk)

    # mmap and lazy tensor loading both require a file descriptor.
    use_mlock = params.load_mode in (lib.LLAMA_LOAD_MODE_MLOCK, lib.LLAMA_LOAD_MODE_MMAP_MLOCK)
    params.load_mode = lib.LLAMA_LOAD_MODE_MLOCK if use_mlock else lib.LLAMA_LOAD_MODE_NONE
    params.lazy_mode = lib.LLAMA_LAZY_MODE_OFF
    callback = ffi.callback(
        "gguf_reader_callback_t", read_chunk, error=0, onerror=log.store_callback_error
    )
    stream = lib.shim_open_stream(callback, content.size)
    if not stream:
        return ffi.NULL
    try:
        return lib.shim_load_stream(stream, params)
    finally:
        lib.shim_close_stream(stream)
