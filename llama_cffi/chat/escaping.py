"""Prevents user text from being tokenized as control tokens or media placeholders.

llama.cpp flags the user-supplied parts of a rendered prompt, but filters such as `tojson` drop the
flags. So a random numeric sentinel is also inserted into each substring that could be a marker
token. The sentinel survives every filter and is removed after rendering, where the character
before it is flagged as untrusted.
"""

import math
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, Literal

from llama_cffi import checks
from llama_cffi.errors import ArgumentError, ContextFullError, MediaError, TemplateError
from llama_cffi.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llama_cffi.media import MediaChunk, Projector

MAX_NESTING = 64
_TERMINAL_KEY = ""  # marks a trie node at which a marker ends


class MarkerPrefixMatcher:
    """Finds markers in any letter case, and marker prefixes that the next string could complete."""

    def __init__(self, markers: Collection[str]) -> None:
        self._marker_names = {_get_first_word(text) for text in markers}
        self._trie: dict[str, Any] = {}
        for text in filter(None, map(str.strip, markers)):
            node = self._trie
            for character in text:
                node = node.setdefault(character.lower(), {})
            node[_TERMINAL_KEY] = {}
        first_characters = "|".join(map(re.escape, self._trie))
        self._start_pattern = re.compile(first_characters or "(?!)", re.IGNORECASE)

    def matches_marker_name(self, key: str) -> bool:
        """Return True if `key` could form a marker in a format that renders keys as tags."""
        return bool(key) and _get_first_word(key) in self._marker_names

    def find_match_offsets(self, text: str) -> Iterator[int]:
        text = text.rstrip()
        for match in self._start_pattern.finditer(text):
            node: dict[str, Any] | None = self._trie
            index = match.start()
            while node is not None and _TERMINAL_KEY not in node and index < len(text):
                node = node.get(text[index].lower())
                index += 1
            if node is not None and (_TERMINAL_KEY in node or not match[0].isalnum()):
                yield match.start()


def _get_first_word(text: str) -> str:
    return match[0].lower() if (match := re.search(r"\w+", text)) else ""


class SpecialTokenEscaper:
    """Escapes one request's data for the template, and tokenizes the rendered prompt."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        marker_matcher: MarkerPrefixMatcher,
        projector: Projector | None,
        n_ctx: int,
        cache_salt: str,
    ) -> None:
        self._tokenizer = tokenizer
        self._marker_matcher = marker_matcher
        self._projector = projector
        self._n_ctx = n_ctx
        self._cache_salt = cache_salt
        self._sentinel, self._media_sentinel = _generate_sentinel(), _generate_sentinel()
        self._media_parts: list[list[int | MediaChunk]] = []
        self._media_token_count = 0

    def escape_text(self, name: str, text: Any, *, is_tag: bool = False) -> str:
        """Return `text` with the sentinel after the first character of each possible marker."""
        if not isinstance(text, str):
            raise checks.make_type_error(name, "a string", text)
        checks.encode_c_string(name, text.replace("\0", " "))
        offsets = [start + 1 for start in self._marker_matcher.find_match_offsets(text)]
        if is_tag and offsets[:1] != [1] and self._marker_matcher.matches_marker_name(text):
            offsets.insert(0, 1)
        ranges = pairwise([0, *offsets, len(text)])
        return f"{self._sentinel}x".join(text[start:end] for start, end in ranges)

    def escape_json(
        self, name: str, value: Any, depth: int = 0, *, keys_are_tags: bool = False
    ) -> Any:
        """Return an escaped copy of JSON data. Set `keys_are_tags` if keys can render as tags."""
        if depth > MAX_NESTING:
            raise ArgumentError(f"{name} is nested more than {MAX_NESTING} levels deep")

        def escape_item(item: Any) -> Any:
            return self.escape_json(name, item, depth + 1, keys_are_tags=keys_are_tags)

        if isinstance(value, str):
            return self.escape_text(name, value)
        if isinstance(value, Mapping):
            return {
                self.escape_text(f"a key in {name}", key, is_tag=keys_are_tags): escape_item(item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return list(map(escape_item, value))
        if isinstance(value, float) and not math.isfinite(value):
            raise ArgumentError(f"{name} contains {value}, which is not a JSON number")
        if value is None or isinstance(value, int | float):
            return value
        raise checks.make_type_error(f"each value in {name}", "JSON data", value)

    def add_media(self, name: str, media: Any, modality: Literal["image", "audio"]) -> str:
        """Tokenize an image or audio clip, and return the placeholder text that represents it."""
        if self._projector is None:
            raise MediaError(f"{name} has {modality} content, but the model was given no mmproj")
        parts = self._projector.tokenize_media(media, modality, self._cache_salt or None)
        self._media_parts.append(parts)
        # Checked after each item, because a chunk keeps its pixels in memory until it is encoded.
        self._media_token_count += sum(1 if isinstance(p, int) else p.n_tokens for p in parts)
        if self._media_token_count > self._n_ctx:
            raise ContextFullError(self._media_token_count, self._n_ctx)
        return f"{self._media_sentinel}x{len(self._media_parts) - 1}x"

    def encode_prompt(self, parts: Iterable[tuple[str, bool]]) -> list[int | MediaChunk]:
        """Return the tokens and media chunks for a template's (text, is_trusted) parts."""
        items = self._unescape_parts(parts)
        rendered_media_count = len({item for item in items if isinstance(item, int)})
        if rendered_media_count < len(self._media_parts):
            raise TemplateError(
                f"the chat template renders only {rendered_media_count} of the "
                f"{len(self._media_parts)} images and audio clips in messages"
            )
        return self._encode_items(items)

    def encode_parts(self, parts: Iterable[tuple[str, bool]]) -> list[int | MediaChunk]:
        """Like `encode_prompt`, for a prefix that need not contain all media."""
        return self._encode_items(self._unescape_parts(parts))

    def _unescape_parts(self, parts: Iterable[tuple[str, bool]]) -> list[tuple[str, bool] | int]:
        return [item for text, is_trusted in parts for item in self._unescape(text, is_trusted)]

    def _encode_items(self, items: list[tuple[str, bool] | int]) -> list[int | MediaChunk]:
        prompt: list[int | MediaChunk] = []
        group: Any
        for is_media, group in groupby(items, lambda item: isinstance(item, int)):
            if is_media:
                prompt += [part for index in group for part in self._media_parts[index]]
            else:
                prompt += self._tokenizer.encode_parts(group)
        return self._tokenizer.with_bos(self._tokenizer.deduplicate_bos(prompt))

    def _unescape(self, text: str, is_trusted: bool) -> Iterator[tuple[str, bool] | int]:
        """Yield (text, is_trusted) pairs without sentinels, and the index of each media item."""
        for index, field in enumerate(re.split(rf"{self._media_sentinel}[xX](\d+)[xX]", text)):
            if index % 2:
                yield int(field)
                continue
            *escaped_texts, last = re.split(f"{self._sentinel}[xX]", field)
            for escaped in escaped_texts:
                yield from ((escaped[:-1], is_trusted), (escaped[-1:], False))
            yield last, is_trusted


def _generate_sentinel() -> str:
    return f"{secrets.randbelow(10**24):024}"
