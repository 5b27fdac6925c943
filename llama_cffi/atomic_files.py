"""Atomic file replacement, and cleanup of the temporary files of writers that were killed.

A writer creates `.llama-cffi-<id>.lock` in the target's directory and locks it while
`.llama-cffi-<id>.partial` exists. The operating system releases the lock when the process ends,
so a lock that can be acquired identifies an abandoned pair.
"""

import errno
import os
import re
import stat
from collections.abc import Buffer, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from llama_cffi.platforms.threads import lazy_import_lock

_LOCK_NAME_PATTERN = re.compile(r"\.llama-cffi-[0-9a-f]{16}\.lock")
_PRIVATE_MODE = 0o600


def write_atomically(path: Path, chunks: Iterable[Buffer], *, private: bool = False) -> None:
    """Replace `path` with the concatenation of `chunks`. See `replace_atomically`."""
    with replace_atomically(path, private=private) as partial_path, partial_path.open("wb") as file:
        file.writelines(chunks)


@contextmanager
def replace_atomically(
    path: Path, *, private: bool = False, follow_symlinks: bool = True
) -> Iterator[Path]:
    """Yield an empty temporary file, then fsync it and rename it to `path` if the block succeeds.

    The result has mode 0600 if `private`, otherwise the mode of the file that it replaces. If
    `path` is a symlink, its target is replaced, or the link itself if `follow_symlinks` is False.
    Raises `OSError`, and leaves `path` unchanged, on any failure.
    """
    target = path.resolve() if follow_symlinks else path.absolute()
    existing_mode = _get_replaceable_mode(target)
    mode = _PRIVATE_MODE if private else existing_mode
    remove_abandoned_files(target.parent)
    with _reserve_partial_path(target.parent) as partial_path:
        partial_path.touch(0o666 if mode is None else _PRIVATE_MODE, exist_ok=False)
        yield partial_path
        with partial_path.open("r+b") as file:  # Windows requires write access for fsync.
            os.fsync(file.fileno())
        if mode not in (None, _PRIVATE_MODE):
            partial_path.chmod(mode)
        partial_path.replace(target)


def remove_abandoned_files(directory: Path) -> None:
    """Delete the temporary files in `directory` whose writer no longer runs. Never raises."""
    with suppress(OSError):
        # Path.iterdir is several times slower on a large directory.
        for name in filter(_LOCK_NAME_PATTERN.fullmatch, os.listdir(directory)):  # noqa: PTH208
            _remove_if_abandoned(directory / name)


def _lock_file(file: FileIO, *, blocking: bool) -> bool:
    with lazy_import_lock:
        import decimal  # noqa: F401  on Python 3.15, filelock would import it during the call

        from filelock import lock_descriptor

    return lock_descriptor(file.fileno(), blocking=blocking)


def _remove_if_abandoned(lock_path: Path) -> None:
    with suppress(OSError):  # It belongs to another user, or its writer has just finished.
        with lock_path.open("r+b", buffering=0) as lock_file:
            if not _lock_file(lock_file, blocking=False):
                return
            lock_path.with_suffix(".partial").unlink(missing_ok=True)
        lock_path.unlink()


@contextmanager
def _reserve_partial_path(directory: Path) -> Iterator[Path]:
    lock_path = directory / f".llama-cffi-{os.urandom(8).hex()}.lock"
    partial_path = lock_path.with_suffix(".partial")
    try:
        with lock_path.open("xb", buffering=0) as lock_file:
            # On a file system without locks, `_remove_if_abandoned` fails too and deletes nothing.
            with suppress(OSError):
                _lock_file(lock_file, blocking=True)
            try:
                yield partial_path
            finally:
                partial_path.unlink(missing_ok=True)
    finally:
        with suppress(OSError):
            lock_path.unlink()


def _get_replaceable_mode(target: Path) -> int | None:
    """Return the permission bits of `target`, or None if it is absent or a symlink."""
    try:
        mode = target.lstat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISLNK(mode):
        return None
    # A rename would replace a device node, and ignores the target's own permissions.
    if not stat.S_ISREG(mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise OSError(code, "Not a regular file", str(target))
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(target))
    return stat.S_IMODE(mode)
