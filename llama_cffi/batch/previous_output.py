"""The successful results of an earlier job, which a retry copies instead of recomputing them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, BinaryIO

from llama_cffi.batch.input_file import InputLine
from llama_cffi.batch.output_file import JobId
from llama_cffi.errors import BatchError

_LINE_KEYS = ("line", "job", "line_hash")


class PreviousOutput:
    """Finds a result by the hash of its input line, so lines may be edited, added and removed."""

    def __init__(self, file: BinaryIO, job_ids: Sequence[JobId]) -> None:
        """Index `file`, whose model must be that of `job_ids`. Its options may differ."""
        self._file = file
        self._job_ids = {job_id.version: job_id for job_id in job_ids}
        # Equal lines have one result each. The key of a record without a hash is its line number.
        self._offsets: defaultdict[str | int, list[int]] = defaultdict(list)
        hasher, offset = hashlib.sha256(), 0
        for number, text in enumerate(file, 1):
            if offset and (b"\0" in text or not text.endswith(b"\n")):  # the job was interrupted
                break
            record = self._parse_record(number, text)
            if not record.get("error"):
                self._offsets[record.get("line_hash") or record["line"]].append(offset)
            hasher.update(text)
            offset += len(text)
        self.digest = hasher.hexdigest()

    def pop_result(self, line: InputLine) -> dict[str, Any] | None:
        """Return the next unused successful result for `line`, if there is one."""
        offsets = self._offsets.get(line.compute_hash()) or self._offsets.get(line.number)
        if not offsets:
            return None
        self._file.seek(offsets.pop(0))
        record = json.loads(self._file.readline())
        return {key: value for key, value in record.items() if key not in _LINE_KEYS}

    def _parse_record(self, number: int, text: bytes) -> dict[str, Any]:
        name, stored = self._file.name, JobId.from_record(text)
        try:
            record: dict[str, Any] = json.loads(text)
        except ValueError, RecursionError:
            stored = None
        if not stored or stored.version not in self._job_ids:
            raise BatchError(f"{name} is not a batch output: its line {number} is not a record")
        differences = stored.list_differences(self._job_ids[stored.version])
        if "model" in differences:
            raise BatchError(f"{name} was written with another model, so it cannot be retried")
        if "input" in differences and "line_hash" not in record:
            raise BatchError(f"{name} has no line_hash, so a retry needs the unmodified input")
        return record
