"""Streams the lines of a batch job's input file."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from llama_cffi.batch import jsonl
from llama_cffi.errors import ArgumentError, BatchError

MAX_LINE_LENGTH = 2**24  # characters
_LINE_HASH_LENGTH = 16


class InputLine(NamedTuple):
    number: int  # from 1, including blank lines
    text: str | None  # None if it exceeds MAX_LINE_LENGTH

    def parse_object(self) -> dict[str, Any]:
        if self.text is None:
            raise ArgumentError(f"the line has more than {MAX_LINE_LENGTH:,} characters")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the line is not UTF-8 at column {error.start + 1}") from None
        return jsonl.parse_object("the line", self.text)

    def compute_hash(self) -> str:
        data = (self.text or "").strip().encode(errors="surrogateescape")
        return hashlib.sha256(data).hexdigest()[:_LINE_HASH_LENGTH]


class InputFile:
    """An iterable of the non-blank lines. Each iteration starts at the first line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size_and_mtime = self._get_size_and_mtime()
        if not path.is_file():
            raise BatchError(f"{path} must be a regular file, since a job reads it more than once")
        self.line_count = 0
        hasher = hashlib.sha256()
        for number, text in self:
            if text and not self.line_count:
                self._check_format(text)
            self.line_count += 1
            hasher.update(f"{number} {text or ''}\n".encode(errors="surrogateescape"))
        self.digest = hasher.hexdigest()

    def __iter__(self) -> Iterator[InputLine]:
        for number, text in enumerate(self._read_lines(), 1):
            self._check_unchanged()
            if text is None or text.strip():
                yield InputLine(number, text)
        self._check_unchanged()

    def has_openai_format(self) -> bool:
        """Return whether the first line that is a JSON object is an OpenAI batch request."""
        for line in self:
            with suppress(ArgumentError):
                return {"custom_id", "url", "body"} <= line.parse_object().keys()
        return False

    def _read_lines(self) -> Iterator[str | None]:
        # Invalid bytes are kept for `InputLine.parse_object` to report, so only their line fails.
        with self._path.open(encoding="utf-8", errors="surrogateescape") as file:
            while text := file.readline(MAX_LINE_LENGTH + 1):
                if len(text := text.removesuffix("\n")) <= MAX_LINE_LENGTH:
                    yield text.removeprefix("\ufeff")  # concatenated files have BOMs on later lines
                    continue
                while (rest := file.readline(2**20)) and not rest.endswith("\n"):
                    pass
                yield None

    def _check_format(self, first_line: str) -> None:
        """Raise one error for a file format in which every line would fail."""
        if "\0" in first_line:
            raise BatchError(f"{self._path} is not UTF-8 text: it may be UTF-16, or compressed")
        if first_line.strip() == "[":
            raise BatchError(f"{self._path} is a JSON array; put one object on each line instead")

    def _check_unchanged(self) -> None:
        if self._get_size_and_mtime() != self._size_and_mtime:
            raise BatchError(f"{self._path} changed while the job was running")

    def _get_size_and_mtime(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns
