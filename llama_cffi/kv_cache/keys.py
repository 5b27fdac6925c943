"""The keys of offloaded entries: hashes of a token prefix and of all that its cells depend on."""

import hashlib
import json
from typing import TYPE_CHECKING

from llama_cffi.kv_cache.sequence import SequenceState

if TYPE_CHECKING:
    from _hashlib import HASH

_BLOCK_TOKENS = 32


class PrefixHasher:
    """Hashes any prefix of one sequence, after a single pass over its tokens."""

    def __init__(self, sequence: SequenceState, scope: str, adapter_ids: list[str]) -> None:
        self._tokens = sequence.tokens
        namespace = json.dumps([scope, adapter_ids, sequence.encoder_tokens, sequence.cache_salt])
        self._block_hashes = [hashlib.sha256(namespace.encode())]

    def get_segment_key(self, start: int) -> bytes:
        """Return the key of the segment that begins with the token at index `start`."""
        return self._hash_prefix(start + 1, b"segment")

    def get_checkpoint_key(self, length: int) -> bytes:
        return self._hash_prefix(length, b"checkpoint")

    def _hash_prefix(self, length: int, entry_kind: bytes) -> bytes:
        block_index = length // _BLOCK_TOKENS
        for index in range(len(self._block_hashes), block_index + 1):
            self._block_hashes.append(self._extend_block_hash(index - 1, index * _BLOCK_TOKENS))
        digest = self._extend_block_hash(block_index, length)
        digest.update(entry_kind)
        return digest.digest()

    def _extend_block_hash(self, block_index: int, stop: int) -> HASH:
        digest = self._block_hashes[block_index].copy()
        digest.update(str(self._tokens[block_index * _BLOCK_TOKENS : stop]).encode())
        return digest
