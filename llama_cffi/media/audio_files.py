"""Detects truncated WAV, MP3 and FLAC files.

libmtmd's decoder reports no error for them: it stops early, or pads the samples with silence.
"""

import re
import struct
from functools import cache

from llama_cffi.errors import MediaError

# An encoder that writes to a pipe declares a placeholder size of about 2 GiB or more.
_WAV_UNKNOWN_SIZE = 0x7FFF0000

# Layer III in kbit/s, by the header's bitrate index. 0 is the free format, or invalid.
_MPEG1_BITRATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_BITRATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG1, _MPEG2, _MPEG2_5 = 3, 2, 0
_MPEG_SAMPLE_RATES = {
    _MPEG1: (44100, 48000, 32000),
    _MPEG2: (22050, 24000, 16000),
    _MPEG2_5: (11025, 12000, 8000),
}
# The first frame may hold a Xing header, whose flags announce a frame count and a byte count.
_XING_BYTE_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)


def check_not_truncated(data: bytes) -> None:
    """Raise MediaError if the audio file, whose header libmtmd accepted, ends prematurely."""
    start = _skip_id3_tags(data)
    if data.startswith(b"RIFF"):
        file_format, is_truncated = "WAV", _is_wav_truncated(data)
    elif data.startswith(b"fLaC", start):
        file_format, is_truncated = "FLAC", _is_flac_truncated(data, start)
    else:
        file_format, is_truncated = "MP3", _is_mp3_truncated(data, start)
    if is_truncated:
        raise MediaError(
            f"the audio is truncated: the {file_format} file ends after {len(data):,} bytes, "
            "before the end that its headers declare"
        )


def _skip_id3_tags(data: bytes) -> int:
    """Return the offset of the first byte after any leading ID3v2 tags."""
    offset = 0
    while data.startswith(b"ID3", offset) and offset + 10 <= len(data):
        flags, *size_digits = data[offset + 5 : offset + 10]
        size = sum(digit << 7 * index for index, digit in enumerate(reversed(size_digits)))
        offset += size + (20 if flags & 0x10 else 10)  # the header, and an optional footer
    return offset


def _is_wav_truncated(data: bytes) -> bool:
    offset = 12
    while offset + 8 <= len(data):
        chunk_id, size = struct.unpack_from("<4sI", data, offset)
        offset += 8
        if chunk_id == b"data":
            return bool(len(data) - offset < size < _WAV_UNKNOWN_SIZE)
        offset += size + size % 2
    return False


def _is_mp3_truncated(data: bytes, start: int) -> bool:
    """Compare the file's size with the Xing header's byte count, and with its last frame's end."""
    xing = _XING_BYTE_COUNT.search(data, start, start + 64)
    if xing and start + int.from_bytes(xing[1]) > len(data):
        return True
    offset = start
    while frame_size := _get_mp3_frame_size(data[offset : offset + 3]):
        offset += frame_size
    return offset > len(data) or data[offset : offset + 3] in (b"\xff", data[start : start + 2])


def _get_mp3_frame_size(header: bytes) -> int:
    """Return the frame's size in bytes, or 0 if `header` does not start a Layer III frame."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    version, rate_index, padding = header[1] >> 3 & 3, header[2] >> 2 & 3, header[2] >> 1 & 1
    bitrate = (_MPEG1_BITRATES if version == _MPEG1 else _MPEG2_BITRATES)[header[2] >> 4]
    if not bitrate or version not in _MPEG_SAMPLE_RATES or rate_index == 3:
        return 0
    sample_count = 1152 if version == _MPEG1 else 576
    return sample_count * bitrate * 1000 // 8 // _MPEG_SAMPLE_RATES[version][rate_index] + padding


def _is_flac_truncated(data: bytes, start: int) -> bool:
    """Return True unless the file ends with an intact frame that holds the last declared sample."""
    block_size = int.from_bytes(data[start + 10 : start + 12])
    stream_info = int.from_bytes(data[start + 18 : start + 26])
    channel_count, bit_depth = (stream_info >> 41 & 7) + 1, (stream_info >> 36 & 31) + 1
    sample_count = stream_info & (2**36 - 1)
    end = _find_trailing_tags(data)
    # An uncompressed frame, with a side channel's extra bit and the headers.
    max_frame_size = block_size * channel_count * (bit_depth + 1) // 8 + 256
    # The CRC-16 of a frame that includes its checksum is 0. Running the CRC backward from 0 at
    # the end therefore gives 0 at the start of the last frame, without decoding anything.
    crc, inverse_table = 0, _build_inverse_crc_table()
    for offset in reversed(range(max(start, end - max_frame_size), end)):
        crc = crc >> 8 ^ inverse_table[crc & 0xFF] ^ data[offset] << 8
        if not crc and data.startswith((b"\xff\xf8", b"\xff\xf9"), offset):
            number = _parse_flac_frame_number(data[offset + 4 : offset + 11])
            has_variable_block_size = data[offset + 1] & 1
            first_sample = number if has_variable_block_size else number * block_size
            if first_sample < sample_count <= first_sample + block_size:
                return False
    return True


def _find_trailing_tags(data: bytes) -> int:
    """Return the offset of the APEv2 and ID3v1 tags at the end, or the size if there are none."""
    end = len(data) - 128 * data[-128:].startswith(b"TAG")
    if end >= 32 and data.startswith(b"APETAGEX", end - 32):
        size, _, flags = struct.unpack_from("<III", data, end - 20)
        end -= size + 32 * (flags >> 31)  # the size excludes the optional header
    return end


def _parse_flac_frame_number(encoded: bytes) -> int:
    """Decode an integer in FLAC's extension of UTF-8 to seven bytes."""
    first = int.from_bytes(encoded[:1])
    length = 8 - (first ^ 0xFF).bit_length()
    number = first & 0x7F >> length
    for byte in encoded[1:length]:
        number = number << 6 | byte & 0x3F
    return number


@cache
def _build_inverse_crc_table() -> list[int]:
    """Return the table that undoes one byte of FLAC's CRC-16, whose polynomial is 0x18005."""
    table = list(range(256))
    for _ in range(8):
        table = [(crc ^ 0x18005 if crc & 1 else crc) >> 1 for crc in table]
    return table
