"""A prompt segment that consists of embeddings instead of tokens."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from llama_cffi._native import Handle, Pointer, ffi, lib

type Embeddings = NDArray[np.float32]


class MediaChunk:
    """An image or an audio clip, or one tile or segment of it. It is prefilled as a unit."""

    def __init__(
        self,
        projector: Handle,
        native: Handle,
        identity: int,
        run_projector: Callable[[MediaChunk, Pointer], Embeddings],
    ) -> None:
        self._projector = projector
        self._native = native
        self._run_projector = run_projector
        self._embeddings: Embeddings | None = None
        self.identity = identity
        """The placeholder token id: a negative number, which no real token id is.

        It encodes a SHA-256 of the media, the projector, its image token limits and the cache salt,
        so it is the same in every process, and safe as a persistent cache key.
        """
        with projector.borrow() as mtmd, native.borrow() as chunk:
            self.n_tokens: int = lib.mtmd_input_chunk_get_n_tokens(chunk)
            self.n_positions: int = lib.mtmd_input_chunk_get_n_pos(chunk)
            self.is_non_causal: bool = lib.mtmd_decode_use_non_causal(mtmd, chunk)

    def encode(self) -> Embeddings:
        """Return one embedding per token. Only the first call runs the projector."""
        native = self._native  # read before the check: another thread may replace it
        if self._embeddings is None:
            with native.borrow() as chunk:
                self._embeddings = self._run_projector(self, chunk)
                # Free the pixels, which are large: decoding needs only the chunk's layout.
                layout = lib.mtmd_input_chunk_get_placeholder(chunk)
            self._native = Handle("media", layout, lib.mtmd_input_chunk_free)
        return self._embeddings

    def evaluate(self, context: Pointer, seq_id: int, position: int, batch_size: int) -> int:
        """Prefill the chunk and return llama_process's status. A failure may leave KV cells."""
        rows = ffi.from_buffer("float[]", self.encode())
        with self._projector.borrow() as mtmd, self._native.borrow() as chunk:
            status: int = lib.shim_process_media(
                mtmd, context, chunk, rows, seq_id, position, batch_size
            )
        return status

    def __repr__(self) -> str:
        return f"<MediaChunk of {self.n_tokens} tokens>"
