"""The content hash of one file: SHA-256 over the SHA-256 digests of its 1 MiB blocks.

Unlike a plain SHA-256, it can be computed on several cores and with the blocks in any order.
Saved sequences and batch outputs store it, so its definition is part of their formats.
"""

import hashlib
import threading
from collections.abc import Buffer
from contextlib import suppress
from queue import Empty, SimpleQueue

from llama_cffi.cpus import count_usable_cpus
from llama_cffi.platforms.threads import start_thread
from llama_cffi.sources.content import BLOCK_SIZE, FileContent

_THREAD_COUNT_CEILING = 8  # enough to match the speed of one reading thread


class BlockHasher:
    """Hashes the blocks that one thread submits, on worker threads. Call `close` afterwards."""

    def __init__(self, content: FileContent) -> None:
        self._content = content
        self._offsets = range(0, content.size, BLOCK_SIZE)
        self._submitted_offsets: set[int] = set()
        self._digests: dict[int, bytes] = {}
        # ThreadPoolExecutor rejects work in atexit handlers, and an interrupt can break its locks.
        self._tasks: SimpleQueue[tuple[int, Buffer] | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        thread_count = min(len(self._offsets), count_usable_cpus(), _THREAD_COUNT_CEILING)
        self._workers = [
            threading.Thread(target=self._run_worker, daemon=True) for _ in range(thread_count)
        ]

    def start(self) -> None:
        for worker in self._workers:
            start_thread(worker)

    def submit_block(self, offset: int, block: Buffer) -> None:
        """Queue the block at `offset`, first waiting if too many blocks are held in memory."""
        if offset not in self._submitted_offsets:
            self._collect_digests(pending_count=2 * len(self._workers))
            self._enqueue(offset, block)

    def submit_views(self) -> None:
        """Queue every block without waiting. The content must be a buffer, so nothing is copied."""
        for offset in self._offsets:
            self._enqueue(offset, self._content.read_chunk(offset, BLOCK_SIZE))

    def finish(self) -> str:
        """Read the blocks that were not submitted, and return the file's hash."""
        for offset in self._offsets:
            if offset not in self._submitted_offsets:
                self.submit_block(offset, self._content.read(offset, BLOCK_SIZE))
        self._collect_digests(pending_count=0)
        return hashlib.sha256(b"".join(map(self._digests.__getitem__, self._offsets))).hexdigest()

    def close(self) -> None:
        """Discard queued blocks and stop the workers, so that no reference to a block remains."""
        with suppress(Empty):
            while True:
                self._tasks.get_nowait()
        for _ in self._workers:
            self._tasks.put(None)
        for worker in filter(threading.Thread.is_alive, self._workers):
            worker.join()

    def _enqueue(self, offset: int, block: Buffer) -> None:
        self._submitted_offsets.add(offset)
        self._tasks.put((offset, block))

    def _collect_digests(self, pending_count: int) -> None:
        while len(self._submitted_offsets) - len(self._digests) > pending_count:
            offset, digest = self._results.get()
            self._digests[offset] = digest

    def _run_worker(self) -> None:
        for offset, block in iter(self._tasks.get, None):
            self._results.put((offset, hashlib.sha256(block).digest()))
