"""Threads with a given stack size, and handlers for a fork, which ends all other threads."""

import _thread
import logging  # noqa: F401  see the fork handlers at the end of this module
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

from llama_cffi.errors import ClosedError
from llama_cffi.platforms import shutdown
from llama_cffi.platforms.locks import InterruptSafeLock

_STACK_SIZE_PARAM_IS_A_RESERVATION = 0x10000
_INFINITE = 0xFFFFFFFF
_PTHREAD_ATTR_WORDS = 16  # pthread_attr_t is opaque, and at most 64 bytes on supported systems

lazy_import_lock = InterruptSafeLock()
"""Hold it around an import inside a function, so that a fork waits for the import to finish.

A child that is forked during another thread's import deadlocks when it imports the same module.
"""

_running_calls: set[SimpleQueue[None]] = set()


def start_thread(thread: threading.Thread) -> None:
    """Start `thread` from another thread: an interrupt in `Thread.start` can leave a lock held."""
    _thread.start_joinable_thread(thread.start).join()
    if thread.ident is None:
        raise RuntimeError(f"cannot start the thread {thread.name}")


def call_with_stack_size[T](stack_bytes: int, function: Callable[[], T]) -> T:
    """Call `function` on a new thread with a stack of `stack_bytes`, and return its result."""
    results: list[T] = []
    errors: list[BaseException] = []
    finished = SimpleQueue[None]()

    def call_function() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    def run_native_thread() -> None:
        _running_calls.add(finished)
        try:
            if shutdown.is_shutting_down():
                raise ClosedError("the interpreter is exiting")
            _run_native_thread(stack_bytes, call_function)
        except BaseException as error:
            errors.append(error)
        finally:
            _running_calls.discard(finished)
            finished.put(None)  # for the caller
            finished.put(None)  # for the exit handler

    # Joining a native thread is not interruptible, so a Python thread does it. That thread also
    # keeps the callback alive if the caller is interrupted. An interrupt in threading.Thread.start
    # can leave one of its locks held, which blocks the new thread forever.
    _thread.start_new_thread(run_native_thread, ())
    finished.get()
    if errors:
        raise errors.pop()
    return results.pop()


def register_after_fork(callback: Callable[[], object]) -> None:
    """Call `callback` in every forked child. Windows never forks."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def register_around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Call `before` ahead of every fork, and `after` in both processes."""
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def _join_native_threads() -> None:
    """Wait at exit, since a native thread crashes if it enters a finalized interpreter."""
    for finished in _running_calls.copy():
        finished.get()


def _run_native_thread(stack_bytes: int, function: Callable[[], None]) -> None:
    """Start a thread and join it. Python can only set the stack size for the whole process."""
    with lazy_import_lock:
        import ctypes

    entry_point = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: function())
    size = ctypes.c_size_t(stack_bytes)
    if sys.platform == "win32":
        kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel32.CreateThread.restype = ctypes.c_void_p
        flags = _STACK_SIZE_PARAM_IS_A_RESERVATION
        thread = ctypes.c_void_p(kernel32.CreateThread(None, size, entry_point, None, flags, None))
        if not thread:
            raise ctypes.WinError(ctypes.get_last_error())
        kernel32.WaitForSingleObject(thread, ctypes.c_uint32(_INFINITE))
        kernel32.CloseHandle(thread)
    else:
        libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
        attributes = (ctypes.c_uint64 * _PTHREAD_ATTR_WORDS)()
        libc.pthread_attr_init(attributes)
        error_code = libc.pthread_attr_setstacksize(attributes, size) or libc.pthread_create(
            ctypes.byref(thread), attributes, entry_point, None
        )
        libc.pthread_attr_destroy(attributes)
        if error_code:
            raise OSError(
                error_code,
                f"cannot start a thread with stack_bytes={stack_bytes}: {os.strerror(error_code)}",
            )
        libc.pthread_join(thread, None)


# Later handlers run first. A fork must take this lock before logging's, which imports also take.
register_around_fork(lazy_import_lock.acquire, lazy_import_lock.release)
register_after_fork(_running_calls.clear)
shutdown.register_cleanup(_join_native_threads)
