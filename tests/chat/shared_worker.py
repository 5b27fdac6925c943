"""Runs many templates in one worker process, since starting one takes longer than most tests.

This module is also that worker's job.
"""

import functools
import threading
from importlib.util import find_spec
from pathlib import Path

_JOB_PATH = Path(find_spec("llama_cffi").origin).parent / "chat" / "template_job.py"


@functools.cache
def _load_template_job(compile_request):
    """Return the handler of a separate instance of the job, which holds one compiled template."""
    namespace = {}
    exec(compile(_JOB_PATH.read_text(), _JOB_PATH, "exec"), namespace)
    return functools.cache(namespace["handle_request"])


def handle_request(requests):
    compile_request, request = requests
    return _load_template_job(compile_request)(request)


class SharedWorkerHandle:
    """Replaces the WorkerProcess of one template, whose first request compiles that template."""

    _lock = threading.Lock()

    def __init__(self, process):
        self.is_alive = True
        self._process = process
        self._compile_request = None

    def call_worker(self, request, **limits):
        self._compile_request = self._compile_request or request
        with self._lock:
            return self._process.call_worker((self._compile_request, request), **limits)

    def close(self):
        self.is_alive = False
