"""The download of one file from the Hub, with hash verification and an ownership record."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub as client
from huggingface_hub import constants

from llama_cffi.sources.cache_entry import CachedFile, CacheEntry
from llama_cffi.sources.hub_client import create_progress_class, translate_client_errors
from llama_cffi.sources.hub_ownership import HubDownloadRecord, delete_hub_files
from llama_cffi.sources.remote import HuggingFace
from llama_cffi.sources.selection import create_download_error
from llama_cffi.sources.transfer import DownloadProgressState, DownloadRunner


class HubFileDownload:
    """Run `fetch_metadata`, then `download`, as jobs of a `DownloadRunner`."""

    metadata: client.HfFileMetadata
    dry_run: client.DryRunFileInfo
    file: CachedFile

    def __init__(
        self, source: HuggingFace, name: str, entry: CacheEntry, runner: DownloadRunner
    ) -> None:
        self.name = name
        self._source, self._entry_id, self._timeout = source, entry.id, runner.timeout
        self._hub_cache = str(Path(constants.HF_HUB_CACHE).expanduser().resolve())
        self._arguments: dict[str, Any] = {
            "repo_id": source.repo,
            "filename": name,
            "revision": source.revision,
            "token": source.token,
            "etag_timeout": runner.timeout,
        }

    def fetch_metadata(self, _: DownloadProgressState) -> None:
        source = self._source
        with translate_client_errors(source):
            url = client.hf_hub_url(source.repo, self.name, revision=source.revision)
            self.metadata = client.get_hf_file_metadata(url, source.token, self._timeout)
            self.dry_run = client.hf_hub_download(**self._arguments, dry_run=True)

    def download(self, state: DownloadProgressState) -> None:
        path, etag = self.dry_run.local_path, self.metadata.etag or ""
        record = HubDownloadRecord(self._entry_id, self._hub_cache, path, etag)
        with translate_client_errors(self._source), record.mark_in_progress():
            existed = Path(path).exists()
            for is_retry in (False, True):
                state.loaded = 0
                path = client.hf_hub_download(
                    **self._arguments,
                    force_download=is_retry,
                    tqdm_class=create_progress_class(state),
                )
                # We either transferred it or linked it to a cached blob. Otherwise another
                # program created it while we waited for the lock.
                if not existed and (state.has_started or self.dry_run.is_cached):
                    replace(record, path=path, mtime_ns=Path(path).lstat().st_mtime_ns).write()
                self.file = CachedFile.of(Path(path))
                if self._matches_metadata():
                    state.loaded = state.total = self.file.size
                    return
            delete_hub_files(self._hub_cache, [self.file.path])  # Other clients would trust it.
        reason = f"{self.name} does not match the size and hash that the Hub reports"
        raise create_download_error(self._source, reason)

    def _matches_metadata(self) -> bool:
        # The ETag of an LFS file is its SHA-256. The client itself checks only the size.
        etag = self.metadata.etag or ""
        matches_hash = etag == self.file.sha256 or not re.fullmatch(r"[0-9a-f]{64}", etag)
        return matches_hash and self.metadata.size in (None, self.file.size)
