"""The model cache on disk: one directory per source, committed by writing its record."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from llama_cffi.atomic_files import write_atomically
from llama_cffi.errors import DownloadError
from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.sources.cache_directory import get_cache_directory

# Increment when the layout or the converter's output changes, so that old files are not reused.
_LAYOUT_VERSION = "v1"
_RECORD_NAME = "record.json"


@dataclass(frozen=True)
class CachedFile:
    path: Path
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        """Return the size and SHA-256 of the file at `path`."""
        with path.open("rb") as file:
            return cls(path, path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())

    def problem(self, *, thorough: bool = False) -> str | None:
        """Describe a size mismatch or, if `thorough`, a hash mismatch. None means valid."""
        try:
            if (size := self.path.stat().st_size) != self.size:
                return f"{self.path.name} has {size:,} bytes, not {self.size:,}"
            if thorough and CachedFile.of(self.path) != self:
                return f"{self.path.name} has changed since it was downloaded"
        except OSError as error:
            return f"{self.path.name} cannot be read: {error.strerror}"
        return None


@dataclass(frozen=True)
class CachedModel:
    """A model in the cache. It is path-like, with the path of its first shard."""

    id: str
    name: str
    files: tuple[CachedFile, ...]

    @property
    def path(self) -> Path:
        return self.files[0].path

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def problem(self, *, thorough: bool = False) -> str | None:
        """Describe the first file with a wrong size or, if `thorough`, hash. None means valid."""
        return next(filter(None, (file.problem(thorough=thorough) for file in self.files)), None)

    def __fspath__(self) -> str:
        return str(self.path)


class CacheEntry:
    """The cache directory of one source, which may not contain a model yet."""

    def __init__(self, entry_id: str) -> None:
        self.id = entry_id
        self.directory = get_cache_root() / entry_id
        self.partial_directory = self.directory / "partial"

    @classmethod
    def from_identity(cls, identity: str) -> CacheEntry:
        return cls(hashlib.sha256(identity.encode()).hexdigest()[:16])

    @classmethod
    def list_all(cls) -> list[CacheEntry]:
        return [cls(path.name) for path in sorted(get_cache_root().glob("[0-9a-f]" * 16))]

    def read_record(self) -> CachedModel | None:
        try:
            record = json.loads((self.directory / _RECORD_NAME).read_bytes())
            files = tuple(
                CachedFile(self.directory / path, int(size), str(sha256))
                for path, size, sha256 in record["files"]
            )
            return CachedModel(self.id, str(record["name"]), files) if files else None
        except OSError, KeyError, TypeError, ValueError:
            return None

    def move_files_in(self, files: list[CachedFile], names: list[str]) -> list[CachedFile]:
        """Move complete files to a new subdirectory, so that the current record stays valid."""
        version = hashlib.sha256("".join(file.sha256 for file in files).encode()).hexdigest()
        (subdirectory := self.directory / version[:8]).mkdir(exist_ok=True)
        return [
            CachedFile(file.path.replace(subdirectory / name), file.size, file.sha256)
            for file, name in zip(files, names, strict=True)
        ]

    def write_record(self, name: str, files: list[CachedFile]) -> CachedModel:
        """Commit the model atomically, then delete the files of the previous version."""
        rows = [(str(self._make_relative(file.path)), file.size, file.sha256) for file in files]
        record = json.dumps({"name": name, "files": rows})
        write_atomically(self.directory / _RECORD_NAME, [record.encode()])
        for subdirectory in self.directory.iterdir():
            if subdirectory.is_dir() and subdirectory != files[0].path.parent:
                shutil.rmtree(subdirectory)
        return CachedModel(self.id, name, tuple(files))

    def delete(self) -> int:
        """Delete the entry's directory, after any download into it ends. Return the bytes freed."""
        with self.lock():
            if not self.directory.exists():
                return 0
            size = sum(path.lstat().st_size for path in self.directory.rglob("*") if path.is_file())
            # The record goes first, so that an interrupt cannot leave it without its files.
            (self.directory / _RECORD_NAME).unlink(missing_ok=True)
            shutil.rmtree(self.directory)
            return size

    @contextmanager
    def lock(self, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Hold the entry's lock against other threads and processes. Polls `on_wait` meanwhile."""
        with lazy_import_lock:
            from filelock import FileLock, Timeout

        with translate_storage_errors():
            get_cache_root().mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.directory.with_suffix(".lock"))
        try:
            with translate_storage_errors():
                while not lock.is_locked:
                    try:
                        lock.acquire(timeout=0.1)
                    except Timeout:
                        on_wait()
            yield
        finally:
            lock.release()

    def _make_relative(self, path: Path) -> Path:
        """Make a path inside the entry relative, so that the cache can be moved."""
        return path.relative_to(self.directory) if path.is_relative_to(self.directory) else path


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Convert `OSError` to a `DownloadError` that names the cache's environment variables."""
    try:
        yield
    except OSError as error:
        raise DownloadError(
            f"cannot store the model ({error.strerror or error}); "
            "free some space, or set LLAMA_CFFI_CACHE and HF_HOME to writable directories"
        ) from error


def get_cache_root() -> Path:
    return get_cache_directory() / "models" / _LAYOUT_VERSION
