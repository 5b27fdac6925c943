import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile

from llama_cffi.errors import MediaError
from llama_cffi.media.images import convert_to_rgb, decode_image
from tests.media.conftest import encode_image

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"]


def make_image(corner=RED, background=BLUE, mode="RGB"):
    """Return an image that differs from all of its rotations and reflections."""
    image = Image.new(mode, (64, 32), background)
    image.paste(Image.new(mode, (32, 16), corner))
    return image


def assert_decodes_to(file, expected):
    decoded = decode_image(file)
    assert (decoded.mode, decoded.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(decoded, int) - np.asarray(expected)).mean() < 6


@pytest.mark.parametrize("file_format", FORMATS)
def test_formats(file_format):
    assert_decodes_to(encode_image(make_image(), file_format), make_image())


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_exif_rotation(file_format, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_decodes_to(
        encode_image(make_image().transpose(Image.Transpose[stored]), file_format, exif=exif),
        make_image(),
    )


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "GIF"])
def test_transparency_is_composited_over_white(file_format):
    image = make_image((*RED, 255), (0, 0, 0, 0), "RGBA")
    assert_decodes_to(encode_image(image, file_format), make_image(background=WHITE))


def test_other_kinds_of_transparency():
    assert_decodes_to(encode_image(make_image(), transparency=BLUE), make_image(background=WHITE))
    assert_decodes_to(
        encode_image(make_image((0, 255), (0, 128), "LA")), make_image((0, 0, 0), (127, 127, 127))
    )
    assert_decodes_to(
        encode_image(make_image(0, 9, "I;16"), transparency=9), make_image((0, 0, 0), WHITE)
    )


def test_palette_cmyk_and_16_bits():
    assert_decodes_to(encode_image(make_image().quantize()), make_image())
    assert_decodes_to(
        encode_image(make_image((0, 255, 255, 0), (255, 255, 0, 0), "CMYK"), "JPEG"), make_image()
    )
    assert_decodes_to(
        encode_image(make_image(0x4000, 0xC000, "I;16")), make_image((64, 64, 64), (192, 192, 192))
    )


def test_a_pillow_image_is_not_modified():
    image = make_image()
    image.getexif()[ExifTags.Base.Orientation] = 6
    assert (convert_to_rgb(image).size, image.size) == ((32, 64), (64, 32))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(9000, 9000), (10000, 10000), (60000, 60000), (70000, 1)])
def test_too_many_pixels_are_rejected_from_the_header(size):
    file = encode_image(make_image())
    header = b"IHDR" + struct.pack(">II", *size) + file[24:29]
    file = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    with pytest.raises(MediaError, match="the limit is 80,000,000"):
        decode_image(file)


@pytest.mark.parametrize(
    ("create_image", "message"),
    [
        (lambda: decode_image(b""), "corrupt, or its format is not one of JPEG, PNG"),
        (
            lambda: decode_image(encode_image(make_image(), "EPS")),
            "corrupt, or its format is not one of",
        ),
        (lambda: decode_image(encode_image(make_image(), "JPEG")[:-40]), "truncated"),
        (lambda: Image.new("RGB", (0, 5)), "no pixels"),
        (lambda: Image.new("F", (5, 5)), "scale it to 8 bits"),
    ],
)
def test_invalid_images(create_image, message):
    with pytest.raises(MediaError, match=message):
        convert_to_rgb(create_image())


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.sampled_from(FORMATS[:5]), st.integers(0, 400), st.binary(min_size=1, max_size=2))
def test_corruption_yields_an_image_or_a_media_error(file_format, offset, noise):
    file = encode_image(make_image(), file_format)
    try:
        decoded = decode_image(file[:offset] + noise + file[offset + len(noise) :])
    except MediaError:
        return
    assert decoded.mode == "RGB"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("load_truncated_images", [False, True])
@pytest.mark.parametrize("file_format", FORMATS)
def test_a_truncated_image_never_yields_partial_pixels(
    file_format, load_truncated_images, monkeypatch
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated_images)
    pixels = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
    file = encode_image(Image.fromarray(pixels), file_format)
    expected = decode_image(file)
    for length in [*range(0, len(file), 37), *range(len(file) - 20, len(file))]:
        with suppress(MediaError):  # a file that lacks only its trailer may be accepted
            assert decode_image(file[:length]) == expected
    with pytest.raises(MediaError):
        decode_image(file[: len(file) * 3 // 4])


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_frames_after_the_first_are_not_silently_dropped(file_format):
    frames = {"save_all": True, "append_images": [make_image(WHITE)]}
    with pytest.raises(MediaError, match=f"{file_format} file has several frames or pages"):
        decode_image(encode_image(make_image(), file_format, **frames))


def test_a_camera_jpeg_with_a_secondary_image_is_accepted():
    file = encode_image(make_image(), "MPO", save_all=True, append_images=[make_image(WHITE)])
    assert_decodes_to(file, make_image())
