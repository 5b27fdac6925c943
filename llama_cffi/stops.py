"""Incremental matching of stop strings and stop patterns in streamed text."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from llama_cffi import checks
from llama_cffi.errors import ArgumentError
from llama_cffi.platforms.threads import lazy_import_lock

if TYPE_CHECKING:
    import regex

type Stop = str | re.Pattern[str] | regex.Pattern[str] | StopSearcher

MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
SEARCH_TIMEOUT_SECONDS = 1.0
MAX_PATTERN_CPU_SECONDS = 10.0  # for all searches of one request

# Assertions whose result depends on the text after the match.
_LOOKAHEAD_SYNTAX = re.compile(r"\$|\\[bBZzmM]|\(\?[=!]")
_REPEAT_COUNT = re.compile(r"(\))?\s*\{(\d{1,9})")
_MAX_UNROLLED = 100_000


class StopSearcher(ABC):
    """Finds one stop in a growing text. Requests share it, so it has no per-request state."""

    @abstractmethod
    def search(self, text: str, start: int, *, final: bool) -> tuple[tuple[int, int] | None, int]:
        """Return the span of the first match that more text cannot invalidate, or None.

        The second result is the index from which text must stay buffered. `text` is all the
        generated text, and both results are at or after `start`.
        """


class _RegexStopSearcher(StopSearcher):
    def __init__(self, source: str, flags: int, *, has_lookahead: bool) -> None:
        import regex

        self._source = source
        self._has_lookahead = has_lookahead
        self._full_pattern = regex.compile(source, flags, cache_pattern=False)
        # `(?!)` always fails, so this has only partial matches: those that more text can change.
        comment_end = "\n" if self._full_pattern.flags & regex.VERBOSE else ""
        self._partial_pattern = regex.compile(
            f"(?:{source}{comment_end})(?!)", flags, cache_pattern=False
        )

    def search(self, text: str, start: int, *, final: bool) -> tuple[tuple[int, int] | None, int]:
        try:
            match = self._full_pattern.search(text, start, timeout=SEARCH_TIMEOUT_SECONDS)
            partial_start = len(text) if final else self._find_partial_match(text, start)
        except TimeoutError:
            raise ArgumentError(
                f"the stop pattern {self._source!r} is too slow: one search exceeded the timeout "
                f"of {SEARCH_TIMEOUT_SECONDS:g} s"
            ) from None
        stable_end = partial_start + (final or not self._has_lookahead)
        return (match.span() if match and match.start() < stable_end else None), partial_start

    def _find_partial_match(self, text: str, start: int) -> int:
        # `$` reports no partial match at the end of the text, and it looks past one newline.
        end = max(start, len(text) - 2) if self._has_lookahead else len(text)
        match = self._partial_pattern.search(
            text, start, end, partial=True, timeout=SEARCH_TIMEOUT_SECONDS
        )
        return match.start() if match else end


@lru_cache(maxsize=512)
def _compile_stop(stop: str | re.Pattern[str] | regex.Pattern[str]) -> StopSearcher:
    with lazy_import_lock:
        import regex

    if isinstance(stop, str):
        return _RegexStopSearcher(regex.escape(stop), 0, has_lookahead=False)
    flags = stop.flags
    if isinstance(stop, re.Pattern):  # `re` and `regex` use different flag values
        flags = sum(getattr(regex, str(flag.name)) for flag in re.RegexFlag(flags))
    if _estimate_unrolled_size(stop.pattern) > _MAX_UNROLLED:
        raise ArgumentError(
            f"the stop pattern {stop.pattern!r} exceeds the limit of {_MAX_UNROLLED:,} "
            "unrolled repetitions"
        )
    has_lookahead = bool(_LOOKAHEAD_SYNTAX.search(stop.pattern))
    try:
        return _RegexStopSearcher(stop.pattern, flags, has_lookahead=has_lookahead)
    except (regex.error, RecursionError) as error:
        raise ArgumentError(f"cannot compile the stop pattern {stop.pattern!r}: {error}") from None


def _estimate_unrolled_size(source: str) -> int:
    """Return an upper bound on the size of `source` once `regex` unrolls its counted repeats."""
    size = 1
    for closes_group, count in _REPEAT_COUNT.findall(source):
        # A repeated group can contain every earlier repeat.
        size = size * max(1, int(count)) if closes_group else size + int(count)
    return size


def _validate_and_compile_stop(stop: Stop) -> StopSearcher:
    if isinstance(stop, StopSearcher):
        return stop
    source = getattr(stop, "pattern", stop)
    if not isinstance(source, str):
        raise checks.make_type_error("a stop", "a string or a compiled text pattern", stop)
    if not 0 < len(source) <= MAX_STOP_LENGTH:
        raise ArgumentError(
            f"a stop must have 1 to {MAX_STOP_LENGTH} characters, not {len(source)}"
        )
    return _compile_stop(stop)


class StopMatcher:
    """Buffers streamed text, and emits it as soon as no stop can start in it.

    The emitted text ends where the earliest stop starts, however the input is split into chunks.
    """

    def __init__(self, stops: Stop | Sequence[Stop] = ()) -> None:
        if isinstance(stops, str | StopSearcher) or hasattr(stops, "pattern"):
            stops = [stops]  # type: ignore[list-item]
        stop_list = checks.require_list("stop", stops, "strings or compiled patterns")
        if len(stop_list) > MAX_STOPS:
            raise ArgumentError(f"stop takes up to {MAX_STOPS} stops, not {len(stop_list)}")
        self._searchers = [_validate_and_compile_stop(stop) for stop in stop_list]
        self._is_pattern = [not isinstance(stop, str) for stop in stop_list]
        self.has_stops = bool(stop_list)
        self.has_patterns = any(self._is_pattern)  # unlike strings, they can be slow to search
        self._pattern_cpu_seconds = 0.0
        self._text = ""
        self._emitted_length = 0
        self.matched_text: str | None = None  # None until a stop matches

    def push(self, piece: str, *, final: bool = False) -> str:
        """Append `piece` and return the text that is now safe to emit. `final` flushes the rest."""
        if not self._searchers:
            return piece
        if self.matched_text is not None:
            return ""
        self._text += piece
        start = self._emitted_length
        results = [
            self._search_with_budget(searcher, start, final=final)
            if is_pattern
            else searcher.search(self._text, start, final=final)
            for searcher, is_pattern in zip(self._searchers, self._is_pattern, strict=True)
        ]
        self._emitted_length = min(
            span[0] if span else partial_start for span, partial_start in results
        )
        for span, _ in results:
            if span and span[0] == self._emitted_length:
                self.matched_text = self._text[slice(*span)]
                break
        return self._text[start : self._emitted_length]

    def _search_with_budget(
        self, searcher: StopSearcher, start: int, *, final: bool
    ) -> tuple[tuple[int, int] | None, int]:
        start_time = time.thread_time()
        result = searcher.search(self._text, start, final=final)
        self._pattern_cpu_seconds += time.thread_time() - start_time
        if self._pattern_cpu_seconds > MAX_PATTERN_CPU_SECONDS:
            raise ArgumentError(
                "the stop patterns are too slow: searching exceeded the limit of "
                f"{MAX_PATTERN_CPU_SECONDS:g} s of CPU time for one request"
            )
        return result
