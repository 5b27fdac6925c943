"""Content hashes cached on disk, keyed by a file's device, inode, size and timestamps."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from llama_cffi.atomic_files import remove_abandoned_files, write_atomically
from llama_cffi.sources.cache_directory import get_cache_directory

_MIN_CACHED_FILE_BYTES = 2**24  # A smaller file is hashed faster than an entry is written.
_TIMESTAMP_RESOLUTION_NS = 50_000_000  # above the kernel's clock tick


def read_cached_hash(file_stat: os.stat_result) -> str | None:
    """Return the hash stored for the file, or None if the entry is missing or corrupt."""
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", text := _get_entry_path(file_stat).read_text("utf-8")):
            return text
    return None


def is_cacheable(file_stat: os.stat_result) -> bool:
    """Return True if the file is large, and any write from now on will change its ctime."""
    # Whole seconds indicate coarse timestamps, or an image format that sets them to a constant.
    has_precise_ctime = file_stat.st_ctime_ns % 10**9 != 0
    is_settled = time.time_ns() - file_stat.st_ctime_ns >= _TIMESTAMP_RESOLUTION_NS
    return file_stat.st_size >= _MIN_CACHED_FILE_BYTES and has_precise_ctime and is_settled


def write_cached_hash(file_stat: os.stat_result, content_hash: str) -> None:
    """Store the hash. If the cache is not writable, the next process computes it again."""
    path = _get_entry_path(file_stat)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, [content_hash.encode()])


def clear_cached_hashes() -> None:
    remove_abandoned_files(_get_directory())
    for path in _get_directory().glob("*.hash"):
        with suppress(OSError):
            path.unlink()


def _get_entry_path(file_stat: os.stat_result) -> Path:
    # Programs can restore the mtime after a write, but not the ctime.
    timestamps = file_stat.st_mtime_ns, file_stat.st_ctime_ns
    fields = file_stat.st_dev, file_stat.st_ino, file_stat.st_size, *timestamps
    return _get_directory() / f"{'-'.join(f'{field:x}' for field in fields)}.hash"


def _get_directory() -> Path:
    return get_cache_directory() / "hashes" / "v1"
