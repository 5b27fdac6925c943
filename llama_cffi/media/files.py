"""Reads media from a buffer, a path or a data URL. It never accesses the network."""

import base64
import os
import re
import stat
from pathlib import Path
from typing import TYPE_CHECKING

from llama_cffi import checks
from llama_cffi.errors import MediaError

if TYPE_CHECKING:
    from PIL.Image import Image

type Media = bytes | bytearray | memoryview | os.PathLike[str] | str | Image

MAX_FILE_BYTES = 2**30

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def read_media_bytes(media: object, modality: str) -> bytes:
    if isinstance(media, bytes | bytearray | memoryview):
        _check_size(memoryview(media).nbytes, modality)
        return bytes(media)
    if isinstance(media, str):
        return _decode_data_url(media, modality)
    if isinstance(media, os.PathLike):
        return _read_file(Path(media), modality)
    raise checks.make_type_error(f"the {modality}", "bytes, a Path or a data URL", media)


def _decode_data_url(url: str, modality: str) -> bytes:
    # A string may be untrusted input, so it is never treated as a path or a remote URL.
    header = _DATA_URL.match(url)
    if not header:
        raise MediaError(
            f"the {modality} is a string, but not a base64 data URL: {url[:40]!r}; "
            "URLs are not fetched, and a file must be passed as a pathlib.Path"
        )
    _check_size((len(url) - header.end()) * 3 // 4, modality)
    try:
        payload = url[header.end() :].encode("ascii")
        return base64.b64decode(payload.translate(None, b" \r\n"), validate=True)
    except ValueError as error:
        raise MediaError(f"the {modality}'s data URL is not valid base64: {error}") from None


def _read_file(path: Path, modality: str) -> bytes:
    try:
        status = path.stat()
        is_regular = stat.S_ISREG(status.st_mode)  # reading a pipe or a device may block forever
        if is_regular and status.st_size <= MAX_FILE_BYTES:
            return path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise MediaError(f"cannot read the {modality} {str(path)!r}: {reason}") from None
    _check_size(status.st_size, modality)
    raise MediaError(f"cannot read the {modality} {str(path)!r}: it is not a regular file")


def _check_size(size: int, modality: str) -> None:
    if size > MAX_FILE_BYTES:
        raise MediaError(f"the {modality} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
