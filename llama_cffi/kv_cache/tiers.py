"""The interface of the storage tiers below the KV cache, and the tier in host memory."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

_TOKEN_BYTES = 40  # a list slot and an int object


class StorageTier(Protocol):
    """Maps a key to tokens and their exported state. Any entry may disappear at any time."""

    capacity_bytes: int

    def get_tokens(self, key: bytes) -> list[int] | None: ...

    def get_state(self, key: bytes, tokens: list[int]) -> memoryview | None:
        """Return the state, unless the entry has been replaced by one with other tokens."""

    def put(self, key: bytes, tokens: list[int], state: memoryview) -> bool:
        """Store an entry, and return whether it was accepted."""

    def mark_used(self, keys: Sequence[bytes]) -> None:
        """Make `keys` the most recently used entries. The first is evicted last."""


class HostTier:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._entries: OrderedDict[bytes, tuple[list[int], memoryview]] = OrderedDict()

    def get_tokens(self, key: bytes) -> list[int] | None:
        return entry[0] if (entry := self._entries.get(key)) else None

    def get_state(self, key: bytes, tokens: list[int]) -> memoryview | None:
        entry = self._entries.get(key)
        return entry[1] if entry and entry[0] == tokens else None

    def put(self, key: bytes, tokens: list[int], state: memoryview) -> bool:
        if (size := _count_bytes(tokens, state)) > self.capacity_bytes:
            return False
        if previous := self._entries.pop(key, None):
            self.used_bytes -= _count_bytes(*previous)
        while self.used_bytes + size > self.capacity_bytes:
            self.used_bytes -= _count_bytes(*self._entries.popitem(last=False)[1])
        self._entries[key] = tokens, state
        self.used_bytes += size
        return True

    def mark_used(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            if key in self._entries:
                self._entries.move_to_end(key)

    def clear(self) -> None:
        self._entries.clear()
        self.used_bytes = 0


def _count_bytes(tokens: list[int], state: memoryview) -> int:
    return len(tokens) * _TOKEN_BYTES + state.nbytes
