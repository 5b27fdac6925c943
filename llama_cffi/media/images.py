"""Decodes images to RGB as an image viewer would. Importing this module imports Pillow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from llama_cffi.errors import MediaError
from llama_cffi.platforms.threads import lazy_import_lock

PillowImage = Image.Image

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535

# Pillow supports many more formats, including EPS, for which it runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


class _ImageStream(io.BytesIO):
    """Can raise at the end of the data, whatever Pillow's global LOAD_TRUNCATED_IMAGES is.

    Other libraries set that flag, and Pillow then fills in the missing pixels without an error.
    """

    raises_at_end = False

    def read(self, size: int | None = -1, /) -> bytes:
        position = self.tell()
        data = super().read(size)
        if self.raises_at_end and not data and position >= len(self.getvalue()):
            raise OSError(f"the file is truncated after {len(self.getvalue()):,} bytes")
        return data


def decode_image(data: bytes) -> Image.Image:
    """Return the RGB pixels of an image file. The size limits are checked before decoding."""
    stream = _ImageStream(data)
    with _translate_pillow_errors():
        with lazy_import_lock:  # Pillow imports its format plugins here
            image = Image.open(stream, formats=_FORMATS)
        _check_size(image)
        # The additional frames of an MPO, a camera's JPEG, are previews and depth or gain maps.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise MediaError(
                f"the {image.format} file has several frames or pages; "
                "pass each one that the model should see as a separate image"
            )
        stream.raises_at_end = True
        image.load()
    return convert_to_rgb(image)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return an RGB copy with the EXIF orientation applied, composited over white."""
    _check_size(image)
    if image.mode in ("I", "F"):
        raise MediaError(f"image mode {image.mode!r} has no fixed value range; scale it to 8 bits")
    with _translate_pillow_errors():
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = _convert_to_8_bit(image)
        if not image.has_transparency_data:
            return image.convert("RGB")
        foreground = image.convert("RGBA")
        background = Image.new("RGB", image.size, "white")
        background.paste(foreground, mask=foreground)
        return background


def _check_size(image: Image.Image) -> None:
    width, height = image.size
    if not width * height:
        raise MediaError(f"the image has no pixels: its size is {width} x {height}")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _make_size_error(f"{width} x {height}")


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit values to 8 bits. Pillow's own conversion clips them at 255."""
    values = np.asarray(image)
    grayscale = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grayscale[values == image.info["transparency"]] = 255
    return Image.fromarray(grayscale)


def _make_size_error(size: str) -> MediaError:
    return MediaError(
        f"the image has {size} pixels; "
        f"the limit is {MAX_PIXELS:,} in total and {MAX_SIDE:,} per side"
    )


@contextmanager
def _translate_pillow_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise MediaError(
            f"the image is corrupt, or its format is not one of {', '.join(_FORMATS)}"
        ) from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise _make_size_error(f"over {Image.MAX_IMAGE_PIXELS:,}") from None
    except MediaError, MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many exception types for corrupt files
        raise MediaError(f"cannot decode the image: {error}") from None
