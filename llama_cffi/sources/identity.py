"""The identity of the bytes that a model was loaded from, whatever happens to its files later."""

import os
import weakref
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from typing import Self

from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.sources import hash_cache
from llama_cffi.sources.block_hasher import BlockHasher
from llama_cffi.sources.content import DiskContent, FileContent, FileObjectContent
from llama_cffi.sources.files import ModelFiles
from llama_cffi.sources.fingerprint import combine_shard_hashes


class ModelIdentity:
    """Load `files` inside `with ModelIdentity(files)`, and read the hashes afterwards.

    A shard on disk is kept open and hashed on first use. A buffer or a file object may not be
    available later, so it is hashed on other cores during the load, and then released.
    """

    def __init__(self, files: ModelFiles) -> None:
        self._files: ModelFiles | None = files
        self._open_shards: dict[int, _OpenShard] = {}  # by shard index, as are the next three
        self._hashers: dict[int, tuple[FileContent, BlockHasher]] = {}
        self._hashes: dict[int, str] = {}
        self._fingerprints: dict[int, str] = {}
        self._shard_indexes = range(len(files.shards))

    def __enter__(self) -> Self:
        assert self._files
        with ExitStack() as cleanup:
            for index, shard in enumerate(self._files.shards):
                if isinstance(shard, DiskContent):
                    self._open_shards[index] = _OpenShard(shard)
                    continue
                hasher = cleanup.enter_context(closing(BlockHasher(shard)))
                self._hashers[index] = shard, hasher
                hasher.start()
                if isinstance(shard, FileObjectContent):
                    cleanup.enter_context(shard.observe_blocks(hasher.submit_block))
                else:
                    hasher.submit_views()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        hashers, self._hashers = self._hashers, {}
        if not (self._files and self._files.disk_shards):
            self._files = None
        with self._cleanup:
            if error_type:
                self.close()
                return
            for index, (shard, hasher) in hashers.items():
                self._hashes[index] = hasher.finish()
                self._fingerprints[index] = shard.fingerprint()
            for open_shard in self._open_shards.values():
                open_shard.check_not_replaced()

    @cached_property
    def content_hash(self) -> str:
        """A hash of every byte of every shard, the same for every kind of source."""
        return combine_shard_hashes(
            [
                self._hashes.get(index) or self._open_shards[index].compute_content_hash()
                for index in self._shard_indexes
            ]
        )

    @cached_property
    def legacy_fingerprint(self) -> str:
        """The sampled hash that version 1 of the saved sequence and batch formats stores."""
        return combine_shard_hashes(
            [
                self._fingerprints.get(index) or self._open_shards[index].fingerprint()
                for index in self._shard_indexes
            ]
        )

    def get_open_shards(self) -> list[FileContent] | None:
        """Return the shards as they were loaded, or None unless all of them are on disk."""
        if len(self._open_shards) < len(self._shard_indexes):
            return None
        return list(self._open_shards.values())

    def get_unchanged_files(self) -> ModelFiles | None:
        """Return the files if llama.cpp would load the same bytes from their paths again."""
        is_unchanged = all(shard.is_at_original_path() for shard in self._open_shards.values())
        return self._files if is_unchanged else None

    def close(self) -> None:
        """Close the shards. Hashes that were already read remain available."""
        self._files = None
        for shard in self._open_shards.values():
            shard.close()


def compute_content_hash(files: ModelFiles) -> str:
    """Return the `content_hash` that a model loaded from `files` would have."""
    with closing(ModelIdentity(files)) as identity:
        with identity:
            pass
        return identity.content_hash


class _OpenShard(FileContent):
    """A file read through one descriptor, which a later rename or deletion does not affect."""

    def __init__(self, shard: DiskContent) -> None:
        self.name, self._path = shard.name, shard.path
        try:
            self._file = shard.path.open("rb", buffering=0)
        except OSError as error:
            raise shard.translate_os_error(error) from None
        # Not at exit, when an atexit handler may still save a sequence.
        weakref.finalize(self, self._file.close).atexit = False
        self._lock = InterruptSafeLock()  # for the file position
        self._initial_stat = os.fstat(self._file.fileno())
        self.size = self._initial_stat.st_size

    def read_chunk(self, offset: int, count: int) -> bytes:
        try:
            with self._lock:
                self._file.seek(offset)
                chunk = self._file.read(count)
                file_stat = os.fstat(self._file.fileno())
        except (OSError, ValueError) as error:
            raise self.create_load_error(f"it can no longer be read ({error})") from None
        if not self._matches(file_stat):
            raise self.create_load_error("it has changed since it was loaded; load it again")
        return chunk

    def compute_content_hash(self) -> str:
        if content_hash := hash_cache.read_cached_hash(self._initial_stat):
            return content_hash
        is_cacheable = hash_cache.is_cacheable(self._initial_stat)
        with closing(BlockHasher(self)) as hasher:
            hasher.start()
            content_hash = hasher.finish()
        if is_cacheable:
            hash_cache.write_cached_hash(self._initial_stat, content_hash)
        return content_hash

    def check_not_replaced(self) -> None:
        """Raise if the path now names another file, since llama.cpp may have opened either."""
        with suppress(OSError):
            if not self._matches(self._path.stat()):
                raise self.create_load_error("it changed while it was being loaded; load it again")

    def is_at_original_path(self) -> bool:
        with suppress(OSError):
            return self._matches(self._path.stat())
        return False

    def close(self) -> None:
        self._file.close()

    def _matches(self, file_stat: os.stat_result) -> bool:
        """Compare the inode, size and mtime. A rename or chmod changes the ctime, so ignore it."""
        initial = self._initial_stat
        return (
            os.path.samestat(file_stat, initial)
            and file_stat.st_size == initial.st_size
            and file_stat.st_mtime_ns == initial.st_mtime_ns
        )
