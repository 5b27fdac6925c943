"""A cache of tokenized and encoded media, keyed by content digest."""

import weakref
from collections import OrderedDict

from llama_cffi.media.chunk import MediaChunk
from llama_cffi.platforms.locks import InterruptSafeLock

MAX_BYTES = 256 * 2**20
MAX_LAYOUTS = 4096


class MediaCache:
    """Indexes every live chunk, and retains the most recently used encoded chunks."""

    def __init__(self) -> None:
        self._lock = InterruptSafeLock()
        self._layouts: OrderedDict[bytes, list[int]] = OrderedDict()  # token ids and chunk ids
        self._live_chunks: weakref.WeakValueDictionary[int, MediaChunk] = (
            weakref.WeakValueDictionary()
        )
        self._retained: OrderedDict[MediaChunk, int] = OrderedDict()  # byte sizes, in LRU order

    def get_parts(self, digest: bytes) -> list[int | MediaChunk] | None:
        with self._lock:
            if digest not in self._layouts:
                return None
            self._layouts.move_to_end(digest)
            parts: list[int | MediaChunk] = []
            for entry in self._layouts[digest]:
                part = entry if entry >= 0 else self._live_chunks.get(entry)
                if part is None:
                    return None
                if isinstance(part, MediaChunk) and part in self._retained:
                    self._retained.move_to_end(part)
                parts.append(part)
            return parts

    def add_parts(self, digest: bytes, parts: list[int | MediaChunk]) -> list[int | MediaChunk]:
        """Store `parts`, and return them with each chunk replaced by its live duplicate, if any."""
        with self._lock:
            self._layouts[digest] = [p if isinstance(p, int) else p.identity for p in parts]
            while len(self._layouts) > MAX_LAYOUTS:
                self._layouts.popitem(last=False)
            return [
                p if isinstance(p, int) else self._live_chunks.setdefault(p.identity, p)
                for p in parts
            ]

    def retain_chunk(self, chunk: MediaChunk, byte_count: int) -> None:
        with self._lock:
            self._retained[chunk] = byte_count
            # An interrupt could leave a running total wrong, and encoding costs far more than this.
            total_bytes = sum(self._retained.values())
            while total_bytes > MAX_BYTES:
                total_bytes -= self._retained.popitem(last=False)[1]
