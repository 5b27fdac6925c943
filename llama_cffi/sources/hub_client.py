"""Adapters for huggingface_hub: timeouts, logging, progress reporting and error messages."""

import errno
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from huggingface_hub import constants, errors
from huggingface_hub.utils import logging as client_logging

from llama_cffi.errors import LlamaError
from llama_cffi.sources.cache_entry import translate_storage_errors
from llama_cffi.sources.progress_bar import ProgressBar
from llama_cffi.sources.remote import HuggingFace
from llama_cffi.sources.selection import create_download_error
from llama_cffi.sources.transfer import DownloadProgressState

# `selector.select` takes milliseconds as a C int, and httpcore2 passes it the connect timeout.
_SELECT_TIMEOUT_CEILING_SECONDS = (2**31 - 1) // 1000
_REASON_LENGTH = 300
_DISK_ERRORS = {errno.EACCES, errno.EDQUOT, errno.EFBIG, errno.ENOSPC, errno.ENOTDIR, errno.EROFS}


def clamp_client_timeouts() -> None:
    """Lower to 24 days the timeouts that would make every request raise `OverflowError`.

    No argument can do this: huggingface_hub prefers these environment settings to its arguments.
    """
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _SELECT_TIMEOUT_CEILING_SECONDS))


@contextmanager
def silence_client() -> Iterator[None]:
    """Suppress the client's log lines about retries and tokens. Failures still raise."""
    # Any other level was set by the user, or by another thread that will restore it.
    if client_logging.get_verbosity() != logging.WARNING:
        yield
        return
    try:
        client_logging.set_verbosity(logging.ERROR)
        yield
    finally:
        client_logging.set_verbosity(logging.WARNING)


def create_progress_class(state: DownloadProgressState) -> Any:
    """Return a `tqdm_class` that updates `state`. The client has no other progress callback."""

    class ProgressAdapter(ProgressBar):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(disable=True, total=options.get("total"))
            state.has_started = True
            self._byte_count = options.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            state.sleep_or_cancel()
            self._byte_count += int(n or 0)
            state.loaded = max(state.loaded, self._byte_count)  # Xet uses two bars per file.

        @property
        def format_dict(self) -> dict[str, Any]:
            return {}

    return ProgressAdapter


@contextmanager
def translate_client_errors(source: HuggingFace) -> Iterator[None]:
    """Convert the client's exceptions to a one-line `DownloadError` about `source`."""
    try:
        yield
    except LlamaError:
        raise
    except Exception as error:  # The client's transports share no narrower base class.
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            with translate_storage_errors():
                raise
        raise create_download_error(source, describe_client_error(error)) from error


def describe_client_error(error: BaseException) -> str:
    """Return the root cause of an exception from huggingface_hub, in one line."""
    if isinstance(error, errors.GatedRepoError):
        advice = "the repository is gated; accept its terms on the Hub and set HF_TOKEN"
        return f"{advice} ({_describe_response(error)})"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository; if it is private, set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision"
    if isinstance(error, errors.HfHubHTTPError):
        return _describe_response(error)
    reason = _sanitize(str(error)) or type(error).__name__
    if isinstance(error, httpx2.TransportError):
        return f"{reason}; check the connection and try again, or pass a local path"
    # The client wraps the root cause in generic advice.
    return describe_client_error(error.__cause__) if error.__cause__ else reason


def _describe_response(error: errors.HfHubHTTPError) -> str:
    status = error.response.status_code
    description = f"the Hub returned {status} {httpx2.codes.get_reason_phrase(status)}"
    reason = _sanitize(error.server_message or "")
    return f"{description}: {reason}" if reason else description


def _sanitize(text: str) -> str:
    """Return `text` as one short printable line, without URL queries, which may be signatures."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[:10_000]).split())
    return re.sub(r"(https?://[^\s?']*)\?[^\s']*", r"\1", line)[:_REASON_LENGTH]
