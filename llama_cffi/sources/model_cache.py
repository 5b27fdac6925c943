"""The model cache's public operations: download, list, validate and remove."""

import threading
from dataclasses import dataclass
from pathlib import Path

from llama_cffi import checks
from llama_cffi.errors import ArgumentError, DownloadError
from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.sources import hub_ownership
from llama_cffi.sources.cache_entry import CachedModel, CacheEntry, translate_storage_errors
from llama_cffi.sources.file_roles import get_file_role
from llama_cffi.sources.hash_cache import clear_cached_hashes
from llama_cffi.sources.remote import HuggingFace, Remote, Url, parse_remote
from llama_cffi.sources.transfer import DownloadProgress, DownloadRunner, is_offline

type CacheName = str | Remote | CachedModel


@dataclass(frozen=True)
class RemovalResult:
    """What `remove` or `clear` did."""

    freed_bytes: int
    kept_paths: tuple[Path, ...]  # the models' files that were left in the Hub's shared cache


def pull(
    source: str | Remote | None = None,
    *,
    refresh: bool = False,
    progress: DownloadProgress | None = None,
    cancel: threading.Event | None = None,
    parallel: int = 3,
    retries: int = 5,
    timeout: float = 30.0,
) -> CachedModel:
    """Return the cached model, downloading it first if it is missing or `refresh` is True.

    `progress(loaded, total)` counts bytes over all files, and runs on the calling thread.
    """
    runner = DownloadRunner(progress, cancel, parallel, retries, timeout)
    remote = parse_remote(source)
    if not remote:
        raise ArgumentError("only a URL or a name such as hf:owner/repo can be pulled")
    entry = CacheEntry.from_identity(remote.identity)
    if not checks.require_bool("refresh", refresh) and (model := _read_valid_model(entry, remote)):
        return model
    if is_offline() and (refresh or isinstance(remote, Url)):
        cache_miss = "" if refresh else "it is not in the cache, and "
        raise DownloadError(f"cannot download {remote.name}: {cache_miss}offline mode is on")
    with entry.lock(runner.raise_if_cancelled):
        # The lock's previous holder may have downloaded it.
        if not refresh and (model := _read_valid_model(entry, remote)):
            return model
        # These modules are slow to import, and a cache hit needs neither.
        if isinstance(remote, Url):
            with lazy_import_lock:
                from llama_cffi.sources import web

            files = web.download_model(remote, entry, runner)
        else:
            with lazy_import_lock:
                from llama_cffi.sources import hub

            files = hub.download_model(remote, entry, runner, refresh)
        with translate_storage_errors():
            entry.directory.mkdir(exist_ok=True)
            return entry.write_record(remote.name, files)


def cached() -> list[CachedModel]:
    """Return the cached models, sorted by name."""
    models = filter(None, map(CacheEntry.read_record, CacheEntry.list_all()))
    return sorted(models, key=lambda model: model.name)


def validate(name: CacheName) -> str | None:
    """Hash a cached model's files. Return a description of the first mismatch, or None."""
    model = _find_entry(name).read_record()
    return model.problem(thorough=True) if model else "its download is incomplete"


def remove(name: CacheName) -> RemovalResult:
    """Delete a cached model or an incomplete download, given its source, name or id.

    Files in the Hub's shared cache are deleted only if llama-cffi downloaded them.
    """
    return _delete_entries([_find_entry(name)])


def clear() -> RemovalResult:
    """Delete every cached model and incomplete download, as `remove` does."""
    clear_cached_hashes()
    return _delete_entries(CacheEntry.list_all())


def _read_valid_model(entry: CacheEntry, remote: Remote) -> CachedModel | None:
    model = entry.read_record()
    if not model or model.problem():
        return None
    if isinstance(remote, Url):
        return model if remote.hashes in ([], [file.sha256 for file in model.files]) else None
    # Earlier releases could select a draft sidecar as the model, and record it.
    was_selected = not (remote.file or remote.sidecar or model.path.is_relative_to(entry.directory))
    return None if was_selected and get_file_role(model.path.name) == "draft_sidecar" else model


def _find_entry(name: CacheName) -> CacheEntry:
    if not isinstance(name, str | HuggingFace | Url | CachedModel):
        raise checks.make_type_error("a cached model", "a source, a name or an id", name)
    remote = parse_remote(name)
    if remote and (entry := CacheEntry.from_identity(remote.identity)).directory.exists():
        return entry
    # Listed names omit the URL's query, so a name with a query can only match above.
    label = name.id if isinstance(name, CachedModel) else name
    matching_ids = [model.id for model in cached() if label in (model.id, model.name)]
    if len(matching_ids) > 1:
        raise ArgumentError(
            f"several cached models have that name; pass an id: {', '.join(matching_ids)}"
        )
    if not matching_ids:
        raise ArgumentError(f"{remote.name if remote else label!r} is not in the cache")
    return CacheEntry(matching_ids[0])


def _delete_entries(entries: list[CacheEntry]) -> RemovalResult:
    models = filter(None, map(CacheEntry.read_record, entries))
    paths = {file.path for model in models for file in model.files}
    try:
        freed_bytes = sum(map(CacheEntry.delete, entries))
        used_paths = {file.path for model in cached() for file in model.files}
        freed_bytes += hub_ownership.delete_abandoned_downloads()
        freed_bytes += hub_ownership.delete_unused_downloads(used_paths)
    except OSError as error:
        raise DownloadError(f"cannot delete {error.filename}: {error.strerror}") from error
    return RemovalResult(freed_bytes, tuple(sorted(filter(Path.exists, paths - used_paths))))
