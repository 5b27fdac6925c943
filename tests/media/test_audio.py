"""Truncated audio files.

The files in `data` are `make_tone_wav(440, 0.5, rate=8000)`, encoded with
`flac --no-padding --no-seektable -b 1024` and `lame -V 9`.
"""

import struct
from pathlib import Path

import pytest

from llama_cffi.errors import MediaError
from tests.media.conftest import make_tone_wav

DATA_DIRECTORY = Path(__file__).with_name("data")
FILES = {
    "WAV": make_tone_wav(440, 0.05),
    "FLAC": (DATA_DIRECTORY / "tone.flac").read_bytes(),
    "MP3": (DATA_DIRECTORY / "tone.mp3").read_bytes(),
}
ID3V2_TAG = b"ID3\4\0\0\0\0\1\0" + bytes(128)
ID3V1_TAG = b"TAG" + bytes(125)
APEV2_TAG = b"APETAGEX" + struct.pack("<4I8x", 2000, 32, 0, 0)


@pytest.fixture
def tokenize_audio(load_multimodal):
    projector = load_multimodal("qwen2a")._projector
    return lambda data: projector.tokenize_media(data, "audio")


@pytest.mark.parametrize("file_format", FILES)
def test_a_file_truncated_at_any_length_is_rejected(tokenize_audio, file_format):
    file = FILES[file_format]
    assert tokenize_audio(file)
    for length in range(len(file)):
        with pytest.raises(MediaError):
            tokenize_audio(file[:length])
    with pytest.raises(MediaError, match=f"truncated: the {file_format} file ends after"):
        tokenize_audio(file[:-10])


@pytest.mark.parametrize("file_format", ["FLAC", "MP3"])
def test_tags_are_not_mistaken_for_audio(tokenize_audio, file_format):
    file = FILES[file_format]
    assert tokenize_audio(ID3V2_TAG + file + APEV2_TAG + ID3V1_TAG)
    with pytest.raises(MediaError, match="truncated"):
        tokenize_audio(ID3V2_TAG + file[:-10])


def test_an_mp3_without_a_xing_header_must_end_with_a_complete_frame(tokenize_audio):
    file = FILES["MP3"].replace(b"Xing", bytes(4))
    assert tokenize_audio(file)
    with pytest.raises(MediaError, match="truncated"):
        tokenize_audio(file[:-10])


@pytest.mark.parametrize("size", [0x7FFFF000, 0x80000000, 0xFFFFFFFF])
def test_a_streamed_wav_with_a_placeholder_size_is_accepted(tokenize_audio, size):
    file = FILES["WAV"]
    assert tokenize_audio(file[:40] + struct.pack("<I", size) + file[44:])
