"""The parent's interface to a worker process."""

import json
import marshal
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from llama_cffi.errors import LlamaError
from llama_cffi.platforms import processes, shutdown

_WORKER_MAIN = Path(__file__).with_name("worker_main.py")

_workers: set[weakref.ref[WorkerProcess]] = set()


class WorkerError(LlamaError):
    """The worker returned no result. Callers translate `cause` into their own exception."""

    def __init__(self, cause: processes.ExitCause, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause
        self._message = message

    def __str__(self) -> str:
        return self._message


class WorkerProcess:
    """Runs one job until it is closed or garbage collected. Only `close` is thread-safe."""

    def __init__(self, job: Path, inherited_descriptors: Sequence[int] = ()) -> None:
        # With the parent's search path, the worker can skip the slow import of `site`.
        search_path = [directory for directory in sys.path if isinstance(directory, str)]
        command = [sys.executable or "", "-S", "-P", str(_WORKER_MAIN), str(job), *search_path]
        try:
            self.process = processes.start_process(command, inherited_descriptors)
        except OSError as error:
            raise WorkerError("other", f"cannot start a worker process: {error}") from error
        self._parent_pid = os.getpid()
        self._is_closed = False
        weakref.finalize(self, _stop_process, self.process, self._parent_pid).atexit = False
        _workers.add(weakref.ref(self, _workers.discard))

    @property
    def is_alive(self) -> bool:
        """False once the worker is closed or has exited, and in a fork of its parent."""
        is_usable = not self._is_closed and os.getpid() == self._parent_pid
        return is_usable and self.process.poll() is None

    def call_worker(
        self,
        request: Any,
        *,
        cpu_seconds: float | None = None,
        memory_bytes: int | None = None,
        stack_bytes: int = 0,
        timeout_seconds: float | None = None,
    ) -> Any:
        """Return the job's result for `request`. Any exception closes the worker.

        `request` must be marshallable, and the result JSON-serializable. `cpu_seconds` limits CPU
        time, and `timeout_seconds` limits wall-clock time.
        """
        message = marshal.dumps((request, cpu_seconds, memory_bytes, stack_bytes))
        try:
            with self._kill_on_timeout(timeout_seconds):
                response = self._send_request(message)
            if "error" in response:
                cause: processes.ExitCause = "memory" if response["out_of_memory"] else "other"
                raise WorkerError(cause, response["error"])
        except BaseException:  # after an interrupt, the next request would read this response
            self.close()
            raise
        return response["result"]

    def close(self) -> None:
        self._is_closed = True
        _stop_process(self.process, self._parent_pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send_request(self, message: bytes) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        with suppress(OSError, ValueError):  # the worker exited, or another thread closed it
            self.process.stdin.write(message)
            self.process.stdin.flush()
        with suppress(OSError, ValueError):  # it may have written an error before it exited
            return json.loads(self.process.stdout.readline())
        raise WorkerError(*processes.classify_exit_status(processes.wait_for_exit(self.process)))

    @contextmanager
    def _kill_on_timeout(self, timeout_seconds: float | None) -> Iterator[None]:
        if timeout_seconds is None:
            yield
            return
        timed_out = threading.Event()

        def kill_worker() -> None:
            timed_out.set()
            self.process.kill()

        timer = threading.Timer(timeout_seconds, kill_worker)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if timed_out.is_set():
                raise WorkerError("time", f"the worker timed out after {timeout_seconds:g} seconds")


def _stop_process(process: processes.Process, parent_pid: int) -> None:
    if os.getpid() != parent_pid:  # a forked child must not write to or close its parent's worker
        return
    with suppress(OSError):
        process.kill()
    for pipe in filter(None, (process.stdout, process.stdin)):
        with suppress(OSError):
            pipe.close()
    processes.wait_for_exit(process)


def _close_all_workers() -> None:
    for reference in _workers.copy():
        if worker := reference():
            worker.close()


shutdown.register_cleanup(_close_all_workers)
