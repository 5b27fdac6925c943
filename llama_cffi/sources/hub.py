"""Downloads from the Hugging Face Hub, into the cache that all of its clients share."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as client

from llama_cffi.errors import DownloadError
from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.sources.cache_entry import CachedFile, CacheEntry, translate_storage_errors
from llama_cffi.sources.content import DiskContent
from llama_cffi.sources.files import ModelFiles
from llama_cffi.sources.hub_client import (
    clamp_client_timeouts,
    silence_client,
    translate_client_errors,
)
from llama_cffi.sources.hub_file import HubFileDownload
from llama_cffi.sources.hub_ownership import delete_abandoned_downloads
from llama_cffi.sources.remote import HuggingFace
from llama_cffi.sources.selection import (
    PREFERRED_QUANTS,
    create_download_error,
    list_candidates,
    select_files,
)
from llama_cffi.sources.transfer import DownloadRunner, is_offline

_REVISION_CHANGED = "the repository changed during the download; try again"


def download_model(
    source: HuggingFace, entry: CacheEntry, runner: DownloadRunner, refresh: bool
) -> list[CachedFile]:
    """Return the model's verified shards. A safetensors checkpoint is converted into `entry`."""
    clamp_client_timeouts()
    with silence_client():
        delete_abandoned_downloads()
        repository = _HubRepository(source, entry, runner, refresh)
        has_gguf = list_candidates(repository.files, "model")
        has_checkpoint = any(file.endswith(".safetensors") for file in repository.files)
        if has_checkpoint and not (has_gguf or source.file or source.projector or source.sidecar):
            return _download_and_convert(repository)
        files = repository.fetch_files(repository.select_shards())
    ModelFiles([DiskContent(file.path) for file in files]).check()
    return files


class _HubRepository:
    """A repository's files on the Hub or, if the Hub is unreachable, in the local snapshot."""

    def __init__(
        self, source: HuggingFace, entry: CacheEntry, runner: DownloadRunner, refresh: bool
    ) -> None:
        self.source, self.entry, self.runner = source, entry, runner
        self._repo_arguments: dict[str, Any] = {"repo_id": source.repo, "revision": source.revision}
        self._offline_error: DownloadError | None = None
        if is_offline():
            reason = "it is not in the cache, and offline mode is on"
            self._use_local_snapshot(create_download_error(source, reason))
            return
        try:
            with translate_client_errors(source):
                info = client.model_info(
                    **self._repo_arguments, token=source.token, timeout=runner.timeout
                )
            self.files = [file.rfilename for file in info.siblings or ()]
        except DownloadError as error:
            if refresh or not isinstance(error.__cause__, httpx2.TransportError):
                raise
            self._use_local_snapshot(error)

    def select_shards(self) -> list[str]:
        try:
            names = select_files(self.source, self.files)
        except DownloadError as error:
            raise self._offline_error or error from None
        # A partial snapshot determines the default only if it has the most preferred quant.
        is_exact = self.source.file or self.source.quant or PREFERRED_QUANTS[0] in names[0].upper()
        if self._offline_error and not is_exact:
            raise self._offline_error
        return names

    def require_checkpoint_files(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if name not in self.files]:
            raise self._offline_error or create_download_error(
                self.source,
                f"it has no GGUF file, and the built-in converter needs {missing[0]}; "
                "use llama.cpp's convert_hf_to_gguf.py",
            )

    def fetch_files(self, names: Sequence[str], *, quiet: bool = False) -> list[CachedFile]:
        """Return the named files of one snapshot, downloading those that are not cached."""
        if self._offline_error:
            with translate_storage_errors():
                return [CachedFile.of(self._snapshot / name) for name in names]
        downloads = [HubFileDownload(self.source, name, self.entry, self.runner) for name in names]
        with translate_storage_errors():
            self.entry.directory.mkdir(exist_ok=True)
        self.runner.run_jobs([each.fetch_metadata for each in downloads], [None] * len(names))
        jobs = [each.download for each in downloads]
        sizes = [each.metadata.size for each in downloads]
        if quiet or all(each.dry_run.is_cached for each in downloads):
            self.runner.run_jobs(jobs, sizes)
        else:
            self.runner.run_with_progress(self.source.name, jobs, sizes)
        if len({each.file.path.parents[each.name.count("/")] for each in downloads}) > 1:
            raise create_download_error(self.source, _REVISION_CHANGED)
        return [each.file for each in downloads]

    def _use_local_snapshot(self, offline_error: DownloadError) -> None:
        self._offline_error = offline_error
        try:
            # Without `allow_patterns`, the client rejects a partially downloaded snapshot.
            snapshot = client.snapshot_download(
                **self._repo_arguments, local_files_only=True, allow_patterns=[]
            )
        except OSError, ValueError:
            raise offline_error from offline_error.__cause__
        self._snapshot = Path(snapshot)
        paths = filter(Path.is_file, self._snapshot.rglob("*"))
        self.files = [path.relative_to(snapshot).as_posix() for path in paths]


def _download_and_convert(repository: _HubRepository) -> list[CachedFile]:
    with lazy_import_lock:
        from llama_cffi.sources import smollm2
        from llama_cffi.sources.convert import PRECISIONS, convert_checkpoint

    source, entry = repository.source, repository.entry
    precision = next((p for p in PRECISIONS if p == (source.quant or "Q8_0").upper()), None)
    if not precision:
        reason = f"it has only safetensors, which convert to {' or '.join(PRECISIONS)}"
        raise create_download_error(source, reason)
    repository.require_checkpoint_files(smollm2.FILES)
    # Check the config first, to avoid downloading weights that cannot be converted.
    checkpoint = repository.fetch_files(smollm2.JSON_FILES, quiet=True)[0].path.parent
    smollm2.check_config(checkpoint, source.name)
    if repository.fetch_files([smollm2.WEIGHTS_FILE])[0].path.parent != checkpoint:
        raise create_download_error(source, _REVISION_CHANGED)
    name, output = source.repo.partition("/")[2], entry.partial_directory / "converted"
    try:
        with translate_storage_errors():
            entry.partial_directory.mkdir(parents=True, exist_ok=True)
            convert_checkpoint(checkpoint, output, precision, name=name)
            repository.runner.raise_if_cancelled()
            return entry.move_files_in([CachedFile.of(output)], [f"{name}-{precision}.gguf"])
    finally:
        shutil.rmtree(entry.partial_directory, ignore_errors=True)
