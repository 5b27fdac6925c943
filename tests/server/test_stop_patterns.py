"""/v0's stop patterns on text that arrives incrementally."""

import random

import pytest
import re2

from llama_cffi import ArgumentError
from llama_cffi.server.v0 import stop_patterns
from llama_cffi.server.v0.stop_patterns import Re2StopSearcher
from llama_cffi.stops import StopMatcher


def get_stopped_text(patterns, chunks, literals=()):
    """Return the text through the end of the stop, or None if no stop matches."""
    matcher = StopMatcher([Re2StopSearcher(patterns), *literals])
    text = "".join(map(matcher.push, chunks))
    return None if matcher.matched_text is None else text + matcher.matched_text


@pytest.mark.parametrize(
    ("pattern", "chunks", "expected"),
    [
        (r"\.$", ["a.b", "c.", "d"], "a.bc."),
        (r"\.\z", ["a.\n", "c"], None),
        (r"(?m)\.$", ["a.", "b.", "\n"], "a.b."),
        (r"^b", ["a", "b"], None),
        (r"(?m)^b", ["a", "b", "\n", "b"], "ab\nb"),
        (r"\bcat\b", ["con", "cat", " cat", "s cat", "é"], "concat cats cat"),
        (r"\bcat$", ["concat", " cat", "s"], "concat cat"),
        (r"a\B", ["a", " a", "b"], "a a"),
        (r"\d", ["٣", "3"], "٣3"),
        (r"\d+", ["é1", "2"], "é1"),
        (r"(?i)é\pL{2}", ["🦙É", "λ", "xyz"], "🦙Éλx"),
        (r"a{,2}", ["aa", "{,2}"], "aa{,2}"),
        ("\0", ["a\0b"], "a\0"),
    ],
)
def test_text_ends_with_the_match(pattern, chunks, expected):
    assert get_stopped_text([pattern], chunks) == expected


def test_the_earliest_pattern_or_literal_wins():
    assert get_stopped_text(["d", "b"], ["abcd"]) == "ab"
    assert get_stopped_text(["d"], ["abcd"], literals=["b"]) == "ab"
    assert get_stopped_text(["ab"], ["a", "bcd"], literals=["c"]) == "ab"
    assert get_stopped_text(["c"], ["ab", "c", "x"], literals=["bcd"]) == "abc"


def test_a_word_boundary_matches_at_the_end_of_the_output():
    matcher = StopMatcher([Re2StopSearcher([r"cat\b"])])
    assert (matcher.push("a cat"), matcher.matched_text) == ("a cat", None)
    assert (matcher.push("", final=True), matcher.matched_text) == ("", "")


def test_incremental_search_stops_at_the_shortest_match_of_the_whole_text():
    generator, match_count = random.Random(0), 0
    atoms = ["a", "é", ".", r"\w", r"\s", "a*", "(a|é )", r"\b", "(?m:^)", "(?m:$)"]
    for _ in range(500):
        pattern = "".join(generator.choices(atoms, k=2)) + generator.choice(["a", "é", r"a\b"])
        text = "".join(generator.choices("aaé \n", k=10)) + "!"
        ends = (end for end in range(len(text)) if re2.compile(pattern).search(text, 0, end))
        expected = next((text[:end] for end in ends), None)
        assert get_stopped_text([pattern], text) == expected, (pattern, text)
        match_count += expected is not None
    assert match_count > 150


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ([r"(?=a)"], r"invalid stop pattern '\(\?=a\)': invalid perl operator"),
        ([r"(a)\1"], "invalid escape sequence"),
        (["a{1001}"], "invalid repetition size"),
        ([r"\pL{1000}"], "pattern too large"),
        ([".{1000}"] * 17, "more than 131072 RE2 instructions"),
        (["a" * 2049], "not 1 with 2049"),
        (["\ud800"], "surrogate"),
    ],
)
def test_invalid_patterns_are_rejected(patterns, message):
    with pytest.raises(ArgumentError, match=message):
        Re2StopSearcher(patterns)


def test_a_search_past_its_timeout_raises(monkeypatch):
    monkeypatch.setattr(stop_patterns, "SEARCH_TIMEOUT_SECONDS", -1)
    with pytest.raises(ArgumentError, match="took more than"):
        get_stopped_text(["b"], ["a"])
