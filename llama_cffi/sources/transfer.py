"""Parallel download jobs with progress reporting and cancellation, and offline mode."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from llama_cffi import checks
from llama_cffi.errors import CancelledError
from llama_cffi.platforms.threads import lazy_import_lock, start_thread

type DownloadProgress = Callable[[int, int | None], object]
type DownloadJob = Callable[[DownloadProgressState], object]

_POLL_INTERVAL_SECONDS = 0.05
_offline = ContextVar("offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Disable downloads within the block, for the current thread or asyncio task."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


def is_offline() -> bool:
    values = (os.environ.get(name, "") for name in ("LLAMA_CFFI_OFFLINE", "HF_HUB_OFFLINE"))
    return _offline.get() or any(value.lower() in ("1", "on", "yes", "true") for value in values)


@dataclass
class DownloadProgressState:
    """One file's byte counts. Its worker thread writes them, and the calling thread reads."""

    stop_event: threading.Event
    loaded: int = 0
    total: int | None = None
    has_started: bool = False  # set by a Hub download when it begins to transfer data

    def sleep_or_cancel(self, seconds: float = 0) -> None:
        """Sleep for `seconds`. Raises `CancelledError` as soon as `stop_event` is set."""
        if self.stop_event.wait(seconds):
            raise CancelledError("the download was cancelled")


@dataclass(frozen=True)
class DownloadRunner:
    progress: DownloadProgress | None
    cancel: threading.Event | None
    parallel: int
    retries: int
    timeout: float

    def __post_init__(self) -> None:
        if self.progress is not None:
            checks.require_callable("progress", self.progress)
        if self.cancel is not None and not hasattr(self.cancel, "is_set"):
            raise checks.make_type_error("cancel", "a threading.Event", self.cancel)
        checks.require_integer("parallel", self.parallel, 1, 64)
        checks.require_integer("retries", self.retries, 0, 1000)
        checks.require_number(
            "timeout", checks.require_positive("timeout", self.timeout), high=86_400
        )

    def raise_if_cancelled(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise CancelledError("the download was cancelled")

    def run_with_progress(
        self,
        name: str,
        jobs: Sequence[DownloadJob],
        sizes: Sequence[int | None],
    ) -> None:
        """Run `jobs`, reporting to `progress` if it is set, otherwise to a progress bar."""
        if self.progress:
            self.run_jobs(jobs, sizes, self.progress)
            return
        with lazy_import_lock:
            from llama_cffi.sources.progress_bar import ProgressBar

        print(f"Downloading {name}", file=sys.stderr)
        with ProgressBar(unit="B", unit_scale=True, disable=None) as bar:

            def update_bar(loaded: int, total: int | None) -> None:
                bar.total = total
                bar.update(loaded - bar.n)

            self.run_jobs(jobs, sizes, update_bar)

    def run_jobs(
        self,
        jobs: Sequence[DownloadJob],
        sizes: Sequence[int | None],
        progress: DownloadProgress = lambda *_: None,
    ) -> None:
        """Run `jobs` on worker threads, so that a stalled server cannot block cancellation."""
        stop_event = threading.Event()
        states = [DownloadProgressState(stop_event, total=size) for size in sizes]
        pending_jobs = deque(zip(jobs, states, strict=True))
        errors: list[BaseException] = []

        def run_worker() -> None:
            while not stop_event.is_set():
                try:
                    job, state = pending_jobs.popleft()
                except IndexError:
                    return
                try:
                    job(state)
                except BaseException as error:
                    errors.append(error)
                    stop_event.set()

        workers = [threading.Thread(target=run_worker, daemon=True) for _ in jobs[: self.parallel]]
        self.raise_if_cancelled()
        try:
            for worker in workers:
                start_thread(worker)
            for worker in workers:
                while worker.is_alive() and not errors:
                    worker.join(_POLL_INTERVAL_SECONDS)
                    self.raise_if_cancelled()
                    progress(*_sum_progress(states))
            if errors:
                raise errors[0]
            progress(*_sum_progress(states))
        finally:
            stop_event.set()
            # A worker that is still blocked on the network checks `stop_event` before it writes.
            deadline = time.monotonic() + 10 * _POLL_INTERVAL_SECONDS
            for worker in filter(threading.Thread.is_alive, workers):
                worker.join(max(0, deadline - time.monotonic()))


def _sum_progress(states: list[DownloadProgressState]) -> tuple[int, int | None]:
    totals = [state.total for state in states if state.total is not None]
    loaded = sum(state.loaded for state in states)
    return loaded, sum(totals) if len(totals) == len(states) else None
