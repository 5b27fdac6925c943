"""The storage tier on disk: a file for each entry, in a directory that processes can share.

Format version 1: the magic, the key, then as little-endian integers the sizes of the tokens and
the state (uint64) and the CRC-32 of each (uint32). The tokens follow as JSON, then the state.
"""

import json
import logging
import os
import struct
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from llama_cffi.atomic_files import remove_abandoned_files, write_atomically
from llama_cffi.errors import ArgumentError
from llama_cffi.platforms.threads import start_thread

_VERSION = 1
_MAGIC = b"LLAMAKV1"
_HEADER = struct.Struct("<8s32sQQII")
_ENTRY_PATTERN = "[0-9a-f]" * 2 + "/" + "[0-9a-f]" * 62 + ".kv"
_WRITE_QUEUE_BYTES = 2**31  # entries are dropped while the disk is this far behind
# Other processes' writes are noticed by a scan, after each such share of the capacity is written.
_SCAN_INTERVAL_SHARE = 1 / 16

_logger = logging.getLogger("llama_cffi.kv_cache")


class DiskTier:
    """Reads happen on the calling thread, and writes on a background thread."""

    def __init__(self, directory: Path, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._directory = _create_private_directory(directory)
        self._pending_entries: dict[bytes, tuple[list[int], memoryview]] = {}
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._bytes_until_scan = 0.0
        self._writer = threading.Thread(target=self._run_tasks, name="llama-cffi-kv", daemon=True)
        start_thread(self._writer)

    def get_tokens(self, key: bytes) -> list[int] | None:
        entry = self._pending_entries.get(key) or self._read_entry(key, with_state=False)
        return entry[0] if entry else None

    def get_state(self, key: bytes, tokens: list[int]) -> memoryview | None:
        entry = self._pending_entries.get(key) or self._read_entry(key, with_state=True)
        return entry[1] if entry and entry[0] == tokens else None

    def put(self, key: bytes, tokens: list[int], state: memoryview) -> bool:
        pending_bytes = sum(each.nbytes for _, each in self._pending_entries.copy().values())
        if pending_bytes > _WRITE_QUEUE_BYTES or state.nbytes > self.capacity_bytes:
            return False
        self._pending_entries[key] = tokens, state
        self._tasks.put(partial(self._write_entry, key, tokens, state))
        return True

    def mark_used(self, keys: Sequence[bytes]) -> None:
        if keys:
            self._tasks.put(partial(self._touch_entries, keys))

    def flush(self) -> None:
        """Wait until the queued entries are written."""
        flushed = threading.Event()
        self._tasks.put(flushed.set)
        flushed.wait()

    def close(self) -> None:
        self._tasks.put(None)
        self._writer.join()

    def _get_path(self, key: bytes) -> Path:
        return self._directory / key[:1].hex() / f"{key[1:].hex()}.kv"

    def _read_entry(self, key: bytes, *, with_state: bool) -> tuple[list[int], memoryview] | None:
        """Return None for a missing entry. A corrupt one is deleted, so that it is rewritten."""
        path = self._get_path(key)
        try:
            return _parse_entry(path, key, with_state=with_state)
        except ValueError, struct.error:
            with suppress(OSError):
                path.unlink()
        except OSError, MemoryError:
            pass
        return None

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except OSError as error:
                _logger.warning("cannot update the prefix cache in %s: %s", self._directory, error)
            del task  # it holds a state

    def _write_entry(self, key: bytes, tokens: list[int], state: memoryview) -> None:
        try:
            text = json.dumps(tokens, separators=(",", ":")).encode()
            sizes, checksums = (len(text), state.nbytes), (zlib.crc32(text), zlib.crc32(state))
            size = _HEADER.size + sum(sizes)
            if size > self._bytes_until_scan:
                self._evict_oldest_entries(size)
            self._bytes_until_scan -= size
            path = self._get_path(key)
            self._directory.mkdir(0o700, parents=True, exist_ok=True)  # users may delete it
            path.parent.mkdir(0o700, exist_ok=True)
            header = _HEADER.pack(_MAGIC, key, *sizes, *checksums)
            write_atomically(path, [header, text, state], private=True)
        finally:
            self._pending_entries.pop(key, None)

    def _touch_entries(self, keys: Sequence[bytes]) -> None:
        now = time.time_ns()
        for index, key in enumerate(keys):
            with suppress(FileNotFoundError):
                os.utime(self._get_path(key), ns=(now, now - index * 1000))

    def _evict_oldest_entries(self, required_bytes: int) -> None:
        """Delete entries until `required_bytes` fit, or the writes until the next scan do."""
        self._bytes_until_scan = max(required_bytes, self.capacity_bytes * _SCAN_INTERVAL_SHARE)
        for subdirectory in self._directory.glob("[0-9a-f][0-9a-f]"):
            remove_abandoned_files(subdirectory)
        entries = []
        for path in self._directory.glob(_ENTRY_PATTERN):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        used_bytes = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used_bytes + self._bytes_until_scan <= self.capacity_bytes:
                break
            path.unlink(missing_ok=True)
            used_bytes -= size


def _parse_entry(path: Path, key: bytes, *, with_state: bool) -> tuple[list[int], memoryview]:
    with path.open("rb") as file:
        header = _HEADER.unpack(file.read(_HEADER.size))
        magic, stored_key, text_size, state_size, text_checksum, state_checksum = header
        expected_size = _HEADER.size + text_size + state_size
        if (magic, stored_key, os.fstat(file.fileno()).st_size) != (_MAGIC, key, expected_size):
            raise ValueError("the header does not match the file")
        if zlib.crc32(text := file.read(text_size)) != text_checksum:
            raise ValueError("the tokens are corrupt")
        state = np.empty(state_size if with_state else 0, np.uint8).data
        if with_state and (file.readinto(state), zlib.crc32(state)) != (state_size, state_checksum):
            raise ValueError("the state is corrupt")
        return json.loads(text), state


def _create_private_directory(parent: Path) -> Path:
    """Entries reveal prompts, and llama.cpp trusts their contents, so only the owner has access."""
    directory = parent.absolute() / f"kv-v{_VERSION}"
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        directory.chmod(0o700)  # fails if another user owns it
    except OSError as error:
        raise ArgumentError(
            f"cannot use prefix_cache_directory={str(parent)!r}: {error.strerror}"
        ) from None
    return directory
