"""Paths for file descriptors and in-memory files, since much of llama.cpp accepts only a path."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llama_cffi.platforms.threads import lazy_import_lock

_MFD_CLOEXEC = 1


def supports_descriptor_paths() -> bool:
    """Return True on Linux. On macOS, /dev/fd/N shares its file offset with descriptor N."""
    return sys.platform == "linux"


def get_descriptor_path(descriptor: int) -> Path:
    """Return a path that reopens the file of `descriptor` with an independent file offset."""
    assert supports_descriptor_paths()
    return Path(f"/proc/self/fd/{descriptor}")


@contextmanager
def create_temporary_file() -> Iterator[Path]:
    """Yield a path that is valid within the block: in memory on Linux, on disk elsewhere."""
    if sys.platform == "linux":
        with lazy_import_lock:
            import ctypes

        # Python lacks os.memfd_create if it was built against an old glibc, as conda's is.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"llama-cffi", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        with os.fdopen(descriptor, "rb"):
            yield get_descriptor_path(descriptor)
    else:
        with lazy_import_lock:
            from tempfile import TemporaryDirectory

        with TemporaryDirectory(prefix="llama-cffi-") as directory:
            yield Path(directory, "copy")


@contextmanager
def share_with_subprocess(path: Path) -> Iterator[tuple[Path, list[int]]]:
    """Yield a path to the file that a subprocess can open, and the descriptors it must inherit."""
    # `path` may be a descriptor path, which is valid only in this process.
    if sys.platform == "linux":
        with lazy_import_lock:
            import fcntl

        with path.open("rb") as file:  # 0 to 2 are the standard streams of the subprocess
            descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)
        try:
            yield get_descriptor_path(descriptor), [descriptor]
        finally:
            os.close(descriptor)
    else:
        yield path, []
