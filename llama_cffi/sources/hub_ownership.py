"""Records of what we download into the Hub's shared cache, so that we delete nothing else.

Each record is one JSON file. It is written before a download starts, to identify the temporary
file if the process is killed, or after a download has created its file.
"""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from llama_cffi.atomic_files import remove_abandoned_files, write_atomically
from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.sources.cache_entry import CacheEntry, get_cache_root


@dataclass(frozen=True)
class HubDownloadRecord:
    entry_id: str
    hub_cache: str
    path: str  # in a snapshot directory
    etag: str
    mtime_ns: int | None = None  # of `path` itself, not of its blob; None until it is complete

    def write(self) -> Path:
        _get_directory().mkdir(exist_ok=True)
        record_path = _get_directory() / f"{os.urandom(8).hex()}.json"
        write_atomically(record_path, [json.dumps(asdict(self)).encode()])
        return record_path

    @contextmanager
    def mark_in_progress(self) -> Iterator[None]:
        record_path = self.write()
        try:
            yield
        finally:
            record_path.unlink(missing_ok=True)

    def is_file_ours(self) -> bool:
        """Return False if the file was deleted, or deleted and downloaded by another program."""
        with suppress(FileNotFoundError):
            return Path(self.path).lstat().st_mtime_ns == self.mtime_ns
        return False

    def is_orphaned(self) -> bool:
        return not CacheEntry(self.entry_id).directory.exists()


def delete_unused_downloads(used_paths: Collection[Path]) -> int:
    """Delete our files whose cache entry is gone, except `used_paths`. Return the bytes freed."""
    remove_abandoned_files(_get_directory())
    unused = {
        record_path: record
        for record_path, record in _read_records().items()
        if record.mtime_ns is not None
        and record.is_orphaned()
        and Path(record.path) not in used_paths
    }
    get_cache = attrgetter("hub_cache")
    owned = sorted(filter(HubDownloadRecord.is_file_ours, unused.values()), key=get_cache)
    freed_bytes = sum(
        delete_hub_files(hub_cache, {Path(record.path) for record in records})
        for hub_cache, records in groupby(owned, get_cache)
    )
    for record_path, record in unused.items():
        if not record.is_file_ours():  # If the deletion failed, the next call tries again.
            record_path.unlink(missing_ok=True)
    return freed_bytes


def delete_hub_files(hub_cache: str, paths: Collection[Path]) -> int:
    """Delete snapshot files, and the blobs that no other file uses. Return the bytes freed."""
    with lazy_import_lock:
        from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir(hub_cache)
    files = (file for repo in cache.repos for revision in repo.revisions for file in revision.files)
    deletion = cache.delete_files(*(file for file in files if file.file_path in paths))
    deletion.execute()
    return deletion.expected_freed_size


def delete_abandoned_downloads() -> int:
    """Delete the temporary files of our downloads that were killed. Return the bytes freed."""
    freed_bytes = 0
    for record_path, record in _read_records().items():
        if record.mtime_ns is None:
            with suppress(OSError):  # This includes the lock's timeout, if a download is running.
                sizes = _delete_incomplete_files(record)
                freed_bytes += sum(sizes)
                if sizes or record.is_orphaned():
                    record_path.unlink(missing_ok=True)
    return freed_bytes


def _delete_incomplete_files(record: HubDownloadRecord) -> list[int]:
    with lazy_import_lock:
        from filelock import FileLock
        from huggingface_hub import scan_cache_dir

    if not Path(record.hub_cache).is_dir():
        return []
    # The client never resumes a file with a random infix. Its older versions resume those without.
    name_pattern = re.compile(rf"{re.escape(record.etag)}\.[0-9a-f]+\.incomplete")
    sizes = []
    for file in scan_cache_dir(record.hub_cache).incomplete_files:
        repo_directory = file.file_path.parents[1]
        is_same_repo = Path(record.path).is_relative_to(repo_directory)
        if is_same_repo and name_pattern.fullmatch(file.file_path.name):
            # Every client holds this lock while it downloads the blob. There is no API for it.
            lock_path = Path(record.hub_cache, ".locks", repo_directory.name, f"{record.etag}.lock")
            with FileLock(lock_path, blocking=False, fallback_to_soft=False):
                file.file_path.unlink()
            sizes.append(file.size_on_disk)
    return sizes


def _read_records() -> dict[Path, HubDownloadRecord]:
    records = {}
    for record_path in _get_directory().glob("*.json"):
        with suppress(OSError, TypeError, ValueError):
            records[record_path] = HubDownloadRecord(**json.loads(record_path.read_bytes()))
    return records


def _get_directory() -> Path:
    return get_cache_root() / "hub-downloads"
