"""Ends all native calls and frees all models before the process exits.

Exit destroys llama.cpp's static objects, which crashes a thread that is still inside it. Metal
also asserts at exit that all of its buffers were freed.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llama_cffi._native import handle
from llama_cffi._native.library import lib
from llama_cffi.platforms.shutdown import register_cleanup
from llama_cffi.platforms.threads import register_after_fork

# User code can block forever in a callback or in a `raw()` block, so that wait is limited.
_USER_CODE_TIMEOUT_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.001

_threads_in_user_code: set[int] = set()


@contextmanager
def mark_user_code() -> Iterator[None]:
    """Surround user code that a native call invokes, so that exit does not wait for it forever."""
    try:
        _threads_in_user_code.add(threading.get_ident())
        yield
    finally:
        _threads_in_user_code.discard(threading.get_ident())


def _release_native_resources() -> None:
    lib.shim_begin_shutdown()
    last_activity = time.monotonic()
    try:
        while time.monotonic() - last_activity < _USER_CODE_TIMEOUT_SECONDS:
            call_count = lib.shim_count_running_calls()
            if handle.close_exit_handles() and not call_count:
                return
            if call_count > len(_threads_in_user_code) or handle.is_free_in_progress():
                last_activity = time.monotonic()
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:  # otherwise module teardown would free objects that are still borrowed
        handle.abandon_native_objects()


def _reset_after_fork() -> None:
    lib.shim_reset_after_fork()
    _threads_in_user_code.clear()


register_cleanup(_release_native_resources)
register_after_fork(_reset_after_fork)
