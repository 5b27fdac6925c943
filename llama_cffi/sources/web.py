"""Downloads from a URL, with resumption, retries and verification."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx2

from llama_cffi.atomic_files import write_atomically
from llama_cffi.errors import DownloadError, LoadError
from llama_cffi.sources.cache_entry import CachedFile, CacheEntry, translate_storage_errors
from llama_cffi.sources.content import DiskContent
from llama_cffi.sources.header import check_not_truncated, describe_invalid_magic, read_header
from llama_cffi.sources.remote import Url, redact_url
from llama_cffi.sources.shards import sort_shards
from llama_cffi.sources.transfer import DownloadProgressState, DownloadRunner

_MAX_REDIRECTS = 10
_RANGE_NOT_SATISFIABLE = 416
_RETRYABLE_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_INITIAL_BACKOFF_SECONDS, _BACKOFF_CAP_SECONDS = 0.25, 30.0
_MAGIC_CHECK_BYTES = 256

# httpx2 logs full URLs and redirect targets, which may contain tokens. Mute it on our threads.
_thread_state = threading.local()
for _name in ("httpx2", "httpcore2.http11", "httpcore2.proxy"):
    logging.getLogger(_name).addFilter(
        lambda _: not getattr(_thread_state, "is_download_worker", False)
    )


class _RetryableError(Exception):
    """A transient failure. `retry_after` is the delay in seconds that the server requested."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


def download_model(source: Url, entry: CacheEntry, runner: DownloadRunner) -> list[CachedFile]:
    with translate_storage_errors():
        entry.partial_directory.mkdir(parents=True, exist_ok=True)
    with httpx2.Client(timeout=runner.timeout) as client:
        downloads = [
            _FileDownload(client, source, index, url, entry.partial_directory, runner.retries)
            for index, url in enumerate(source.shards)
        ]
        if len(downloads) > 1:  # Gives the total size, and detects a missing shard early.
            runner.run_jobs([shard.fetch_size for shard in downloads], [None] * len(downloads))
        sizes = [shard.size for shard in downloads]
        runner.run_with_progress(source.name, [shard.download for shard in downloads], sizes)
    sort_shards([DiskContent(shard.partial_path, shard.name) for shard in downloads])
    with translate_storage_errors():
        return entry.move_files_in(
            [shard.file for shard in downloads], [shard.file_name for shard in downloads]
        )


