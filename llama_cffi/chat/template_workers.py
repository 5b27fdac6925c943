"""Runs a chat template in worker processes, under time and memory limits.

A template is an untrusted program from a downloaded file, and llama.cpp bounds neither its time nor
its memory. A thread is no isolation: it cannot be killed, and its stack overflow is fatal.
"""

from pathlib import Path

from llama_cffi.errors import TemplateError
from llama_cffi.isolation import WorkerError, WorkerProcess
from llama_cffi.platforms.locks import InterruptSafeLock

MAX_SECONDS = 10.0  # CPU time
SECONDS_PER_MESSAGE = 0.01  # Gemma 4's template is quadratic in the message count
MAX_MEMORY = 2**30

_JOB_SCRIPT = Path(__file__).with_name("template_job.py")
_STACK_BYTES = 2**20  # smaller than the stack of a thread that repeats a render
# A request below both sizes renders in milliseconds.
_SHORT_REQUEST_MESSAGES, _SHORT_REQUEST_BYTES = 48, 2**18
_LONG_REQUEST_WORKERS = 3


class TemplateWorkerPool:
    """Short requests have their own worker, so that they never wait for a long one."""

    def __init__(self, compile_request: bytes) -> None:
        self._workers = [_TemplateWorker(compile_request) for _ in range(1 + _LONG_REQUEST_WORKERS)]

    def check_compiles(self) -> None:
        self._workers[0].run_request(None, 0)

    def render(self, request: bytes, message_count: int) -> str:
        """Return the JSON response of shim_chat_render, or raise TemplateError."""
        worker, *long_request_workers = self._workers
        if message_count > _SHORT_REQUEST_MESSAGES or len(request) > _SHORT_REQUEST_BYTES:
            worker = min(long_request_workers, key=_TemplateWorker.get_load)
        return worker.run_request(request, message_count)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


class _TemplateWorker:
    """One process, which starts on first use and again after it fails."""

    def __init__(self, compile_request: bytes) -> None:
        self._compile_request = compile_request
        self._lock = InterruptSafeLock()
        self._process: WorkerProcess | None = None
        self._message_count = 0  # of the running request

    def get_load(self) -> int:
        return self._message_count if self._lock.locked() else 0

    def run_request(self, request: bytes | None, message_count: int) -> str:
        with self._lock:
            self._message_count, seconds = message_count, MAX_SECONDS
            try:
                if self._process is None or not self._process.is_alive:
                    self.close()
                    process = WorkerProcess(_JOB_SCRIPT)
                    _call_worker(process, self._compile_request, seconds)
                    self._process = process  # last, so that an interrupt leaves none uncompiled
                seconds += SECONDS_PER_MESSAGE * message_count
                return _call_worker(self._process, request, seconds) if request else ""
            except WorkerError as error:
                raise _convert_worker_error(error, seconds) from None

    def close(self) -> None:
        if process := self._process:
            process.close()


def make_template_error(reason: str) -> TemplateError:
    if "bad_alloc" in reason:
        return _make_memory_limit_error()
    # A Jinja error's earlier lines only quote the template source.
    last_line = reason.strip().rpartition("Error: ")[2]
    return TemplateError(f"the chat template failed: {' '.join(last_line.split())[:500]}")


def _call_worker(process: WorkerProcess, request: bytes, seconds: float) -> str:
    error, response = process.call_worker(
        request, cpu_seconds=seconds, memory_bytes=MAX_MEMORY, stack_bytes=_STACK_BYTES
    )
    if error:
        raise make_template_error(error)
    return str(response)


def _convert_worker_error(error: WorkerError, seconds: float) -> TemplateError:
    if error.cause == "time":
        return TemplateError(f"the chat template used more than {seconds:.3g} seconds of CPU")
    if error.cause == "memory":
        return _make_memory_limit_error()
    return TemplateError(f"the chat template's worker process failed: {error}")


def _make_memory_limit_error() -> TemplateError:
    return TemplateError(f"the chat template needs more than {MAX_MEMORY >> 20} MiB of memory")
