"""Cache directories that are populated once and published atomically."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from build_support import BuildError, print_status
from llama_cffi.sources.cache_directory import get_cache_directory


def ensure_cache_directory(kind: str, key: str, populate: Callable[[Path], None]) -> Path:
    """Return the directory for `key`. On a miss, `populate` first fills an empty directory."""
    directory = get_cache_directory() / kind / key
    if directory.exists():
        return directory
    with _acquire_lock(directory):
        if not directory.exists():
            partial = Path(f"{directory}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                populate(partial)
                partial.rename(directory)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return directory


def _acquire_lock(directory: Path) -> AbstractContextManager[object]:
    lock = FileLock(f"{directory}.lock")
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        return lock.acquire(blocking=False)
    except Timeout:
        print_status(f"waiting for another process to finish {directory}")
        return lock.acquire()
    except OSError as error:
        raise BuildError(
            f"Cannot write to the cache: {error}. Set LLAMA_CFFI_CACHE to a writable directory."
        ) from error


def compute_cache_key(parts: Iterable[str | bytes]) -> str:
    """Return a 16-digit hexadecimal hash of `parts`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()[:16]
