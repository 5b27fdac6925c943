"""The multimodal projector (the "mmproj" file), run by libmtmd."""

import hashlib
import json
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from llama_cffi import sources
from llama_cffi._native import Handle, Pointer, ffi, lib, log
from llama_cffi._native.model import NativeModel
from llama_cffi.errors import ArgumentError, ClosedError, InferenceError, LoadError, MediaError
from llama_cffi.media import validation
from llama_cffi.media.bitmaps import create_audio_bitmap, create_image_bitmap
from llama_cffi.media.cache import MediaCache
from llama_cffi.media.chunk import Embeddings, MediaChunk
from llama_cffi.media.files import Media, read_media_bytes
from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.sources.identity import ModelIdentity

type Modality = Literal["image", "audio"]

# Below this, a projector's default image_min_tokens may exceed the micro-batch.
_SMALL_MICRO_BATCH_SIZE = 256
_FLASH_ATTENTION_TYPES = {
    None: lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


class Projector:
    """Tokenizes and encodes images and audio. It is thread-safe."""

    def __init__(
        self,
        model: NativeModel,
        source: sources.Source,
        *,
        threads: int,
        gpu: Pointer | None,
        micro_batch_size: int,
        flash_attention: bool | None = None,
        image_min_tokens: int | None = None,
        image_max_tokens: int | None = None,
    ) -> None:
        if image_min_tokens and image_max_tokens and image_min_tokens > image_max_tokens:
            raise ArgumentError(
                f"image_min_tokens={image_min_tokens} must be at most "
                f"image_max_tokens={image_max_tokens}"
            )
        files = sources.resolve(source, projector=True)
        self.name = files.name
        self._identity = ModelIdentity(files)
        self._cache = MediaCache()
        self._encode_lock = InterruptSafeLock()  # libmtmd has a single output buffer
        params = lib.mtmd_context_params_default()
        params.n_threads, params.print_timings = threads, False
        params.use_gpu, params.device = gpu is not None, gpu or ffi.NULL
        params.flash_attn_type = _FLASH_ATTENTION_TYPES[flash_attention]
        with (
            self._identity,
            files.one_path() as path,
            model.handle.borrow() as pointer,
            log.capture_log(),
        ):
            inspection = validation.inspect_projector(path)
            if inspection.crashes:
                raise self._make_load_error(
                    "it crashes libmtmd, which usually means that a tensor is missing"
                )
            fits_default = inspection.non_causal_image_tokens <= micro_batch_size
            if not (image_max_tokens or fits_default or (image_min_tokens or 0) > micro_batch_size):
                image_max_tokens = micro_batch_size  # a non-causal image is one micro-batch
                if micro_batch_size < _SMALL_MICRO_BATCH_SIZE:
                    image_min_tokens = image_min_tokens or 1
            self._image_token_limits = image_min_tokens, image_max_tokens
            params.image_min_tokens = image_min_tokens or params.image_min_tokens
            params.image_max_tokens = image_max_tokens or params.image_max_tokens
            self._embedding_size: int = lib.llama_model_n_embd_inp(pointer)
            if mtmd := lib.shim_load_projector(os.fsencode(path), pointer, params):
                self._handle = Handle("projector", mtmd, lib.mtmd_free, model.handle)
        if not mtmd:
            reason = _pop_error_message()
            files.check()
            if reason.startswith("Failed to load mmproj"):  # a valid file with no encoder
                reason = "it is a model or an adapter, not a projector"
            raise self._make_load_error(reason)
        queries = {"image": lib.mtmd_support_vision, "audio": lib.mtmd_support_audio}
        with self._handle.borrow() as mtmd:
            self.modalities = frozenset(name for name in queries if queries[name](mtmd))
        try:
            self._check_compatibility()
        except BaseException:
            self.close()
            raise

    def tokenize_media(
        self, media: Media, modality: Modality, cache_salt: str | None = None
    ) -> list[int | MediaChunk]:
        """Return the tokens and chunks that represent one image or audio clip in a prompt.

        Calls with different values of `cache_salt` share no cached chunks.
        """
        self._handle.check_open()
        if modality not in self.modalities:
            raise MediaError(
                f"this model supports no {modality} input, "
                f"only {' and '.join(sorted(self.modalities))}"
            )
        read = self._read_image if modality == "image" else self._read_audio
        with log.capture_log():
            content_digest, decode = read(media)
            scope = json.dumps([self._identity.content_hash, self._image_token_limits, cache_salt])
            digest = _compute_digest(scope, content_digest)
            cached_parts = self._cache.get_parts(digest)
            return cached_parts or self._cache.add_parts(
                digest, self._tokenize_bitmap(decode(), digest, modality)
            )

    def close(self) -> None:
        self._handle.close()
        self._identity.close()
        self._cache = MediaCache()

    def _read_image(self, media: Media) -> tuple[bytes, Callable[[], Handle]]:
        """Return the content digest, and a function that decodes the image on a cache miss."""
        with lazy_import_lock:
            from llama_cffi.media import images

        if isinstance(media, images.PillowImage):
            image = images.convert_to_rgb(media)
            digest = _compute_digest(f"{image.size}", image.tobytes())
            return digest, partial(create_image_bitmap, image)
        data = read_media_bytes(media, "image")
        return _compute_digest("image", data), lambda: create_image_bitmap(
            images.decode_image(data)
        )

    def _read_audio(self, media: Media) -> tuple[bytes, Callable[[], Handle]]:
        def decode() -> Handle:
            with self._handle.borrow() as mtmd:
                return create_audio_bitmap(mtmd, data)

        data = read_media_bytes(media, "audio")
        return _compute_digest("audio", data), decode

    def _tokenize_bitmap(
        self, bitmap: Handle, digest: bytes, modality: Modality
    ) -> list[int | MediaChunk]:
        with self._handle.borrow() as mtmd, bitmap.borrow() as decoded:
            chunks = lib.shim_tokenize_media(mtmd, decoded)
        if not chunks:
            raise MediaError(
                f"the projector cannot tokenize this {modality}: {_pop_error_message()}"
            )
        owner = Handle("media", chunks, lib.mtmd_input_chunks_free)
        # The cache holds chunks, so a strong reference would keep a dropped model loaded.
        encode_chunk = partial(_encode_if_open, weakref.WeakMethod(self._encode_chunk))
        parts: list[int | MediaChunk] = []
        for index in range(lib.mtmd_input_chunks_size(chunks)):
            chunk = lib.mtmd_input_chunks_get(chunks, index)
            if lib.mtmd_input_chunk_get_type(chunk) == lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count = ffi.new("size_t *")
                tokens = lib.mtmd_input_chunk_get_tokens_text(chunk, count)
                parts += ffi.unpack(tokens, count[0])
            else:
                # `owner` frees the chunk. `id` is a no-op in which no interrupt can get lost.
                native = Handle("media", chunk, id, owner)
                identity = ~int.from_bytes(_compute_digest(f"chunk {index}", digest))
                parts.append(MediaChunk(self._handle, native, identity, encode_chunk))
        # libmtmd checks only the embedding size, and tokenizes a missing marker as null.
        if lib.LLAMA_TOKEN_NULL in parts:
            raise self._make_load_error(
                f"it is for another model: the vocabulary lacks its {modality} marker tokens"
            )
        return parts

    def _encode_chunk(self, chunk: MediaChunk, native: Pointer) -> Embeddings:
        with self._handle.borrow() as mtmd, self._encode_lock:
            if lib.shim_encode_media(mtmd, native):
                raise InferenceError(
                    f"the projector failed to encode a chunk: {_pop_error_message()}"
                )
            size = chunk.n_tokens * self._embedding_size * ffi.sizeof("float")
            rows = ffi.buffer(lib.mtmd_get_output_embd(mtmd), size)[:]
        self._cache.retain_chunk(chunk, size)
        return np.frombuffer(rows, np.float32).reshape(chunk.n_tokens, self._embedding_size)

    def _check_compatibility(self) -> None:
        if not self.modalities:
            raise self._make_load_error("it supports neither images nor audio")
        if "image" in self.modalities:
            placeholder = lib.shim_image_bitmap(
                64, 64, ffi.NULL
            )  # a placeholder without pixel data
            self._tokenize_bitmap(Handle("image", placeholder, lib.mtmd_bitmap_free), b"", "image")

    def _make_load_error(self, reason: str) -> LoadError:
        return LoadError(f"cannot load the projector {self.name}: {reason}")


def _encode_if_open(
    encode_chunk: weakref.WeakMethod[Callable[[MediaChunk, Pointer], Embeddings]],
    chunk: MediaChunk,
    native: Pointer,
) -> Embeddings:
    if method := encode_chunk():
        return method(chunk, native)
    raise ClosedError("the projector is closed")


def _pop_error_message() -> str:
    return log.pop_error_message().removeprefix("error: ")


def _compute_digest(label: str, content: bytes) -> bytes:
    digest = hashlib.sha256(f"{label}:".encode())
    digest.update(content)
    return digest.digest()
