"""A batch job's output file, which is also its only checkpoint.

The file is append-only and in input order, and each record starts with its line number and the job
id. A killed job therefore leaves complete records and at most one partial record, and no other
file can be mistaken for that. After a power failure, unwritten blocks read as NUL bytes, which no
record contains, so the job resumes at the first record that has one.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from filelock import FileLock, Timeout

from llama_cffi.batch import jsonl
from llama_cffi.batch.input_file import InputLine
from llama_cffi.errors import BatchError

# Version 2 identifies the model by a hash of all its bytes. Version 1 hashed only samples, and its
# job ids have no version prefix.
_FORMAT_VERSION = 2
_RECORD_PREFIX = re.compile(rb'\{"line": \d+, "job": "(?:v(\d+)-)?(\w+)-(\w+)-(\w+)"')
_DIGEST_LENGTH = 10
_DIGEST_NAMES = ("input", "model", "options")


class JobId(NamedTuple):
    """Digests of the input, the model and the options, which together determine the results."""

    version: int
    digests: tuple[str, ...]

    @classmethod
    def from_parts(cls, *parts: object, version: int = _FORMAT_VERSION) -> Self:
        hashers = (hashlib.sha256(json.dumps(part).encode()) for part in parts)
        return cls(version, tuple(hasher.hexdigest()[:_DIGEST_LENGTH] for hasher in hashers))

    @classmethod
    def from_record(cls, text: bytes) -> Self | None:
        if match := _RECORD_PREFIX.match(text):
            return cls(int(match[1] or 1), tuple(map(bytes.decode, match.groups()[1:])))
        return None

    def list_differences(self, other: Self) -> list[str]:
        """Return the names of the digests that differ."""
        digests = zip(_DIGEST_NAMES, self.digests, other.digests, strict=True)
        return [name for name, first, second in digests if first != second]

    def __str__(self) -> str:
        return ("" if self.version == 1 else f"v{self.version}-") + "-".join(self.digests)


class OutputFile:
    """Accepts records with any of `job_ids`, one per format version, and appends with the first."""

    def __init__(self, path: Path, file: BinaryIO, job_ids: Sequence[JobId]) -> None:
        self._path, self._file, self._job_ids = path, file, job_ids
        self._job_id_texts = list(map(str, job_ids))

    def read_completed_records(self, lines: Iterator[InputLine]) -> Iterator[dict[str, Any]]:
        """Yield the complete records, each checked against `lines`, and truncate a partial one."""
        self._file.seek(0)
        record_number = 0
        while self._file.tell() < os.fstat(self._file.fileno()).st_size:
            record_number += 1
            start = self._file.tell()
            text = self._file.readline(256)  # an unrelated file may be one huge line
            written, nul, rest = text.partition(b"\0")
            if written and not self._matches_record_prefix(next(lines, None), written):
                raise self._make_mismatch_error(record_number, text)
            # Until one job id has matched, data after a NUL may belong to an unrelated file.
            is_identified = record_number > 1 or JobId.from_record(written)
            if nul and not is_identified and not self._has_only_nuls_after(rest):
                raise self._make_mismatch_error(record_number, text)
            text += b"" if nul or text.endswith(b"\n") else self._file.readline()
            if b"\0" in text or not text.endswith(b"\n"):
                self._file.truncate(start)
                return
            try:
                yield json.loads(text)
            except ValueError, RecursionError:
                raise self._make_mismatch_error(record_number, text) from None

    def append(self, number: int, values: Mapping[str, Any]) -> None:
        self._file.write(_serialize_record(number, self._job_id_texts[0], values) + b"\n")
        self._file.flush()

    def _matches_record_prefix(self, line: InputLine | None, text: bytes) -> bool:
        if line is None:
            return False
        prefixes = (_serialize_record(line.number, job, {})[:-1] for job in self._job_id_texts)
        return any(text.startswith(prefix) or prefix.startswith(text) for prefix in prefixes)

    def _has_only_nuls_after(self, already_read: bytes) -> bool:
        blocks = chain([already_read], iter(partial(self._file.read, 2**20), b""))
        return not any(block.strip(b"\0") for block in blocks)

    def _make_mismatch_error(self, record_number: int, text: bytes) -> BatchError:
        stored = JobId.from_record(text)
        expected = {job_id.version: job_id for job_id in self._job_ids}
        if stored and stored.version not in expected:
            return BatchError(
                f"{self._path} has format version {stored.version}, but this llama-cffi reads "
                f"versions up to {_FORMAT_VERSION}; upgrade it"
            )
        if stored and stored not in self._job_ids:
            changed = stored.list_differences(expected[stored.version])
            reason = f"was written by a job that differs in its {' and '.join(changed)}"
        elif record_number == 1:
            reason = "exists, and is not this job's output"
        else:
            reason = f"was modified: its line {record_number} is not the expected record"
        return BatchError(
            f"{self._path} {reason}; choose another output path, or delete it to restart"
        )


def _serialize_record(number: int, job_id: str, values: Mapping[str, Any]) -> bytes:
    return jsonl.serialize({"line": number, "job": job_id, **values}).encode()


@contextmanager
def open_output_file(path: Path, job_ids: Sequence[JobId]) -> Iterator[OutputFile]:
    """Open and lock the output. The operating system releases the lock if the process dies."""
    if path.exists() and not path.is_file():
        raise BatchError(f"{path} must be a regular file, since a job resumes from it")
    with path.open("a+b") as file:
        # A separate file, because on Windows a lock on the output itself would block its readers.
        real_path = path.resolve()
        lock_path = real_path.with_name(f".{real_path.name}.lock")
        try:
            lock = FileLock(lock_path).acquire(blocking=False)
        except Timeout:
            raise BatchError(f"another job is writing to {path}") from None
        with lock:
            try:
                with file:  # closing retries a failed write, which must happen under the lock
                    yield OutputFile(path, file, job_ids)
                    os.fsync(file.fileno())
            finally:
                # filelock detects that a file it opened was unlinked. On Windows this fails, and
                # filelock deletes the file itself.
                with suppress(OSError):
                    lock_path.unlink()
