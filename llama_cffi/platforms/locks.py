"""Locking that KeyboardInterrupt cannot leave incomplete."""

from _thread import RLock
from collections.abc import Callable, Iterable


class InterruptSafeLock(RLock):  # type: ignore[misc]
    """A reentrant lock for use directly in a `with` statement.

    Python 3.14 runs signal handlers after a built-in `__enter__` returns and before the `with`
    block is protected, so a standard lock can stay held. It runs none after a Python `__enter__`
    returns, nor before the inherited built-in `__exit__` is called.

    `ExitStack` and `@contextmanager` can be interrupted before they release it, so use neither.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        # Signal handlers run after a call expression, but not after unpacking an iterator.
        (acquired,) = map(self.acquire, (True,))
        return acquired


def call_with_locks[Result](locks: Iterable[RLock], function: Callable[[], Result]) -> Result:
    """Call `function` while holding all of `locks`."""
    held_locks: list[RLock] = []
    # Both loops run in C, where no signal handler can separate a lock from its bookkeeping.
    releases = map(RLock.release, held_locks)
    try:
        held_locks.extend(filter(RLock.acquire, locks))
        return function()
    finally:
        _ = [*releases]