class _FileDownload:
    file: CachedFile

    def __init__(
        self,
        client: httpx2.Client,
        source: Url,
        index: int,
        url: str,
        directory: Path,
        retries: int,
    ) -> None:
        self._client, self._url, self._retries = client, url, retries
        self._headers = source.headers
        self._sha256 = source.hashes[index] if source.hashes else None
        self._validator_path = directory / f"{index}.version"  # the ETag or Last-Modified value
        self.partial_path = directory / f"{index}.part"
        self.name = redact_url(url)
        self.size: int | None = None

    @property
    def file_name(self) -> str:
        stem = unquote(urlsplit(self._url).path).rpartition("/")[2].removesuffix(".gguf")
        return (re.sub(r"[^\w.-]", "_", stem, flags=re.ASCII)[-100:] or "model") + ".gguf"

    def fetch_size(self, state: DownloadProgressState) -> None:
        def request_first_byte() -> None:
            # A presigned URL is valid for GET, but not for HEAD.
            with self._send_request({"Range": "bytes=0-0"}) as response:
                self.size = _parse_content_range(response)[1]

        self._run_with_retries(request_first_byte, state)

    def download(self, state: DownloadProgressState) -> None:
        self._run_with_retries(lambda: self._attempt_download(state), state)
        state.loaded = state.total = self.file.size

    def _run_with_retries(self, attempt: Callable[[], None], state: DownloadProgressState) -> None:
        """Call `attempt`, allowing up to `retries` consecutive retries that make no progress."""
        _thread_state.is_download_worker = True
        failure_count = max_loaded = 0
        while True:
            try:
                with translate_storage_errors():
                    return attempt()
            except (httpx2.TransportError, _RetryableError) as error:
                reason = str(error) or type(error).__name__
                retry_after = error.retry_after if isinstance(error, _RetryableError) else 0
            except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
                raise self._create_error(
                    f"the response is invalid ({type(error).__name__})"
                ) from None
            failure_count = 1 if state.loaded > max_loaded else failure_count + 1
            max_loaded = max(max_loaded, state.loaded)
            if failure_count > self._retries:
                raise self._create_error(reason)
            backoff = _INITIAL_BACKOFF_SECONDS * 2 ** (failure_count - 1)
            state.sleep_or_cancel(min(max(retry_after, backoff), _BACKOFF_CAP_SECONDS))

    def _attempt_download(self, state: DownloadProgressState) -> None:
        validator = self._validator_path.read_text("utf-8") if self._validator_path.exists() else ""
        # Without a validator or a hash, a change of the file between attempts would go undetected.
        resumable = self.partial_path.exists() and (validator or self._sha256)
        resume_offset = self.partial_path.stat().st_size if resumable else 0
        headers = {"Range": f"bytes={resume_offset}-"} if resume_offset else {}
        if resume_offset and validator:
            headers["If-Range"] = validator
        with self._send_request(headers) as response:
            state.sleep_or_cancel()
            is_past_end = response.status_code == _RANGE_NOT_SATISFIABLE
            if not is_past_end:
                start, state.total = _parse_content_range(response)
                if start and (start != resume_offset or _get_validator(response) != validator):
                    self.partial_path.unlink(missing_ok=True)
                    raise _RetryableError("the server sent another byte range or file version")
                self._receive_body(response, start, state)
        self._verify_file(state, is_past_end)

    def _receive_body(
        self, response: httpx2.Response, start: int, state: DownloadProgressState
    ) -> None:
        with self.partial_path.open("ab" if start else "wb") as file:
            write_atomically(self._validator_path, [_get_validator(response).encode()])
            state.loaded, head = start, b""
            for chunk in response.iter_bytes():
                state.sleep_or_cancel()
                if not start and len(head) < _MAGIC_CHECK_BYTES:
                    head += chunk
                    if len(head) >= _MAGIC_CHECK_BYTES and (reason := describe_invalid_magic(head)):
                        raise self._discard_partial_file(reason)
                file.write(chunk)
                file.flush()
                state.loaded += len(chunk)
            os.fsync(file.fileno())
        if state.total is not None and state.loaded < state.total:
            raise _RetryableError(
                f"it is truncated: received {state.loaded:,} of {state.total:,} bytes"
            )

    def _verify_file(self, state: DownloadProgressState, is_past_end: bool) -> None:
        """Check the size against the GGUF header, since Content-Length may be wrong or absent."""
        content = DiskContent(self.partial_path, self.name)
        if reason := describe_invalid_magic(content.read(0, _MAGIC_CHECK_BYTES)):
            raise self._discard_partial_file(reason)
        try:
            check_not_truncated(content, read_header(content))
        except LoadError as error:
            reason = str(error).removeprefix(str(content.create_load_error("")))
            if is_past_end or "truncated" not in reason:
                raise self._discard_partial_file(reason) from None
            raise _RetryableError(reason) from None
        self.file = CachedFile.of(self.partial_path)
        state.sleep_or_cancel()
        if self._sha256 not in (None, self.file.sha256):
            raise self._discard_partial_file(
                f"its SHA-256 is {self.file.sha256}, not {self._sha256}"
            )

    @contextmanager
    def _send_request(self, headers: dict[str, str]) -> Iterator[httpx2.Response]:
        """Send a GET. Follows redirects here, since httpx2 forwards custom headers to any host."""
        url = original_url = httpx2.URL(self._url)
        for _ in range(_MAX_REDIRECTS + 1):
            is_same_origin = _get_origin(url) == _get_origin(original_url)
            request = self._client.build_request(
                "GET", url, headers=self._headers if is_same_origin else None
            )
            request.headers.update({"Accept-Encoding": "identity", **headers})
            with closing(self._client.send(request, stream=True)) as response:
                if not response.has_redirect_location:
                    if response.status_code != _RANGE_NOT_SATISFIABLE or "Range" not in headers:
                        self._check_status(response)
                    yield response
                    return
            target = url.join(response.headers["Location"])
            if target.scheme not in ("https", url.scheme):
                raise self._create_error(f"it redirects from {url.scheme} to {target.scheme}")
            url = target
        raise self._create_error(f"it redirects more than {_MAX_REDIRECTS} times")

    def _check_status(self, response: httpx2.Response) -> None:
        status = response.status_code
        reason = f"the server returned {status} {httpx2.codes.get_reason_phrase(status)}"
        if status in _RETRYABLE_STATUSES:
            raise _RetryableError(
                reason, _parse_integer(response.headers.get("Retry-After", "")) or 0
            )
        if status not in (200, 206):
            raise self._create_error(reason)

    def _discard_partial_file(self, reason: str) -> DownloadError:
        self.partial_path.unlink(missing_ok=True)
        return self._create_error(reason)

    def _create_error(self, reason: str) -> DownloadError:
        return DownloadError(f"cannot download {self.name}: {reason}")


def _parse_content_range(response: httpx2.Response) -> tuple[int, int | None]:
    """Return the body's offset in the file, and the file's size if the server reports it."""
    if response.status_code == httpx2.codes.OK:
        encoded = response.headers.get("Content-Encoding", "identity") != "identity"
        return 0, None if encoded else _parse_integer(response.headers.get("Content-Length", ""))
    match = re.fullmatch(r"bytes (\d{1,18})-\d+/(.+)", response.headers.get("Content-Range", ""))
    if not match:
        raise _RetryableError("the 206 response has no valid Content-Range header")
    return int(match[1]), _parse_integer(match[2])


def _get_origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _parse_integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def _get_validator(response: httpx2.Response) -> str:
    etag: str = response.headers.get("ETag", "W/")  # If-Range does not allow a weak ETag.
    validator: str = response.headers.get("Last-Modified", "") if etag.startswith("W/") else etag
    return validator if validator.isascii() else ""
