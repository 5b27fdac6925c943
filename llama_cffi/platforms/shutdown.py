"""Cleanup at interpreter exit, after every atexit handler, since those may still use a model."""

import atexit
import threading
from collections.abc import Callable

_cleanups: list[Callable[[], object]] = []
_is_shutting_down = False


def register_cleanup(cleanup: Callable[[], object]) -> None:
    """Call `cleanup` at exit. Daemon threads are still running at that point."""
    _cleanups.append(cleanup)


def is_shutting_down() -> bool:
    return _is_shutting_down


def _run_cleanups() -> None:
    global _is_shutting_down
    # The cleanups make daemon threads raise. Python aborts if one of them is still writing its
    # traceback to stderr during finalization.
    threading.excepthook = lambda _: None
    _is_shutting_down = True
    for cleanup in _cleanups:
        cleanup()


class _LastExitHandler:
    """Runs the cleanups when atexit releases it, which happens after all handlers were called."""

    _was_called = False  # multiprocessing releases the handlers in a child without calling them

    def __call__(self) -> None:
        self._was_called = True

    def __del__(self) -> None:
        # A handler that is registered during exit is released without being called.
        if self._was_called or not threading.main_thread().is_alive():
            _run_cleanups()


atexit.register(_LastExitHandler())
