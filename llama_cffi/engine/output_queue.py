"""A queue from the engine thread to a reader on any thread or event loop."""

from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future


class OutputQueue[Item]:
    """`put` takes no lock, so a finalizer or a signal handler may call it."""

    def __init__(self) -> None:
        self._items: SimpleQueue[Item] = SimpleQueue()
        self._waiters: set[Future[None]] = set()

    def put(self, item: Item, *, wake: bool = True) -> None:
        """Add `item`. Without `wake`, asynchronous readers wait for `wake_readers`."""
        self._items.put(item)
        if wake:
            wake_readers([self])

    def is_empty(self) -> bool:
        return self._items.empty()

    def get(self) -> Item:
        return self._items.get()

    async def get_async(self) -> Item:
        import asyncio  # slow to import, and already loaded if this runs

        while True:
            if self._items.empty():
                self._waiters.add(waiter := asyncio.get_running_loop().create_future())
                try:
                    if self._items.empty():  # an item may have arrived before the waiter was added
                        await waiter
                finally:
                    self._waiters.discard(waiter)
            try:
                return self._items.get_nowait()
            except Empty:  # another reader took it
                continue


def wake_readers(queues: Iterable[OutputQueue[Any]]) -> None:
    """Wake the asynchronous readers of `queues`, with one call into each event loop."""
    waiters_by_loop: dict[AbstractEventLoop, list[Future[None]]] = {}
    for queue in queues:
        if queue._waiters and not queue.is_empty():
            for waiter in queue._waiters.copy():
                waiters_by_loop.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, waiters in waiters_by_loop.items():
        with suppress(RuntimeError):  # the event loop has closed
            loop.call_soon_threadsafe(_resolve_waiters, waiters)


def _resolve_waiters(waiters: list[Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
