"""A resolved source: the shards of one model, in order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from llama_cffi.errors import ArgumentTypeError
from llama_cffi.platforms import descriptors
from llama_cffi.sources.content import DiskContent, FileContent
from llama_cffi.sources.fingerprint import combine_shard_hashes
from llama_cffi.sources.header import check_magic, check_not_truncated, read_header
from llama_cffi.sources.shards import MergedShards, list_shard_names, sort_shards


class ModelFiles:
    """The shards of one model, in order. It is a source, and path-like if `path` is set."""

    def __init__(self, shards: Sequence[FileContent]) -> None:
        for shard in shards:
            check_magic(shard)
        self.shards = list(shards)
        first = shards[0]
        self.name = first.name
        self.path = first.path if isinstance(first, DiskContent) and first.has_own_path else None

    @classmethod
    def from_any_shard(cls, file: DiskContent) -> Self:
        """Return `file`, with the other shards in its directory if it has a shard's name."""
        paths = list_shard_paths(file.path)
        for number, path in enumerate(paths, 1):
            if not path.exists():
                if read_header(file).shard_number_and_count[1] == 1:  # not actually split
                    return cls([file])
                raise file.create_load_error(
                    f"shard {number} of {len(paths)} is missing: {path.name!r}"
                )
        return cls([file] if len(paths) == 1 else [DiskContent(path) for path in paths])

    @property
    def disk_shards(self) -> list[DiskContent] | None:
        """The shards if llama.cpp can open all of them by path, otherwise None."""
        files = [shard for shard in self.shards if isinstance(shard, DiskContent)]
        if len(files) < len(self.shards):
            return None
        can_open = descriptors.supports_descriptor_paths() or has_standard_shard_paths(files)
        return files if can_open else None

    def merge_shards(self) -> FileContent:
        return self.shards[0] if len(self.shards) == 1 else MergedShards(self.shards)

    @contextmanager
    def one_path(self) -> Iterator[Path]:
        """Yield a path from which llama.cpp can load all shards, copying them if necessary."""
        if (files := self.disk_shards) and has_standard_shard_paths(files):
            yield files[0].path
            return
        merged = self.merge_shards()
        with descriptors.create_temporary_file() as copy_path:
            with copy_path.open("wb") as file:
                file.writelines(merged.iter_chunks(0, merged.size))
            yield copy_path

    def fingerprint(self) -> str:
        """Return the legacy sampled hash of all shards, to compare with version 1 data."""
        return combine_shard_hashes([shard.fingerprint() for shard in self.shards])

    def check(self) -> None:
        """Raise `LoadError` if a shard is corrupt, truncated or missing."""
        for shard in self.shards:
            check_not_truncated(shard, read_header(shard))
        sort_shards(self.shards)

    def __fspath__(self) -> str:
        if not self.path:
            raise ArgumentTypeError(f"{self.name} has no path")
        return str(self.path)

    def __repr__(self) -> str:
        return f"<ModelFiles {self.name!r}>"


def has_standard_shard_paths(files: Sequence[DiskContent]) -> bool:
    """Return True if llama.cpp can derive every shard's path from the first one."""
    return len(files) == 1 or [file.path for file in files] == list_shard_paths(files[0].path)


def list_shard_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in list_shard_names(path.name)]
