"""Builds a projector's graphs in a subprocess before this process loads it.

libmtmd loads most tensors as optional, and dereferences null if a required one is missing.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llama_cffi.isolation import WorkerError, WorkerProcess
from llama_cffi.platforms import descriptors

_JOB_PATH = Path(__file__).with_name("validation_job.py")


class ProjectorInspection(NamedTuple):
    crashes: bool = False
    # The default image_max_tokens, if images are resizable and use non-causal attention.
    non_causal_image_tokens: int = 0


_inspections_by_file: dict[tuple[int, ...], ProjectorInspection] = {}


def inspect_projector(path: Path) -> ProjectorInspection:
    """Return whether the projector crashes libmtmd, and its image size. No weights are read.

    Every other error is ignored here, because the real load reports it.
    """
    with suppress(OSError), descriptors.share_with_subprocess(path) as (shared_path, inherited):
        status = shared_path.stat()
        file_identity = (
            status.st_dev,
            status.st_ino,
            status.st_size,
            status.st_ctime_ns,
            status.st_mtime_ns,
        )
        if file_identity not in _inspections_by_file:
            try:
                with WorkerProcess(_JOB_PATH, inherited) as worker:
                    token_count = worker.call_worker(os.fsencode(shared_path))
            except WorkerError as error:
                return ProjectorInspection(crashes=error.cause == "crash")
            _inspections_by_file[file_identity] = ProjectorInspection(False, token_count)
        return _inspections_by_file[file_identity]
    return ProjectorInspection()
