"""A lock that a forked child never inherits in the held state."""

import os

from llama_cffi.platforms.locks import InterruptSafeLock


class ProcessLocalLock:
    """Has a separate lock for each process.

    A fork can happen while another thread holds the lock, so the data that it guards must be
    consistent between any two statements.
    """

    def __init__(self) -> None:
        self._locks_by_pid: dict[int, InterruptSafeLock] = {}

    def get_lock(self) -> InterruptSafeLock:
        """Return the current process's lock."""
        locks, pid = self._locks_by_pid, os.getpid()
        return locks.get(pid) or locks.setdefault(pid, InterruptSafeLock())
