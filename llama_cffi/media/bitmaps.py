"""Creates libmtmd bitmaps, which hold decoded images and audio."""

from typing import TYPE_CHECKING

import numpy as np

from llama_cffi._native import Handle, Pointer, ffi, lib, log
from llama_cffi.errors import MediaError
from llama_cffi.media.audio_files import check_not_truncated

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_AUDIO_SECONDS = 3600


def create_image_bitmap(image: Image) -> Handle:
    assert image.mode == "RGB"  # the C function reads three bytes per pixel unchecked
    return _wrap_bitmap(lib.shim_image_bitmap(*image.size, image.tobytes()), "image")


def create_audio_bitmap(projector: Pointer, data: bytes) -> Handle:
    """Decode an audio file to mono samples at the projector's sample rate."""
    meta = ffi.new("struct mtmd_helper_media_meta *")
    status = lib.shim_media_meta(data, len(data), meta)
    if status or meta.type != lib.MTMD_HELPER_MEDIA_TYPE_AUDIO or meta.duration < 0:
        raise MediaError("the audio is corrupt, or its format is not one of WAV, MP3, FLAC")
    if meta.duration > MAX_AUDIO_SECONDS:
        raise MediaError(
            f"the audio is {meta.duration:,.0f} seconds long; the limit is {MAX_AUDIO_SECONDS:,}"
        )
    if meta.duration * lib.mtmd_get_audio_sample_rate(projector) < 2:
        raise MediaError("the audio is empty, or its header declares no length")
    check_not_truncated(data)
    handle = _wrap_bitmap(lib.shim_audio_bitmap(projector, data, len(data)), "audio")
    with handle.borrow() as bitmap:
        samples = ffi.buffer(lib.mtmd_bitmap_get_data(bitmap), lib.mtmd_bitmap_get_n_bytes(bitmap))
        if not np.isfinite(np.frombuffer(samples, np.float32)).all():
            raise MediaError("the audio has samples that are not finite numbers")
    return handle


def _wrap_bitmap(bitmap: Pointer, modality: str) -> Handle:
    if not bitmap:
        raise MediaError(f"cannot decode the {modality}: {log.pop_error_message()}")
    return Handle(modality, bitmap, lib.mtmd_bitmap_free)
