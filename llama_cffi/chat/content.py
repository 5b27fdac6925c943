"""Converts a message's text, images and audio to one string, with placeholders for the media."""

import base64
from collections.abc import Mapping
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from llama_cffi import checks
from llama_cffi.chat.escaping import SpecialTokenEscaper
from llama_cffi.chat.fields import CACHE_HINT_KEYS, is_empty, require_fields, require_mapping
from llama_cffi.errors import ArgumentError, MediaError


class ContentPart(NamedTuple):
    text: str
    is_text: bool  # otherwise a media placeholder


_VALUE_KEY_BY_PART_TYPE = {
    "text": "text",
    "refusal": "refusal",
    "image": "data",
    "audio": "data",
    "image_url": "image_url",
    "input_audio": "input_audio",
}
_IGNORED_PART_KEYS = (*CACHE_HINT_KEYS, "id", "uuid", "index", "annotations", "detail")


def normalize_content(
    name: str, message: Mapping[str, Any], escaper: SpecialTokenEscaper, *, is_optional: bool
) -> str:
    """Return the message's `images`, `content`, `refusal` and audio transcript, in that order."""
    parts = _normalize_images(f"{name}.images", message.get("images"), escaper)
    content = message.get("content")
    if isinstance(content, list | tuple):
        parts += [
            _normalize_part(f"{name}.content[{index}]", part, escaper)
            for index, part in enumerate(content)
        ]
    elif isinstance(content, str):
        parts += [_make_text_part(f"{name}.content", content, escaper)] if content else []
    elif content is not None or not (is_optional or parts):
        raise checks.make_type_error(f"{name}.content", "a string or a list of parts", content)
    if not is_empty(refusal := message.get("refusal")):
        parts.append(_make_text_part(f"{name}.refusal", refusal, escaper))
    if not is_empty(audio := message.get("audio")):
        transcript = require_mapping(f"{name}.audio", audio).get("transcript")
        parts.append(_make_text_part(f"{name}.audio.transcript", transcript, escaper))
    # Many templates drop or misprint a list of parts. llama.cpp also joins texts with a newline.
    return "".join(
        "\n".join(part.text for part in group) if is_text else "".join(part.text for part in group)
        for is_text, group in groupby(parts, attrgetter("is_text"))
    )


def _normalize_images(name: str, images: Any, escaper: SpecialTokenEscaper) -> list[ContentPart]:
    """Convert Ollama's `images`, in which a string is base64 unless it is a data URL."""
    parts = []
    for index, image in enumerate(
        [] if is_empty(images) else checks.require_list(name, images, "images")
    ):
        label = f"{name}[{index}]"
        is_base64 = isinstance(image, str) and image[:5].lower() != "data:"
        media = _decode_base64(label, image) if is_base64 else image
        parts.append(_make_media_part(label, media, "image", escaper))
    return parts


def _normalize_part(name: str, value: Any, escaper: SpecialTokenEscaper) -> ContentPart:
    part_type = require_mapping(name, value).get("type")
    part_type = checks.require_choice(f"{name}.type", part_type, _VALUE_KEY_BY_PART_TYPE)
    key = _VALUE_KEY_BY_PART_TYPE[part_type]
    label, media = f"{name}.{key}", value.get(key)
    require_fields(name, value, ("type", key), _IGNORED_PART_KEYS)
    if part_type in ("text", "refusal"):
        return _make_text_part(label, media, escaper)
    if part_type == "image_url":
        if isinstance(media, Mapping):  # the projector, not `detail`, determines the resolution
            media = require_fields(label, media, ["url"], ["detail"]).get("url")
        if not isinstance(media, str):
            raise checks.make_type_error(f"{label}.url", "a data URL", media)
    elif part_type == "input_audio":  # the decoder detects the format
        encoded = require_fields(label, media, ["data"], ["format"]).get("data")
        media = _decode_base64(f"{label}.data", encoded)
    elif media is None:
        raise ArgumentError(f"{name} has no data")
    return _make_media_part(name, media, "audio" if "audio" in part_type else "image", escaper)


def _make_text_part(name: str, text: Any, escaper: SpecialTokenEscaper) -> ContentPart:
    return ContentPart(escaper.escape_text(name, text), is_text=True)


def _make_media_part(
    name: str, media: Any, modality: Literal["image", "audio"], escaper: SpecialTokenEscaper
) -> ContentPart:
    return ContentPart(escaper.add_media(name, media, modality), is_text=False)


def _decode_base64(name: str, text: Any) -> bytes:
    try:
        return base64.b64decode(text[:0].join(text.split()), validate=True)
    except AttributeError, ValueError, TypeError:
        raise MediaError(f"{name} is not base64") from None
