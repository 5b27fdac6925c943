"""/v0's stop patterns: regular expressions in Go's syntax, which RE2 shares."""

import time
from collections.abc import Sequence
from typing import Any

import re2  # type: ignore[import-untyped]

from llama_cffi import checks
from llama_cffi.errors import ArgumentError
from llama_cffi.stops import SEARCH_TIMEOUT_SECONDS, StopSearcher

MAX_PATTERNS = 64
MAX_PATTERN_CHARACTERS = 2048  # in total
MAX_PROGRAM_SIZE = 2**17  # RE2 instructions in total; bounds the compile time

# One character of each class that `\b`, `\B` and `(?m)$` distinguish.
_NEXT_CHARACTERS = (b"a", b" ", b"\n")

_OPTIONS = re2.Options()
_OPTIONS.log_errors = False
_OPTIONS.never_capture = True
_OPTIONS.max_mem = 2**21  # per pattern; the re2 module caches 128 of them


class Re2StopSearcher(StopSearcher):
    """Searches all the generated text for any of `patterns`.

    RE2 has no partial matching, so no text is held back, and the start of a match may already
    have been released. That suits /v0, whose responses include the stop text.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        character_count = sum(map(len, patterns))
        if len(patterns) > MAX_PATTERNS or character_count > MAX_PATTERN_CHARACTERS:
            raise ArgumentError(
                f"stop takes up to {MAX_PATTERNS} patterns with {MAX_PATTERN_CHARACTERS} "
                f"characters in total, not {len(patterns)} with {character_count}"
            )
        self._patterns: list[Any] = []
        for pattern in patterns:
            self._patterns.append(_compile_pattern(pattern))
            if sum(compiled.programsize for compiled in self._patterns) > MAX_PROGRAM_SIZE:
                raise ArgumentError(
                    f"the stop patterns compile to more than {MAX_PROGRAM_SIZE} RE2 instructions"
                )

    def search(self, text: str, start: int, *, final: bool) -> tuple[tuple[int, int] | None, int]:
        data = text.encode()
        deadline = time.thread_time() + SEARCH_TIMEOUT_SECONDS
        spans = [
            match.span()
            for pattern in self._patterns
            if (match := pattern.search(data))
            and (final or match.end() < len(data) or not _needs_next_character(pattern, data))
        ]
        if spans:
            earliest = min(spans, key=lambda span: span[0])
            first, last = (len(data[:offset].decode(errors="ignore")) for offset in earliest)
            return (max(start, first), max(start, last)), len(text)
        # Search time is linear in the text's length, so it cannot overshoot the timeout by much.
        if time.thread_time() > deadline:
            raise ArgumentError(
                f"searching for the stop patterns took more than {SEARCH_TIMEOUT_SECONDS:g} s"
            )
        return None, len(text)


def _compile_pattern(pattern: str) -> Any:
    if not pattern:
        raise ArgumentError('a stop pattern must not be empty; "stop": [] disables stops')
    checks.encode_c_string("a stop pattern", pattern.replace("\0", " "))  # RE2 accepts NUL
    try:
        return re2.compile(pattern.encode(), _OPTIONS)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ArgumentError(f"invalid stop pattern {pattern!r}: {reason}") from None


def _needs_next_character(pattern: Any, data: bytes) -> bool:
    r"""Return whether a match at the end of `data` holds after some next characters only.

    That is so for `\b` and `(?m)$`. A match of `$` or `\z` holds after none, and is accepted.
    """
    # RE2 evaluates assertions against the whole input, including what follows `endpos`.
    results = {bool(pattern.search(data + suffix, 0, len(data))) for suffix in _NEXT_CHARACTERS}
    return len(results) > 1
